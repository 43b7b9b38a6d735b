"""Who takes part in each round, and with which records. Attacks cannot import this truth.

A draw is a pure function of (seed, client, round), so the client and the scorer each work it out
for themselves, and no secret ever travels in a message.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.runtime.randomness import numpy_rng, numpy_rng_among_many
from fedlpl.training.batching import Batching

# Where a batch comes from: pools of rows, and how many to take from each.
Pools = list[tuple[Ints, int]]


@dataclass(frozen=True)
class ClientSampler:
    """Chooses the clients of each round, by the seed alone and never by anyone's data.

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


class Draw(NamedTuple):
    """The rows of each local step, and the secret of each property that is in play."""

    batches: list[Ints]
    secrets: dict[int, bool]

    @property
    def rows(self) -> Ints:
        """The rows of all the steps, joined."""
        return np.concatenate(self.batches)


@dataclass(frozen=True)
class Recorded:
    """A trace's own truth, by round. It stands even if a later release would draw otherwise."""

    senders: Mapping[int, Sequence[int]]
    draws: Callable[[int], Mapping[int, Draw]]


@dataclass(frozen=True)
class Schedule:
    """Every client's batches, with nothing staged. A game may stage them in a subclass.

    Given each row's person in `people`, it draws people, and a batch has all their rows.
    """

    seed: int
    partitions: Sequence[Ints]
    batching: Batching
    attendance: ClientSampler
    recorded: Recorded | None = None
    people: Ints | None = None

    @property
    def attacker(self) -> int | None:
        """The attacker's own client, if it has one."""
        return self.attendance.attacker

    def present(self, round_number: int) -> Sequence[int]:
        """Return the clients that send a message, in order."""
        if self.recorded:
            return self.recorded.senders.get(round_number, ())
        return self.attendance.of(round_number)

    def empty_rounds(self, rounds: int) -> list[int]:
        """Return those of so many rounds in which nobody sends anything."""
        return [number for number in range(1, rounds + 1) if not self.present(number)]

    def expected_size(self, client: int) -> int:
        """Return a client's batch size; under Poisson sampling, the mean."""
        return self.batching.expected_size(len(self.partitions[client]))

    def steps(self, client: int) -> int:
        """Return how many local steps a client takes in a round."""
        return self.batching.steps_for(len(self.partitions[client]))

    def draw(self, client: int, round_number: int) -> Draw:
        """Return a client's batches in a round, the same at every call."""
        if self.recorded:
            return self.recorded.draws(round_number)[client]
        seeded = numpy_rng_among_many if self.attendance.is_full else numpy_rng
        return self._drawn(client, round_number, seeded(self.seed, "batch", client, round_number))

    def highest_rate(self, client: int) -> float:
        """Return the largest chance that any one record has of joining one of its batches."""
        return self.batching.rate_at(len(self.partitions[client]))

    def _drawn(self, client: int, round_number: int, rng: np.random.Generator) -> Draw:
        size, steps = self.expected_size(client), self.steps(client)
        rows = self.partitions[client]
        if self.people is None and not self.batching.rate:
            return Draw(self.batching.batches(rows, size, steps, rng), {})
        units = rows if self.people is None else self.people[rows]
        named, person = np.unique(units, return_inverse=True)
        coins = rng.random((steps, len(named))) < self.batching.rate_at(len(rows))
        return Draw([rows[drawn[person]] for drawn in coins], {})


@dataclass(frozen=True)
class Releases:
    """The unseen rows that each client sends once after training, `size` of them at a time."""

    rows: Sequence[Ints]
    size: int

    @property
    def parts(self) -> int:
        """How many sendings the client with the most rows needs."""
        return math.ceil(max(map(len, self.rows)) / self.size)

    def of(self, client: int, part: int) -> Ints:
        """Return the rows that a client sends in this part."""
        return self.rows[client][part * self.size : (part + 1) * self.size]

    def senders(self, part: int) -> list[int]:
        """Return the clients that still have rows for this part."""
        return [client for client in range(len(self.rows)) if len(self.of(client, part))]


def some_of(rows: Ints, most: int, seed: int) -> Ints:
    """Return at most so many of the rows, in a random order, for the game on single records."""
    return numpy_rng(seed, "records").permutation(rows)[:most]
