"""Which records each client drew, and the secrets they make. Attacks cannot import this.

A draw is a pure function of (seed, client, round), so the client and the scorer each work it out
for themselves, and no secret ever travels in a message.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlpl.arrays import Bools, Floats, Ints
from fedlpl.data.games import BatchGame, Batching, Natural, Planted
from fedlpl.randomness import numpy_rng

# Where a batch comes from: pools of rows, and how many to take from each.
Sources = list[tuple[Ints, int]]


@dataclass(frozen=True)
class Draw:
    """The rows of each local step, and the secret of each property that is in play."""

    batches: list[Ints]
    secrets: dict[int, bool]

    @property
    def rows(self) -> Ints:
        return np.concatenate(self.batches)


@dataclass(frozen=True)
class Schedule:
    """Every client's batches. `holds` is [property, row]; without a game nothing is staged."""

    seed: int
    partitions: Sequence[Ints]
    holds: Bools
    game: BatchGame | None
    batching: Batching

    def expected_size(self, client: int) -> int:
        return min(self.batching.size, len(self.partitions[client]))

    def draw(self, client: int, round_number: int) -> Draw:
        rng = numpy_rng(self.seed, "batch", client, round_number)
        sources = [(self.partitions[client], self.expected_size(client))]
        secrets = {}
        if staged := self.staged(client):
            index, present = list(staged)[rng.integers(len(staged))], bool(rng.integers(2))
            secrets[index] = present
            sources = staged[index][present]
        batches = [
            np.concatenate([self._sample(pool, count, rng) for pool, count in sources])
            for _ in range(self.batching.steps)
        ]
        if isinstance(self.game, Natural):
            rows = np.concatenate(batches)
            above = self.holds[:, rows].sum(axis=1) > self.prevalence * len(rows)
            secrets = dict(enumerate(above.tolist()))
        return Draw(batches, secrets)

    @cached_property
    def prevalence(self) -> Floats:
        rates: Floats = self.holds[:, np.concatenate(self.partitions)].mean(axis=1)
        return rates

    def staged(self, client: int) -> dict[int, tuple[Sources, Sources]]:
        """For each property that the client has the records to plant: its (no, yes) batches."""
        return self._staged[client]

    def plays(self, client: int, index: int) -> bool:
        return isinstance(self.game, Natural) or index in self.staged(client)

    def highest_rate(self, client: int) -> float:
        """The largest chance that any one record has of joining one of this client's batches."""
        rates = [
            count / len(pool)
            for outcomes in self.staged(client).values()
            for sources in outcomes
            for pool, count in sources
        ]
        return max(rates, default=self.expected_size(client) / len(self.partitions[client]))

    @cached_property
    def _staged(self) -> list[dict[int, tuple[Sources, Sources]]]:
        return [dict(self._plantable(rows)) for rows in self.partitions]

    def _plantable(self, rows: Ints) -> Iterator[tuple[int, tuple[Sources, Sources]]]:
        if not isinstance(self.game, Planted):
            return
        size, planted = self.batching.size, self.game.planted(self.batching.size)
        for index, holds in enumerate(self.holds):
            holders, others = rows[holds[rows]], rows[~holds[rows]]
            if self.game.fits(len(holders), len(others), size):
                yield index, ([(others, size)], [(holders, planted), (others, size - planted)])

    def _sample(self, pool: Ints, count: int, rng: np.random.Generator) -> Ints:
        if self.batching.poisson:
            # A binomial size, then a uniform subset, is Poisson sampling without a coin a record.
            count = int(rng.binomial(len(pool), count / len(pool)))
        return rng.choice(pool, count, replace=False)
