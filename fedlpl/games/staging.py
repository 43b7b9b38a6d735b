"""How the games on batches draw their secrets. Workers import this, so it stays light."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlpl.attacks.property.priors import PlantedPrior
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.federation.schedule import Draw, Pools, Schedule
from fedlpl.runtime.randomness import numpy_rng

_PARTS = 4  # a matched message draws on one part of a client's records


@dataclass(frozen=True, kw_only=True)
class NaturalSchedule(Schedule):
    """The secret is whether a message's records hold more of a property than the population.

    `holds` is [property, row]. The attacker's own client is never asked. With `one_victim`, the
    others take turns, and the rest train as usual. A secret lasts for `span` rounds.
    """

    holds: Bools
    one_victim: bool = False
    span: int = 1

    @cached_property
    def prevalence(self) -> Floats:
        rates: Floats = self.holds[:, np.concatenate(self.partitions)].mean(axis=1)
        return rates

    @cached_property
    def watched(self) -> dict[int, int]:
        """The clients whose secret follows the clock, each with its property."""
        return {}

    def episode(self, round_number: int) -> int:
        """Number a client's messages so that those with one secret, and one trial, are alike."""
        return (round_number - 1) // self.span

    def plays(self, client: int, index: int) -> bool:
        return client != self.attacker

    @cached_property
    def _victims(self) -> dict[int, None]:
        properties, clients = range(len(self.holds)), range(len(self.partitions))
        return dict.fromkeys(c for c in clients if any(self.plays(c, i) for i in properties))

    def _is_asked(self, client: int, round_number: int) -> bool:
        if not self.one_victim:
            return client != self.attacker
        turns = list(self.watched or self._victims)
        if not self.attendance.is_full:
            turns = [each for each in self.present(round_number) if each in self._victims]
        return bool(turns) and client == turns[self.episode(round_number) % len(turns)]

    def _drawn(self, client: int, round_number: int, rng: np.random.Generator) -> Draw:
        draw = Schedule._drawn(self, client, round_number, rng)
        rows = self._judged(client, draw)
        above = self.holds[:, rows].sum(axis=1) > self.prevalence * len(rows)
        asked = self._is_asked(client, round_number)
        return Draw(draw.batches, dict(enumerate(above.tolist())) if asked else {})

    def _judged(self, client: int, draw: Draw) -> Ints:
        return draw.rows


@dataclass(frozen=True, kw_only=True)
class HoldersSchedule(NaturalSchedule):
    """The same of all the rows that are `held` by a client."""

    held: Sequence[Ints]

    def episode(self, round_number: int) -> int:
        return 0

    def _judged(self, client: int, draw: Draw) -> Ints:
        return self.held[client]


@dataclass(frozen=True, kw_only=True)
class PlantedSchedule(NaturalSchedule):
    """A coin decides. With a `window`, one client for each property has it in just those rounds."""

    prior: PlantedPrior
    labels: Ints
    window: range | None = None

    @cached_property
    def watched(self) -> dict[int, int]:
        watched: dict[int, int] = {}
        for index in range(len(self.holds) if self.window else 0):
            able = (c for c in self._victims if c not in watched and self.plays(c, index))
            if (client := next(able, None)) is not None:
                watched[client] = index
        return watched

    def plays(self, client: int, index: int) -> bool:
        return index in self._pools[client] and client != self.attacker

    def highest_rate(self, client: int) -> float:
        every = (pools for outcomes in self._pools[client].values() for pools in outcomes)
        rates = [count / len(pool) for pools in every for pool, count in pools]
        return max(rates, default=super().highest_rate(client))

    def _drawn(self, client: int, round_number: int, rng: np.random.Generator) -> Draw:
        asked = self._is_asked(client, round_number)
        # An attacker stages its own batches too, to see enough of a rare property.
        if not (self._pools[client] and (asked or client == self.attacker)):
            return Schedule._drawn(self, client, round_number, rng)
        index, secret = self._secret(client, round_number, rng)
        return Draw(self._staged(client, index, secret, rng), {index: secret} if asked else {})

    def _staged(
        self, client: int, index: int, secret: bool, rng: np.random.Generator
    ) -> list[Ints]:
        pools = self._pools[client][index][secret]
        return [
            np.concatenate([self.batching.drawn(pool, count, rng) for pool, count in pools])
            for _ in range(self.steps(client))
        ]

    def _secret(self, client: int, round_number: int, rng: np.random.Generator) -> tuple[int, bool]:
        if self.window and client in self.watched:
            return self.watched[client], round_number in self.window
        if self.span > 1:
            rng = numpy_rng(self.seed, "secret", client, self.episode(round_number))
        plantable = list(self._pools[client])
        return plantable[rng.integers(len(plantable))], bool(rng.integers(2))

    @cached_property
    def _pools(self) -> list[dict[int, tuple[Pools, Pools]]]:
        """For each client, and each property that it can plant: its (no, yes) batches."""
        return [dict(self._plantable(rows)) for rows in self.partitions]

    def _plantable(self, rows: Ints) -> Iterator[tuple[int, tuple[Pools, Pools]]]:
        size, planted = self.batching.size, self.prior.planted(self.batching.size)
        for index, holds in enumerate(self.holds):
            holders, others = rows[holds[rows]], rows[~holds[rows]]
            if self.prior.fits(len(holders), len(others), size):
                yield index, ([(others, size)], [(holders, planted), (others, size - planted)])


