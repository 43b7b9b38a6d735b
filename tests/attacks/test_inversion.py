import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, one_hot

from fedlpl.attacks.client_model import ClientModel, MessageModel
from fedlpl.attacks.matching import GradientMatcher, aligned, lbfgs, pooled, signed_adam
from fedlpl.defenses.base import clipped
from fedlpl.errors import DivergenceError
from fedlpl.modalities.spaces import Table
from fedlpl.models.network import flatten, seeded
from fedlpl.models.stages import Stage


class Branching(nn.Module):
    def forward(self, x):
        return x.tanh() if x.isfinite().all() else x


def around(middle):
    return lambda: nn.Sequential(nn.Linear(6, 9), *middle(), nn.Linear(9, 3))


MODELS = {
    "relu": around(lambda: [nn.ReLU(), nn.Linear(9, 9), nn.ReLU()]),
    "in place": around(lambda: [nn.ELU(inplace=True)]),
    "batch norm": around(lambda: [nn.BatchNorm1d(9)]),
    "layer norm": around(lambda: [nn.LayerNorm(9)]),
    "group norm": around(lambda: [nn.GroupNorm(3, 9)]),
    "instance norm": around(
        lambda: [nn.Unflatten(1, (1, 9)), nn.InstanceNorm1d(1, affine=True), nn.Flatten()]
    ),
    "branching": around(lambda: [Branching(), nn.Linear(9, 9, bias=False)]),
    "conv": lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3)),
}
RECIPES = [
    MessageModel(),
    MessageModel(steps=2, learning_rate=0.3),
    MessageModel(record_clip=0.5),
    MessageModel(senders=2, message_clip=partial(clipped, norm=0.1)),
    MessageModel(kept=True, signs=True),
]


def case(name, restarts=3):
    generator, shape = torch.Generator().manual_seed(0), (1, 2, 3) if name == "conv" else (6,)
    records = torch.randn(restarts, 4, *shape, generator=generator)
    labels = torch.tensor([0, 1, 2, 1])
    return seeded(MODELS[name], 0), records, one_hot(labels).float().expand(restarts, -1, -1)


def gradient(model, records, targets):
    loss = cross_entropy(model(records), targets)
    return flatten(torch.autograd.grad(loss, list(model.parameters()), create_graph=True))


@pytest.mark.parametrize("name", MODELS)
def test_all_restarts_at_once_equal_autograd_on_each(name):
    model, records, targets = case(name)
    message = gradient(model, records[0], targets[0]).detach()
    matcher = GradientMatcher(ClientModel(model, records[0, 0]), message, MessageModel())
    records.requires_grad_()
    targets = (targets + 0.1).div(1.3).requires_grad_()
    each = torch.stack([gradient(model, *pair) for pair in zip(records, targets, strict=True)])
    matcher.cosine(records, targets)
    assert matcher._maps == (name != "branching")  # only that model is left to a loop
    for ours, theirs in (
        (matcher.cosine, 1 - cosine_similarity(each, message[None])),
        (matcher.squared_distance, (each - message).square().sum(dim=1) / message.square().sum()),
    ):
        losses = ours(records, targets)
        torch.testing.assert_close(losses, theirs, atol=1e-6, rtol=1e-4)
        gradients = (
            torch.autograd.grad(x.sum(), [records, targets], retain_graph=True)
            for x in (losses, theirs)
        )
        (our_records, our_targets), (their_records, their_targets) = gradients
        torch.testing.assert_close(our_records, their_records, atol=2e-6, rtol=1e-4)
        # Targets always sum to 1, so only differences between their gradients matter.
        torch.testing.assert_close(our_targets.diff(), their_targets.diff(), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["relu", "in place", "conv"])
def test_no_tensor_is_left_on_the_cpu_or_read_back(name, recipe):
    model, records, targets = (each.to("meta") for each in case(name, restarts=2))
    client = ClientModel(model, records[0, 0])
    message = torch.empty(sum(p.numel() for p in model.parameters()), device="meta")
    matcher = GradientMatcher(client, message, recipe)
    table = Table([None, 2, 3], records.new_zeros(6), records.new_ones(6))

    def loss(free):
        return matcher.cosine(table.relaxed(free).view_as(records), targets)

    found = signed_adam(loss, records.flatten(2), 1, 0.1, (-1.0, 1.0), keep_best=True)
    assert table.nearest(found.points).is_meta
    assert matcher.squared_distance(records, targets).shape == (2,)


