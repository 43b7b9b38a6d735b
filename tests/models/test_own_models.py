"""Users' modules: what is made of them must do what they do, record by record."""

import copy
import pickle
import random
import traceback
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from fedlpl import InputError
from fedlpl.attacks.client_model import ClientModel
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.turn import Step
from fedlpl.errors import RunError
from fedlpl.models.catalog import cut_after, layer_names
from fedlpl.models.custom import Needs, adopt
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Network, Records, flatten, seeded
from fedlpl.models.stack import stack_of
from fedlpl.sharing.ways import Gradients
from fedlpl.training.step import Protocol, Trainer

assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)
CPU = torch.device("cpu")
PRIVATE = Needs(3, apart_in_training="--defense dp-sgd")
# As many records as features, so that a rule that takes the one for the other would fit.
RECORDS = Records(
    torch.randn(12, 12, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
)


class Net(nn.Module):
    """`run` takes the module and a batch, and gives eight features for the head."""

    def __init__(self, run, outputs=3, **parts):
        super().__init__()
        self.run = run
        self.head, self.a, self.b = nn.Linear(8, outputs), nn.Linear(12, 8), nn.Linear(8, 8)
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.head(self.run(self, x))


def plain(net, x):
    return net.b(net.a(x).relu()).tanh()


def tied():
    net = Net(lambda n, x: n.c(plain(n, x)), c=nn.Linear(8, 8))
    net.c.weight = net.b.weight
    return net


def frozen():
    net = Net(plain)
    net.a.requires_grad_(False)
    net.b.weight.requires_grad_(False)
    return net


def counting(net, x):
    net.calls += 1
    return plain(net, x[:, net.order] - net.mean)


def stopped(net, x):
    with torch.no_grad():
        hidden = net.a(x)
    return net.b(hidden)


def attending(net, x):
    tokens = net.token(x.T[:, :, None])  # [feature, record, 8]
    return net.norm(net.attention(tokens, tokens, tokens)[0]).mean(dim=0)


def convolved(net, x):
    x = net.c(x.view(-1, 1, 3, 4))
    return net.a(net.d(net.norm(x).flatten(2)).view(x.size(0), -1))


def autocast(net, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return plain(net, x.bfloat16())


def backbone():
    norm = nn.BatchNorm1d(8)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Linear(12, 8), norm, nn.Dropout(), nn.ReLU())


class Overriding(Net):
    def train(self, mode=True):
        super().train(mode)
        self.a.eval()


def resting(net, x):
    net.a.eval()
    return plain(net, x)


FROZEN = {
    "frozen in eval mode": lambda: Net(plain, a=backbone().requires_grad_(False).eval()),
    "only its mode frozen": lambda: Net(plain, a=backbone().eval()),
    "frozen by train()": lambda: Overriding(plain, a=backbone()),
    "frozen by forward": lambda: Net(resting, a=backbone()),
    "frozen, and all in eval mode": lambda: Net(plain, a=backbone().requires_grad_(False)).eval(),
}
ZOO = FROZEN | {
    "plain, with the head defined first": lambda: Net(plain),
    "in place": lambda: Net(lambda n, x: n.b(F.relu(n.a(x.mul_(2)), inplace=True)).relu_()),
    "residual": lambda: Net(lambda n, x: (h := n.a(x)) + n.b(h.relu())),
    "called twice": lambda: Net(lambda n, x: n.b(plain(n, x))),
    "tied": tied,
    "functional": lambda: Net(lambda n, x: plain(n, x) @ n.b.weight),
    "bare parameter": lambda: Net(lambda n, x: plain(n, x * n.w), w=nn.Parameter(torch.ones(12))),
    "scalar": lambda: Net(lambda n, x: plain(n, x) * n.w, w=nn.Parameter(torch.ones(()))),
    "unused": lambda: Net(lambda n, x: n.a(x)),
    "frozen": frozen,
    "no gradient": lambda: Net(stopped),
    "buffers": lambda: Net(
        counting, calls=torch.tensor(0), order=torch.randperm(12), mean=torch.ones(12)
    ),
    "branching": lambda: Net(lambda n, x: plain(n, x) if x.isfinite().all() else n.a(x)),
    "reordering": lambda: Net(lambda n, x: n.b(n.a(x).flip(0)).flip(0)),
    "in pieces": lambda: Net(
        lambda n, x: n.b(n.a(x.view(-1, 4)).view(-1, 3, 8).tanh().sum(1)), a=nn.Linear(4, 8)
    ),
    "embedding": lambda: Net(
        lambda n, x: n.a(x) + n.e((x > 0).long()).sum(1), e=nn.Embedding(2, 8, sparse=True)
    ),
    "attention": lambda: Net(
        attending,
        token=nn.Linear(1, 8),
        attention=nn.MultiheadAttention(8, 2),
        norm=nn.LayerNorm(8),
    ),
    "lstm": lambda: Net(lambda n, x: n.r(x.T[:, :, None])[0][-1], r=nn.LSTM(1, 8)),
    "convolutions": lambda: Net(
        convolved,
        c=nn.Conv2d(1, 2, 3, padding="same"),
        norm=nn.GroupNorm(1, 2),
        d=nn.Conv1d(2, 1, 1),
    ),
    "weight norm": lambda: Net(plain, b=parametrizations.weight_norm(nn.Linear(8, 8))),
    "one layer": lambda: nn.Linear(12, 3).double(),
}


def gradients_alone(module, names):
    weights = [module.get_parameter(name) for name in names]
    losses = (
        F.cross_entropy(module(RECORDS.inputs[[row]]), RECORDS.labels[[row]]) for row in range(12)
    )
    found = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses)
    return torch.stack([flatten(piece.to_dense() for piece in own) for own in found])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ZOO)
