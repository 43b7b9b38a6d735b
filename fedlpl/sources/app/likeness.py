"""Compares made-up updates with an app's real ones, as two samples."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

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
_AT_ONCE = 2**19  # values. A fresh copy of a large model's updates costs more than the sums in it
_MAX_FOR_NOISE = 2**19  # weights, among which it is looked for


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
        common, spread = max(_common(rows), 0.0), float(_spread(rows))
        real, own = (common + spread / n for n in (self._summed or self.clients, len(rows)))
        return common / math.sqrt(real * own + _TINY)

    def length(self, ours: Tensor, noise: float) -> float:
        """Return how many times as long as ours, with this noise, the real ones are."""
        own = _energy(ours) + noise**2 * ours.shape[1]
        if self._summed:
            own = (common := max(_common(ours), 0)) + (own - common) / self._summed
        return math.sqrt(self._real_energy / (own + _TINY))

    def scatter(self, ours: Tensor) -> float:
        """Return how many times as far apart as the real ones ours are, squared; 1 if unknown."""
        if self._summed or self.clients < 2:
            return 1.0
        return float(_spread(ours) / (self._real_spread + _TINY))

    def factor(self, ours: Tensor) -> float:
        """Return what ours must be multiplied by. Their common part is untouched by noise."""
        if self.added_noise(ours) and _common(ours) > _COHERENT * _energy(ours):
            mean = ours.mean(dim=0)
            return max(float(mean @ self._real_mean / (mean @ mean + _TINY)), 0.5)
        return max(self.length(ours, 0.0), 1e-3) if ours.any() else 1e-3

    def along(self, ours: Tensor, gradient: Tensor) -> float:
        """Return how many times this mean gradient they are."""
        common, energy = _common(ours), _energy(ours)
        length = math.sqrt(common if common > _COHERENT * energy else energy)
        return length / float(gradient.norm() + _TINY)

    def added_noise(self, ours: Tensor) -> float:
        """Return the deviation of what the real ones have beyond ours, where training moves least.

        It is 0 if too small to matter. Half of ours find those weights, and the rest are compared.
        """
        if self._untouched:
            return 0.0
        theirs, ours = self._real[:, self._some], ours[:, self._some]
        finders, others = ours.tensor_split(2)
        quiet = finders.norm(dim=0).argsort(stable=True)[: math.ceil(_QUIET_SHARE * ours.shape[1])]
        real, own = (
            (_DEVIATION_OVER_MEDIAN * float(each[:, quiet].abs().median())) ** 2
            for each in (theirs, others)
        )
        matters = real - own > max(own, _NOTICEABLE_NOISE * float(theirs.square().mean()))
        return math.sqrt((real - own) * max(self._summed, 1)) if matters else 0.0

    def misfit(self, ours: Tensor) -> float:
        """Return how far the means are apart, in units of the clients' own spread, squared.

        That is for the updates as they are, and for a few numbers that show the size of a step.
        """
        if self._summed:
            return float(_gap(self._real[0], ours) / (_spread(ours) + _TINY))
        gap = _gap(self._real_mean, ours)
        if noise := self.added_noise(ours):  # which leaves only the mean to go by
            chance = noise**2 / self.clients
            spread = _spread(ours) + _BY_CHANCE * chance
            return max(float((gap - chance * ours.shape[1]) / spread), 0.0)
        whole = float(gap / (self._yardstick(self._real_spread, partial(_spread, ours)) + _TINY))
        real, own = self._real_summaries, self._summaries(ours)
        apart = (real.mean(dim=0) - own.mean(dim=0)).square()
        spread = self._yardstick(real.var(0, correction=int(self.clients > 1)), partial(own.var, 0))
        return whole + float((apart / (spread + _TINY)).log1p().mean())

    def _yardstick(self, real: Tensor, ours: Callable[[], Tensor]) -> Tensor:
        """Only the real spread counts where it is known, or a wild recipe would fit anything."""
        if self.clients > _TOO_FEW:
            return real
        return (real * (self.clients - 1) / self.clients + ours()) / 2

    @cached_property
    def _real_mean(self) -> Tensor:
        return self._real.mean(dim=0)

    @cached_property
    def _real_energy(self) -> float:
        return _energy(self._real)

    @cached_property
    def _real_spread(self) -> Tensor:
        return _spread(self._real)

    @cached_property
    def _real_summaries(self) -> Tensor:
        return self._summaries(self._real)

    @cached_property
    def _untouched(self) -> bool:
        return 1 - int(self._real.count_nonzero()) / self._real.numel() > _UNTOUCHED

    @cached_property
    def _some(self) -> Tensor | slice:
        """All the weights, or a sample of very many."""
        if (count := len(self.weights)) <= _MAX_FOR_NOISE:
            return slice(None)
        generator = torch.Generator().manual_seed(0)
        return torch.randint(count, (_MAX_FOR_NOISE,), generator=generator).sort().values

    def _first_layer(self, updates: Tensor) -> Tensor:
        parts: Sequence[Tensor] = updates.split(self._sizes, dim=1)
        return parts[self._matrices[0] if self._matrices else 0]

    def _summaries(self, updates: Tensor) -> Tensor:
        """Return [client, number]: each tensor's length and flatness, and how unevenly layers grow.

        Adam moves all weights about as far, so its updates are flat.
        Under infinitely small steps, two layers with a ReLU between them gain the same squared
        length. What one gains beyond the other grows with the step's size.
        """
        parts = zip(updates.split(self._sizes, 1), self.weights.split(self._sizes), strict=True)
        squares, sizes, along = torch.stack([_sums(*part) for part in parts], dim=1)
        gains = squares - 2 * along
        uneven = [gains[a:b].sum(dim=0) - gains[b] for a, b in itertools.pairwise(self._matrices)]
        chosen = self._matrices or [0]
        lengths, sums = ((x[chosen] + _TINY).log() for x in (squares.sqrt(), sizes))
        return torch.stack([*lengths, *(sums - lengths), *uneven], dim=1)


def is_noise(ours: Tensor, twins: Tensor) -> bool:
    """Say whether two clients with the same records differ nearly as much as they move."""
    return _energy(twins.diff(dim=0)) > _energy(ours)


def _width(rows: Tensor) -> int:
    return max(_AT_ONCE // len(rows), 1)


def _blocks(rows: Tensor) -> Sequence[Tensor]:
    return torch.split(rows, _width(rows), dim=1)


def _sums(rows: Tensor, weights: Tensor) -> Tensor:
    """Return [3, row]: the sums of their squares, their sizes, and their products with these."""
    total = rows.new_zeros(3, len(rows), dtype=torch.float64)
    for block, start in zip(_blocks(rows), weights.split(_width(rows)), strict=True):
        x = block.double()
        along = x @ start.double()
        total += torch.stack([x.norm(dim=1).square(), x.abs_().sum(dim=1), along])
    return total


def _energy(rows: Tensor) -> float:
    squares = [block.double().norm(dim=1).square() for block in _blocks(rows)]
    return float(torch.stack(squares).sum(dim=0).median())


def _spread(rows: Tensor) -> Tensor:
    """Return the sum of the columns' variances, or 0 for one row."""
    squares = [(x - x.mean(dim=0)).square_().sum() for x in _blocks(rows)]
    return torch.stack(squares).sum() / max(len(rows) - 1, 1)


def _gap(point: Tensor, rows: Tensor) -> Tensor:
    """Return the squared distance of their mean from a point."""
    return rows.mean(dim=0).sub_(point).square_().sum()


def _common(rows: Tensor) -> float:
    """Return the squared length of their mean, less what chance adds to it."""
    return float(rows.mean(dim=0).square_().sum() - _spread(rows) / len(rows))
