"""DP-SGD's epsilon as Opacus counts it, and the noise that keeps a run within one."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence

from fedlpl.theory import gaussian

# Runs of equal steps, as Opacus keeps them: (noise multiplier, sampling rate, steps).
History = tuple[tuple[float, float, int], ...]

# The PRV accountant's grid grows with epsilon, and takes gigabytes where privacy is long gone.
_MAX_EPSILON_FOR_PRV = 50.0
_ORDERS = (*(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)


@functools.lru_cache(maxsize=256)
def epsilon_spent(history: History, delta: float) -> float:
    """Return the least of three valid epsilons: PRV's, RDP's, and that with no subsampling."""
    separation = sum(steps / noise**2 for noise, _, steps in history) ** 0.5
    unsampled = gaussian.epsilon_at(delta, separation)
    if all(rate == 1 for _, rate, _ in history):
        return unsampled
    from opacus.accountants import PRVAccountant

    exact = PRVAccountant()
    exact.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on RDP's orders; any order gives a valid bound
        bound = min(unsampled, _renyi(history, delta))
        if bound <= _MAX_EPSILON_FOR_PRV:
            # Its slack is added to epsilon, so it must be small beside epsilon.
            slack = min(max(bound / 200, 2e-3), 0.1)
            with contextlib.suppress(ValueError, RuntimeError):  # it can lose all precision
                bound = min(bound, float(exact.get_epsilon(delta, eps_error=slack)))
    return max(bound, 0.0)


def worst_off(
    noise: float, delta: float, exposures: Sequence[tuple[float, int]]
) -> tuple[float, int]:
    """Return the sampling rate and steps that spend the most. The quick bound rules most out."""
    if len(exposures) == 1:
        return exposures[0]
    spent: dict[tuple[float, int], float] = {}
    for bound, exposure in sorted(
        ((_renyi(((noise, *x),), delta), x) for x in exposures), reverse=True
    ):
        if spent and bound <= max(spent.values()):
            break
        spent[exposure] = epsilon_spent(((noise, *exposure),), delta)
    return max(spent, key=spent.__getitem__)


@functools.lru_cache(maxsize=1024)
def _renyi(history: History, delta: float) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on RDP's orders; any order gives a valid bound
        return float(accountant.get_epsilon(delta, alphas=_ORDERS))


@functools.lru_cache(maxsize=256)
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Return the least noise, to within a half percent, that keeps the run within `epsilon`."""
    ample = 1.001 * steps**0.5 / gaussian.separation_for(epsilon, delta)  # with no sampling
    return least_noise(
        lambda noise: epsilon_spent(((noise, rate, steps),), delta) <= epsilon, ample
    )


def least_noise(enough: Callable[[float], bool], ample: float) -> float:
    """Return the least noise that is `enough`, to within a half percent, given some that is."""
    high, low = ample, ample / 2
    while enough(low):
        high, low = low, low / 2
    while high / low > 1.005:
        middle = (high * low) ** 0.5
        high, low = (middle, low) if enough(middle) else (high, middle)
    return float(high)
