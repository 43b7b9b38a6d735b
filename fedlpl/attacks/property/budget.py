"""What a property attacker can afford: which rounds it reads, and with how many shadows."""

import bisect
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Bools, Ints
from fedlpl.sharing.view import RoundView


@dataclass(frozen=True)
class ProbeBudget:
    """How probe clients are made, and read.

    Attributes:
        fewest: Records in a probe, even if probes must then share some.
        most: Records in a probe.
        apart: How many probes need records of their own; by default all.
        family: The shadows through which all probes are read. Without it, each secret's probes get
            shadows that are staged as they are.
        curve: The periods after which their score is told.
        controls: Pairs of made-up clients that serve as the positive control, where the run cannot
            be made again with a planted secret.
    """

    fewest: int
    most: int
    apart: int | None
    family: Family | None
    curve: Sequence[int]
    controls: int = 0


@dataclass(frozen=True)
class ShadowPlan:
    """When shadows and probes answer, and how the rounds are grouped into periods.

    Attributes:
        family: The shadows of the real victims.
        rounds: Those that shadows and probes answer.
        real_rounds: Those in which real messages are read, which are there anyway.
        detailed: Those that the costly features are taken from.
        ends: Each period's last round. A trial is made of whole periods.
        stand_ins: Made-up client i takes the turns of real client `stand_ins[i]`, going round as
            often as needed. Without them, all answer in each of the `rounds`.
        stretched: Each of the `rounds` also stands for those since the one before it. The attacker
            learns nothing in between.
        noisy: A made-up client's answer then holds the mean noise of all the rounds of its stretch.
    """

    family: Family
    rounds: Sequence[int]
    real_rounds: Sequence[int]
    detailed: Container[int]
    ends: Sequence[int]
    stand_ins: Ints | None = None
    probes: ProbeBudget | None = None
    stretched: bool = False
    noisy: bool = False

    @property
    def covered(self) -> Sequence[int]:
        """The rounds that made-up clients' answers stand for."""
        return range(1, self.rounds[-1] + 1) if self.stretched else self.rounds

    def stands_for(self, number: int) -> int:
        """Return for how many rounds an answer to this one stands: none, inside a stretch."""
        if not self.stretched:
            return 1
        place = bisect.bisect_left(self.rounds, number)
        return (number - (self.rounds[place - 1] if place else 0)) * self.answers(number)

    def draws(self, number: int) -> int:
        """Return of how many rounds' noise an answer to this round holds the mean."""
        return max(self.stands_for(number), 1) if self.noisy else 1

    def reads(self, number: int) -> bool:
        """Say whether a round is one of the `real_rounds`."""
        return number in self._read

    def answers(self, number: int) -> bool:
        """Say whether a round is one of the `rounds`."""
        return number in self._answered

    def period(self, number: int) -> int:
        """Return the period that a round lies in."""
        return bisect.bisect_left(self.ends, number)

    def last_answered(self, period: int) -> int:
        """Return the last of the `rounds` up to the end of a period."""
        return self.rounds[bisect.bisect_right(self.rounds, self.ends[period]) - 1]

    def attend(self, view: RoundView, count: int) -> Bools:
        """Say which of so many made-up clients have their turn in a round."""
        if self.stand_ins is None or not self.answers(view.number):
            return np.full(count, self.answers(view.number))
        return np.isin(np.resize(self.stand_ins, count), view.clients)

    @cached_property
    def _read(self) -> frozenset[int]:
        return frozenset(self.real_rounds)

    @cached_property
    def _answered(self) -> frozenset[int]:
        return frozenset(self.rounds)
