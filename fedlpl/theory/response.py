"""Randomized response as a channel."""

import math
from numbers import Integral, Real

import numpy as np

from fedlpl.theory.tables import MAX_TABLE_CELLS, Table

MAX_SYMBOLS = math.isqrt(MAX_TABLE_CELLS)


def randomized_response(symbols: int, epsilon: float) -> Table:
    """The channel that sends the true symbol e^epsilon times as often as each other one.

    >>> randomized_response(2, math.log(3)).round(6).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """
    if not isinstance(symbols, Integral) or not 1 <= symbols <= MAX_SYMBOLS:
        raise ValueError(f"symbols is {symbols!r}; give a whole number from 1 to {MAX_SYMBOLS:,}")
    if not (isinstance(epsilon, Real) and float(epsilon) >= 0):
        raise ValueError(f"epsilon is {epsilon}; give a number of nats, 0 or more")
    channel = np.full((symbols, symbols), math.exp(-epsilon))
    np.fill_diagonal(channel, 1)
    return channel / (1 + (symbols - 1) * math.exp(-epsilon))
