"""One property's line in the result."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from sklearn.metrics import roc_curve

from fedlpl.arrays import Bools, Floats, Ints
from fedlpl.attacks.property_inference import Guesses
from fedlpl.measure.gain import Dependence, excess_auc, gain
from fedlpl.result import Leakage, Roc

_ROC_POINTS = 41


@dataclass(frozen=True)
class Secret:
    """The fields of a result that say what was asked."""

    attribute: str
    property: str
    model_input: bool
    game: str
    observer: str


@dataclass(frozen=True)
class Yardsticks:
    """What a run's gains are set against. `family` counts all the tests in the study."""

    family: int
    utility_bits: float
    gain_bound: Callable[[int], float] | None


def leakage(
    secret: Secret, truth: Ints, guesses: Guesses, dependence: Dependence, against: Yardsticks
) -> Leakage:
    ours, theirs = guesses.log_odds, guesses.label_only_log_odds
    found = gain(
        truth, (ours > 0).astype(int), (theirs > 0).astype(int), dependence, against.family
    )
    excess = excess_auc(truth == 1, ours, theirs, dependence, against.family)
    return Leakage(
        **asdict(secret),
        trials=len(truth),
        effective_trials=dependence.effective,
        auc=excess.auc,
        label_only_auc=excess.label_only_auc,
        excess_auc_interval=excess.interval,
        attack_accuracy=found.accuracy,
        label_only_accuracy=found.label_only_accuracy,
        fundamental_bits=found.fundamental_bits,
        gain_bits=found.bits,
        gain_interval=found.interval,
        gain_ceiling_bits=found.ceiling_bits,
        gain_bound_bits=against.gain_bound(2) if against.gain_bound else None,
        delta_adv_bits=found.bits - against.utility_bits,
        verdict="leaks" if max(found.interval[0], excess.interval[0]) > 0 else "not shown",
        learners=guesses.learners,
        roc=_roc(truth == 1, ours),
        label_only_roc=_roc(truth == 1, theirs),
    )


def _roc(truth: Bools, scores: Floats) -> Roc:
    """Points evenly spaced along the curve, which keeps its corner and keeps the file small."""
    false, true, _ = roc_curve(truth, scores)
    along = np.linspace(0, 2, _ROC_POINTS)
    return Roc(
        false_positive_rate=np.interp(along, false + true, false).round(4).tolist(),
        true_positive_rate=np.interp(along, false + true, true).round(4).tolist(),
    )
