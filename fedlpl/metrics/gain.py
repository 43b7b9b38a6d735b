"""What an attacker gains over the label-only attacker on the same trials.

An interval holds at 95%. Its lower end can show a leak, so it holds at 95% for a whole `family` of
tests at once. A limit needs every upper end within it, so those need no such correction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import beta, rankdata
from scipy.stats import t as student

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.results.base import Interval

CONFIDENCE = 0.95
TESTS_PER_ATTRIBUTE = 2  # the gain, and the excess in AUC

_ABOVE = (1 - CONFIDENCE) / 2  # the chance that the truth lies above an interval
_ABOUT_EVEN = 1.5  # the trials of a secret's commonest value over those of its rarest

_MAX_COMPARED = 1000  # trials; their pairs give the mean overlap closely enough


class Dependence(Protocol):
    """How far trials repeat one another, which widens their intervals."""

    @property
    def effective(self) -> float:
        """How many independent trials they are worth."""

    @property
    def degrees_of_freedom(self) -> float:
        """Those of Student's t, for an interval from `variance`."""

    def variance(self, influence: Floats, label_only: Floats, one_trial: float) -> float:
        """Return the variance of the mean of `influence`, given the label-only attacker's results.

        It includes half an unseen disagreement of size `one_trial` each way (Agresti and Min,
        2005), so that it is never zero.
        """


@dataclass(frozen=True)
class Gain:
    """Two attackers' accuracies, and their ratio in bits with its interval and its ceiling."""

    accuracy: float
    label_only_accuracy: float
    fundamental_bits: float
    bits: float
    interval: Interval
    ceiling_bits: float


@dataclass(frozen=True)
class Excess:
    """Two attackers' AUCs, and the interval of their difference."""

    auc: float
    label_only_auc: float
    interval: Interval


class Contest(NamedTuple):
    """One value of a secret against the rest, with both attackers' scores for it."""

    truth: Bools
    scores: Floats
    label_scores: Floats


def gain(
    secrets: Ints, guesses: Ints, label_guesses: Ints, dependence: Dependence, family: int
) -> Gain:
    """Return the gain at the secret's own odds."""
    blind = secrets == np.bincount(secrets).argmax()
    by_label = max(label_guesses == secrets, blind, key=np.sum)  # the baseline gets the better
    weights = np.ones(len(secrets))
    hits = weights * (guesses == secrets), weights * by_label
    return _gain(secrets, weights, *hits, float(blind.mean()), dependence, family)


def gain_at_even_odds(
    secrets: Ints,
    scores: Floats,
    label_scores: Floats,
    values: Ints,
    dependence: Dependence,
    family: int,
) -> Gain:
    """Return the gain where each of these `values` is as likely as any other.

    Each value's trials weigh the same in all. Both attackers are told the new odds, and keep their
    old guesses if those do better, since not every score is a probability.
    """
    shares = np.bincount(secrets) / len(secrets)
    weights = np.isin(secrets, values) / (len(values) * shares[secrets])

    def hits(log_chances: Floats) -> Floats:
        tries = log_chances[:, values], log_chances[:, values] - np.log(shares[values])
        weighted: list[Floats] = [
            weights * (values[tried.argmax(axis=1)] == secrets) for tried in tries
        ]
        return max(weighted, key=np.sum)

    by_label = max(hits(label_scores), weights * (secrets == values[0]), key=np.sum)
    return _gain(secrets, weights, hits(scores), by_label, 1 / len(values), dependence, family)


def _gain(
    secrets: Ints,
    weights: Floats,
    by_message: Floats,
    by_label: Floats,
    blind: float,
    dependence: Dependence,
    family: int,
) -> Gain:
    """Each attacker's hits are a trial's weight or 0, and `blind` is the accuracy of guessing."""
    least = 0.5 / len(secrets)  # never right has no logarithm
    accuracy, baseline = max(float(by_message.mean()), least), float(by_label.mean())
    counts = np.bincount(secrets[weights > 0])
    is_even = counts.max() <= _ABOUT_EVEN * counts[counts > 0].min()
    if is_even and np.allclose(_within_values(by_label, secrets), 0):
        # The baseline only guesses, so its accuracy is fixed, and the attacker's is a binomial.
        low, high = _exact(accuracy, dependence.effective / np.square(weights).mean(), family)
    else:
        # Each value's share is taken as given, so only the spread within a value is chance.
        influence = _within_values(by_message - accuracy / baseline * by_label, secrets)
        variance = dependence.variance(influence, by_label, math.sqrt(np.square(weights).mean()))
        low, high = _ends(accuracy, variance, dependence, family)
    return Gain(
        accuracy=accuracy,
        label_only_accuracy=baseline,
        fundamental_bits=math.log2(baseline / blind),
        bits=math.log2(accuracy / baseline),
        interval=(math.log2(max(low, least) / baseline), math.log2(min(high, 1.0) / baseline)),
        ceiling_bits=math.log2(1 / baseline),
    )