def test_the_core_imports_with_torch_alone():
    modules = ", ".join(f"fedlpl.attacks.{x}" for x in ("matching", "subspace"))
    heavy = "{'flwr', 'ray', 'pydantic', 'pandas', 'sklearn', 'scipy'}"
    code = f"import sys, {modules}; print(*{heavy} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout.strip() == b""


def bowl(points):
    return ((points - 1) * torch.tensor([1.0, 5.0, 20.0], device=points.device)).square().sum(dim=1)


def test_signed_adam_is_torchs_adam_on_signs():
    start = torch.tensor([[0.0, 2.0, 0.71]])
    free = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([free], 0.06)
    for _ in range(30):
        free.grad = torch.autograd.grad(bowl(free).sum(), free)[0].sign()
        optimizer.step()
    ours = signed_adam(bowl, start, 30, 0.06, (-9.0, 9.0)).points
    torch.testing.assert_close(ours, free.detach(), atol=1e-5, rtol=0)


def test_lbfgs_keeps_restarts_apart():
    starts = torch.tensor([[0.0, 2.0, 0.7], [-30.0, 5.0, 9.0]])
    assert lbfgs(bowl, starts, 25).losses.max() < 1e-6
    torch.testing.assert_close(lbfgs(bowl, starts, 4).points[:1], lbfgs(bowl, starts[:1], 4).points)
    assert lbfgs(bowl, starts.to("meta"), 2).points.is_meta


@pytest.mark.parametrize("keep_best", [False, True])
@pytest.mark.parametrize("loss", [lambda x: x.sqrt().sum(dim=1), lambda x: 0 * x.sum(dim=1)])
def test_a_search_that_blows_up_or_stands_still_has_no_answer(loss, keep_best):
    found = signed_adam(loss, torch.ones(2, 3), 30, 0.1, (-9.0, 9.0), keep_best=keep_best)
    with pytest.raises(DivergenceError, match="diverged"):
        found.best()


def test_the_relaxation_is_a_sigmoid_and_a_softmax():
    table = Table([None, 3], torch.full((4,), -1.0), torch.full((4,), 3.0))
    free = torch.tensor([[0.3, -1.0, 0.5, 2.0]], requires_grad=True)
    plain = torch.cat([4 * free[:, :1].sigmoid() - 1, free[:, 1:].softmax(dim=1)], dim=1)
    torch.testing.assert_close(table.relaxed(free), plain)
    gradients = [
        torch.autograd.grad(x, free, free.detach())[0] for x in (table.relaxed(free), plain)
    ]
    torch.testing.assert_close(*gradients)


def test_pooling_aligns_rows_outvotes_a_stray_and_doubts_its_cell():
    table = Table([None, 2], torch.zeros(3), torch.ones(3))
    true = torch.tensor([[0.0, 1, 0], [5.0, 0, 1]])
    stray = torch.tensor([[5.0, 0, 1], [2.0, 1, 0]])
    rows, confidence = pooled(table, aligned(table, torch.stack([true, true.flip(0), stray]), 0))
    assert torch.equal(rows, true)
    assert confidence[0, 0] < 0.3
    assert confidence.flatten()[1:].tolist() == [1, 1, 1]


class Own(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.last, self.first, self.between = nn.Linear(8, 3), nn.Linear(5, 8), between

    def forward(self, inputs):
        return self.last(self.between(self.first(inputs)))


@pytest.mark.parametrize("between", [torch.relu, torch.tanh, nn.functional.relu6])
def test_a_users_model_is_taken_for_a_relu_mlp_only_if_it_is_one(between):
    model = seeded(lambda: nn.Sequential(Stage(Own(between))), 0)
    records, targets = seeded(lambda: torch.randn(1, 3, 5), 1), torch.eye(3)[None]
    client = ClientModel(model, records[0, 0])
    assert (client._mlp is not None) == (between is torch.relu)
    matcher = GradientMatcher(
        client, gradient(model, records[0], targets[0]).detach(), MessageModel()
    )
    assert matcher.squared_distance(records, targets) < 1e-10