def test_each_records_gradient_is_that_of_the_users_module_on_it_alone(name):
    given = seeded(ZOO[name], 0)
    before = copy.deepcopy(given.state_dict())
    model, _ = adopt(given, RECORDS, PRIVATE)
    assert_close(given.state_dict(), before)
    # A stage keeps the user's names below its own.
    names = [each.partition(".body.")[2] for each, _ in model.named_parameters()]
    given.train(name not in FROZEN)
    expected = gradients_alone(given.float(), names)
    if name != "weight norm":  # which torch refuses to pickle
        model = pickle.loads(cloudpickle.dumps(model))
    network = Network(model, CPU)
    assert len(network.statistics) == 0
    found = per_sample_gradients(network, RECORDS)
    assert found.complete
    assert_close(found.mix(torch.eye(12)), expected)
    for layer in network.dense_layers():
        assert len(found.blocks[layer.position].inputs) == 12

    trainer = Trainer(Protocol(model, Chain((DpSgd(clip=0.1, noise=0.01),)), Gradients(), 0.1), CPU)

    def message(rows):
        step = Step(12, 0.1, torch.Generator().manual_seed(0), {})
        return trainer.message(network.weights, [RECORDS.subset(rows.numpy())], step)

    clipped = expected * (0.1 / expected.norm(dim=1, keepdim=True)).clamp(max=1)
    noise = message(torch.arange(0))
    assert noise.std() == pytest.approx(0.1 * 0.01 / 12, rel=0.4)
    assert_close(message(torch.arange(12)) - noise, clipped.mean(dim=0))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("plain, with the head defined first", ("a", "relu", "b", "tanh", "output")),
        ("residual", ("a", "add", "output")),
        ("called twice", ("a", "relu", "b", "tanh", "b_2", "output")),
        ("branching", ("model", "output")),
        ("no gradient", ("model", "output")),
    ],
)
def test_a_model_is_cut_only_where_one_tensor_carries_everything(name, layers):
    given = ZOO[name]()
    model = pickle.loads(cloudpickle.dumps(adopt(given, RECORDS, PRIVATE)[0]))
    assert layer_names(model) == layers
    assert_close(model(RECORDS.inputs), given(RECORDS.inputs))


