"""Privacy curves: how well any attacker can tell two neighboring data sets apart."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.optimize import brentq
from scipy.special import bdtr, expit, gammaln, logsumexp, ndtr

from fedlpl.theory import gaussian

Doubles = NDArray[np.float64]

_TAIL = 1e-13  # of a distribution's mass, which is moved to where it hurts most
_MAX_LOSS = 60.0  # nats; a larger one counts as certainty
_DEVIATIONS = 8.5  # beyond which a Gaussian has less than `_TAIL`
_POINTS = 4001  # at which one step's loss is worked out
_BINS_A_DEVIATION = 20
_MAX_BINS = 100_000  # of one step's loss


class Curve(ABC):
    """The limits that a mechanism sets on every attack that tells one input from another."""

    @abstractmethod
    def power(self, false_positives: float) -> float:
        """Return the highest true-positive rate of any test with this false-positive rate."""

    def gain_bits(self, values: int) -> float:
        """Return the most that it adds to a guess of a secret with this many values.

        The gain is greatest at even odds. "Is the guess s?" tests s against each other value, and
        a guess that is right with chance a has on average (1 - a) / (values - 1) false positives.
        """

        def room(right: float) -> float:
            return self.power((1 - right) / (values - 1)) - right

        if values < 2 or room(1 / values) <= 0:
            return 0.0
        return math.log2(values * brentq(room, 1 / values, 1.0, xtol=1e-15))

    def success(self, blind: float) -> float:
        """Return how often a guess at the input can succeed, if it does so often blind."""
        return self.power(blind)

    @abstractmethod
    def epsilon(self, delta: float) -> float:
        """Return an epsilon, in nats, that holds with this delta."""


@dataclass(frozen=True)
class Gaussian(Curve):
    """Gaussian noise, with the two inputs `separation` standard deviations apart."""

    separation: float

    def power(self, false_positives: float) -> float:
        return gaussian.power(false_positives, self.separation)

    def epsilon(self, delta: float) -> float:
        return gaussian.epsilon_at(delta, self.separation)


class ClippedGaussian(Gaussian):
    """Gaussian noise on inputs that all lie within half the `separation` of zero.

    A run on zeros tells nothing, and every real run is that close to it (Hayes et al., 2023).
    """

    def gain_bits(self, values: int) -> float:
        return gaussian.gain_bound_bits(self.separation, values)

    def success(self, blind: float) -> float:
        return gaussian.power(blind, self.separation / 2)


@dataclass(frozen=True)
class Pure(Curve):
    """So many `releases`, each with a pure epsilon and a maximal leakage in bits.

    None tell two inputs apart better than as many randomized responses (Kairouz et al., 2015).
    """

    each_epsilon: float
    each_bits: float
    releases: int

    def power(self, false_positives: float) -> float:
        return float(np.interp(false_positives, *self._tests))

    def gain_bits(self, values: int) -> float:
        if self.releases == 1:
            return self.each_bits
        return min(self.releases * self.each_bits, super().gain_bits(values))

    def epsilon(self, delta: float) -> float:
        return self.each_epsilon * self.releases

    @functools.cached_property
    def _tests(self) -> tuple[Doubles, Doubles]:
        """The false and true positives of each limit on how many of the responses say no."""
        limits, lie = np.arange(self.releases + 1), expit(-self.each_epsilon)
        accused, caught = (bdtr(limits, self.releases, no) for no in (1 - lie, lie))
        return np.append(0, accused), np.append(0, caught)


@dataclass(frozen=True)
class Worst(Curve):
    """What holds for everyone, where each has one of these curves."""

    curves: Sequence[Curve]

    def power(self, false_positives: float) -> float:
        return max(curve.power(false_positives) for curve in self.curves)

    def gain_bits(self, values: int) -> float:
        return max(curve.gain_bits(values) for curve in self.curves)

    def success(self, blind: float) -> float:
        return max(curve.success(blind) for curve in self.curves)

    def epsilon(self, delta: float) -> float:
        return max(curve.epsilon(delta) for curve in self.curves)


@dataclass(frozen=True)
class Losses(Curve):
    """A distribution of the privacy loss, on a grid, that is never kinder than the true one.

    Bin i has the loss `(first + i) * width`. The mass `certain` gives the input away. `looser` is
    a curve that also holds, and answers where the grid ends.
    """

    masses: Doubles
    first: int
    width: float
    certain: float
    looser: Curve

    def power(self, false_positives: float) -> float:
        caught, accused = self._tests()
        return min(float(np.interp(false_positives, accused, caught)), 1.0)

    def epsilon(self, delta: float) -> float:
        odds, deltas = self._deltas()
        least = math.log(odds[deltas <= delta].min(initial=math.inf))
        return min(least, self.looser.epsilon(delta))

    def composed(self, other: "Losses") -> "Losses":
        """Return the curve of this mechanism and another together. Both must have one `width`."""
        size = len(self.masses) + len(other.masses) - 1
        padded = fft.next_fast_len(size, real=True)
        product = fft.rfft(self.masses, padded) * fft.rfft(other.masses, padded)
        masses = fft.irfft(product, padded)[:size].clip(min=0)
        certain = self.certain + other.certain - self.certain * other.certain
        return Losses(masses, self.first + other.first, self.width, certain, self.looser).trimmed()

    def trimmed(self) -> "Losses":
        """Raise the lowest losses, and take the highest for certainty. Both only add to a leak."""
        masses, losses = self.masses, self._losses()
        low = (masses.cumsum() < _TAIL) | (losses < -_MAX_LOSS)
        high = (masses[::-1].cumsum()[::-1] < _TAIL) | (losses > _MAX_LOSS)
        if high.all():
            return Losses(np.zeros(1), 0, self.width, 1.0, self.looser)
        start = min(int(low.sum()), len(masses) - 1)
        end = max(len(masses) - int(high.sum()), start + 1)
        kept = masses[start:end].copy()
        kept[0] += masses[:start].sum()
        certain = self.certain + float(masses[end:].sum())
        return Losses(kept, self.first + start, self.width, certain, self.looser)

    def _losses(self) -> Doubles:
        return self.width * (self.first + np.arange(len(self.masses), dtype=np.float64))

    def _tests(self) -> tuple[Doubles, Doubles]:
        """Return the true and false positives of each threshold on the loss, the highest first."""
        masses, losses = self.masses[::-1], self._losses()[::-1]
        caught = self.certain + np.append(0, masses.cumsum())
        return caught, np.append(0, (masses * np.exp(-losses)).cumsum())

    def _deltas(self) -> tuple[Doubles, Doubles]:
        """Return e to the power of each epsilon on the grid that is not negative, and its delta."""
        odds = np.exp(self._losses()[::-1])
        caught, accused = (rates[:-1][odds >= 1] for rates in self._tests())
        return odds[odds >= 1], caught - odds[odds >= 1] * accused


@functools.lru_cache(maxsize=64)
def sampled_gaussian(noise: float, rate: float, steps: int, records: int = 1) -> Curve:
    """Return the curve of DP-SGD where so many `records` are replaced by others.

    Each is in a step with chance `rate`, and `noise` is the noise multiplier. At worst they all
    push one way and their replacements the other (Schuchardt et al., 2024).

    >>> round(sampled_gaussian(noise=20.0, rate=1.0, steps=100).separation, 6)
    1.0
    """
    unsampled = Gaussian(2 * records * math.sqrt(steps) / noise)
    if rate >= 1:
        return unsampled
    doubled, total = _one_step(noise, rate, records, unsampled), None
    for bit in reversed(f"{steps:b}"):
        if bit == "1":
            total = doubled if total is None else total.composed(doubled)
        doubled = doubled.composed(doubled)
    return total or unsampled


def _one_step(noise: float, rate: float, records: int, looser: Curve) -> Losses:
    """Each stretch of outputs gives its mass to the two nearest bins (Doroshenko et al., 2022)."""
    drawn = np.arange(records + 1)
    log_chances = gammaln(records + 1) - gammaln(drawn + 1) - gammaln(records - drawn + 1)
    log_chances += drawn * math.log(rate) + (records - drawn) * math.log1p(-rate)
    likely = log_chances > math.log(_TAIL / 1000)
    log_chances, shifts = log_chances[likely], drawn[likely] / noise

    def log_density(outputs: Doubles) -> Doubles:
        logs: Doubles = logsumexp(log_chances - (outputs[:, None] - shifts) ** 2 / 2, axis=1)
        return logs

    def above(outputs: Doubles, side: int) -> Doubles:
        pairs = zip(np.exp(log_chances), side * shifts, strict=True)
        return np.asarray(sum(chance * ndtr(shift - outputs) for chance, shift in pairs))

    outputs = np.linspace(-1, 1, _POINTS) * (shifts.max() + _DEVIATIONS)
    densities = log_density(outputs)
    losses = densities - densities[::-1]  # the other input's density is the mirror image
    reach = min(losses[-1], _MAX_LOSS)
    deviation = math.sqrt(np.average(losses.clip(-reach, reach) ** 2, weights=np.exp(densities)))
    width = max(deviation / _BINS_A_DEVIATION, 2 * reach / _MAX_BINS)
    half = int(reach / width)
    grid = width * np.arange(-half, half + 1)
    edges = np.interp(grid, losses, outputs)
    ours, theirs = above(edges, 1), above(edges, -1)
    within, others = -np.diff(ours), -np.diff(theirs)
    upward = np.clip((within - others * np.exp(grid[:-1])) / -math.expm1(-width), 0, within)
    masses = np.append(within - upward, 0) + np.append(max(1 - ours[0], 0), upward)
    return Losses(masses, -half, width, float(ours[-1]), looser).trimmed()
