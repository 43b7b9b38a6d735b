"""`fedlpl assess FOLDER --defense SPEC`: what an app claims, against its recording."""

from dataclasses import replace

import pytest
from scipy.stats import norm

import fedlpl
from fedlpl.commands.attack import open_trace
from fedlpl.config.study import AssessApp
from fedlpl.errors import InputError, RefutedError
from fedlpl.report import delivery
from fedlpl.theory.gaussian import separation_for
from fedlpl_record import exchanges

KINDS = ("shared-dp-sgd", "dp-sgd", "dp-sgd, five steps", "ldp", "distributed-dp")


@pytest.fixture
def recorded(claims, tmp_path):
    """Records one of the made-up apps with some changes, and returns its settings."""

    def record(kind, truth=True, **changes):
        (app := replace(claims.APPS[kind], **changes)).record(tmp_path / "trace", seed=100)
        return app.settings(truth) | {"folder": tmp_path / "trace"}

    return record


def opened(settings, **changes):
    return open_trace(AssessApp(**settings | changes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("truth", [True, False])
def test_an_honest_app_agrees(recorded, kind, truth):
    claim = opened(recorded(kind, truth, rounds=6 if "steps" in kind else 12)).claim
    assert (claim.verdict, claim.reasons) == ("agrees", [])
    assert claim.noise == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("kind", "fault", "reason"),
    [
        ("shared-dp-sgd", "tenth", "% of the declared noise in the messages"),
        ("shared-dp-sgd", "filter", "of the declared noise in"),
        ("shared-dp-sgd", "bare tensor", "the tensor 2.bias"),
        ("shared-dp-sgd", "bare round", "the sum in round 11"),
        ("shared-dp-sgd", "same seed", "have the same noise"),
        ("dp-sgd", "filter", "are exactly zero"),
        ("dp-sgd", "bare row", "some directions of the tensor 0.weight"),
        ("dp-sgd, five steps", "tenth", "of the declared noise in"),
        ("ldp", "same seed", "have the same noise"),
        ("distributed-dp", "half", "% of the declared noise in the messages"),
    ],
)
def test_a_broken_app_is_contradicted_and_nothing_is_bounded(recorded, kind, fault, reason):
    app = opened(recorded(kind, fault=fault))
    assert app.claim.verdict == "contradicted"
    assert reason in app.claim.reasons[0]
    assert (app.bounds().membership(), app.bounds().of_site()) == (None, None)


def test_the_account_is_that_of_the_recorded_rounds(recorded):
    """With full batches, T rounds at a multiplier z are Gaussian DP at 2 sqrt(T) / z."""
    bounds = opened(recorded("shared-dp-sgd", batch=500, rounds=9)).bounds()
    assert bounds.membership() == pytest.approx(norm.cdf(norm.ppf(0.01) + 2 * 3 / 20))
    assert bounds.of_site() is None


def test_noise_on_each_message_adds_up_over_the_rounds(recorded):
    bounds = opened(recorded("ldp", rounds=9)).bounds()
    whole = 3 * separation_for(2, 1e-5)
    assert bounds.membership() == pytest.approx(norm.cdf(norm.ppf(0.01) + whole))
    assert bounds.of_site() > 0.5


def test_a_rate_that_is_not_told_is_read_from_the_gradients(recorded):
    settings = recorded("shared-dp-sgd", batch=500, records=450, rate=0.03)
    claim = opened(settings, learning_rate=None).claim
    assert (claim.verdict, claim.noise) == ("agrees", pytest.approx(1, abs=0.08))


def test_a_larger_rate_cannot_pass_for_more_noise(recorded):
    settings = recorded("shared-dp-sgd", fault="tenth", rate=0.3)
    assert opened(settings, learning_rate=0.03).claim.verdict != "agrees"


@pytest.mark.parametrize("fault", ["", "tenth"])
def test_noise_that_the_batches_drown_is_never_bounded(recorded, fault):
    app = opened(recorded("dp-sgd", claim="dp-sgd:noise=0.1", noise=0.1, fault=fault))
    assert app.claim.verdict in ("inconclusive", "contradicted")[: 1 + bool(fault)]
    assert app.bounds().membership() is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"summed": False}, "the server gets each site's own message"),
        ({"claim": "shared-dp-sgd:noise=20,honest=5"}, "fewer were summed in round 1"),
        ({"claim": "shared-dp-sgd:noise=20,turns=5"}, "a site took 12"),
        ({"claim": "distributed-dp"}, "sites count in the sum by their sizes"),
    ],
)
def test_shared_noise_needs_the_sum_that_it_is_sized_for(recorded, changes, reason):
    claim = opened(recorded("shared-dp-sgd", **changes)).claim
    assert (claim.verdict, reason in claim.reasons[0]) == ("contradicted", True)


def test_a_missing_round_cannot_be_accounted_for(recorded):
    settings = recorded("ldp")
    next(settings["folder"].glob("server/*/0000003-*")).unlink()
    claim = opened(settings).claim
    assert (claim.verdict, "round 3" in claim.reasons[0]) == ("inconclusive", True)


def test_a_loss_beside_the_noise_is_not_covered(recorded, claims, monkeypatch):
    with_loss = lambda *x, **named: exchanges.Sender(*x, **named, unread={"loss": 1})  # noqa: E731
    monkeypatch.setattr(claims, "Sender", with_loss)
    claim = opened(recorded("dp-sgd")).claim
    assert (claim.verdict, "also hold loss" in claim.reasons[0]) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"defense": "topk"}, "only for the Gaussian noise"),
        ({"defense": "dp-sgd+topk"}, "only for the Gaussian noise"),
        ({"defense": ["ldp", "dp-sgd"]}, "give one --defense"),
        ({"defense": "dp-sgd:unit=person"}, "cannot account by person"),
        ({"batch_size": None}, "give the clients' --batch-size"),
        ({"local_steps": 2, "learning_rate": None}, "give the clients' --learning-rate"),
        ({"local_steps": 2, "optimizer": "adam"}, "Adam rescales the noise"),
        ({"local_steps": 2, "defense": "shared-dp-sgd"}, "only one step a round"),
        ({"defense": "shared-dp-sgd:curious=4"}, "curious is 4"),
    ],
)
def test_a_claim_that_cannot_be_tested_is_refused(recorded, changes, fault):
    with pytest.raises(InputError, match=fault):
        opened(recorded("dp-sgd", rounds=2), **changes)


@pytest.mark.slow
def test_an_attack_that_beats_the_bound_contradicts_the_claim(recorded, monkeypatch):
    def beaten(scores, bound):
        if bound(0.01):
            raise RefutedError("our attack rebuilt 50% of the records. So trust neither")

    monkeypatch.setattr("fedlpl.commands.assess_risks.check_rebuilt", beaten)
    settings = recorded("shared-dp-sgd", truth=False, rounds=4)
    found = fedlpl.assess(settings.pop("folder"), **settings, probes=0)
    assert found.runs[0].claim.verdict == "contradicted"
    assert not any(risk.status == "bounded" for risk in found.risks)
    assert "it claims: our attack rebuilt 50% of the records." in delivery.page(found)
