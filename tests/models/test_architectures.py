import copy

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.nn.functional import cross_entropy

from fedlpl.errors import InputError
from fedlpl.models import architectures
from fedlpl.models.catalog import MODELS, build_model, layer_names

FACE, CIFAR = (3, 62, 47), (3, 32, 32)
SHAPES = {"mlp": (12,), "cnn256": FACE, "resnet18": FACE, "tabnet": (12,), "signalnet": (256, 4)}
SHAPES |= {"linear": (12,), "lenet": CIFAR, "convnet": (3, 9, 18), "resnet20": CIFAR, "vit": FACE}
LAYERS = {
    "linear": {"inputs": (12,)},
    "mlp": {"fc1": (100,), "fc2": (100,)},
    "cnn256": {"conv1": (32, 30, 22), "conv2": (64, 14, 10), "conv3": (128, 6, 4), "fc1": (256,)},
    "resnet18": {
        "stem": (64, 16, 12),
        "layer1": (64, 16, 12),
        "layer2": (128, 8, 6),
        "layer3": (256, 4, 3),
        "layer4": (512, 2, 2),
        "pool": (512,),
    },
    "lenet": {"conv1": (12, 16, 16), "conv2": (12, 8, 8), "conv3": (768,)},
    "convnet": {
        **{f"conv{n}": (size, 9, 18) for n, size in enumerate((64, 128, 128, 256, 256), start=1)},
        **{"conv6": (256, 3, 6), "conv7": (256, 3, 6), "conv8": (512,)},
    },
    "resnet20": {
        "stem": (16, 32, 32),
        "layer1": (16, 32, 32),
        "layer2": (32, 16, 16),
        "layer3": (64, 8, 8),
        "pool": (64,),
    },
    "vit": {
        **dict.fromkeys(("embedding", "block1", "block2", "block3", "block4"), (48, 128)),
        "pool": (128,),
    },
    "tabnet": {"stem": (88,), "step1": (88,), "step2": (88,), "step3": (88,), "encoder": (32,)},
    "signalnet": {"conv1": (16, 128), "conv2": (32, 32), "fc1": (100,)},
}
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
RULED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, *NORMS)
WITH_BATCH_NORM = ("convnet", "resnet18", "resnet20", "tabnet")
every_model = pytest.mark.parametrize("name", [name for name in MODELS if name != "dan"])
both_norms = pytest.mark.parametrize("per_record", [False, True])


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_parameter_counts_are_the_published_ones():
    assert size(build_model("cnn256", FACE, 2, False)) == 880_450
    assert size(build_model("resnet18", (3, 224, 224), 1000, False)) == 11_689_512
    on_cifar = {"lenet": 15_826, "convnet": 2_904_970, "resnet18": 11_173_962, "resnet20": 272_474}
    assert {name: size(build_model(name, CIFAR, 10, False)) for name in on_cifar} == on_cifar


@every_model
@both_norms
def test_model_keeps_the_contract(name, per_record):
    model = build_model(name, SHAPES[name], 3, per_record)
    expected = {**LAYERS[name], "output": (3,)}
    assert layer_names(model) == tuple(expected)
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    assert all(isinstance(module, RULED) for module in owners)
    assert bool(list(model.buffers())) == (not per_record and name in WITH_BATCH_NORM)
    calls = []
    for module in owners:
        module.register_forward_hook(lambda module, *_: calls.append(id(module)))

    for records in (0, 1, 2):
        calls.clear()
        hidden = torch.rand(records, *SHAPES[name])
        for layer, shape in zip(model, expected.values(), strict=True):
            given, before = hidden, hidden.clone()
            hidden = layer(given)
            assert hidden.shape == (records, *shape)
            assert torch.equal(given, before)
        assert sorted(calls) == sorted(map(id, owners))
        loss = cross_entropy(hidden, torch.zeros(records, dtype=torch.long), reduction="sum")
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        assert all(tensor.isfinite().all() for tensor in (*gradients, *model.buffers()))
        assert any(gradient.any() for gradient in gradients) == (records > 0)


