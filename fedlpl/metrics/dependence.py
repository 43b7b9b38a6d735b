"""How much trials that reuse records repeat one another.

However many batches are drawn from two fixed pools, a chance difference between the pools does not
average out. The Efron-Stein decomposition caps the correlation of any two batch statistics at the
share of records that the batches have in common, and the variance here assumes that cap.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fedlpl.common.arrays import Bools, Floats, Ints

_MAX_COMPARED = 1000  # trials; their pairs give the mean overlap closely enough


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
