"""Finds the few numbers of a column that dwarf all the others."""

import numpy as np

from fedlpl.common.arrays import Bools
from fedlpl.data.readers.values import Doubles

_GAP = 1000  # far more than the heavy tail of an income or a charge leaves between two values
_MAX_OUTLIERS = 10
_MIN_ROWS = 20
_SPREAD_OF_A_CONSTANT = 1000.0  # a column of zeros may well hold one ordinary amount


def outliers(numbers: Doubles) -> Bools:
    """Mark those that lie over a thousand times as far from the median as all the rest.

    Standardizing on rows that lack such a number makes a huge input of it, and on rows that have
    it makes a constant of the others.

    >>> outliers(np.array([*range(30), np.nan, 1e9])).nonzero()[0].tolist()
    [31]
    """
    present = numbers[~np.isnan(numbers)]
    if len(present) < _MIN_ROWS:
        return np.zeros(len(numbers), bool)
    median = np.median(present)
    most = min(_MAX_OUTLIERS, len(present) // _MIN_ROWS)
    farthest = np.sort(np.partition(np.abs(present - median), -most - 1)[-most - 1 :])
    spreads = np.where(farthest > 0, farthest, _SPREAD_OF_A_CONSTANT)
    beyond = farthest[1:][farthest[1:] > _GAP * spreads[:-1]]
    found: Bools = np.abs(numbers - median) >= beyond.min(initial=np.inf)
    return found
