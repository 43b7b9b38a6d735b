"""Compares made-up updates with an app's real ones, as two samples."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedlpl.sources.app.rounds import Round

_QUIET_SHARE = 0.1
_DEVIATION_OVER_MEDIAN = 1.4826  # of a Gaussian's magnitude
_NOTICEABLE_NOISE = 0.3  # of an update's energy
_UNTOUCHED = 1e-3  # of the weights; noise would move them all
_COHERENT = 0.25  # the share of their energy that updates have in common, if they pull one way
_BY_CHANCE = 60  # so that a gain in fit which counts is one of three standard errors
_TOO_FEW = 4  # clients, to show their spread
_MAX_COMPARED = 64
_TINY = 1e-30


class Likeness:
    """Holds the real updates of one round. Each method takes `ours`, with a row for each client.

    Where they were `summed`, only their mean is known, and so only means are compared.
    """

    def __init__(self, real: Round, parameters: Sequence[Tensor], summed: bool) -> None:
        self._summed = len(real.updates) * summed
        self.weights, self._real = real.weights, real.updates[:_MAX_COMPARED]
        self.clients = len(self._real)
        # Without it, a recipe that only adds randomness would seem to fit better.
        self.knows_spread = self.clients > _TOO_FEW and not summed
        self._sizes = [x.numel() for x in parameters]
        self._matrices = [at for at, x in enumerate(parameters) if x.dim() > 1]

    def agreement(self, ours: Tensor) -> float:
        """Return the cosine of the means in the first layer, where another encoding shows."""
        one, other = (self._first_layer(x).mean(dim=0) for x in (ours, self._real))
        return float(torch.cosine_similarity(one, other, dim=0, eps=_TINY))

    def attainable(self, ours: Tensor) -> float:
        """Return about what the agreement would be if the real clients were like ours."""
        rows = self._first_layer(ours)
        common, spread = max(_common(rows), 0.0), float(rows.var(dim=0).sum())
        real, own = (common + spread / n for n in (self._summed or self.clients, len(rows)))
        return common / math.sqrt(real * own + _TINY)

    def length(self, ours: Tensor, noise: float) -> float:
        """Return how many times as long as ours, with this noise, the real ones are."""
        own = _energy(ours) + noise**2 * ours.shape[1]
        if self._summed:
            own = (common := max(_common(ours), 0)) + (own - common) / self._summed
        return math.sqrt(_energy(self._real) / (own + _TINY))

    def scatter(self, ours: Tensor) -> float:
        """Return how many times as far apart as the real ones ours are, squared; 1 if unknown."""
        if self._summed or self.clients < 2:
            return 1.0
        return float(ours.var(dim=0).sum() / (self._real.var(dim=0).sum() + _TINY))

    def factor(self, ours: Tensor) -> float:
        """Return what ours must be multiplied by. Their common part is untouched by noise."""
        mean, real = ours.mean(dim=0), self._real.mean(dim=0)
        along = float(mean @ real / (mean @ mean + _TINY))
        if self.added_noise(ours) and _common(ours) > _COHERENT * _energy(ours):
            return max(along, 0.5)
        return max(self.length(ours, 0.0), 1e-3) if ours.any() else 1e-3

    def along(self, ours: Tensor, gradient: Tensor) -> float:
        """Return how many times this mean gradient they are."""
        coherent = _common(ours) > _COHERENT * _energy(ours)
        return math.sqrt(_common(ours) if coherent else _energy(ours)) / float(
            gradient.norm() + _TINY
        )

    def added_noise(self, ours: Tensor) -> float:
        """Return the deviation of what the real ones have beyond ours, where training moves least.

        It is 0 if too small to matter. Half of ours find those weights, and the rest are compared.
        """
        if (self._real == 0).float().mean() > _UNTOUCHED:
            return 0.0
        finders, others = ours.tensor_split(2)
        quiet = finders.norm(dim=0).argsort(stable=True)[: math.ceil(_QUIET_SHARE * ours.shape[1])]
        real, own = (
            (_DEVIATION_OVER_MEDIAN * float(each[:, quiet].abs().median())) ** 2
            for each in (self._real, others)
        )
        matters = real - own > max(own, _NOTICEABLE_NOISE * float(self._real.square().mean()))
        return math.sqrt((real - own) * max(self._summed, 1)) if matters else 0.0

    def misfit(self, ours: Tensor) -> float:
        """Return how far the means are apart, in units of the clients' own spread, squared.

        That is for the updates as they are, and for a few numbers that show the size of a step.
        """
        if self._summed:
            apart = (self._real[0] - ours.mean(dim=0)).square().sum()
            return float(apart / (ours.var(dim=0).sum() + _TINY))
        if noise := self.added_noise(ours):  # which leaves only the mean to go by
            chance = noise**2 / self.clients
            apart = (self._real.mean(dim=0) - ours.mean(dim=0)).square().sum()
            spread = ours.var(dim=0).sum() + _BY_CHANCE * chance
            return max(float((apart - chance * ours.shape[1]) / spread), 0.0)
        apart, spread = _apart(self._real, ours)
        whole = float(apart.sum() / (spread.sum() + _TINY))
        apart, spread = _apart(self._summaries(self._real), self._summaries(ours))
        return whole + float((apart / (spread + _TINY)).log1p().mean())

    def _first_layer(self, updates: Tensor) -> Tensor:
        parts: Sequence[Tensor] = updates.split(self._sizes, dim=1)
        return parts[self._matrices[0] if self._matrices else 0]

    def _summaries(self, updates: Tensor) -> Tensor:
        """Return [client, number]: each tensor's length and flatness, and how unevenly layers grow.

        Adam moves all weights about as far, so its updates are flat.
        Under infinitely small steps, two layers with a ReLU between them gain the same squared
        length. What one gains beyond the other grows with the step's size.
        """
        parts = updates.double().split(self._sizes, dim=1)
        starts = self.weights.double().split(self._sizes)
        gains = torch.stack([(x * (x - 2 * w)).sum(1) for x, w in zip(parts, starts, strict=True)])
        uneven = [gains[a:b].sum(dim=0) - gains[b] for a, b in itertools.pairwise(self._matrices)]
        chosen = [parts[at] for at in self._matrices or [0]]
        lengths, sums = ([(x.norm(p, dim=1) + _TINY).log() for x in chosen] for p in (2, 1))
        flatness = [one - two for one, two in zip(sums, lengths, strict=True)]
        return torch.stack([*lengths, *flatness, *uneven], dim=1)


def is_noise(ours: Tensor, twins: Tensor) -> bool:
    """Say whether two clients with the same records differ nearly as much as they move."""
    return _energy(twins.diff(dim=0)) > _energy(ours)


def _energy(rows: Tensor) -> float:
    return float(rows.double().square().sum(dim=1).median())


def _common(rows: Tensor) -> float:
    """Return the squared length of their mean, less what chance adds to it."""
    chance = float(rows.var(dim=0).sum()) / len(rows) if len(rows) > 1 else 0.0
    return float(rows.mean(dim=0).square().sum()) - chance


def _apart(real: Tensor, ours: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each column, the squared gap between the means and the spread of the rows.

    Only the real ones' spread counts where it is known, or a wild recipe would fit anything.
    """
    spread = (
        real.var(dim=0) if len(real) > _TOO_FEW else (real.var(0, correction=0) + ours.var(0)) / 2
    )
    return (real.mean(dim=0) - ours.mean(dim=0)).square(), spread
