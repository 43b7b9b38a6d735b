"""Per-sample gradients of embeddings and of layers on sequences, against Opacus and autograd."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from torch import nn

from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.turn import Step
from fedlpl.models import grad_samplers
from fedlpl.models.catalog import build_model
from fedlpl.models.custom import Needs, adopt
from fedlpl.models.grad_samplers import looped, per_sample_gradients, skipped_parameters
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.per_sample import Bag, Lookup, Summed
from fedlpl.models.pretrained import pretrained

assert_close = partial(torch.testing.assert_close, rtol=2e-3, atol=2e-4)
CPU = torch.device("cpu")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(20, 30, padding_idx=0), nn.LayerNorm(30)
        self.wide, self.narrow, self.out = nn.Linear(30, 30), nn.Linear(30, 3), nn.Linear(3, 2)

    def forward(self, tokens):
        return self.out(self.narrow(self.wide(self.norm(self.words(tokens))).tanh()).mean(dim=1))


def texts(padding=0):
    """Of every length from none to eight, with tokens that repeat."""
    tokens = torch.randint(2, 12, (12, 8), generator=torch.Generator().manual_seed(0))
    tokens[torch.arange(8) >= torch.arange(12)[:, None]] = padding
    return Records(tokens, torch.arange(12) % 2)


def agrees(gradients, rows):
    generator = torch.Generator().manual_seed(1)
    shares = torch.randn(4, 12, generator=generator) * (
        torch.rand(4, 12, generator=generator) < 0.6
    )
    vectors, size = torch.randn(3, rows.shape[1], generator=generator), rows.norm(dim=1).max()
    assert gradients.complete
    assert_close(gradients.mix(shares) / size, shares @ rows / size)
    assert_close(gradients.norms() / size, rows.norm(dim=1) / size)
    assert_close(gradients.dot(vectors) / size, rows @ vectors.T / size)
    assert_close(gradients.gram() / size**2, rows @ rows.T / size**2)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("at_once", [4096, 40])
def test_they_are_those_of_opacus(at_once, monkeypatch):
    monkeypatch.setattr(grad_samplers, "_TOKENS_AT_ONCE", at_once)
    module, records = seeded(Reader, 0), texts()
    hooked = GradSampleModule(copy.deepcopy(module), loss_reduction="sum")
    records.losses(hooked(records.inputs)).sum().backward()
    hooked._module.words.weight.grad_sample[:, 0] = (
        0  # Opacus trains the padding, and torch does not
    )
    network = Network(adopt(module, records, Needs(2))[0], CPU)
    theirs = {name: weight.grad_sample for name, weight in hooked._module.named_parameters()}
    names = [name.partition(".body.")[2] for name, _ in network.module.named_parameters()]
    gradients = per_sample_gradients(network, records)
    agrees(gradients, torch.cat([theirs[name].flatten(1) for name in names], dim=1))
    assert {Lookup, Summed} < set(map(type, gradients.blocks))
    assert [layer.outputs for layer in network.dense_layers()] == [2]


@pytest.mark.parametrize(
    ("kind", "rank"),
    [("dan", None), ("gpt2", None), ("gpt2", 4), ("llama", None), ("llama", 4), ("bert", None)],
)
def test_the_attacker_and_dp_sgd_see_every_tensor(kind, rank, tiny, monkeypatch):
    monkeypatch.setattr(grad_samplers, "_TOKENS_AT_ONCE", 40)
    if kind == "dan":
        model, records = seeded(lambda: build_model("dan", (8,), 2, False, 20), 0), texts()
    else:
        model = seeded(lambda: pretrained(tiny(kind), 2, rank)[0], 0)
        records = texts(model[0].padding)
    network, generator = Network(model, CPU), torch.Generator().manual_seed(0)
    network.weights += 0.02 * torch.randn(network.weights.shape, generator=generator)  # B is not 0
    rows = torch.cat(looped(network, records, network.parameters), dim=1)
    assert_close(rows.sum(dim=0), network.gradient(network.loss(records)), rtol=0.01, atol=0.01)
    agrees(gradients := per_sample_gradients(network, records), rows)
    assert isinstance(gradients.blocks[0], Bag) == (kind == "dan")
    assert skipped_parameters(network, records, 500) == []

    clip = float(rows.norm(dim=1).median())
    monkeypatch.setattr(DpSgd, "noised", lambda self, means, *_: means)
    step, clipped = Step(12, 0.1, generator, {}), DpSgd(clip=clip).gradient_function(network)
    expected = (clip / rows.norm(dim=1)).clamp(max=1) @ rows / 12
    assert_close(clipped(records, step) / clip, expected / clip)
    assert not clipped(records.subset(np.arange(0)), step).any()


def test_what_does_not_fit_in_memory_is_named_and_reads_as_zero(monkeypatch):
    monkeypatch.setattr(grad_samplers, "_TOKENS_AT_ONCE", 40)
    monkeypatch.setattr(grad_samplers, "_MAX_SEQUENCE_VALUES", 12 * 400)
    network = Network(adopt(seeded(Reader, 0), texts(), Needs(2))[0], CPU)
    assert skipped_parameters(network, texts(), 12) == ["wide.weight"]
    total = network.unflatten(per_sample_gradients(network, texts()).mix(torch.ones(1, 12))[0])
    assert [tuple(x.shape) for x in total if not x.any()] == [(30, 30)]
