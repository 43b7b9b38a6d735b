import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from fedlpl.metrics.gain import (
    BatchTrials,
    Contest,
    Drawn,
    RecordTrials,
    excess_auc,
    gain,
    the_better_way_round,
)


def independent(secrets):
    return BatchTrials(
        secrets, [Drawn(np.array([i]), np.array([s])) for i, s in enumerate(secrets)]
    )


def test_known_gain():
    secrets = np.arange(200) % 2
    label_guesses = np.where(np.arange(200) < 120, secrets, 1 - secrets)
    guesses = np.where(np.arange(200) < 180, secrets, 1 - secrets)
    found = gain(secrets, guesses, label_guesses, independent(secrets), 1)
    expected = np.log2([0.6 / 0.5, 0.9 / 0.6, 1 / 0.6])
    assert [found.fundamental_bits, found.bits, found.ceiling_bits] == pytest.approx(expected)
    wider = gain(secrets, guesses, label_guesses, independent(secrets), 24).interval
    assert wider[0] < found.interval[0] < found.bits < found.interval[1] == wider[1]


@pytest.mark.parametrize(
    ("dependence", "quantile"),
    [(independent, 2.3060), (lambda x: RecordTrials(np.arange(10)), 2.2622)],
)
def test_attackers_that_agree_on_ten_trials_are_not_proved_equal(dependence, quantile):
    """All that is left is one unseen disagreement, times Student's quantile for so few."""
    secrets = np.arange(10) % 2
    guesses = np.where(np.arange(10) < 8, secrets, 1 - secrets)
    found = gain(secrets, guesses, guesses, dependence(secrets), 2)
    accuracies = 0.8 - quantile / 10, 1.0
    assert found.interval == pytest.approx(np.log2(np.divide(accuracies, 0.8)), abs=1e-4)


@pytest.mark.parametrize(
    ("right", "family", "interval"),
    [
        (100, 1, (0.96, 1)),
        (66, 1, (0.20, 0.59)),
        (50, 1, (-0.27, 0.27)),
        (100, 12, (0.92, 1)),
        (66, 12, (0.07, 0.59)),
    ],
)
def test_against_a_baseline_that_only_guesses_the_interval_is_exact(right, family, interval):
    secrets = np.arange(100) % 2
    guesses = np.where(np.arange(100) < right, secrets, 1 - secrets)
    found = gain(secrets, guesses, 0 * secrets, independent(secrets), family)
    assert found.interval == pytest.approx(interval, abs=0.006)


def test_a_worse_attacker_has_a_negative_gain_and_a_bad_baseline_is_replaced():
    secrets = (np.arange(100) < 80).astype(int)
    found = gain(secrets, np.zeros(100, int), 1 - secrets, independent(secrets), 1)
    assert (found.label_only_accuracy, found.bits) == (0.8, pytest.approx(-2))


def test_auc_agrees_with_scikit_learn_under_ties():
    rng = np.random.default_rng(0)
    secrets = rng.random(300) < 0.3
    scores, coarse = rng.normal(secrets), rng.normal(secrets).round()
    found = excess_auc([Contest(secrets, scores, coarse)], independent(secrets), 1)
    assert found.auc == pytest.approx(roc_auc_score(secrets, scores))
    assert found.label_only_auc == pytest.approx(roc_auc_score(secrets, coarse))


def test_intervals_cover_at_their_level_on_independent_trials():
    rng, secrets = np.random.default_rng(0), np.arange(400) % 2
    trials, gains, excesses = independent(secrets), [], []
    for _ in range(600):
        weak = rng.normal(secrets - 0.5)
        strong = weak + rng.normal(secrets - 0.5)
        gains.append(gain(secrets, strong > 0, weak > 0, trials, 2).interval)
        excesses.append(excess_auc([Contest(secrets == 1, strong, weak)], trials, 2).interval)
    truths = np.log2(norm.cdf(0.5**0.5) / norm.cdf(0.5)), norm.cdf(1) - norm.cdf(0.5**0.5)
    for intervals, truth in zip((gains, excesses), truths, strict=True):
        assert 0.93 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.98


@pytest.mark.parametrize("pool", [16, 40, 300])
def test_a_chance_difference_between_pools_is_no_leak(pool):
    """The worst case: a linear attacker that always speaks, on pools used over and over."""
    rng, secrets = np.random.default_rng(pool), np.arange(300) % 2
    batches = np.array([rng.choice(pool, 16, replace=False) + pool * s for s in secrets])
    reused = BatchTrials(secrets, [Drawn(rows, rows >= pool) for rows in batches])
    alarms = {"reused": 0, "naive": 0, "gain": 0}
    for _ in range(300):
        scores = rng.normal(size=2 * pool)[batches].sum(axis=1)
        for name, trials in (("reused", reused), ("naive", independent(secrets))):
            alarms[name] += (
                excess_auc([Contest(secrets == 1, scores, 0.0 * scores)], trials, 2).interval[0] > 0
            )
        guesses = scores > np.median(scores)
        alarms["gain"] += gain(secrets, guesses, 0 * secrets, reused, 2).interval[0] > 0
    assert max(alarms["reused"], alarms["gain"]) <= 14  # 2.5% of 300, and sampling error
    assert alarms["naive"] > 60


def test_the_auc_of_many_values_is_scikit_learns_weighted_one():
    rng = np.random.default_rng(0)
    secrets = rng.choice(3, 500, p=[0.6, 0.3, 0.1])
    chances = softmax(rng.normal(np.eye(3)[secrets]), axis=1)
    contests = [Contest(secrets == value, chances[:, value], np.zeros(500)) for value in range(3)]
    found = excess_auc(contests, RecordTrials(np.arange(500)), 1)
    expected = roc_auc_score(secrets, chances, multi_class="ovr", average="weighted")
    assert (found.auc, found.label_only_auc) == pytest.approx((expected, 0.5))


def test_more_photos_of_the_same_people_do_not_narrow_an_interval():
    rng, people = np.random.default_rng(0), np.arange(200)
    secrets, guesses = people % 2, np.where(rng.random(200) < 0.8, people % 2, 1 - people % 2)

    def width(photos):
        truth, ours, units = (np.repeat(each, photos) for each in (secrets, guesses, people))
        low, high = gain(truth, ours, 0 * truth, RecordTrials(units), 1).interval
        return high - low

    assert width(20) == pytest.approx(width(1), rel=0.02)


def test_a_baseline_that_ranks_clients_backwards_is_turned_round():
    positives, scores = np.array([True, True, False, False]), np.array([-2.0, 0.5, 0.0, 3.0])
    assert the_better_way_round(positives, scores).tolist() == [2.0, -0.5, 0.0, -3.0]
    assert the_better_way_round(~positives, scores).tolist() == scores.tolist()
