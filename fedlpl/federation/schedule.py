"""Which records each client drew, and the secrets they make. Attacks cannot import this.

A draw is a pure function of (seed, client, round), so the client and the scorer each work it out
for themselves, and no secret ever travels in a message.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlpl.attacks.property.priors import BatchGame, Batching, Holders, Natural, Planted
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.federation.attendance import Attendance
from fedlpl.runtime.randomness import numpy_rng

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
class Roles:
    """Who is asked about, and when.

    The `attacker`'s own client never is. With `one_victim`, the others take turns and the rest
    train as usual. A planted secret lasts for `span` rounds. With a `window`, one client for each
    property holds it in just those rounds.
    """

    attacker: int | None = None
    one_victim: bool = False
    span: int = 1
    window: range | None = None


@dataclass(frozen=True)
class Schedule:
    """Every client's batches. `holds` is [property, row]; without a game nothing is staged."""

    seed: int
    partitions: Sequence[Ints]
    holds: Bools
    game: BatchGame | None
    batching: Batching
    roles: Roles = Roles()
    attendance: Attendance | None = None  # by default everyone, in every round

    def present(self, round_number: int) -> Sequence[int]:
        """The clients that send a message, in order."""
        if self.attendance is None:
            return range(len(self.partitions))
        return self.attendance.of(round_number)

    def expected_size(self, client: int) -> int:
        return min(self.batching.size, len(self.partitions[client]))

    def draw(self, client: int, round_number: int) -> Draw:
        rng = numpy_rng(self.seed, "batch", client, round_number)
        sources = [(self.partitions[client], self.expected_size(client))]
        asked = self._is_asked(client, round_number)
        secrets = {}
        # An attacker stages its own batches too, to see enough of a rare property.
        if self._staged[client] and (asked or client == self.roles.attacker):
            index, present = self._planted_secret(client, round_number, rng)
            secrets[index] = present
            sources = self._staged[client][index][present]
        batches = [
            np.concatenate([self._sample(pool, count, rng) for pool, count in sources])
            for _ in range(self.batching.steps)
        ]
        if isinstance(self.game, Natural):
            rows = np.concatenate(batches)
            rows = self.partitions[client] if isinstance(self.game, Holders) else rows
            above = self.holds[:, rows].sum(axis=1) > self.prevalence * len(rows)
            secrets = dict(enumerate(above.tolist()))
        return Draw(batches, secrets if asked else {})

    def episode(self, client: int, round_number: int) -> tuple[int, int]:
        """Messages of one episode share one secret, and make one trial together."""
        whole_run = isinstance(self.game, Holders)
        return client, 0 if whole_run else (round_number - 1) // self.roles.span

    @cached_property
    def prevalence(self) -> Floats:
        rates: Floats = self.holds[:, np.concatenate(self.partitions)].mean(axis=1)
        return rates

    @cached_property
    def watched(self) -> dict[int, int]:
        """The clients that follow the window, each with its property."""
        watched: dict[int, int] = {}
        for index in range(len(self.holds) if self.roles.window else 0):
            able = (c for c in self._victims if c not in watched and self.plays(c, index))
            if (client := next(able, None)) is not None:
                watched[client] = index
        return watched

    def plays(self, client: int, index: int) -> bool:
        able = isinstance(self.game, Natural) or index in self._staged[client]
        return able and client != self.roles.attacker

    def highest_rate(self, client: int) -> float:
        """The largest chance that any one record has of joining one of this client's batches."""
        rates = [
            count / len(pool)
            for outcomes in self._staged[client].values()
            for sources in outcomes
            for pool, count in sources
        ]
        return max(rates, default=self.expected_size(client) / len(self.partitions[client]))

    def most_uses(self, rounds: int) -> int:
        """How often the most-drawn record is drawn."""
        uses: Counter[int] = Counter()
        for number in range(1, rounds + 1):
            for client in self.present(number):
                uses.update(self.draw(client, number).rows.tolist())
        return max(uses.values())

    @cached_property
    def _victims(self) -> list[int]:
        properties = range(len(self.holds))
        clients = range(len(self.partitions))
        return [client for client in clients if any(self.plays(client, i) for i in properties)]

    @cached_property
    def _can_be_victims(self) -> set[int]:
        return set(self._victims)

    def _is_asked(self, client: int, round_number: int) -> bool:
        if not self.roles.one_victim:
            return client != self.roles.attacker
        turns = list(self.watched) or self._victims
        if self.attendance and not self.attendance.is_full:
            turns = [each for each in self.present(round_number) if each in self._can_be_victims]
        return bool(turns) and client == turns[self.episode(client, round_number)[1] % len(turns)]

    def _planted_secret(
        self, client: int, round_number: int, rng: np.random.Generator
    ) -> tuple[int, bool]:
        if self.roles.window and client in self.watched:
            return self.watched[client], round_number in self.roles.window
        if self.roles.span > 1:
            rng = numpy_rng(self.seed, "secret", *self.episode(client, round_number))
        plantable = list(self._staged[client])
        return plantable[rng.integers(len(plantable))], bool(rng.integers(2))

    @cached_property
    def _staged(self) -> list[dict[int, tuple[Sources, Sources]]]:
        """For each client, and each property that it can plant: its (no, yes) batches."""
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


@dataclass(frozen=True)
class Releases:
    """The unseen rows that each client sends once after training, `size` of them at a time."""

    rows: Sequence[Ints]
    size: int

    @property
    def parts(self) -> int:
        return math.ceil(max(map(len, self.rows)) / self.size)

    def of(self, client: int, part: int) -> Ints:
        return self.rows[client][part * self.size : (part + 1) * self.size]
