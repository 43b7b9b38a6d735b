"""The whole-run game finds a lasting secret, finds nothing in noise, and keeps to its proofs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedlpl import Study
from fedlpl.attacks.property.inference import PropertyInference
from fedlpl.commands.simulate import simulate as run_scenario
from fedlpl.games.probes import staged
from fedlpl.preparation.prepare import prepare
from fedlpl.sources.live import Simulation

SUMS = {"defense": "secagg", "clients": 4}
WAYS = {
    "gradients": {},
    "dp-sgd": {"defense": "dp-sgd"},
    "adam": {"share": "updates", "local_steps": 3, "optimizer": "adamw", "rounds": 4},
    "sums": SUMS,
    "weighted sums": SUMS | {"weighting": "size", "partition": "dirichlet:3"},
    "participant": {"observer": "participant", "clients": 3, "strategy": "fedadam"},
    "sampled": {"clients": 200, "clients_per_round": 50, "batch_size": 16, "rounds": 16},
    "split": {"share": "activations", "setting": "split", "defense": "ldp", "rounds": 4},
    "local head": {"keep_local": "output"},
    "regression": {
        "task": "hours-per-week",
        "objective": "regression",
        "sensitive": "sex,noise",
        "seed": 1,
    },
}


def only_probed(scenario):
    return replace(scenario, game=replace(scenario.game, secrets=()))


@pytest.fixture
def whole_run(scenario_of):
    """Plays it alone, with nothing staged."""

    def play(**settings):
        usual = {"sensitive": "sex,echo", "probes": 40, "rounds": 8, "rows": 16_000}
        return run_scenario(only_probed(scenario_of(**usual | settings))).runs[0]

    return play


@pytest.mark.parametrize("way", WAYS)
def test_it_finds_sex_and_not_a_noisy_copy_of_the_label(whole_run, way):
    sex, echo = whole_run(**WAYS[way]).whole_run
    assert (sex.verdict, echo.verdict) == ("leaks", "not shown")
    assert sex.auc > 0.9
    assert sex.label_only_auc == 0.5
    assert sex.by_round[-1].auc == sex.auc


def probes_of(scenario):
    source = Simulation(scenario).source("none")
    plan, secrets = source.shadow_plan(100, False), enumerate(scenario.probes.secrets)
    return plan, [staged(source, plan, about, index, 100) for index, about in secrets]


def test_probes_have_the_same_labels_share_no_records_and_hold_half_or_none(scenario_of):
    scenario = scenario_of(sensitive="sex,race", probes=100)
    for probes in probes_of(scenario)[1]:
        assert len({tuple(np.bincount(scenario.data.labels.codes[x])) for x in probes.rows}) == 1
        every = np.concatenate(probes.rows)
        assert len(np.unique(every)) > 0.95 * len(every)
        assert np.isin(every, scenario.data.split.training).all()
        shares = np.array([probes.about.holds[rows].mean() for rows in probes.rows])
        assert probes.secrets.sum() == 50
        assert not shares[~probes.secrets].any()
        assert shares[probes.secrets] == pytest.approx(0.5, abs=0.08)


def test_another_secret_takes_no_record_and_no_round_from_a_secrets_probes(scenario_of):
    costly = {"share": "updates", "local_steps": 20, "rounds": 300, "probes": 100}
    (alone, (sex,)), (beside, (same, *_)) = (
        probes_of(scenario_of(sensitive=secrets, **costly))
        for secrets in ("sex", "sex,race,age>=45,relationship=Wife")
    )
    assert np.array_equal(sex.rows, same.rows)
    assert alone.rounds == beside.rounds
    assert len(alone.rounds) < 300


def test_probes_leave_the_training_as_it_was(simulate):
    plain, probed = (simulate(sensitive="sex", rounds=3, rows=4000, probes=n) for n in (0, 10))
    assert plain.runs[0].model_sha256 == probed.runs[0].model_sha256
    assert plain.runs[0].leakage[0].auc == probed.runs[0].leakage[0].auc


def test_it_estimates_real_clients_shares_better_than_their_labels_do(whole_run):
    (sex,) = whole_run(sensitive="sex", partition="by:occupation", clients=8, rounds=20).whole_run
    assert len(sex.shares) == 8
    assert sex.share_error < sex.label_only_share_error / 2


@pytest.mark.parametrize(("rounds", "bits"), [(10, 0.6528), (30, 0.8722)])
def test_the_bound_adds_up_over_the_rounds(whole_run, rounds, bits):
    (sex,) = whole_run(sensitive="sex", defense="ldp:epsilon=2", rounds=rounds, probes=10).whole_run
    assert sex.gain_bound_bits == pytest.approx(bits, abs=1e-4)


@pytest.mark.parametrize("through_a_lens", [False, True])
def test_probes_in_one_real_sum_differ_by_all_of_its_noise(whole_run, monkeypatch, through_a_lens):
    """They meet the same noise of the other clients, which would cancel and beat the proof."""
    sums, observe = [], PropertyInference.observe

    def listening(self, family, answers, **others):
        lengths = answers.lens.directions.norm(dim=1) if answers.lens else 1
        sums.extend(answers.messages / lengths if family == 0 else ())
        observe(self, family, answers, **others)

    monkeypatch.setattr(PropertyInference, "observe", listening)
    if not through_a_lens:
        monkeypatch.setattr(PropertyInference, "lens", lambda self, family: None)
    run = whole_run(sensitive="sex", clients=30, defense="distributed-dp:epsilon=2", rounds=1)
    spread = torch.stack(sums[:40]).var(dim=0).mean().sqrt()
    assert spread == pytest.approx(2 * 0.1 / 0.5016, rel=0.3 if through_a_lens else 0.02)
    assert run.whole_run[0].gain_interval[0] <= run.whole_run[0].gain_bound_bits


def test_dp_sgd_bounds_no_property_of_a_client(whole_run):
    run = whole_run(sensitive="sex", defense="dp-sgd", rounds=2, probes=10)
    assert run.whole_run[0].gain_bound_bits is None
    assert 0.01 < run.membership_bound < 0.1


def test_clients_too_small_to_stage_still_get_a_verdict(simulate):
    settings = {"clients": 1000, "clients_per_round": 250, "rounds": 8, "probes": 40}
    result = simulate(sensitive="sex", **settings)
    (run,) = result.runs
    assert (run.leakage, [x.attribute for x in run.unscored]) == ([], ["sex"])
    assert run.whole_run[0].verdict == "leaks"
    assert any("will not be scored" in notice for notice in result.data.notices)


def test_a_regression_on_who_took_part_undoes_secure_aggregation(adult):
    """A coin is planted in the inputs, and each client has only heads or only tails."""
    settings = {"game": "holders", "partition": "by:noise", "clients": 24, "clients_per_round": 6}
    study = Study(
        **settings,
        sensitive="noise,echo",
        drop="echo",
        defense="secagg",
        rounds=24,
        batch_size=256,
        probes=0,
        engine="local",
    )
    planted, echo = run_scenario(prepare(study, dataset=adult)).runs[0].leakage
    assert (planted.observer, planted.learners) == ("aggregate", ["regression on who took part"])
    # The labels give so much of the echo away that 24 clients could not show any more.
    assert (planted.verdict, echo.verdict) == ("leaks", "inconclusive")
    assert echo.auc < 0.6 < echo.label_only_auc
    assert planted.auc > 0.95
