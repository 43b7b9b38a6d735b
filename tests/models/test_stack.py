"""Stacked clients against the plain path, which for DP-SGD is Opacus."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedlpl.defenses.chain import Chain
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.registry import parse_defense
from fedlpl.defenses.turn import Step
from fedlpl.models.catalog import build_model
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.stack import stack_of
from fedlpl.sharing.ways import Updates
from fedlpl.training.step import Protocol, Trainer

CPU = torch.device("cpu")
RECORDS = Records(
    3 * torch.randn(60, 7, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 3
)
# Poisson batches differ in size, and may be empty.
SIZES = [5, 0, 9, 1]


def sent(defense, local_steps, stacking):
    model = seeded(lambda: build_model("mlp", (7,), 3, per_record=True), 0)
    trainer = Trainer(Protocol(model, defense, Updates(), 0.3), CPU, stacking)
    assert (trainer.stack(RECORDS) is not None) == stacking
    rng = np.random.default_rng(0)
    batches = [[rng.choice(60, size) for _ in range(local_steps)] for size in SIZES]
    steps = [Step(4 + c, 0.1, torch.Generator().manual_seed(c), {}) for c in range(len(SIZES))]
    messages = trainer.messages(trainer.network.weights.clone(), RECORDS, batches, steps)
    return messages, [{name: x.tolist() for name, x in step.state.items()} for step in steps]


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize(
    "defense",
    [
        *map(parse_defense, ["none", "ldp:epsilon=900"]),
        *(Chain((DpSgd(clip=x).model_copy(update={"noise": 0.0}),)) for x in (0.1, 5.0, 1e3)),
    ],
    ids=repr,
)
def test_a_stack_sends_what_single_clients_do(defense, local_steps):
    (stacked, states), (plain, plain_states) = (
        sent(defense, local_steps, s) for s in (True, False)
    )
    assert_close(stacked, plain, atol=1e-5 * float(plain.abs().max()), rtol=1e-4)
    assert states == plain_states


def test_each_stacked_client_gets_noise_of_its_own_at_the_stated_size():
    messages, _ = sent(parse_defense("dp-sgd:noise=200,clip=0.01"), 1, stacking=True)
    assert_close(messages.std(dim=1), 2 / torch.arange(4.0, 8), rtol=0.03, atol=0)
    assert (messages.corrcoef() - torch.eye(4)).abs().max() < 0.04


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self._forward = nn.Linear(7, 7), nn.Linear(7, 7, False), forward

    def forward(self, x):
        return self._forward(self, x)


@pytest.mark.parametrize(
    ("forward", "stacks"),
    [
        (lambda m, x: x + m.second(m.first(x).relu_()), True),
        (lambda m, x: m.second(m.first(m.first(x).tanh())), False),
        (lambda m, x: m.second(m.first(x) - x.mean(dim=0)), False),
        (lambda m, x: m.second(m.first(x)) @ m.first.weight, False),
        (lambda m, x: m.second(m.first(x[:, None].expand(-1, 2, -1))).sum(dim=1), False),
    ],
    ids=["residual", "used twice", "mixes records", "bare weight", "sequences"],
)
def test_a_model_is_stacked_only_if_that_gives_its_own_gradients(forward, stacks, recwarn):
    network = Network(seeded(lambda: nn.Sequential(Own(forward), nn.Linear(7, 3)), 0), CPU)
    before = network.weights.clone()
    assert (stack_of(network, RECORDS) is not None) == stacks
    assert torch.equal(network.weights, before)
    assert [str(each.message) for each in recwarn] == []