def test_a_layer_is_named_as_in_the_users_module_even_around_a_branch():
    encoder = nn.Sequential(nn.Linear(12, 12), nn.ReLU())
    given = Net(lambda n, x: n.block(n.encoder(x)), encoder=encoder, block=ZOO["branching"]())
    given.block.head = nn.Identity()
    model, _ = adopt(given, RECORDS, PRIVATE)
    assert layer_names(model) == ("encoder_0", "encoder", "block", "output")
    cut = cut_after(model, "encoder.1", trained_apart=False)
    assert_close(model[:cut](RECORDS.inputs), encoder(RECORDS.inputs))


def test_dropout_follows_the_clients_seed_alone_and_rests_in_prediction():
    def dropping(net, x):
        return net.d(F.dropout(plain(net, x), 0.3, net.training))

    model, _ = adopt(Net(dropping, d=nn.Dropout()), RECORDS, PRIVATE)
    network = Network(pickle.loads(cloudpickle.dumps(model)), CPU)
    state = torch.get_rng_state()

    def outputs(seed):
        network.draw_from(torch.Generator().manual_seed(seed))
        return network.module(RECORDS.inputs)

    assert outputs(1).equal(outputs(1))
    assert not outputs(1).equal(outputs(2))
    assert not outputs(1).equal(network.module(RECORDS.inputs))
    with network.predicting():
        assert outputs(1).equal(outputs(2))
    assert torch.get_rng_state().equal(state)
    assert layer_names(model)[-2:] == ("d", "output")


class Last(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def of_probabilities(p, y):
    return F.binary_cross_entropy(p.flatten(), y.float())


@pytest.mark.parametrize(
    ("outputs", "last", "loss"),
    [
        (1, nn.Identity(), lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.float())),
        (1, nn.Sigmoid(), of_probabilities),
        (1, Last(lambda _, z: z.sigmoid()[:, 0]), of_probabilities),
        (1, Last(lambda _, z: z.sigmoid().clamp(1e-6, 1 - 1e-6)), of_probabilities),
        (2, Last(lambda _, z: z.softmax(1)[:, 1:]), of_probabilities),
        (2, nn.Softmax(1), lambda p, y: F.nll_loss(p.log(), y)),
        (2, nn.LogSoftmax(1), F.nll_loss),
    ],
)
def test_the_loss_is_the_one_that_the_output_is_for(outputs, last, loss):
    given, records = (
        nn.Sequential(Net(plain, outputs), last),
        Records(RECORDS.inputs, RECORDS.labels % 2),
    )
    network = Network(adopt(given, records, Needs(2))[0], CPU)
    assert_close(network.loss(records) / 12, loss(given(records.inputs), records.labels))


def test_a_softmax_that_is_only_for_prediction_gives_the_same_loss_in_both_modes():
    given = nn.Sequential(Net(plain), Last(lambda n, z: z if n.training else z.softmax(1)))
    network = Network(adopt(given, RECORDS, Needs(3))[0], CPU)
    expected = F.cross_entropy(given(RECORDS.inputs), RECORDS.labels)
    assert_close(network.loss(RECORDS) / 12, expected)
    assert network.evaluate(RECORDS)[1] == pytest.approx(expected.item(), abs=1e-5)


