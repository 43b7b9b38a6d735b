"""How well scores tell the records behind a message from other records."""

from collections.abc import Sequence

import numpy as np

from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.metrics.gain import placements

HEADLINE = "tpr_at_1%_fpr"
FALSE_POSITIVE_RATES = {HEADLINE: 0.01, "tpr_at_0.1%_fpr": 0.001}
CHANCE = FALSE_POSITIVE_RATES | {"auc": 0.5}
_MIN_FALSE_POSITIVES = 10
_CLEARLY = 4.0  # standard errors
_LEAST_SPREAD = 0.05  # or a value that two people have would outweigh all the rest
ENOUGH_OUTSIDERS = round(_MIN_FALSE_POSITIVES / min(FALSE_POSITIVE_RATES.values()))


def membership(
    scores: Sequence[Floats], members: Sequence[Bools], least: int = _MIN_FALSE_POSITIVES
) -> list[dict[str, float]]:
    """Return each trial's AUC and true-positive rates, by metric.

    One threshold serves all trials, as it would a real attacker.
    A rate is left out unless at `least` so many non-members lie above its threshold.
    """
    trials = list(zip(scores, members, strict=True))
    limits = thresholds(scores, members, least)
    return [
        {metric: float((trial[inside] > limit).mean()) for metric, limit in limits.items()}
        | {"auc": float(placements(inside, trial)[inside].mean())}
        for trial, inside in trials
    ]


def thresholds(scores: Sequence[Floats], members: Sequence[Bools], least: int) -> dict[str, float]:
    """Return, by metric, the score that only its share of all the non-members lie above."""
    others = np.concatenate([[], *(x[~inside] for x, inside in zip(scores, members, strict=True))])
    return {
        metric: float(np.quantile(others, 1 - rate, method="higher"))
        for metric, rate in FALSE_POSITIVE_RATES.items()
        if len(others) * rate >= least
    }


def two_samples_differ(features: Floats, members: Bools, units: Ints, clients: Ints) -> bool:
    """Say whether the members' mean is clearly not the outsiders': over all, or client by client.

    It sums the products of different people's features, which have the mean 0 if the two are alike.
    """
    spread = features.std(axis=0) + _LEAST_SPREAD
    signed = (features - features.mean(axis=0)) / spread * (members - members.mean())[:, None]
    for groups in (np.zeros_like(clients), clients):
        pairs, place = np.unique(np.column_stack([groups, units]), axis=0, return_inverse=True)
        sums = np.zeros((len(pairs), features.shape[1]), dtype=np.float32)
        np.add.at(sums, place.ravel(), signed)
        products = np.triu(sums @ sums.T, 1) * (pairs[:, :1] == pairs[:, 0])
        if products.sum() > _CLEARLY * np.linalg.norm(products):
            return True
    return False
