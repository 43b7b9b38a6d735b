"""Opacus's optimizer and accountants, set up the one way that the defenses use them."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fedlpl.theory import gaussian

SLOW_IMPORTS = ("opacus",)

# Runs of equal steps, as Opacus keeps them: (noise multiplier, sampling rate, steps).
History = tuple[tuple[float, float, int], ...]

# The PRV accountant's grid grows with epsilon, and takes gigabytes where privacy is long gone.
_MAX_EPSILON_FOR_PRV = 50.0
_ORDERS = (*(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)


def private_optimizer(parameters: Sequence[torch.Tensor], noise: float, clip: float) -> Any:
    """Return an optimizer of Opacus that clips and noises, and never steps.

    Its `pre_step()` leaves the noised sum of the clipped samples in each `.grad`.
    """
    from opacus.optimizers import DPOptimizer

    # It never steps, and making one of torch's optimizers takes seconds of imports.
    idle = SimpleNamespace(param_groups=[{"params": list(parameters)}], defaults={}, state={})
    idle.zero_grad = lambda set_to_none: None
    return DPOptimizer(
        idle,
        noise_multiplier=noise,
        max_grad_norm=clip,
        expected_batch_size=None,
        loss_reduction="sum",
    )


def counted(history: History, noise: float, rate: float) -> History:
    """The history after one more step."""
    if history and history[-1][:2] == (noise, rate):
        return (*history[:-1], (noise, rate, history[-1][2] + 1))
    return (*history, (noise, rate, 1))


@functools.lru_cache(maxsize=256)
def epsilon_spent(history: History, delta: float) -> float:
    """The least of three valid bounds: PRV, RDP, and the exact curve with no subsampling."""
    from opacus.accountants import PRVAccountant

    separation = sum(steps / noise**2 for noise, _, steps in history) ** 0.5
    unsampled = gaussian.epsilon_at(delta, separation)
    if all(rate == 1 for _, rate, _ in history):
        return unsampled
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


def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least noise, to within a half percent, that keeps the run within `epsilon`."""

    def enough(noise: float) -> bool:
        return epsilon_spent(((noise, rate, steps),), delta) <= epsilon

    high = 1.001 * steps**0.5 / gaussian.separation_for(epsilon, delta)  # ample with no sampling
    low = high / 2
    while enough(low):
        high, low = low, low / 2
    while high / low > 1.005:
        middle = (high * low) ** 0.5
        high, low = (middle, low) if enough(middle) else (high, middle)
    return float(high)
