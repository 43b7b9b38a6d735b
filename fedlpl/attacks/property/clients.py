"""The public rules by which probes, controls and shadow clients get their records."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedlpl.common.arrays import Bools, Floats, Ints

_RAKING_PASSES = 12
_SHARED = 0.02  # of their records, that clients may have in common and still count as apart
_TILT = 1.5  # the standard deviation of a graded client's log odds of a property
_QUIRK = 1.0  # and of its taste for one input, by which real clients differ too


@dataclass(frozen=True)
class Stock:
    """A pool of records to deal out. `holds` is [property, record]; a unit is, say, a person."""

    labels: Ints
    holds: Bools
    units: Ints
    classes: int

    def of(self, rows: Ints, properties: Sequence[int]) -> "Stock":
        """Return these rows, with these properties alone."""
        return Stock(
            self.labels[rows], self.holds[list(properties)][:, rows], self.units[rows], self.classes
        )


def _distinct(holds: Bools) -> tuple[Bools, Ints]:
    """Return the records' distinct patterns, and each one's. Sorting whole rows is far slower."""
    codes = first = np.zeros(holds.shape[1], dtype=np.int64)
    for row in holds:
        _, first, codes = np.unique(2 * codes + row, return_index=True, return_inverse=True)
    return holds.T[first], codes


class Design:
    """A probe design: clients with one mix of labels, and an independent coin for each property.

    Where a coin says yes, `share` of each label's records have the property, as far as the data
    allows. Where it says no, none has.
    """

    def __init__(self, stock: Stock, clients: int, share: float, rng: np.random.Generator) -> None:
        self._stock, self._rng = stock, rng
        coins = np.arange(clients) < clients // 2
        self.secrets: Bools = np.stack([rng.permutation(coins) for _ in stock.holds], axis=1)
        self._patterns, self._pattern_of = _distinct(stock.holds)
        self._supply = np.zeros((len(self._patterns), stock.classes))
        np.add.at(self._supply, (self._pattern_of, stock.labels), 1)
        # A label can be matched only if some record of it has none of the properties.
        usable = self._supply[~self._patterns.any(axis=1)].sum(axis=0) > 0
        self.mix: Floats = np.where(usable, self._supply.sum(axis=0), 0) / len(stock.labels)
        self.coverage = float(self.mix.sum())
        self.mix /= self.coverage or 1.0
        kinds, self._kind_of = np.unique(self.secrets, axis=0, return_inverse=True)
        self._chances = np.stack([self._raked(secrets, share) for secrets in kinds])

    @property
    def reached(self) -> Floats:
        """For each property, the mean share of it among the clients that have it."""
        shares = (self._chances @ self.mix @ self._patterns)[self._kind_of]
        means: Floats = (shares * self.secrets).sum(axis=0) / self.secrets.sum(axis=0)
        return means

    def capacity(self, most: int) -> int:
        """Return the most records that each client can hold while next to none are shared."""
        demand = self._chances[self._kind_of].sum(axis=0) * self.mix
        for size in range(most, 0, -1):
            if (demand * size - self._supply).clip(min=0).sum() <= _SHARED * demand.sum() * size:
                return size
        return 0

    def clients(self, size: int) -> list[Ints]:
        """Return each one's records. None is dealt twice until all of its kind have been."""
        counts, queues = self._rounded(self.mix, size), self._queues()
        dealt = np.zeros(self._supply.shape, dtype=np.int64)
        clients = []
        for kind in self._kind_of:
            rows = []
            for label in np.flatnonzero(counts):
                wanted = self._rounded(self._chances[kind, :, label], counts[label])
                for pattern in np.flatnonzero(wanted):
                    places = dealt[pattern, label] + np.arange(wanted[pattern])
                    rows.append(queues[int(pattern), int(label)].take(places, mode="wrap"))
                dealt[:, label] += wanted
            clients.append(np.concatenate(rows))
        return clients

    def _raked(self, secrets: Bools, share: float) -> Floats:
        """Return P(pattern | label): the data's own, tilted until each share is met."""
        forbidden = self._patterns[:, ~secrets].any(axis=1, keepdims=True)
        chances: Floats = np.where(forbidden, 0.0, self._supply)
        for has in [*self._patterns.T[secrets]] * _RAKING_PASSES:
            for side, wanted in ((has, share), (~has, max(1 - share, 1e-9))):
                chances[side] *= wanted / chances[side].sum(axis=0).clip(min=1e-300)
        chances /= chances.sum(axis=0).clip(min=1e-300)
        return chances

    def _rounded(self, chances: Floats, total: int) -> Ints:
        """Round to whole counts with this total, without bias."""
        ends = np.floor(np.cumsum(chances) * total + self._rng.uniform(1e-6, 1 - 1e-6))
        counts: Ints = np.diff(ends.astype(np.int64), prepend=0)
        return counts

    def _queues(self) -> dict[tuple[int, int], Ints]:
        """Shuffle each kind of record, with a unit's side by side so that few clients share it."""
        units = np.unique(self._stock.units, return_inverse=True)[1]
        order = np.argsort(self._rng.permutation(units.max() + 1)[units], kind="stable")
        cells = (self._pattern_of * self._stock.classes + self._stock.labels)[order]
        return {
            divmod(int(cell), self._stock.classes): order[cells == cell]
            for cell in np.unique(cells)
        }