def excess_auc(contests: Sequence[Contest], dependence: Dependence, family: int) -> Excess:
    """Return the AUC above the labels', by the placement values of DeLong et al. (1988).

    It is paired, and averaged over the contests.
    """
    trials = len(contests[0].truth)
    auc, label_auc, influence, by_label = 0.0, 0.0, np.zeros(trials), np.zeros(trials)
    total = sum(int(contest.truth.sum()) for contest in contests)
    for truth, scores, label_scores in contests:
        share = int(truth.sum()) / total  # a value counts as often as it occurs
        ours, theirs = placements(truth, scores), placements(truth, label_scores)
        auc += share * float(ours[truth].mean())
        label_auc += share * float(theirs[truth].mean())
        weight = np.where(truth, 1 / truth.mean(), 1 / (1 - truth.mean()))
        influence += share * weight * (ours - theirs - (ours - theirs)[truth].mean())
        by_label += share * theirs
    excess = auc - label_auc
    variance = dependence.variance(influence, by_label, 1.0)
    low, high = _ends(excess, variance, dependence, family)
    return Excess(auc, label_auc, (max(low, -1.0), min(high, 1 - label_auc)))


def majority_and_utility(accuracy: float, labels: Ints) -> tuple[float, float]:
    """Return the accuracy of guessing these labels, and the bits that a model gains over it."""
    majority = int(np.bincount(labels).max()) / len(labels)
    return majority, math.log2(max(accuracy, 0.5 / len(labels)) / majority)


def delta_adv(gain_bits: float, utility_bits: float) -> float:
    """Return the gain less the utility. A server can always guess, so no utility is below 0."""
    return gain_bits - max(utility_bits, 0.0)


def utility_margin(utility_bits: float, labels: Ints, dependence: Dependence) -> float:
    """Return how far the utility may be off, either way, at 95%."""
    commonest = labels == np.bincount(labels).argmax()
    accuracy, majority = 2**utility_bits * commonest.mean(), commonest.mean()
    guessing = dependence.variance(commonest / majority, commonest.astype(float), 1.0)
    # The model's hits are taken to repeat within a unit as much as the labels do.
    spread = max(1 / accuracy - 1, 0.0) / max(1 / majority - 1, 1e-9)
    return _ends(0.0, guessing * (1 + spread), dependence, family=1)[1] / math.log(2)


def the_better_way_round(positives: Bools, scores: Floats) -> Floats:
    """Return a label-only attacker's scores for clients, or their negatives if those do better.

    Between clients, labels may go with a property the other way round than within them. A baseline
    that was then reliably wrong would make even a blind attacker look like a leak.
    """
    return -scores if placements(positives, scores)[positives].mean() < 0.5 else scores


def placements(secrets: Bools, scores: Floats) -> Floats:
    """Return the share of the other outcome's trials that each trial is rightly ordered with."""
    result = np.empty(len(scores))
    ranks = rankdata(scores)
    for side in (secrets, ~secrets):
        result[side] = (ranks[side] - rankdata(scores[side])) / (~side).sum()
    return np.where(secrets, result, 1 - result)


def _within_values(hits: Floats, secrets: Ints) -> Floats:
    return hits - np.bincount(secrets, hits)[secrets] / np.bincount(secrets)[secrets]


def _ends(value: float, variance: float, dependence: Dependence, family: int) -> Interval:
    chances = (1 - CONFIDENCE) / family, _ABOVE
    below, above = student.isf(chances, dependence.degrees_of_freedom) * math.sqrt(variance)
    return float(value - below), float(value + above)


def _exact(accuracy: float, trials: float, family: int) -> Interval:
    """Return the ends of Clopper and Pearson (1934), for so many independent trials."""
    right, wrong = accuracy * trials, (1 - accuracy) * trials
    low = beta.ppf((1 - CONFIDENCE) / family, right, wrong + 1)
    return float(low), float(beta.isf(_ABOVE, right + 1, wrong)) if wrong > 1e-9 else 1.0


