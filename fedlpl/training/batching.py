"""How a client draws the records for one message."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.defenses.plan import steps_an_epoch

_MAX_SHUFFLED = 512  # rows; from more, choosing a few is quicker than ordering them all


@dataclass(frozen=True)
class Batching:
    """The size and number of a round's batches, and how they are drawn.

    With `epochs`, each client takes the steps that its records make, and `steps` is typical.
    With a `rate`, all clients draw their records at it, and `size` is the mean of their batches.
    """

    size: int
    steps: int = 1
    poisson: bool = False
    epochs: int | None = None
    rate: float | None = None

    def expected_size(self, records: int) -> int:
        """Return what a client with so many records divides a batch's sum by."""
        return self.size if self.rate else min(self.size, records)

    def rate_at(self, records: int) -> float:
        """Return the chance that a client with so many records draws one for a batch."""
        return self.rate or self.expected_size(records) / records

    def steps_for(self, records: int) -> int:
        """Return the local steps of a client with so many records."""
        return self.epochs * steps_an_epoch(records, self.size) if self.epochs else self.steps

    def batches(self, rows: Ints, size: int, steps: int, rng: np.random.Generator) -> list[Ints]:
        """Return a round's batches of about this size, with nothing staged."""
        if self.poisson or not self.epochs:
            return [self.drawn(rows, size, rng) for _ in range(steps)]
        count = steps_an_epoch(len(rows), size)
        cuts = [*itertools.pairwise([*range(0, count * size, size), len(rows)])]
        passes = (rng.permutation(rows) for _ in range(math.ceil(steps / count)))
        return [order[start:end] for order in passes for start, end in cuts][:steps]

    def for_each(
        self,
        rows: Sequence[Ints],
        sizes: Sequence[int],
        steps: Sequence[int],
        rng: np.random.Generator,
    ) -> list[list[Ints]]:
        """Return `batches` for each of many clients. Small ones draw all at once."""
        lengths = np.array([*map(len, rows)])
        if (self.epochs and not self.poisson) or lengths.max() > _MAX_SHUFFLED:
            return [self.batches(*client, rng) for client in zip(rows, sizes, steps, strict=True)]
        held = np.arange(lengths.max()) < lengths[:, None]
        table, by_client = np.zeros(held.shape, dtype=np.int64), [list[Ints]() for _ in rows]
        table[held] = np.concatenate(rows)
        for step in range(max(steps)):
            order = np.where(held, rng.random(held.shape), 2).argsort(axis=1)
            counts = rng.binomial(lengths, sizes / lengths).tolist() if self.poisson else sizes
            shuffled = np.take_along_axis(table, order, axis=1)
            for batches, row, count, many in zip(by_client, shuffled, counts, steps, strict=True):
                if step < many:
                    batches.append(row[:count])
        return by_client

    def drawn(self, pool: Ints, count: int, rng: np.random.Generator) -> Ints:
        """Return `count` of these rows, or so many on average."""
        if self.poisson:
            # A binomial size, then a uniform subset, is Poisson sampling without a coin a record.
            count = int(rng.binomial(len(pool), count / len(pool)))
        return rng.choice(pool, count, replace=False)

    def sizes(self, expected: list[int], rng: np.random.Generator) -> Ints:
        """Return [step, pool]: how many records each step takes from pools of unlimited size."""
        sizes = np.array([expected] * self.steps)
        return rng.poisson(sizes) if self.poisson else sizes
