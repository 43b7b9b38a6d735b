"""Probes that answer a stretch of rounds at once must find what they would in every round."""

from dataclasses import replace

import numpy as np
import pytest

from fedlpl.commands.simulate import simulate
from fedlpl.sources.live import Simulation

LONG = {"rows": 12_000, "sensitive": "sex", "rounds": 150, "probes": 100, "clients": 2}


def plan_of(scenario, ranks_clients=False, **known):
    (defense,) = scenario.defenses
    return Simulation(scenario).source(defense).knowing(**known).shadow_plan(100, ranks_clients)


@pytest.mark.parametrize("defense", ["ldp", "privunit", "dp-sgd"])
def test_every_rounds_noise_counts_once(scenario_of, defense):
    plan = plan_of(scenario_of(**LONG, defense=defense))
    assert len(plan.rounds) < 60
    assert sum(map(plan.draws, plan.rounds)) == sum(map(plan.stands_for, range(1, 151))) == 150
    assert all(plan.draws(number) == 1 for number in plan.detailed)  # whole messages have one draw
    assert list(plan.real_rounds) == list(plan.covered) == list(range(1, 151))


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({"defense": "secagg"}, {}),
        ({"defense": "ldp+topk"}, {}),
        ({"defense": "dp-sgd", "share": "updates", "local_steps": 2}, {}),
        ({"defense": "maxent:hide=sex"}, {}),
        ({"defense": "ceb"}, {}),
        ({"defense": "ldp", "share": "activations", "setting": "split"}, {}),
        ({"defense": "ldp", "clients": 100, "clients_per_round": 10}, {}),
        ({"defense": "ldp"}, {"ranks_clients": True}),
        ({"defense": "ldp"}, {"skips": False}),
    ],
)
def test_no_round_stands_for_others_where_they_could_show_more(scenario_of, settings, asked):
    plan = plan_of(scenario_of(**LONG | settings), **asked)
    assert {plan.draws(number) for number in plan.rounds} == {1}
    assert list(plan.covered) == list(plan.rounds)


@pytest.mark.slow
def test_they_reach_the_computed_leak_and_find_nothing_in_a_coin(scenario_of):
    """With one round's noise for each stretch, they would reach little over half of its excess."""
    found = []
    for seed in range(3):
        settings = LONG | {"sensitive": "sex,noise", "model": "linear", "probes": 200}
        scenario = scenario_of(**settings, defense="ldp:epsilon=2", seed=seed)
        found.append(simulate(replace(scenario, game=replace(scenario.game, secrets=()))).runs[0])
    sexes, coins = zip(*(run.whole_run for run in found), strict=True)
    measured, computed = np.mean([(leak.auc, leak.computed_auc) for leak in sexes], axis=0)
    assert computed > 0.7
    assert measured == pytest.approx(computed, abs=0.05)
    assert np.mean([leak.auc for leak in coins]) < 0.55
    assert {leak.verdict for leak in coins} == {"not shown"}
    assert all(leak.rounds_answered < 50 for leak in sexes)
