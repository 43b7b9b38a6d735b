"""What counts of hits prove. Each bound fails with chance at most `error`, over both its limits.

A test fires `hits` times on one input and `false_hits` times on its neighbor, in `trials` each.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri

from fedlpl.common.arrays import Floats


def upper_limit(count: ArrayLike, trials: int, error: float) -> Floats:
    """Clopper and Pearson's one-sided limit on a rate."""
    counts = np.asarray(count)
    limits = betaincinv(counts + 1, np.maximum(trials - counts, 1), 1 - error)
    return np.where(counts < trials, limits, 1.0)


def epsilon_lower(
    hits: ArrayLike, false_hits: ArrayLike, trials: int, error: float, delta: float
) -> Floats:
    """Return the least epsilon that these counts allow.

    Any (epsilon, delta)-private mechanism has rate <= e^epsilon * false rate + delta.
    """
    rate, false_rate = _worst_rates(hits, false_hits, trials, error)
    with np.errstate(divide="ignore"):
        bounds: Floats = np.log(np.maximum(rate - delta, 0) / false_rate)
    return bounds


def separation_lower(hits: ArrayLike, false_hits: ArrayLike, trials: int, error: float) -> Floats:
    """How many deviations apart two Gaussians would have to be, for a test to do this well."""
    rate, false_rate = _worst_rates(hits, false_hits, trials, error)
    bounds: Floats = ndtri(rate) - ndtri(false_rate)
    return bounds


def _worst_rates(
    hits: ArrayLike, false_hits: ArrayLike, trials: int, error: float
) -> tuple[Floats, Floats]:
    misses = trials - np.asarray(hits)
    return 1 - upper_limit(misses, trials, error / 2), upper_limit(false_hits, trials, error / 2)
