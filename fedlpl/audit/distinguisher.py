"""Learns to tell a game's two sides apart, and says what its counts of hits prove.

A test fires `hits` times on one input and `false_hits` times on its neighbor, in `trials` each.
Each bound fails with chance at most `error`, over both its limits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri
from torch import Tensor

from fedlpl.audit.games import CanaryGame, Release
from fedlpl.common.arrays import Floats, Ints
from fedlpl.runtime.gauges import stepwise

_MAX_VALUES_AT_ONCE = 2**22
_MIN_TO_LEARN_FROM = 8
_MAX_FOR_COVARIANCE = 256  # coordinates
_RIDGE = 1e-6  # of the mean variance, so that a coordinate with no noise gets a finite weight
_BEYOND_FLOAT32 = 1e40  # stands for NaN and infinity, which can give an input away like any value
_THRESHOLDS = 60

_SCORES = (
    "the projection on the canary",
    "the length",
    "a learned weighting of the coordinates",
    "a learned direction",
)

# From hits, false hits and trials to a lower bound.
Bound = Callable[[Ints, Ints, int], Floats]


class Scorer:
    """Turns a game's outputs into a few scores.

    Spends some trials on learning where the two sides differ most, for their noise.
    """

    def __init__(self, game: CanaryGame, trials: int, rng: np.random.Generator) -> None:
        self.game = game
        self._rows = max(1, _MAX_VALUES_AT_ONCE // len(game.direction))
        trials = max(_MIN_TO_LEARN_FROM, min(trials, self._rows))
        one, other = (_finite(release(trials, rng)) for release in game.sides)
        shift = one.mean(dim=0) - other.mean(dim=0)
        noise = torch.cat([one - one.mean(dim=0), other - other.mean(dim=0)])
        variances = noise.square().mean(dim=0)
        ridge = _RIDGE * float(variances.mean()) or 1.0
        self._directions = [shift / (variances + ridge)]
        if len(shift) <= _MAX_FOR_COVARIANCE:  # finds noise that coordinates have in common
            covariance = noise.T @ noise / len(noise) + ridge * torch.eye(len(shift)).to(noise)
            self._directions.append(torch.linalg.solve(covariance, shift))

    def play(self, trials: int, rng: np.random.Generator) -> Floats:
        """Play fresh trials, and return their scores as [side, trial, score]."""
        return np.stack([self._scores(release, trials, rng) for release in self.game.sides])

    def _scores(self, release: Release, trials: int, rng: np.random.Generator) -> Floats:
        scores = []
        starts = range(0, trials, self._rows)
        for start in stepwise(starts, len(starts), 0.4):
            outputs = _finite(release(min(self._rows, trials - start), rng))
            known = [outputs @ self.game.direction.double(), outputs.norm(dim=1)]
            learned = [outputs @ direction for direction in self._directions]
            scores.append(torch.stack([*known, *learned], dim=1))
        return torch.cat(scores).cpu().numpy()


@dataclass(frozen=True)
class Rule:
    """A test that tells a game's sides apart.

    Guess `side` when `sign` times a score is above `threshold`. `promise` is only a forecast.
    """

    side: int
    score: int
    sign: int
    threshold: float
    promise: float

    @property
    def score_name(self) -> str:
        """The score that it looks at, in words."""
        return _SCORES[self.score]

    def hits(self, scores: Floats) -> tuple[int, int]:
        """Return how often it fires on its own side, and on the other."""
        fired = (self.sign * scores[:, :, self.score] > self.threshold).sum(axis=1)
        return int(fired[self.side]), int(fired[1 - self.side])


def best_rule(scores: Floats, bound: Bound) -> Rule:
    """Return the rule that gives the highest bound on these trials."""
    return max(_rules(scores, bound), key=lambda rule: rule.promise)


def _rules(scores: Floats, bound: Bound) -> Iterator[Rule]:
    _, trials, count = scores.shape
    for score in range(count):
        for sign in (1, -1):
            ordered = np.sort(sign * scores[:, :, score], axis=1)
            thresholds = _thresholds(ordered)
            fired = [trials - np.searchsorted(side, thresholds, side="right") for side in ordered]
            for side in (0, 1):
                promises = bound(fired[side], fired[1 - side], trials)
                best = int(promises.argmax())
                yield Rule(side, score, sign, float(thresholds[best]), float(promises[best]))


def _thresholds(scores: Floats) -> Floats:
    """Dense in the upper tail, and each midway between two values, so that none sits on a tie."""
    pooled = np.sort(scores, axis=None)
    half = len(pooled) // 2
    ranks = np.r_[np.geomspace(1, half, _THRESHOLDS), np.linspace(1, 2 * half, _THRESHOLDS), half]
    values = np.unique(pooled[-ranks.astype(int)])
    below = pooled[np.maximum(np.searchsorted(pooled, values) - 1, 0)]
    midpoints: Floats = (values + below) / 2
    return midpoints


def _finite(outputs: Tensor) -> Tensor:
    return outputs.double().nan_to_num(_BEYOND_FLOAT32, _BEYOND_FLOAT32, -_BEYOND_FLOAT32)


def upper_limit(count: ArrayLike, trials: int, error: float) -> Floats:
    """Return Clopper and Pearson's one-sided upper limit on a rate."""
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
    """Return the least μ of Gaussian DP at which a test could do this well."""
    rate, false_rate = _worst_rates(hits, false_hits, trials, error)
    bounds: Floats = ndtri(rate) - ndtri(false_rate)
    return bounds


def _worst_rates(
    hits: ArrayLike, false_hits: ArrayLike, trials: int, error: float
) -> tuple[Floats, Floats]:
    misses = trials - np.asarray(hits)
    return 1 - upper_limit(misses, trials, error / 2), upper_limit(false_hits, trials, error / 2)
