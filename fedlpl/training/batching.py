"""How a client draws the records for one message."""

from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints


@dataclass(frozen=True)
class Batching:
    size: int
    steps: int = 1
    poisson: bool = False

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
