"""Tells the axis of a series that holds different quantities from the one that holds its steps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_VALUES = 2_000_000
_MIN_JUMP = 0.25
_CLEARLY_MORE = 3


def axis_of_quantities(records: NDArray[Any]) -> int | None:
    """Return the axis of two along which the level and the scale jump about, if one stands out.

    Neighboring steps or pixels are alike in both, and a pulse and a temperature are not.

    >>> noise = np.random.default_rng(0).normal(size=(50, 6, 8))
    >>> axis_of_quantities(noise), axis_of_quantities(noise * [1, 50, 2, 9, 1, 30, 4, 80])
    (None, 1)
    """
    if records.ndim != 3 or min(records.shape) < 2:
        return None
    sample = records[: max(2, _SAMPLE_VALUES // records[0].size)].astype(np.float64)
    jumps = _mean_jump(sample, (0, 2)), _mean_jump(sample, (0, 1))
    stands_out = max(jumps) > max(_MIN_JUMP, _CLEARLY_MORE * min(jumps))
    return int(np.argmax(jumps)) if stands_out else None


def _mean_jump(records: NDArray[np.float64], over: tuple[int, int]) -> float:
    """Return how much neighbors differ on average, beyond what so few values do by chance."""
    varies = np.ptp(records, axis=over) > 0
    mean, spread = records.mean(axis=over)[varies], records.std(axis=over)[varies]
    if len(mean) < 2:
        return 0.0
    of_level = np.log1p(abs(np.diff(mean)) / (spread[1:] + spread[:-1]))
    by_chance = 2 / math.sqrt(records.size / len(varies))
    return max(0.0, float(np.mean(abs(np.diff(np.log(spread))) + of_level)) - by_chance)
