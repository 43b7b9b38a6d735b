"""Exact maximal leakage of the local mechanisms, for one message. ε is in nats.

Maximal leakage is log₂ ∫ sup_x p(z | x) dz. Each value is exact when the inputs fill the clipping
ball, and an upper bound otherwise. None depends on the ball's radius.
"""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from scipy import optimize, special

_LN2 = math.log(2)


def randomized_response_leakage_bits(epsilon: float, symbols: int) -> float:
    """Return the leakage: log₂ of `symbols` times the chance of sending the true one.

    >>> round(randomized_response_leakage_bits(1.0, 2), 6)
    0.548059
    """
    _check(epsilon, symbols, size_name="symbols")
    return (math.log(symbols) - math.log1p((symbols - 1) * math.exp(-epsilon))) / _LN2


def laplace_leakage_bits(epsilon: float, dimension: int) -> float:
    """Return the leakage of clipping to L1 norm C, then adding Laplace noise of scale 2C/ε.

    The integral is the series of exp(ε/2), cut off after the power `dimension`.
    """
    _check(epsilon, dimension)
    # Term k is ε/2k times the last, so past k = ε each term halves.
    powers = np.arange(1, int(min(dimension, epsilon + 64)) + 1, dtype=np.float64)
    log_terms = np.cumsum(math.log(epsilon / 2) - np.log(powers))
    return float(np.logaddexp(0, special.logsumexp(log_terms))) / _LN2


def duchi_leakage_bits(epsilon: float) -> float:
    """Return Duchi's leakage: under a bit, as the output only favors one half of the sphere."""
    return randomized_response_leakage_bits(epsilon, 2)


def duchi_radius(epsilon: float, dimension: int) -> float:
    """Return the norm of the output that makes Duchi's mechanism unbiased, at clipping norm 1."""
    _check(epsilon, dimension)
    return math.sqrt(math.pi) * float(special.poch(dimension / 2, 0.5)) / math.tanh(epsilon / 2)


@dataclass(frozen=True)
class PrivUnitParameters:
    """PrivUnitG (Asi, Feldman and Talwar) on a unit vector u.

    Draw a standard Gaussian vector whose component along u is at least `threshold` with
    probability `probability`, and below it otherwise. That component's mean is `mean`, so dividing
    by it gives an unbiased estimate of u, with mean squared error `mse`.
    """

    probability: float
    threshold: float
    mean: float
    mse: float


def privunit_parameters(epsilon: float, dimension: int) -> PrivUnitParameters:
    """Return the ε-LDP parameters with the least mean squared error."""
    _check(epsilon, dimension)

    def descent(threshold: float) -> float:
        # The error is (d + t·m)/m² − 1, and dm/dt = m(m − t); this is −m² times its derivative.
        mean = _privunit_mean(epsilon, threshold)
        return (mean - threshold) * (2 * dimension + threshold * mean) - mean

    threshold = float(optimize.brentq(descent, 0, math.sqrt(2 * epsilon) + 1, xtol=1e-300))
    mean = _privunit_mean(epsilon, threshold)
    log_odds = epsilon + special.log_ndtr(-threshold) - special.log_ndtr(threshold)
    return PrivUnitParameters(
        probability=float(special.expit(log_odds)),
        threshold=threshold,
        mean=mean,
        mse=(dimension - mean * (mean - threshold)) / mean**2,
    )


def privunit_leakage_bits(epsilon: float, dimension: int) -> float:
    """Return PrivUnitG's leakage at `privunit_parameters`.

    An output longer than the threshold is favored by some input.
    """
    threshold = privunit_parameters(epsilon, dimension).threshold
    log_long = _log_chi_square_tail(threshold**2, dimension)
    log_share = np.logaddexp(log_long + math.log(-math.expm1(-epsilon)), -epsilon)
    return (_log_favor(epsilon, threshold) + float(log_share)) / _LN2


def _log_favor(epsilon: float, threshold: float) -> float:
    """PrivUnitG's density over the Gaussian's above the threshold; below, it is ε nats less."""
    above, below = special.log_ndtr(-threshold), special.log_ndtr(threshold)
    return -float(np.logaddexp(above, below - epsilon))


def _privunit_mean(epsilon: float, threshold: float) -> float:
    log_density = -(threshold**2 + math.log(2 * math.pi)) / 2
    return -math.expm1(-epsilon) * math.exp(log_density + _log_favor(epsilon, threshold))


def _log_chi_square_tail(square: float, dimension: int) -> float:
    half = square / 2
    tail = float(special.gammaincc(dimension / 2, half))
    if tail > 1e-250:
        return math.log(tail)
    # SciPy's tail underflows near ε = 700. For a whole number of degrees it is a finite sum.
    powers = np.arange(dimension / 2 - 1, -0.25, -1)
    terms = powers * math.log(half) - half - special.gammaln(powers + 1)
    if dimension % 2:
        terms = np.append(terms, _LN2 + special.log_ndtr(-math.sqrt(square)))
    return float(special.logsumexp(terms))


def _check(epsilon: float, size: int, size_name: str = "dimension") -> None:
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon is {epsilon}; give a finite number above 0")
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"{size_name} is {size!r}; give a whole number, 1 or more")