@dataclass(frozen=True)
class Drawn:
    """The units (records, or people) in one trial's batch, and which of them had the property."""

    units: Ints
    holds: Bools


@dataclass(frozen=True)
class _Outcome:
    """The trials of one outcome, and how many independent ones they are worth."""

    trials: Bools
    for_a_mean: float
    for_a_variance: float


class BatchTrials:
    """Trials on batches, which repeat one another as far as they reuse records.

    However many batches are drawn from two fixed pools, a chance difference between the pools does
    not average out. The Efron-Stein decomposition caps the correlation of any two batch statistics
    at the share of records that the batches have in common, and the variance assumes that cap.
    """

    def __init__(self, secrets: Ints, drawn: Sequence[Drawn]) -> None:
        self._outcomes = [_outcome(secrets == value, drawn) for value in (0, 1)]

    @property
    def effective(self) -> float:
        return float(1 / sum(x.trials.mean() ** 2 / x.for_a_mean for x in self._outcomes))

    @property
    def degrees_of_freedom(self) -> float:
        return max(2 * min(outcome.for_a_variance for outcome in self._outcomes) - 2, 1.0)

    def variance(self, influence: Floats, label_only: Floats, one_trial: float) -> float:
        total = float(influence.var()) / len(influence)
        for outcome in self._outcomes:
            # The baseline knows the pools' labels, so only the rest can differ by chance.
            rest = _residual(influence[outcome.trials], label_only[outcome.trials]).var()
            # Trials that repeat one another also hide their spread, hence the "- 1".
            repeated = rest / max(outcome.for_a_mean - 1, 0.1) - rest / outcome.trials.sum()
            total += outcome.trials.mean() ** 2 * repeated
        seen = sum(outcome.for_a_variance for outcome in self._outcomes)
        return total + one_trial**2 / (self.effective * seen)


class RecordTrials:
    """One trial a record. Those of one unit (the same record again, or one person) go together."""

    def __init__(self, units: Ints) -> None:
        _, self._unit_of_trial, sizes = np.unique(units, return_inverse=True, return_counts=True)
        self._shares = sizes / len(units)

    @property
    def effective(self) -> float:
        return float(1 / np.square(self._shares).sum())

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.effective - 1, 1.0)

    def variance(self, influence: Floats, label_only: Floats, one_trial: float) -> float:
        """The jackknife over units, which does not go easy on a few large ones."""
        sums = np.bincount(self._unit_of_trial, influence - influence.mean()) / len(influence)
        spread = np.square(sums / np.maximum(1 - self._shares, 0.01)).sum()
        return float(spread + one_trial**2 / (len(self._shares) * len(influence)))


def _outcome(trials: Bools, drawn: Sequence[Drawn]) -> _Outcome:
    positions = np.flatnonzero(trials)
    count = len(positions)
    if count > _MAX_COMPARED:
        positions = np.random.default_rng(0).choice(positions, _MAX_COMPARED, replace=False)
    compared: list[int] = positions.tolist()
    # A statistic may rest on either kind of record alone, so take the kind that overlaps more.
    mean, mean_square = max(
        _overlap([drawn[at].units[drawn[at].holds == has] for at in compared]) for has in (0, 1)
    )
    return _Outcome(
        trials, count / (1 + (count - 1) * mean), count / (1 + (count - 1) * mean_square)
    )


def _overlap(batches: list[Ints]) -> tuple[float, float]:
    """The mean cosine between two different batches' uses of units, and its mean square."""
    batches = [batch for batch in batches if len(batch)]
    if len(batches) < 2:
        return 0.0, 0.0
    owners = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
    uses = csr_array((np.ones(len(owners)), (owners, np.concatenate(batches))))
    products = (uses @ uses.T).toarray()
    lengths = np.sqrt(products.diagonal())
    cosines = (products / lengths / lengths[:, None])[np.triu_indices(len(batches), 1)]
    return float(cosines.mean()), float(np.square(cosines).mean())


def _residual(values: Floats, predictor: Floats) -> Floats:
    design = np.column_stack([np.ones(len(values)), predictor])
    residual: Floats = values - design @ np.linalg.lstsq(design, values)[0]
    return residual
