"""The product's claims, end to end."""

import json
import random

import numpy as np
import pytest
import torch

import fedlpl


@pytest.fixture(scope="module")
def default(simulate):
    return {run.defense: run for run in simulate(defense=None, rounds=300).runs}


def test_undefended_gradients_leak(default):
    assert default["none"].accuracy >= 0.84
    for leak in default["none"].leakage:
        assert (leak.verdict, leak.model_input) == ("leaks", True)
        assert leak.auc >= 0.97
        assert leak.fundamental_bits + leak.gain_ceiling_bits == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("spec", ["dp-sgd", "ldp:epsilon=2"])
def test_private_training_beats_guessing(default, simulate, spec):
    """Noise moves one run's accuracy by more than the margin, so three seeds share it."""
    again = (simulate(defense=spec, rounds=300, sensitive="none", seed=x) for x in (1, 2))
    leads = [default[spec].lead(), *(result.runs[0].lead() for result in again)]
    assert min(leads) > 0.01
    assert np.mean(leads) >= 0.02


def test_privacy_spent_matches_the_known_values(default):
    deployed, staged = default["dp-sgd"].guarantees
    assert (deployed.epsilon, deployed.staged) == (pytest.approx(1.1, abs=0.03), False)
    assert (staged.epsilon, staged.staged) == (pytest.approx(4.2, abs=0.5), True)
    assert [g.epsilon for g in default["ldp:epsilon=2"].guarantees] == pytest.approx([2, 74], 0.01)


def test_no_attacker_is_below_its_baseline_or_above_a_bound(default):
    for run in default.values():
        assert run.majority_accuracy == pytest.approx(
            0.76, abs=0.01
        )  # Adult's share of low incomes
        assert [leak.attribute for leak in run.leakage] == ["sex", "race", "age", "education"]
        for leak in run.leakage:
            assert leak.auc >= leak.label_only_auc - 0.01
            assert leak.gain_interval[1] > 0
            theirs, ours = leak.attack_accuracy / leak.label_only_accuracy, run.accuracy / 0.76
            assert 2**leak.delta_adv_bits == pytest.approx(theirs / ours, rel=0.015)
    for leak in default["ldp:epsilon=2"].leakage:
        assert leak.gain_interval[0] <= leak.gain_bound_bits == pytest.approx(0.260643, abs=1e-6)
    assert all(leak.gain_bound_bits is None for leak in default["dp-sgd"].leakage)


def test_the_attacker_sees_through_dp_sgd(default):
    assert any(leak.verdict == "leaks" for leak in default["dp-sgd"].leakage)


def test_a_property_without_records_is_a_message_beside_the_scores(simulate):
    (run,) = simulate(partition="by:sex", sensitive="sex,race", rounds=10).runs
    assert [leak.attribute for leak in run.leakage] == ["race"]
    assert "no client has the 16 records" in run.unscored[0].reason


def test_too_few_trials_are_a_message(simulate):
    (run,) = simulate(sensitive="sex", clients=2, rounds=2).runs
    assert run.leakage == []
    assert "raise --rounds" in run.unscored[0].reason


def test_a_run_leaves_the_callers_random_state_alone():
    def state():
        numpy = np.random.get_state()[1].tobytes()  # noqa: NPY002
        return random.getstate(), numpy, torch.get_rng_state().tolist()

    before = state()
    result = fedlpl.run(fedlpl.Study(engine="local", rounds=2, sensitive="none"))
    assert state() == before
    assert [run.leakage for run in result.runs] == [[], [], []]


@pytest.mark.gpu
def test_the_main_job_on_a_gpu(simulate):
    runs = simulate(device="cuda", engine="ray", defense=None, sensitive="sex").runs
    assert runs[0].leakage[0].verdict == "leaks"


def test_a_defense_that_diverges_leaves_the_others_saved(fedlpl_command, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import fedlpl\n"
        "class Loud(fedlpl.CustomDefense):\n"
        "    def protect(self, messages, generator):\n"
        "        return 1e9 * messages\n"
    )
    defenses = "--defense none --defense loud.py:Loud --defense topk"
    words = f"simulate {defenses} --rounds 5 --probes 0 --max-gain 1 --engine local --out kept"
    done = fedlpl_command(*words.split())
    result = json.loads((tmp_path / "kept/result.json").read_text())
    assert done.exit_code == 1
    assert "loud.py:Loud FAILED" in done.stdout
    assert [run["defense"] for run in result["runs"]] == ["none", "topk"]
    assert [each["defense"] for each in result["failures"]] == ["loud.py:Loud"]
    assert not result["gate"]["passed"]
