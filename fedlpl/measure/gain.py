"""What an attacker gains over the label-only attacker on the same trials."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as student

from fedlpl.arrays import Bools, Floats, Ints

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
    widest = max(-math.log2(blind.mean()), abs(bits), 1.0)
    return Gain(
        accuracy=accuracy,
        label_only_accuracy=baseline,
        fundamental_bits=math.log2(baseline / blind.mean()),
        bits=bits,
        interval=(max(bits - margin, -widest), min(bits + margin, widest)),
        ceiling_bits=math.log2(1 / baseline),
    )


def excess_auc(
    secrets: Bools, scores: Floats, label_scores: Floats, dependence: Dependence, family: int
) -> Excess:
    """Paired, by the placement values of DeLong et al. (1988)."""
    ours, theirs = placements(secrets, scores), placements(secrets, label_scores)
    auc, label_auc = float(ours[secrets].mean()), float(theirs[secrets].mean())
    excess = auc - label_auc
    weight = np.where(secrets, 1 / secrets.mean(), 1 / (1 - secrets.mean()))
    variance = dependence.variance((ours - theirs - excess) * weight, theirs, 1.0)
    margin = _margin(variance, dependence, family)
    return Excess(auc, label_auc, (max(excess - margin, -1.0), min(excess + margin, 1.0)))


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
