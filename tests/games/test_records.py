"""The record game, with its controls."""

import dataclasses

import numpy as np
import pytest
import torch

from fedlpl import InputError
from fedlpl.attacks.attribute import (
    Clause,
    Examples,
    Whitening,
    best_rule,
    evidence,
    log_frequencies,
)
from fedlpl.commands import simulate as pipeline
from fedlpl.data.properties import parse_property

SMALL = {"rows": 8000, "clients": 4, "witness": "skip"}


@pytest.mark.parametrize(
    "settings",
    [
        {"share": "activations"},
        {"share": "activations", "attacker": "forest"},
        {"share": "activations", "setting": "split", "layer": "fc1", "rounds": 60},
        {"share": "activations", "model": "tabnet", "layer": "step1", "rounds": 5},
        {"game": "record", "rounds": 5},
    ],
    ids=str,
)
def test_withheld_secrets_leak_and_noise_does_not(simulate, settings):
    secrets = "sex,education,noise,echo"
    (run,) = simulate(sensitive=secrets, drop=["sex", "education"], **SMALL, **settings).runs
    assert [leak.verdict for leak in run.leakage] == ["leaks", "leaks", "not shown", "not shown"]
    assert [(leak.values, leak.model_input) for leak in run.leakage[:2]] == [
        (2, False),
        (16, False),
    ]
    assert run.leakage[0].fundamental_bits == 0  # income never changes the best guess of sex
    assert run.leakage[3].fundamental_bits > 0.1


@pytest.mark.parametrize(("signal", "least", "most"), [(0.4, 0.8, 1), (0, 0, 0.15)])
def test_few_wide_rows_are_still_read(signal, least, most):
    rng = np.random.default_rng(0)
    secrets, labels = np.arange(600) % 10, np.zeros(150, int)
    rows = signal * rng.normal(size=(10, 150))[secrets] + rng.normal(size=(600, 150))
    own, victims = rows[:150], rows[150:]
    white = Whitening([own], 0)
    examples = Examples.of(
        white([own]), labels, np.arange(150), white([victims]), 0 * secrets[150:], 1, rng
    )
    added, _ = evidence(
        dataclasses.replace(examples, spreads=white.spreads), secrets[:150], np.log([[0.1] * 10]), 0
    )
    assert least <= (added.argmax(axis=1) == secrets[150:]).mean() <= most


@pytest.mark.parametrize("seed", range(3))
def test_noise_adds_nothing_where_labels_are_many(seed):
    rng = np.random.default_rng(seed)
    rates = 0.5 + rng.uniform(-0.2, 0.2, 20)
    labels = rng.integers(20, size=2300)
    secrets, noise = (rng.random(2300) < rates[labels]).astype(int), rng.normal(size=(2300, 16))
    own, victims = slice(300), slice(300, None)
    examples = Examples.of(
        noise[own], labels[own], np.arange(300), noise[victims], labels[victims], 20, rng
    )
    granted = log_frequencies(labels[victims], secrets[victims], 20, 2)
    assert evidence(examples, secrets[own], granted, seed)[1] == []


def test_misleading_learners_are_dropped_but_leave_their_doubt(simulate, monkeypatch):
    def misleading(examples, secrets, granted, seed, effort):
        shape = len(examples.victim_labels), granted.shape[1]
        return np.random.default_rng(0).normal(0, 3, shape), ["noise"]

    monkeypatch.setattr("fedlpl.attacks.attribute.evidence", misleading)
    (leak,) = simulate(share="activations", sensitive="sex", rounds=2, **SMALL).runs[0].leakage
    assert (leak.auc, leak.gain_bits, leak.learners) == (leak.label_only_auc, 0, [])
    assert leak.gain_interval[0] < -0.1 < 0 < leak.gain_interval[1]


def test_local_dp_caps_gain_and_utility_and_dp_sgd_claims_nothing(simulate):
    defenses = ["ldp:epsilon=2", "privunit:epsilon=2", "dp-sgd", "none"]
    runs = simulate(share="activations", sensitive="sex,race", defense=defenses, **SMALL).runs
    for run in runs[:2]:
        assert [(g.unit, g.epsilon) for g in run.guarantees] == [("record", pytest.approx(2))] * 2
        assert run.unprotected == ["labels", "encoder weights and gradients"]
        assert run.utility_bits <= run.utility_bound_bits
        assert [leak.gain_interval[0] <= leak.gain_bound_bits for leak in run.leakage] == [True] * 2
        assert run.model_sha256 == runs[3].model_sha256  # training itself is not defended
    assert runs[0].utility_bound_bits == pytest.approx(0.260643)
    assert runs[0].leakage[1].gain_bound_bits > runs[0].leakage[0].gain_bound_bits
    assert ("activations" in runs[2].unprotected, runs[2].utility_bound_bits) == (True, None)
    assert (runs[2].leakage[0].verdict, runs[2].leakage[0].gain_bound_bits) == ("leaks", None)


def test_split_learning_claims_nothing_since_its_gradients_are_unprotected(simulate):
    settings = {"rows": 2000, "clients": 4, "rounds": 7, "sensitive": "sex", "witness": "skip"}
    (run,) = simulate(share="activations", setting="split", defense="laplace", **settings).runs
    assert (run.guarantees, run.membership_bound, run.leakage[0].gain_bound_bits) == (
        [],
        None,
        None,
    )
    assert "encoder weights and gradients" in run.unprotected


def test_dp_sgd_is_refused_where_it_would_cover_nothing(scenario_of):
    with pytest.raises(InputError, match="does not cover"):
        scenario_of(share="activations", setting="split", defense="dp-sgd")


def test_the_witness_is_readable_and_confirmed(simulate, adult):
    (run,) = simulate(share="activations", sensitive="sex", **SMALL | {"witness": "search"}).runs
    witness = run.witness
    assert witness.confirmed
    assert 0 < witness.delta_adv_interval[0] < witness.leakage.delta_adv_bits
    assert 0.2 < parse_property(witness.leakage.property, adult).holds.mean() < 0.8


def test_no_witness_is_found_in_noise(scenario_of):
    scenario = scenario_of(share="activations", sensitive="sex", **SMALL | {"witness": "search"})
    noise = torch.randn(
        scenario.data.records.inputs.shape, generator=torch.Generator().manual_seed(0)
    )
    records = dataclasses.replace(scenario.data.records, inputs=noise)
    (run,) = pipeline.simulate(scenario.with_data(records=records)).runs
    assert not run.witness.confirmed


def test_the_search_joins_two_conditions_when_neither_leaks_alone():
    rng = np.random.default_rng(0)
    holds = rng.random((4, 4000)) < 0.7
    features = (holds[1] & holds[3])[:, None] - 0.5 + rng.normal(0, 0.05, (4000, 2))
    labels = np.zeros(4000, int)
    examples = Examples.of(features, labels, np.arange(4000), features, labels, 1, rng)
    conditions = [Clause(name, f"{name}=yes", row) for name, row in zip("abcd", holds, strict=True)]
    assert set(best_rule(examples, conditions).split(" & ")) == {"b=yes", "d=yes"}
