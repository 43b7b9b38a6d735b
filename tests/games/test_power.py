"""A test that had no power says so, and our attacker never loses to a plain rule."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.property.extractors import BuiltInExtractor
from fedlpl.metrics.gate import gate
from fedlpl.report.simulation import sentences
from fedlpl.results.simulation import Unscored

UPDATES = {"share": "updates", "local_steps": 25, "rounds": 4, "sensitive": "sex", "rows": 16_000}


def women_column(scenario, views):
    """[message, (women, men)]: the lengths of the first layer's two columns for sex."""
    (column,) = (x for x in scenario.data.encoding.columns if x.name == "sex")
    weight = next(scenario.model.parameters())
    first = np.vstack([view.messages[:, : weight.numel()].numpy() for view in views])
    return np.linalg.norm(first.reshape(-1, *weight.shape), axis=1)[:, column.features]


def test_updates_are_matched_by_default_and_the_zero_column_is_not_missed(
    scenario_of, federate, simulate
):
    job, _, views = federate(scenario := scenario_of(**UPDATES))
    truth = [job.schedule.draw(c, view.number).secrets[0] for view in views for c in view.clients]
    assert ((women_column(scenario, views)[:, 0] > 0) == truth).all()
    result = simulate(**UPDATES, max_gain=0.1)
    (leak,) = result.runs[0].leakage
    assert (leak.game, leak.verdict, leak.auc, leak.label_only_auc) == ("matched", "leaks", 1, 0.5)
    assert not result.gate.passed


def test_holders_is_no_worse_than_one_column_over_its_sibling(scenario_of, federate, simulate):
    ours, plain = [], []
    for seed in range(4):  # with 20 clients, one seed's AUC is good to about 0.05
        settings = {"game": "holders", "partition": "by:occupation", "clients": 20, "seed": seed}
        _, _, views = federate(scenario := scenario_of(**UPDATES | settings))
        women, men = women_column(scenario, views).reshape(len(views), 20, 2).mean(axis=0).T
        holds, usual = (
            scenario.game.holds[0],
            scenario.game.holds[0, scenario.data.split.training].mean(),
        )
        plain.append(
            roc_auc_score([holds[x].mean() > usual for x in scenario.data.partitions], women / men)
        )
        ours.append(simulate(**UPDATES | settings).runs[0].leakage[0].auc)
    assert np.mean(ours) + 0.01 >= np.mean(plain) > 0.85


def test_batch_norms_statistics_are_read(simulate):
    settings = {"model": "tabnet", "defense": "noise:scale=1000", "learning_rate": 1e-6}
    (run,) = simulate(sensitive="sex", rounds=2, clients=2, probes=20, rows=8000, **settings).runs
    assert run.whole_run[0].auc == 1
    assert "ridge on BatchNorm's statistics" in run.whole_run[0].learners


def test_matched_labels_do_not_depend_on_the_coin(scenario_of, federate):
    job, _, _ = federate(scenario := scenario_of(**UPDATES | {"rounds": 1, "local_steps": 2}))
    draws = [job.schedule.draw(0, number) for number in range(600)]
    secrets = np.array([draw.secrets[0] for draw in draws])
    rich, women = (
        np.array([x[d.rows].mean() for d in draws])
        for x in (scenario.data.labels.codes, scenario.game.holds[0])
    )
    assert rich[secrets].mean() == pytest.approx(rich[~secrets].mean(), abs=0.012)
    assert (set(women[secrets]), set(women[~secrets])) == ({0.5}, {0})


def test_where_the_labels_decide_it_is_inconclusive_and_the_gate_fails(simulate):
    result = simulate(**UPDATES | {"local_steps": 60}, game="planted", max_gain=0.1)
    (leak,) = result.runs[0].leakage
    assert (leak.verdict, result.gate.passed) == ("inconclusive", False)
    assert "--game matched" in leak.inconclusive_reason
    assert any("INCONCLUSIVE" in paragraph for paragraph in sentences(result))


def test_a_defense_that_works_passes_the_control_and_a_blind_attacker_fails_it(
    simulate, monkeypatch
):
    settings = {"sensitive": "sex", "rounds": 12, "defense": "ldp:epsilon=0.1", "rows": 8000}
    assert simulate(**settings).runs[0].leakage[0].verdict == "not shown"
    for name in ("summed", "averaged"):
        read = getattr(BuiltInExtractor, name)
        monkeypatch.setattr(BuiltInExtractor, name, lambda *given, read=read: 0 * read(*given))
    assert "planted input column" in simulate(**settings).runs[0].leakage[0].inconclusive_reason


@pytest.fixture(scope="module")
def run(simulate):
    return simulate(sensitive="sex", rounds=12, rows=8000, probes=30).runs[0]


def changed(run, **fields):
    return run.model_copy(update={"leakage": [run.leakage[0].model_copy(update=fields)]})


def test_a_proof_passes_whatever_the_interval_and_says_what_the_whole_run_leaks(run):
    doubtful = {"gain_interval": (0, 0.9), "verdict": "inconclusive", "inconclusive_reason": "why"}
    assert not gate([changed(run, **doubtful)], 0.95).passed
    assert not gate([changed(run, **doubtful, gain_bound_bits=0.11)], 0.1).passed
    passed = gate([changed(run, **doubtful, gain_bound_bits=0.1)], 0.1)
    assert (passed.passed, passed.max_run_gain_bits) == (True, None)
    assert "over the whole run under none the server learns sex=Female" in passed.reasons[0]


def test_the_limit_on_the_run_is_held_to_the_probes_alone(run):
    quiet = changed(run, gain_bound_bits=0.0)
    assert (gate([quiet], 0.1).passed, gate([quiet], 0.1, 0.5).passed) == (True, False)
    entry = Unscored(attribute="a", property="a", reason="", gain_bound_bits=0.2)
    unscored = run.model_copy(update={"whole_run": [], "whole_run_unscored": [entry]})
    assert [gate([unscored], None, limit).passed for limit in (0.1, 0.2)] == [False, True]


def test_a_pass_says_when_the_model_only_guesses(run):
    useless = changed(run, gain_bound_bits=0.0).model_copy(update={"metrics": {"accuracy": 0.5}})
    assert "no better than guessing" in gate([useless], 0.1).reasons[-1]


def test_a_small_table_does_not_talk_the_attacker_out_of_a_flawless_rule(simulate):
    settings = {"rows": 1000, "clients": 5, "local_steps": 12, "rounds": 12}
    assert simulate(**UPDATES | settings).runs[0].leakage[0].auc == 1
