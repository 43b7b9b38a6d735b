"""How well scores tell the records behind a message from other records."""

from collections.abc import Sequence

import numpy as np

from fedlpl.common.arrays import Bools, Floats
from fedlpl.metrics.gain import placements

FALSE_POSITIVE_RATES = {"tpr_at_1%_fpr": 0.01, "tpr_at_0.1%_fpr": 0.001}
CHANCE = FALSE_POSITIVE_RATES | {"auc": 0.5}
_MIN_FALSE_POSITIVES = 10
ENOUGH_OUTSIDERS = round(_MIN_FALSE_POSITIVES / min(FALSE_POSITIVE_RATES.values()))


def membership(
    scores: Sequence[Floats], members: Sequence[Bools], least: int = _MIN_FALSE_POSITIVES
) -> list[dict[str, float]]:
    """Return each trial's AUC and true-positive rates, by metric.

    One threshold serves all trials, as it would a real attacker.
    A rate is left out unless at `least` so many non-members lie above its threshold.
    """
    trials = list(zip(scores, members, strict=True))
    outsiders = np.concatenate([trial[~inside] for trial, inside in trials])
    thresholds = {
        metric: np.quantile(outsiders, 1 - rate, method="higher")
        for metric, rate in FALSE_POSITIVE_RATES.items()
        if len(outsiders) * rate >= least
    }
    return [
        {metric: float((trial[inside] > limit).mean()) for metric, limit in thresholds.items()}
        | {"auc": float(placements(inside, trial)[inside].mean())}
        for trial, inside in trials
    ]
