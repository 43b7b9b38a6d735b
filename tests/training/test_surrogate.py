"""An app's imitated clients train as PyTorch's own loop would, alone or side by side."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedlpl.config.optimizers import Adam, Momentum, Optimizer
from fedlpl.models.network import Network, Records, flatten, seeded
from fedlpl.models.stack import stack_of
from fedlpl.training.surrogate import LocalTraining, SurrogateClient

MODEL = seeded(lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)), 100)
WEIGHTS = flatten(MODEL.parameters()).detach()
_DRAWS = torch.Generator().manual_seed(100)
RECORDS = Records(torch.randn(150, 5, generator=_DRAWS), torch.randint(3, (150,), generator=_DRAWS))
CLIENTS = [RECORDS.subset(rows) for rows in np.split(np.arange(150), [7, 72, 105])]


def surrogate(optimizer, **recipe):
    training = LocalTraining(lambda model, inputs: model(inputs), optimizer, 0.05, **recipe)
    return SurrogateClient(MODEL, training, [name for name, _ in MODEL.named_parameters()])


def stack(model=MODEL):
    return stack_of(Network(model, torch.device("cpu")), RECORDS)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [(Momentum(), torch.optim.SGD, {"momentum": 0.9}), (Adam(), torch.optim.Adam, {})],
)
def test_one_client_ends_where_pytorchs_optimizer_does(ours, theirs, settings):
    model = copy.deepcopy(MODEL)
    optimizer = theirs(model.parameters(), lr=0.05, **settings)
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(RECORDS.inputs), RECORDS.labels)
        (loss + 0.5 / 2 * (flatten(model.parameters()) - WEIGHTS).square().sum()).backward()
        optimizer.step()
    (update,) = surrogate(ours, epochs=3, batch_size=None, prox=0.5).updates(WEIGHTS, [RECORDS])
    assert_close(update, WEIGHTS - flatten(model.parameters()).detach())


@pytest.mark.parametrize(
    "plain",
    [
        surrogate(Optimizer(), epochs=2),
        surrogate(Momentum(), steps=5, prox=0.3),
        surrogate(Adam(), sampler=(1.0, 3.0, 0.5), batch_size=16),
        replace(surrogate(Optimizer(), batch_size=None), stretch=2.5, gain=3.0, noise=0.1),
    ],
)
def test_clients_side_by_side_send_what_each_sends_alone(plain):
    quick = plain.stacked(stack(), WEIGHTS, CLIENTS[:2])
    assert quick.side_by_side(WEIGHTS, RECORDS, [np.arange(9)], [0]) is not None
    assert_close(quick.updates(WEIGHTS, CLIENTS), plain.updates(WEIGHTS, CLIENTS))


def test_a_stack_that_trains_otherwise_is_not_taken():
    other = nn.Sequential(MODEL[0], nn.ReLU(), MODEL[2])
    assert surrogate(Optimizer()).stacked(stack(other), WEIGHTS, CLIENTS[:2]).stack is None
