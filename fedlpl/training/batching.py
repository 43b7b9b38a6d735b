"""How a client draws the records for one message."""

import math
from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.defenses.plan import steps_an_epoch


@dataclass(frozen=True)
class Batching:
    """With `epochs`, each client takes the steps that its records make, and `steps` is typical."""

    size: int
    steps: int = 1
    poisson: bool = False
    epochs: int | None = None

    def steps_for(self, records: int) -> int:
        return self.epochs * steps_an_epoch(records, self.size) if self.epochs else self.steps

    def batches(self, rows: Ints, size: int, steps: int, rng: np.random.Generator) -> list[Ints]:
        """Return a round's batches of about this size, with nothing staged."""
        if self.poisson or not self.epochs:
            return [self.drawn(rows, size, rng) for _ in range(steps)]
        cuts = size * np.arange(1, steps_an_epoch(len(rows), size))
        passes = range(math.ceil(steps / (len(cuts) + 1)))
        return [batch for _ in passes for batch in np.split(rng.permutation(rows), cuts)][:steps]

    def drawn(self, pool: Ints, count: int, rng: np.random.Generator) -> Ints:
        """Return `count` of these rows, or so many on average."""
        if self.poisson:
            # A binomial size, then a uniform subset, is Poisson sampling without a coin a record.
            count = int(rng.binomial(len(pool), count / len(pool)))
        return rng.choice(pool, count, replace=False)

    def sizes(self, expected: list[int], rng: np.random.Generator) -> Ints:
        """[step, pool]: how many records each step takes from pools of unlimited size."""
        sizes = np.array([expected] * self.steps)
        return rng.poisson(sizes) if self.poisson else sizes
