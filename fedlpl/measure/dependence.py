"""How much trials that reuse records repeat one another.

However many batches are drawn from two fixed pools, a chance difference between the pools does not
average out. The Efron-Stein decomposition caps the correlation of any two batch statistics at the
share of records that the batches have in common, and the variance here assumes that cap.
"""

import numpy as np

from fedlpl.arrays import Bools, Floats, Ints


class SharedRecords:
    """Tallies the trials of one property. Memory grows with the units, not with the trials."""

    def __init__(self, units: int) -> None:
        # [secret, has the property, unit]: a statistic may rest on either kind of record alone.
        self._use = np.zeros((2, 2, units))
        self._trials = np.zeros((2, 2))

    def add(self, secret: bool, units: Ints, holds: Bools) -> None:
        for has in (0, 1):
            used, times = np.unique(units[holds == has], return_counts=True)
            if len(used):
                self._use[int(secret), has, used] += times / np.linalg.norm(times)
                self._trials[int(secret), has] += 1

    def repetition(self) -> Floats:
        """For each outcome: how many trials it takes to be worth an independent one."""
        overlaps = np.square(self._use).sum(axis=2) / np.maximum(self._trials, 1)
        repetition: Floats = np.maximum(overlaps.max(axis=1), 1.0)
        return repetition


class BatchTrials:
    def __init__(self, secrets: Ints, repetition: Floats) -> None:
        self._groups = [secrets == outcome for outcome in (0, 1)]
        self._worth = [
            max(group.sum() / times, 1.0)
            for group, times in zip(self._groups, repetition, strict=True)
        ]

    @property
    def effective(self) -> float:
        return float(sum(self._worth))

    @property
    def degrees_of_freedom(self) -> float:
        return max(2 * min(self._worth) - 2, 1.0)

    def variance(self, influence: Floats) -> float:
        """Of the mean of one value a trial."""
        total = 0.0
        for group, worth in zip(self._groups, self._worth, strict=True):
            share = group.mean()
            # Trials that repeat one another also hide their spread, hence worth - 1.
            total += share**2 * influence[group].var() / max(worth - 1, 0.1)
            total += share * (influence[group].mean() - influence.mean()) ** 2 / len(influence)
        return total
