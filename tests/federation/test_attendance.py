"""Sampling and drop-outs, from the draw to the guarantees."""

import numpy as np
import pytest
import torch

from fedlpl import InputError
from fedlpl.defenses.accounting import epsilon_spent
from fedlpl.federation.schedule import ClientSampler


def test_every_client_is_as_likely_and_the_attacker_is_always_there():
    turns = ClientSampler(0, clients=11, sampled=5, drop_out=0.25, attacker=3).turns(2000)
    assert turns[3] == 2000
    assert np.delete(turns, 3) / 2000 == pytest.approx(0.4 * 0.75, abs=0.035)


def test_the_server_averages_those_who_came_and_waits_out_an_empty_round(scenario_of, federate):
    settings = {"clients_per_round": 3, "drop_out": 0.6, "learning_rate": 0.1}
    scenario = scenario_of(rows=2000, sensitive="none", **settings)
    views, attendance = federate(scenario)[2], ClientSampler(0, 10, 3, 0.6)
    expected = {number: attendance.of(number) for number in range(1, 31) if attendance.of(number)}
    assert {view.number: list(view.clients) for view in views} == expected
    assert len(views) < 30
    for view, following in zip(views, views[1:], strict=False):  # noqa: RUF007
        torch.testing.assert_close(following.weights, view.weights - 0.1 * view.messages.mean(0))


def test_central_noise_on_the_sum_does_not_shrink_with_those_who_came(scenario_of, federate):
    settings = {"defense": "central-dp:epsilon=1", "drop_out": 0.6, "learning_rate": 1e-3}
    scenario = scenario_of(rows=2000, sensitive="none", rounds=6, **settings)
    noise = scenario.defenses["central-dp:epsilon=1"].at_server.server_noise(scenario.plan)
    for view in federate(scenario)[2]:
        total = (view.weights - view.next_weights) * len(view.clients) / 1e-3
        assert float(total.std()) == pytest.approx(noise.multiplier * noise.clip, rel=0.03)


def test_guarantees_count_the_busiest_clients_rounds_and_a_leak_is_still_found(simulate):
    result = simulate(
        rows=6000, sensitive="race", defense="none", clients_per_round=5, drop_out=0.2
    )
    turns = ClientSampler(0, 10, 5, 0.2).turns(30)
    assert result.participation.model_dump() == {
        "asked": 150,
        "dropped_out": 150 - turns.sum(),
        "most_rounds": turns.max(),
    }
    assert "5 of 10 clients are asked" in result.threat_model[0]
    (found,) = result.runs[0].leakage
    assert (found.trials, found.verdict) == (turns.sum(), "leaks")
    private = simulate(sensitive="none", defense="dp-sgd", clients_per_round=5, drop_out=0.2)
    rate = 32 / min(private.data.client_rows)
    (spent,) = private.runs[0].guarantees
    assert spent.epsilon == epsilon_spent(((1.0, rate, turns.max()),), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"clients_per_round": 11}, {"drop_out": 0.1, "span": 2}, {"drop_out": 0.1, "window": "2-9"}],
)
def test_what_cannot_be_sampled_is_refused(scenario_of, settings):
    with pytest.raises(InputError, match="--clients-per-round"):
        scenario_of(rows=2000, **settings)