@every_model
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_finds_the_gradient_that_a_record_has_alone(name):
    model = build_model(name, SHAPES[name], 2, per_record=True).double()
    inputs, labels = torch.rand(2, *SHAPES[name]).double(), torch.tensor([0, 1])
    sampled = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    cross_entropy(sampled(inputs), labels, reduction="sum").backward()
    alone = torch.autograd.grad(cross_entropy(model(inputs[1:]), labels[1:]), [*model.parameters()])
    for parameter, expected in zip(sampled.parameters(), alone, strict=True):
        assert torch.allclose(parameter.grad_sample[1], expected, atol=1e-9)


def test_cnn256_starts_with_a_signal_that_has_not_faded():
    images = torch.rand(8, *FACE)
    hidden = build_model("cnn256", FACE, 2, False)[:-1](images)
    assert 0.5 < hidden.square().mean().sqrt() / images.square().mean().sqrt() < 4


def test_sparsemax_is_the_projection_onto_the_simplex():
    scores = torch.randn(50, 7, dtype=torch.float64, requires_grad=True)
    mask = architectures.sparsemax(scores)
    assert torch.allclose(mask.sum(dim=1), torch.ones(50, dtype=torch.float64))
    # The projection lowers every kept score by the same amount, and drops only lower scores.
    for row, kept in zip(scores.detach(), mask.detach(), strict=True):
        shifts = (row - kept)[kept > 0]
        assert torch.allclose(shifts, shifts[0])
        assert (row[kept == 0] <= shifts[0]).all()
    assert (mask == 0).any()
    assert torch.autograd.gradcheck(architectures.sparsemax, scores[:3])


def test_tabnet_steps_share_two_weights_and_spend_the_prior():
    model = copy.deepcopy(build_model("tabnet", (12,), 2, True))
    for layer in model[1:4]:
        assert len(set(model.stem.parameters()) & set(layer.parameters())) == 2
    features = torch.randn(5, 12)
    state = model[:2](features)
    assert torch.equal(state[:, :12], features)
    mask = architectures.RELAXATION - state[:, 12:24]
    assert torch.allclose(mask.sum(dim=1), torch.ones(5), atol=1e-5)


@both_norms
def test_tabnet_learns_a_rule_that_no_linear_model_can(per_record):
    inputs = torch.from_numpy(np.random.default_rng(0).normal(size=(101, 64, 4))).float()
    labels = (inputs[..., 0] * inputs[..., 1] > 0).long()
    model = build_model("tabnet", (4,), 2, per_record)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch, truth in zip(inputs[:-1], labels[:-1], strict=True):
        optimizer.zero_grad()
        cross_entropy(model(batch), truth).backward()
        optimizer.step()
    assert (model.eval()(inputs[-1]).argmax(dim=1) == labels[-1]).float().mean() > 0.8


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("vgg", FACE, "no model is called 'vgg'; choose from mlp, linear, cnn256"),
        ("cnn256", (12,), "takes images.*use mlp or tabnet"),
        ("resnet18", (12,), "takes images"),
        ("tabnet", FACE, "takes a table.*use cnn256"),
        ("cnn256", (3, 21, 47), "at least 22 × 22 pixels, and these are 21 × 47"),
        ("resnet18", (3, 8, 32), "at least 9 × 9"),
        ("vit", (12,), "takes images"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(name, shape, message):
    with pytest.raises(InputError, match=message):
        build_model(name, shape, 2, False)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("cnn256", (1, 22, 22)), ("resnet18", (3, 33, 33)), ("mlp", FACE)),
        *(("resnet18", (3, 9, 9)), ("resnet20", (1, 5, 5)), ("lenet", FACE), ("vit", (1, 5, 28))),
    ],
)
def test_other_images_fit(name, shape):
    assert build_model(name, shape, 2, False)(torch.rand(1, *shape)).shape == (1, 2)
