"""Who takes part in each round. It follows from the seed alone, never from anyone's data."""

from dataclasses import dataclass

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.runtime.randomness import numpy_rng


@dataclass(frozen=True)
class Attendance:
    """`sampled` of the `clients` are asked, and each then drops out with chance `drop_out`.

    The `attacker`'s own client is always one of those asked, and never drops out.
    """

    seed: int
    clients: int
    sampled: int
    drop_out: float = 0.0
    attacker: int | None = None

    @property
    def is_full(self) -> bool:
        return self.sampled == self.clients and not self.drop_out

    def of(self, round_number: int) -> list[int]:
        """Those who send a message, in order."""
        if self.is_full:
            return list(range(self.clients))
        rng = numpy_rng(self.seed, "attendance", round_number)
        own = [] if self.attacker is None else [self.attacker]
        asked = rng.choice(self.clients - len(own), self.sampled - len(own), replace=False)
        if self.attacker is not None:
            asked += asked >= self.attacker
        return sorted(asked[rng.random(len(asked)) >= self.drop_out].tolist() + own)

    def turns(self, rounds: int) -> Ints:
        """How many of the rounds each client takes part in."""
        if self.is_full:
            return np.full(self.clients, rounds)
        counts = np.zeros(self.clients, dtype=np.int64)
        for number in range(1, rounds + 1):
            counts[self.of(number)] += 1
        return counts
