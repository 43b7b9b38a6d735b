"""A user's own property attacker: it finds a planted leak, none in noise, and leaves ours alone."""

import numpy as np
import pytest
import torch

import fedlpl
from fedlpl.commands.attack import open_trace
from fedlpl.commands.simulate import measure_system
from fedlpl.config.attack import AttackSettings
from fedlpl.metrics.gate import gate
from fedlpl.report import screen

ROWS = 6000
RNG = np.random.default_rng(0)
SHOWN, COIN = RNG.random((2, ROWS)) < 0.4
X = RNG.normal(size=(ROWS, 4)) * (1 + 9 * SHOWN[:, None] * np.array([0, 1, 1, 0]))
DATA = X, (X[:, 0] > 0).astype(int), {"shown": SHOWN, "coin": COIN}
QUICK = {"engine": "local", "defense": "none", "rounds": 12, "probes": 40, "sensitive": "shown"}
SOURCE = """
import fedlpl

class Columns(fedlpl.CustomPropertyAttack):
    def read(self, messages, label_counts, known):
        first = next(iter(known.parameters(messages).values()))
        lengths = first.norm(dim=1) + 1e-9
        return (lengths / lengths.sum(dim=1, keepdim=True)).log()
"""


class Blind(fedlpl.CustomPropertyAttack):
    def read(self, messages, label_counts, learned):
        return torch.rand(len(messages))


def run(**settings):
    return fedlpl.run(fedlpl.Study(data=DATA, **QUICK | settings))


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    (file := tmp_path_factory.mktemp("own") / "mine.py").write_text(SOURCE)
    return f"{file}:Columns"


@pytest.fixture(scope="module")
def traced(columns, tmp_path_factory):
    out = tmp_path_factory.mktemp("traced")
    return out, run(attacker=columns, sensitive="shown,coin", out=out, keep_trace=True)


@pytest.mark.slow
def test_it_finds_the_leak_and_none_in_a_coin_on_the_trials_of_ours(traced):
    (found,) = traced[1].runs
    for ours, own in zip(
        (*found.leakage, *found.whole_run),
        (*found.own_attack.leakage, *found.own_attack.whole_run),
        strict=True,
    ):
        assert (own.verdict == "leaks") == (own.attribute == "shown")
        assert own.by_trial.truth == ours.by_trial.truth
        assert own.by_trial.label_only_score == ours.by_trial.label_only_score
    assert "by Columns" in (traced[0] / "report.html").read_text()


@pytest.mark.slow
def test_a_trace_runs_it_only_when_it_is_named_again(traced, columns):
    folder, live = traced
    questions = open_trace(AttackSettings(folder=folder, data=DATA)).questions()
    assert not any(attack.beside_ours for _, attack in questions)
    assert (
        fedlpl.attack(folder, data=DATA, attacker=columns).runs[0].own_attack
        == live.runs[0].own_attack
    )


@pytest.mark.slow
def test_a_leak_that_only_it_finds_fails_the_gate_and_shows_first(traced):
    found = traced[1].runs[0]
    missed = found.model_copy(update={"leakage": [], "whole_run": []})
    proved = [x.model_copy(update={"gain_bound_bits": 0.1}) for x in found.whole_run]
    ours_pass = missed.model_copy(update={"whole_run": proved})
    assert not gate([ours_pass], None, 0.2).passed
    assert gate([ours_pass.model_copy(update={"own_attack": None})], None, 0.2).passed
    first = screen.of_simulation(traced[1].model_copy(update={"runs": [missed]}))
    assert ["A site's make-up", "✗ leaks to the server"] in first.grid.rows


@pytest.mark.slow
def test_one_that_is_blind_fails_its_control():
    own = run(attacker=Blind, probes=0).runs[0].own_attack
    assert own.leakage[0].verdict == "inconclusive"
    assert "planted" in own.leakage[0].inconclusive_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"share": "updates"},
        {"span": 4, "rounds": 24},
        {"game": "holders", "partition": "by:shown", "clients": 24},
        {"defense": "secagg", "clients": 2, "rounds": 30},
    ],
    ids=str,
)
def test_it_plays_the_other_games(columns, settings):
    assert run(attacker=columns, probes=0, **settings).runs[0].own_attack.leakage[0].auc > 0.65


@pytest.mark.slow
def test_it_plays_on_a_recorded_app(recorded_app, columns):
    found = measure_system(recorded_app(rounds=2, attacker=columns)).runs[0]
    assert found.own_attack.leakage[0].auc > 0.8


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda *given: 1 / 0, "Own.read raised ZeroDivisionError"),
        (lambda *given: torch.ones(1), r"returned \[1\] for"),
        (lambda _, messages, *rest: messages[:, 0] / 0, "NaN or infinity"),
    ],
)
def test_its_faults_are_named(read, words):
    own = type("Own", (fedlpl.CustomPropertyAttack,), {"read": read, "__module__": __name__})
    with pytest.raises(fedlpl.RunError, match=words):
        run(attacker=own(), probes=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attacker": Blind, "share": "activations"}, "needs --game"),
        ({"attacker": "stak"}, "did you mean 'stack'"),
        ({"attacker": fedlpl.CustomDefense}, "not a property attacker"),
    ],
)
def test_what_it_cannot_do_is_refused_first(settings, words):
    with pytest.raises(fedlpl.InputError, match=words):
        run(**settings)