@dataclass(frozen=True, kw_only=True)
class ClientPrior(ABC):
    """How the clients that an attacker is asked about differ, so that its shadows can too."""

    labels_differ: ClassVar[bool] = False

    properties: tuple[int, ...] = ()  # in which they differ; by default all

    @abstractmethod
    def shadows(
        self, stock: Stock, inputs: Tensor, count: int, rng: np.random.Generator
    ) -> list[Ints]:
        """Return so many clients' positions in the stock, whose records' `inputs` these are."""

    @abstractmethod
    def tilt(self, rates: Floats) -> Floats:
        """Return how a change of share spreads over the labels, from P(property | label)."""


@dataclass(frozen=True)
class StagedClients(ClientPrior):
    """Clients that are dealt by a `Design` on these properties."""

    size: int
    share: float = 0.5

    def shadows(
        self, stock: Stock, inputs: Tensor, count: int, rng: np.random.Generator
    ) -> list[Ints]:
        design = Design(
            stock.of(np.arange(len(stock.labels)), self.properties), count, self.share, rng
        )
        if not design.coverage:
            return [rng.choice(len(stock.labels), self.size) for _ in range(count)]
        return design.clients(self.size)

    def tilt(self, rates: Floats) -> Floats:
        return np.ones_like(rates)


@dataclass(frozen=True)
class GradedClients(ClientPrior):
    """Clients like real ones, of these `sizes` and `mixes` of labels, with any shares.

    With `by_label`, a client may be rich in a property under one label and poor under another.
    """

    labels_differ = True

    sizes: Sequence[int]
    mixes: Floats
    by_label: bool = False

    def shadows(
        self, stock: Stock, inputs: Tensor, count: int, rng: np.random.Generator
    ) -> list[Ints]:
        clients = []
        for like in rng.integers(len(self.sizes), size=count):
            odds = rng.normal(0, _TILT, len(stock.holds)) @ stock.holds
            if self.by_label:  # half of the variance
                tilts = rng.normal(0, _TILT, (len(stock.holds), stock.classes))[:, stock.labels]
                odds = (odds + (tilts * stock.holds).sum(axis=0)) / np.sqrt(2)
            values = inputs.flatten(1)[:, rng.integers(inputs[0].numel())].float()
            quirk = ((values - values.mean()) / (values.std() + 1e-9)).clamp(-4, 4).numpy()
            chances = np.exp(odds + rng.normal(0, _QUIRK) * quirk)
            by_label = np.bincount(stock.labels, chances, stock.classes)
            chances *= (self.mixes[like] + 1e-9)[stock.labels] / by_label[stock.labels]
            clients.append(rng.choice(len(chances), self.sizes[like], p=chances / chances.sum()))
        return clients

    def tilt(self, rates: Floats) -> Floats:
        return odds_tilt(rates)


def odds_tilt(rates: Floats) -> Floats:
    """Return the tilt where the odds of a property change by one factor in every label."""
    spread: Floats = rates * (1 - rates)
    spread /= spread.mean(axis=-1, keepdims=True) + 1e-12
    return spread


def planted_pair(
    labels: Ints, holds: Bools, rows: Ints, size: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Return the rows of a positive control: two clients that a sound attacker tells apart.

    They have the very same labels. The first lacks the property, and the second has it in half.

    >>> labels, holds = np.arange(40) % 2, np.arange(40) < 12
    >>> no, yes = planted_pair(labels, holds, np.arange(40), 10, np.random.default_rng(0))
    >>> int(holds[no].sum()), int(holds[yes].sum()), bool((labels[no] == labels[yes]).all())
    (0, 5, True)
    """

    def drawn(pool: Ints, count: int) -> Ints:
        return rng.choice(pool, count, replace=count > len(pool))

    holders, others = rows[holds[rows]], rows[~holds[rows]]
    planted = (size + 1) // 2
    yes = np.concatenate([drawn(holders, planted), drawn(others, size - planted)])
    no = yes.copy()
    for label in np.unique(labels[yes]):
        if len(alike := others[labels[others] == label]):
            places = np.flatnonzero(labels[yes] == label)
            no[places] = drawn(alike, len(places))
    return no, yes
