"""How a shadow's or a probe's message goes into a sum."""

import numpy as np
import pytest
import torch

from fedlpl.sharing.view import RoundView
from fedlpl.training.observers import Observer
from fedlpl.training.virtual import Answers

PROBES = Answers(np.arange(2), torch.tensor([[1000.0], [2000.0]]), np.zeros((2, 2)), None)


def view_of(messages, shares=None):
    return RoundView(1, torch.zeros(1), (3, 5, 8), messages, torch.zeros(1), shares=shares)


@pytest.mark.parametrize(
    ("observer", "shares", "sums"),
    [
        (Observer(), None, [1000, 2000]),
        (Observer("aggregate"), None, [1101, 2011]),
        (Observer("participant", own_client=3), None, [1100, 2010]),
        (Observer("aggregate"), torch.tensor([1.0, 2.0, 3.0]), [2301, 6021]),
    ],
)
def test_each_takes_its_clients_place(observer, shares, sums):
    view = view_of(0.5 * torch.tensor([[1.0], [10.0], [100.0]]), shares)
    seen = observer.in_sum(PROBES, view, np.random.default_rng(0), np.array([5, 8]), scale=0.5)
    assert seen.messages[:, 0].tolist() == sums


def test_where_only_the_sum_is_known_each_replaces_an_average_client():
    view = view_of(torch.tensor([[111.0]]))
    seen = Observer("aggregate").in_sum(PROBES, view, np.random.default_rng(0))
    assert seen.messages[:, 0].tolist() == pytest.approx([1074, 2074])
