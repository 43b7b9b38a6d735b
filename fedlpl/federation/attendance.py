"""Who takes part in each round. It follows from the seed alone, never from anyone's data."""

from dataclasses import dataclass, field

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.runtime.randomness import numpy_rng


@dataclass(frozen=True)
class ClientSampler:
    """Chooses the clients of each round.

    `sampled` of the `clients` are asked, and each then drops out with chance `drop_out`.

    The `attacker`'s own client is always one of those asked, and never drops out. Where a
    round needs the `fewest` honest clients, they are asked in passes, so all have as many turns.
    """

    seed: int
    clients: int
    sampled: int
    drop_out: float = 0.0
    attacker: int | None = None
    fewest: int = 0
    _queue: list[int] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def is_full(self) -> bool:
        """Whether every client takes part in every round."""
        return self.sampled == self.clients and not self.drop_out

    def of(self, round_number: int) -> list[int]:
        """Those who send a message, in order. Nobody does in a round that is abandoned."""
        if self.is_full:
            return list(range(self.clients))
        rng = numpy_rng(self.seed, "attendance", round_number)
        attackers = [] if self.attacker is None else [self.attacker]
        others, count = self.clients - len(attackers), self.sampled - len(attackers)
        if self.fewest:
            asked = self._in_turn(round_number, others, count)
        else:
            asked = rng.choice(others, count, replace=False)
        if self.attacker is not None:
            asked += asked >= self.attacker
        stayed = asked[rng.random(len(asked)) >= self.drop_out].tolist()
        return sorted(stayed + attackers) if len(stayed) >= self.fewest else []

    def turns(self, rounds: int) -> Ints:
        """How many of the rounds each client takes part in."""
        if self.is_full:
            return np.full(self.clients, rounds)
        counts = np.zeros(self.clients, dtype=np.int64)
        for number in range(1, rounds + 1):
            counts[self.of(number)] += 1
        return counts

    def _in_turn(self, round_number: int, clients: int, count: int) -> Ints:
        while (length := len(self._queue)) < round_number * count:
            order = numpy_rng(self.seed, "pass", length // clients).permutation(clients)
            # A round that spans two passes must not ask anyone twice.
            begun = self._queue[length - length % count :]
            first = order[~np.isin(order, begun)][: count - len(begun)]
            self._queue[length : length + clients] = [
                *first.tolist(),
                *order[~np.isin(order, first)].tolist(),
            ]
        return np.array(self._queue[(round_number - 1) * count : round_number * count])
