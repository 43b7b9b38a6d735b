"""Sites' shares follow the truth where messages are exact, and the labels where they are noise."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedlpl import Study
from fedlpl.attacks.property.shares import Measured, Reading, calibrated, combined, posterior
from fedlpl.commands.simulate import simulate
from fedlpl.preparation.prepare import prepare
from fedlpl.report.words import leak_in_words

SITES = np.linspace(0.2, 0.4, 10)


def federations(spread, error, count=40, sites=16):
    """Return the true shares and the posterior's three, each as [federation, site]."""
    rng, sizes, found = np.random.default_rng(0), np.full(sites, 2000), []
    for _ in range(count):
        true = rng.binomial(sizes, rng.normal(0.4, spread, sites).clip(0, 1)) / sizes
        measured = Measured(true + 0.3 + rng.normal(0, error, sites), np.full(sites, error))
        found.append([true, *posterior(measured, np.full(sites, 0.4), sizes, true.mean())])
    return np.array(found).swapaxes(0, 1)


@pytest.mark.parametrize("spread", [0, 0.03, 0.15])
@pytest.mark.parametrize("error", [0.005, 0.03, 0.5])
def test_intervals_cover_whatever_the_noise(spread, error):
    true, estimates, lows, highs = federations(spread, error)
    assert ((lows <= true) & (true <= highs)).mean() > 0.93
    assert ((lows <= estimates) & (estimates <= highs)).all()
    assert (highs - lows).mean() < 4 * (error + 0.1 * spread + 0.005)


def test_exact_readings_are_followed_and_noise_is_not():
    true, estimates, *_ = federations(0.03, 0.005)
    assert abs(estimates - true).mean() < 0.005
    true, estimates, *_ = federations(0.03, 1.0)
    assert abs(estimates - true.mean(axis=1, keepdims=True)).mean() < 0.01


def test_shadows_undo_a_readers_bend_and_its_taste_for_labels():
    rng = np.random.default_rng(0)
    shares, labels = rng.random(40), rng.uniform(0.2, 0.4, 40)
    true, by_labels = rng.uniform(0.2, 0.4, (2, 10))
    bent = [share - 0.4 * share * (1 - share) for share in (shares, true)]
    reading = Reading(0.8 * bent[0] + 0.05 * labels, 0.8 * bent[1] + 0.05 * by_labels)
    values, errors = calibrated(reading, shares, labels, by_labels)
    assert (values + by_labels - true).std() < 0.01
    assert errors.max() < 0.03


def test_a_reader_of_noise_and_a_site_that_was_not_heard_count_for_nothing():
    rng = np.random.default_rng(0)
    shares, true, usual = rng.random(40), np.array([0.1, 0.2, 0.3, np.nan]), np.full(4, 0.2)
    good, noise = (
        calibrated(reading, shares, np.full(40, 0.2), usual)
        for reading in (Reading(shares, true), Reading(rng.random(40), rng.random(4)))
    )
    estimates, lows, highs = posterior(combined([good, noise]), usual, np.full(4, 1e4), 0.2)
    assert estimates == pytest.approx([0.1, 0.2, 0.3, 0.2], abs=0.02)
    assert highs[3] - lows[3] > 3 * (highs[0] - lows[0])


@pytest.fixture(scope="module")
def clinics():
    """Sites with 20% to 40% smokers. They differ as much in a coin, which no model sees."""
    rng = np.random.default_rng(1)
    site = np.arange(len(SITES)).repeat(1200)
    smoker, coin = rng.random((2, len(site))) < SITES[np.stack([site, site * 3 % len(SITES)])]
    numbers = rng.normal(size=(len(site), 20))
    table = pd.DataFrame(numbers, columns=[f"x{at}" for at in range(20)])
    return table.assign(
        site=[f"clinic {at}" for at in site],
        smoker=np.where(smoker, "yes", "no"),
        coin=np.where(coin, "yes", "no"),
        ill=np.where(numbers[:, :3].sum(axis=1) + rng.normal(size=len(site)) > 1, "yes", "no"),
    )


def whole_run(table, **settings):
    """Return the finding, and the sites' true shares."""
    usual = {"task": "ill", "sensitive": "smoker=yes", "partition": "by:site", "drop": "coin,site"}
    quick = {"engine": "local", "device": "cpu", "defense": "none", "rounds": 40, "probes": 20}
    prepared = prepare(Study(data=table, **usual | quick | settings))
    unstaged = replace(prepared, game=replace(prepared.game, secrets=()))
    true = [prepared.probes.holds[0, rows].mean() for rows in prepared.data.partitions]
    return simulate(unstaged).runs[0].whole_run[0], true


@pytest.mark.parametrize("way", [{}, {"share": "updates", "local_steps": 5, "rounds": 20}])
def test_sites_that_differ_a_little_are_told_apart(clinics, way):
    leak, true = whole_run(clinics, **way)
    assert leak.share_error < leak.label_only_share_error / 2
    assert np.corrcoef(leak.shares, true)[0, 1] > 0.85
    assert leak.share_coverage >= 0.9
    assert np.diff(leak.share_intervals).mean() < 0.12
    said = leak_in_words([leak], "the server")
    assert f"off by {100 * leak.share_error:.1f} points on average" in said
    assert "half the people" not in said


@pytest.mark.parametrize(
    "hidden",
    [
        {"defense": "ldp:epsilon=1", "rounds": 10},
        {"defense": "secagg", "rounds": 10},
        {"sensitive": "coin=yes", "rounds": 10},
    ],
)
def test_hidden_shares_stay_at_the_prior_and_within_their_intervals(clinics, hidden):
    leak, _ = whole_run(clinics, **hidden)
    assert np.std(leak.shares) < 0.02
    assert leak.share_error < 1.15 * leak.label_only_share_error
    assert leak.share_coverage >= 0.9
    said = leak_in_words([leak.model_copy(update={"verdict": "leaks"})], "the server")
    assert said.startswith("The server did not tell each site's share")
    assert "a made-up site where half the people" in said
