"""What the guarantees add up to, and what they assume."""

import numpy as np
import pytest
import torch

from fedlpl.defenses.base import clipped
from fedlpl.defenses.dp_sgd import epsilon_spent
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.sharing.ways import Updates

UNIT_GAUSSIAN = 4.377178  # epsilon at a delta of 1e-5, where the noise equals the sensitivity


def plan(rounds=1, steps=1):
    return Plan(Updates(), 2, rounds, steps, batch_size=10, min_rows=1000, message_size=50)


def test_sixteen_steps_at_four_times_the_noise_spend_as_one_does():
    assert epsilon_spent(((4.0, 1.0, 16),), 1e-5) == pytest.approx(UNIT_GAUSSIAN)


def test_gaussian_messages_compose_by_the_square_root():
    # Noise of four times the sensitivity has this epsilon.
    _, run = parse_defense("ldp:epsilon=0.926342").privacy(plan(rounds=16), []).guarantees
    assert (run.scope, run.epsilon) == ("run", pytest.approx(UNIT_GAUSSIAN, rel=1e-4))


def test_dp_sgd_speaks_for_the_client_that_took_the_most_steps():
    states = [{"accountant": torch.tensor([[1.0, 0.01, steps]])} for steps in (10, 1000)]
    planned, as_run = parse_defense("dp-sgd").privacy(plan(rounds=100), states).guarantees
    assert (planned.epsilon, as_run.epsilon) == pytest.approx((0.728, 1.838), abs=0.011)


def test_dp_sgd_gets_the_poisson_batches_that_its_accountant_assumes(scenario_of):
    scenario = scenario_of(rows=2000, clients=2, sensitive="none", defense="dp-sgd")
    schedule = scenario.federation("dp-sgd").schedule
    sizes = [len(schedule.draw(0, number).rows) for number in range(2000)]
    rate = 32 / len(scenario.data.partitions[0])
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((32, 32 * (1 - rate)), rel=0.1)


def test_the_noise_of_local_steps_adds_up_in_variance():
    assert parse_defense("dp-sgd:noise=2,clip=5").message_noise(plan(steps=9)) == 3


def test_clipping_shortens_long_rows_and_leaves_short_ones():
    rows = torch.tensor([[6.0, -8], [0.75, 1], [0, 0]])
    assert clipped(rows, 5).tolist() == [[3, -4], [0.75, 1], [0, 0]]
    assert clipped(rows, 7, order=1).tolist() == [[3, -4], [0.75, 1], [0, 0]]