class MatchedSchedule(PlantedSchedule):
    """A step's labels are drawn first, so they are the same on both sides of the secret."""

    def highest_rate(self, client: int) -> float:
        planted, rates = self.prior.planted(self.batching.size), []
        for index in self._pools[client]:
            _, others, holders = self._by_label(client, index)
            rates += [min(self.batching.size / len(pool), 1.0) for pool in others if len(pool)]
            rates += [min(planted / len(pool), 1.0) for pool in holders if len(pool)]
        return max(rates, default=Schedule.highest_rate(self, client))

    def _staged(
        self, client: int, index: int, secret: bool, rng: np.random.Generator
    ) -> list[Ints]:
        mix, others, holders = self._by_label(client, index)
        room, supply = (np.array([len(pool) for pool in side]) for side in (others, holders))
        size, batches = self.batching.size, []
        # If each message used all of a small client's records, all would be the same trial.
        shuffled = [rng.permutation(pool) for pool in (*others, *holders)]
        part = 1 if self.batching.poisson else _PARTS  # sampling must be as it is accounted for
        for _ in range(self.steps(client)):
            counts = np.minimum(rng.multinomial(size, mix), room)
            counts += rng.multivariate_hypergeometric(room - counts, size - counts.sum())
            places = np.minimum(counts, supply)
            planted = min(self.prior.planted(size), places.sum()) * secret
            swapped = rng.multivariate_hypergeometric(places, planted)
            wanted = zip(shuffled, [*(counts - swapped), *swapped], strict=True)
            pools = [(pool[: max(n, len(pool) // part)], n) for pool, n in wanted if n]
            batches.append(np.concatenate([self.batching.drawn(*each, rng) for each in pools]))
        return batches

    def _plantable(self, rows: Ints) -> Iterator[tuple[int, tuple[Pools, Pools]]]:
        for index, pools in super()._plantable(rows):
            if can_match(self.labels[rows], self.holds[index, rows], self.prior.share):
                yield index, pools

    def _by_label(self, client: int, index: int) -> tuple[Floats, list[Ints], list[Ints]]:
        """Return its mix of labels, and each label's rows without the property and with."""
        if (client, index) not in self._grouped:
            rows = self.partitions[client]
            labels, holds = self.labels[rows], self.holds[index, rows]
            there = np.unique(labels[~holds])  # a label that only holders have would give them away
            mix = np.bincount(labels)[there]
            sides = ([rows[(labels == x) & (holds == has)] for x in there] for has in (0, 1))
            self._grouped[client, index] = mix / mix.sum(), next(sides), next(sides)
        return self._grouped[client, index]

    @cached_property
    def _grouped(self) -> dict[tuple[int, int], tuple[Floats, list[Ints], list[Ints]]]:
        return {}


def can_match(labels: Ints, holds: Bools, share: float) -> bool:
    """Say whether enough records have a label that occurs both with the property and without."""
    both = np.isin(labels, np.intersect1d(labels[holds], labels[~holds]))
    return bool(both.sum() >= share / 2 * np.isin(labels, labels[~holds]).sum() > 0)