def test_batch_norm_works_where_records_may_mix():
    given = Net(lambda n, x: n.norm(plain(n, x)), norm=nn.BatchNorm1d(8))
    network = Network(adopt(given, RECORDS, Needs(3))[0], CPU)
    assert not per_sample_gradients(network, RECORDS).complete
    given(RECORDS.inputs)
    assert_close(network.statistics, torch.cat([given.norm.running_mean, given.norm.running_var]))
    assert [layer.name for layer in network.dense_layers()] == ["a", "b", "output"]


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_layers_stay_in_eval_mode_and_the_rest_trains(name):
    given = seeded(FROZEN[name], 0)
    given.head = nn.Sequential(given.head, nn.Dropout(0.25)).train(given.training)
    model, notices = adopt(given, RECORDS, PRIVATE)
    network = Network(pickle.loads(cloudpickle.dumps(model)), CPU, cut_after(model, "a", False))
    network.draw_from(torch.Generator().manual_seed(0))
    (reference := copy.deepcopy(given)).eval()
    expected = reference(RECORDS.inputs)
    assert_close(network.outputs(RECORDS), expected)
    outputs = network.module(RECORDS.inputs)
    assert 0 < (outputs == 0).sum() < 20
    assert_close(outputs, (expected / 0.75).where(outputs != 0, 0))
    assert not ClientModel(model, RECORDS.inputs[0]).ties_records
    assert any("has a.1, a.2 in eval mode" in notice for notice in notices)
    woken = [notice for notice in notices if "with head.1 in training mode" in notice]
    assert len(woken) == (not given.training)


def test_a_whole_model_in_eval_mode_trains_and_says_so():
    given = Net(plain, a=backbone()).eval()
    model, (notice,) = adopt(given, RECORDS, Needs(3))
    assert "with a.1, a.2 in training mode" in notice
    assert len(Network(model, CPU).statistics) == 16
    assert adopt(Net(plain).eval(), RECORDS, PRIVATE)[1] == []


def test_a_run_of_an_earlier_release_keeps_the_statistics_that_it_sent():
    model, _ = adopt(FROZEN["frozen in eval mode"](), RECORDS, Needs(3, every_layer_training=True))
    assert len(Network(model, CPU).statistics) == 16


def test_clients_of_a_frozen_backbone_are_stacked():
    network = Network(adopt(FROZEN["frozen in eval mode"](), RECORDS, PRIVATE)[0], CPU)
    stacked = stack_of(network, RECORDS).gradients(network.weights, RECORDS, torch.ones(2, 6), None)
    halves = (RECORDS.subset(rows.numpy()) for rows in torch.arange(12).split(6))
    assert_close(stacked, torch.stack([network.gradient(network.loss(x)) for x in halves]))


def same_gradients(given, reference):
    """Adopt the one, check it against the other, and return its layers and notices."""
    model, notices = adopt(given, RECORDS, PRIVATE)
    network = Network(pickle.loads(cloudpickle.dumps(model)), CPU)
    found = per_sample_gradients(network, RECORDS)
    names = [each.partition(".body.")[2].removeprefix("0.") for each, _ in model.named_parameters()]
    assert found.complete
    assert_close(found.mix(torch.eye(12)), gradients_alone(reference, names))
    assert len(network.dense_layers()) == 3
    return layer_names(model), notices


@pytest.mark.parametrize(
    ("run", "cuts"),
    [
        (autocast, True),
        (torch.autocast("cpu", dtype=torch.float16)(plain), True),
        (lambda n, x: plain(n, x.bfloat16()), True),
        (lambda n, x: autocast(n, x) if x.isfinite().all() else n.a(x), False),
    ],
)
def test_autocast_is_run_in_full_precision(run, cuts):
    layers, (notice,) = same_gradients(seeded(lambda: Net(run), 0), seeded(lambda: Net(plain), 0))
    assert ("b" in layers) == cuts
    assert "autocast" in notice


Outputs = namedtuple("Outputs", "features logits")


class Wrapping(Net):
    def forward(self, x, labels=None):
        assert labels is None
        return self.run(features := plain(self, x), self.head(features))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda features, logits: {"features": features, "logits": logits},
        lambda features, logits: {"scores": logits},
        lambda features, logits: SimpleNamespace(loss=None, logits=logits),
        lambda features, logits: (logits,),
        Outputs,
    ],
)
def test_logits_are_taken_from_an_object(wrap):
    found = same_gradients(seeded(lambda: Wrapping(wrap), 0), seeded(lambda: Net(plain), 0))
    assert found == (("a", "relu", "b", "tanh", "output"), [])


