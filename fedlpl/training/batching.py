"""How a client draws the records for one message."""

from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints


@dataclass(frozen=True)
class Batching:
    size: int
    steps: int = 1
    poisson: bool = False

    def sizes(self, expected: list[int], rng: np.random.Generator) -> Ints:
        """[step, pool]: how many records each step takes from pools of unlimited size."""
        sizes = np.array([expected] * self.steps)
        return rng.poisson(sizes) if self.poisson else sizes
