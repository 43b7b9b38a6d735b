"""The exact privacy curve of the Gaussian mechanism, and the gain that it allows.

`separation` is the μ of Gaussian DP (Dong, Roth and Su): how many standard deviations of the noise
apart two inputs can lie. Over T independent releases it grows by the square root of T.
"""

import math
from collections.abc import Callable

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri


def delta_at(epsilon: float, separation: float) -> float:
    """Return the least delta for which the mechanism is (epsilon, delta)-private, in nats."""
    middle = epsilon / separation
    far_tail = math.exp(epsilon + log_ndtr(-separation / 2 - middle))
    return float(ndtr(separation / 2 - middle)) - far_tail


def epsilon_at(delta: float, separation: float) -> float:
    """Return the least epsilon for which the mechanism is (epsilon, delta)-private."""
    if delta_at(0.0, separation) <= delta:
        return 0.0
    return _root(lambda epsilon: delta - delta_at(epsilon, separation))


def separation_for(epsilon: float, delta: float) -> float:
    """Return the largest separation, and so the least noise, that is (epsilon, delta)-private.

    >>> round(2 / separation_for(2.0, 1e-5), 6)
    3.987625
    """
    return _root(lambda separation: delta_at(epsilon, separation) - delta)


def gain_bound_bits(separation: float, values: int = 2) -> float:
    """Return the most that one release can add to a guess of a secret with this many values.

    Every input must lie within half the separation of one point, as clipped ones do of zero. From
    that point, a guess at even odds is right once in `values`.
    """
    return math.log2(values * power(1 / values, separation / 2))


def separation_for_gain(bits: float) -> float:
    """Return the largest separation at which a yes-or-no secret gains no more than this.

    >>> round(separation_for_gain(0.1462), 3)
    0.268
    """
    return 2 * float(ndtri(2 ** (bits - 1)))


def power(false_positives: float, separation: float) -> float:
    """Return the highest true-positive rate of any test with this false-positive rate.

    >>> round(power(0.01, 0.5016), 4)
    0.034
    """
    return float(ndtr(ndtri(false_positives) + separation))


def separation_for_power(false_positives: float, most: float) -> float:
    """Return the largest separation at which `power` is no more than `most`.

    >>> round(separation_for_power(0.01, 0.05), 4)
    0.6815
    """
    return float(ndtri(most) - ndtri(false_positives))


def _root(increasing: Callable[[float], float]) -> float:
    """The positive root of an increasing function."""
    low = high = 1.0
    while increasing(low) > 0:
        low /= 2
    while increasing(high) < 0:
        high *= 2
    return low if low == high else float(brentq(increasing, low, high, xtol=1e-300, rtol=1e-14))
