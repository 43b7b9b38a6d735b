"""What an attacker gains over the label-only attacker on the same trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as student

from fedlpl.common.arrays import Bools, Floats, Ints

CONFIDENCE = 0.95
TESTS_PER_ATTRIBUTE = 2  # the gain, and the excess in AUC


class Dependence(Protocol):
    @property
    def effective(self) -> float: ...
    @property
    def degrees_of_freedom(self) -> float: ...

    def variance(self, influence: Floats, label_only: Floats, one_trial: float) -> float:
        """Of the mean of `influence`, given how the label-only attacker fared on each trial.

        It includes half an unseen disagreement of size `one_trial` each way (Agresti and Min,
        2005), so that it is never zero.
        """


@dataclass(frozen=True)
class Gain:
    accuracy: float
    label_only_accuracy: float
    fundamental_bits: float
    bits: float
    interval: tuple[float, float]
    ceiling_bits: float


@dataclass(frozen=True)
class Excess:
    auc: float
    label_only_auc: float
    interval: tuple[float, float]


class Contest(NamedTuple):
    """One value of a secret against the rest, with both attackers' scores for it."""

    truth: Bools
    scores: Floats
    label_scores: Floats


def gain(
    secrets: Ints, guesses: Ints, label_guesses: Ints, dependence: Dependence, family: int
) -> Gain:
    """The interval holds jointly for `family` tests."""
    blind = secrets == np.bincount(secrets).argmax()
    by_label = max(label_guesses == secrets, blind, key=np.sum)  # the baseline gets the better
    by_message = guesses == secrets
    accuracy = max(float(by_message.mean()), 0.5 / len(secrets))  # never right has no logarithm
    baseline = float(by_label.mean())
    bits = math.log2(accuracy / baseline)
    influence = (by_message / accuracy - by_label / baseline) / math.log(2)
    variance = dependence.variance(influence, by_label.astype(float), 1 / (baseline * math.log(2)))
    margin = _margin(variance, dependence, family)
    widest, ceiling = max(-math.log2(blind.mean()), abs(bits), 1.0), math.log2(1 / baseline)
    return Gain(
        accuracy=accuracy,
        label_only_accuracy=baseline,
        fundamental_bits=math.log2(baseline / blind.mean()),
        bits=bits,
        interval=(max(bits - margin, -widest), min(bits + margin, ceiling)),
        ceiling_bits=ceiling,
    )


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

    def hits(own: Floats) -> Floats:
        tries = own[:, values], own[:, values] - np.log(shares[values])
        found: list[Floats] = [weights * (values[x.argmax(axis=1)] == secrets) for x in tries]
        return max(found, key=np.sum)

    by_message = hits(scores)
    by_label = max(hits(label_scores), weights * (secrets == values[0]), key=np.sum)
    accuracy, baseline = max(float(by_message.mean()), 0.5 / len(secrets)), float(by_label.mean())
    bits, ceiling = math.log2(accuracy / baseline), math.log2(1 / baseline)
    influence = (by_message / accuracy - by_label / baseline) / math.log(2)
    # The weights fix each value's share, so only the spread within a value is chance.
    influence -= np.bincount(secrets, influence)[secrets] / np.bincount(secrets)[secrets]
    one_trial = math.sqrt(np.square(weights).sum() / len(secrets)) / (baseline * math.log(2))
    margin = _margin(dependence.variance(influence, by_label, one_trial), dependence, family)
    return Gain(
        accuracy=accuracy,
        label_only_accuracy=baseline,
        fundamental_bits=math.log2(baseline * len(values)),
        bits=bits,
        interval=(bits - margin, min(bits + margin, ceiling)),
        ceiling_bits=ceiling,
    )


def excess_auc(contests: Sequence[Contest], dependence: Dependence, family: int) -> Excess:
    """Paired, by the placement values of DeLong et al. (1988), and averaged over the contests."""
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
    margin = _margin(variance, dependence, family)
    return Excess(auc, label_auc, (max(excess - margin, -1.0), min(excess + margin, 1 - label_auc)))


def majority_and_utility(accuracy: float, labels: Ints) -> tuple[float, float]:
    """The accuracy of guessing these labels, and the bits that a model gains over it."""
    majority = int(np.bincount(labels).max()) / len(labels)
    return majority, math.log2(max(accuracy, 0.5 / len(labels)) / majority)


def delta_adv(gain_bits: float, utility_bits: float) -> float:
    """Return the gain less the utility. A server can always guess, so no utility is below 0."""
    return gain_bits - max(utility_bits, 0.0)


def utility_margin(utility_bits: float, labels: Ints, dependence: Dependence) -> float:
    """How far the utility may be off at 95%."""
    commonest = labels == np.bincount(labels).argmax()
    accuracy, majority = 2**utility_bits * commonest.mean(), commonest.mean()
    guessing = dependence.variance(commonest / majority, commonest.astype(float), 1.0)
    # The model's hits are taken to repeat within a unit as much as the labels do.
    spread = max(1 / accuracy - 1, 0.0) / max(1 / majority - 1, 1e-9)
    return _margin(guessing * (1 + spread), dependence, family=1) / math.log(2)


def the_better_way_round(positives: Bools, scores: Floats) -> Floats:
    """For a label-only attacker that ranks clients.

    Between clients, labels may go with a property the other way round than within them. A baseline
    that was then reliably wrong would make even a blind attacker look like a leak.
    """
    return -scores if placements(positives, scores)[positives].mean() < 0.5 else scores


def placements(secrets: Bools, scores: Floats) -> Floats:
    """For each trial, the share of the other outcome's trials that it is rightly ordered with."""
    result = np.empty(len(scores))
    ranks = rankdata(scores)
    for side in (secrets, ~secrets):
        result[side] = (ranks[side] - rankdata(scores[side])) / (~side).sum()
    return np.where(secrets, result, 1 - result)


def _margin(variance: float, dependence: Dependence, family: int) -> float:
    quantile = student.isf((1 - CONFIDENCE) / (2 * family), dependence.degrees_of_freedom)
    return float(quantile * math.sqrt(variance))