def test_a_hugging_face_classifier_works_as_from_pretrained_leaves_it():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        num_channels=1, embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3
    )
    given = seeded(lambda: ResNetForImageClassification(config), 0).eval()
    given.resnet.requires_grad_(False)
    images = Records(RECORDS.inputs.view(12, 1, 3, 4), RECORDS.labels)
    network = Network(adopt(given, images, PRIVATE)[0], CPU)
    assert len(network.statistics) == 0
    assert_close(network.module(images.inputs), given(images.inputs).logits)
    assert per_sample_gradients(network, images).complete


def complaining(net, x):
    if (x > 1000).any():
        raise ValueError(f"{x.max():.0f} is too large")
    return plain(net, x)


@pytest.mark.parametrize("row", [0, 8])
@pytest.mark.parametrize(
    "run",
    [
        complaining,
        lambda n, x: n.b.weight[x[:, 0].abs().long()],
        lambda n, x: plain(n, x) * dict.fromkeys(range(9), 1)[int(x.max())],
        lambda n, x: plain(n, x) + torch.distributions.Bernoulli(x[:, :1].abs() / 9).mean,
    ],
)
def test_an_error_repeats_no_value_of_the_records(run, row):
    inputs = RECORDS.inputs.clone()
    inputs[row, 0] = secret = 9 * 8191
    with pytest.raises(InputError, match=r"at line \d+ of test_own_models\.py") as raised:
        adopt(Net(run), Records(inputs, RECORDS.labels), PRIVATE)
    told = "".join(traceback.format_exception(raised.value))
    assert str(secret) not in told
    assert "tensor(" not in told


def test_nor_does_an_error_on_a_record_that_no_trial_met():
    network = Network(adopt(Net(complaining), RECORDS, PRIVATE)[0], CPU)
    secret = 9 * 8191
    with pytest.raises(RunError, match=r"ValueError at line \d+ of test_own_models") as raised:
        network.outputs(Records(torch.full((2, 12), float(secret)), RECORDS.labels[:2]))
    assert str(secret) not in "".join(traceback.format_exception(raised.value))


def averaging(net, x):
    net.mean.lerp_(x.mean(dim=0), 0.1)
    return plain(net, x)


def replacing(net, x):
    net.mean = x.mean(dim=0)
    return plain(net, x)


@pytest.mark.parametrize(
    ("given", "faults"),
    [
        (
            Net(plain, 5, norm=nn.BatchNorm1d(8)),
            [r"shape \[5, 5\].*\[batch, 3\]", r"BatchNorm \(norm"],
        ),
        (
            Net(plain, a=nn.Linear(9, 8)),
            [r"batch of shape \[5, 12\] raised RuntimeError .mat1 and mat2"],
        ),
        (Net(lambda n, x: plain(n, x - x.mean(dim=0))), ["depends on the others.*dp-sgd"]),
        (Net(lambda n, x: plain(n, x) * random.random()), ["two passes"]),
        (Net(averaging, mean=torch.zeros(12)), ["buffer mean, which is sent unprotected"]),
        (Net(replacing, mean=torch.zeros(12)), ["replaces the buffer mean"]),
        (Net(lambda n, x: plain(n, x).add_(1)), ["a trial step.*inplace"]),
        (Net(plain).requires_grad_(False), ["no trainable parameter"]),
        (nn.LSTM(12, 3), ["returns a tuple"]),
    ],
)
def test_all_faults_are_named_at_once(given, faults):
    with pytest.raises(InputError) as raised:
        adopt(given, RECORDS, PRIVATE)
    assert len(raised.value.problems) == len(faults)
    assert all(map(raised.match, faults))
