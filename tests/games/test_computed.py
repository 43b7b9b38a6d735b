"""The computed leak has its known value, and is all that lets a measurement pass the gate."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from fedlpl.commands.simulate import simulate as run_scenario
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.metrics.gate import gate
from fedlpl.training.virtual import VirtualClients

ROUNDS = 15


def only_probed(scenario):
    return replace(scenario, game=replace(scenario.game, secrets=()))


@pytest.fixture
def whole_run(scenario_of):
    def play(**settings):
        usual = {"sensitive": "sex", "probes": 40, "rounds": ROUNDS, "rows": 8000}
        return run_scenario(only_probed(scenario_of(**usual | settings))).runs[0]

    return play


@pytest.mark.parametrize(("defense", "senders"), [("ldp", 1), ("ldp+secagg", 4)])
def test_a_planted_difference_gives_the_separation_of_the_formula(
    whole_run, scenario_of, monkeypatch, defense, senders
):
    """Each probe's message is its share of the property times 0.1, on one coordinate."""
    scenario = scenario_of(sensitive="sex", probes=40, rounds=ROUNDS, rows=8000, clients=4)

    class Planted(VirtualClients):
        def answers(self, view, who, rng):
            for answers in super().answers(view, who, rng):
                answers.messages.zero_()
                for row, probe in enumerate(answers.who):
                    answers.messages[row, 0] = (
                        0.1 * scenario.game.holds[0, self._rows[probe]].mean()
                    )
                yield answers

    monkeypatch.setattr("fedlpl.games.computed.VirtualClients", Planted)
    (leak,) = whole_run(defense=defense, clients=4).whole_run
    noise = GaussianLdp().noise_multiplier * 0.1 * math.sqrt(senders)
    all_or_none = math.sqrt(ROUNDS) * 0.1 / noise
    assert leak.computed_auc == pytest.approx(norm.cdf(all_or_none / 2 / 2**0.5), abs=0.002)
    assert leak.computed_gain_bits == pytest.approx(np.log2(2 * norm.cdf(all_or_none / 2)), 0.01)


def test_it_agrees_with_the_attack_and_finds_nothing_in_a_noisy_copy_of_the_label(whole_run):
    settings = {"defense": "dp-sgd:noise=6", "sensitive": "sex,echo", "probes": 100}
    # From so few rounds, one seed's estimate of no leak is good to about 0.05.
    sexes, echoes = zip(*(whole_run(**settings, seed=n).whole_run for n in range(3)), strict=True)
    for sex in sexes:
        assert sex.computed_auc > 0.6
        assert sex.computed_auc == pytest.approx(sex.auc, abs=0.1)
    assert np.mean([echo.computed_auc for echo in echoes]) < 0.56


@pytest.mark.parametrize("defense", ["none", "dp-sgd:noise=0.5", "laplace", "topk+ldp"])
def test_nothing_is_computed_unless_gaussian_noise_dominates(whole_run, defense):
    (leak,) = whole_run(defense=defense, probes=10).whole_run
    assert (leak.computed_auc, leak.computed_gain_bits) == (None, None)


def test_a_low_measurement_passes_only_with_a_computed_leak_that_agrees(whole_run):
    run = whole_run(probes=10)
    low = {"gain_interval": (-0.1, 0.1), "excess_interval": (-0.06, 0.06), "even_odds": None}

    def held(auc, bits):
        fields = low | {"verdict": "not shown", "computed_auc": auc, "computed_gain_bits": bits}
        leaks = [run.whole_run[0].model_copy(update=fields)]
        found = gate([run.model_copy(update={"whole_run": leaks})], None, 0.2)
        return found.passed or found.reasons[0]

    assert held(0.53, 0.19) is True
    assert "acquits nothing" in held(None, None)
    assert "0.210 bits" in held(0.53, 0.21)
    assert "disagree" in held(0.57, 0.19)
