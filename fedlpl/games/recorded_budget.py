"""How much of a recorded app's clients an attacker can afford to imitate.

Work is counted in weights times records, so that it is the same on every machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlpl.common.arrays import Floats, Ints
from fedlpl.games.following import step_work
from fedlpl.modalities.base import Modality
from fedlpl.training.surrogate import BATCH_SIZE

_WORK, _SEARCH_WORK = 1e11, 6e10
_MIN_SHADOWS, _MAX_SHADOWS = 64, 600
_MIN_SEARCH = 100  # passes, which try the optimizers
_MIN_TURNS, _USUAL_TURNS, _MAX_TURNS = 2, 4, 12
_IN_SUMS = 100  # shadows and controls
_MAX_EPISODES = 1200
_MAX_ROUNDS, _MAX_HEAVY_ROUNDS = 300, 30


@dataclass(frozen=True)
class FollowedRounds:
    """So many `shadows` answer the `rounds`. Real messages are read in all the `real_rounds`."""

    shadows: int
    rounds: Sequence[int]
    real_rounds: Sequence[int]


@dataclass(frozen=True)
class Budget:
    """A client of very many records is imitated by fewer, each used `stretch` times."""

    sizes: tuple[int, ...]
    stretch: float
    step_work: float
    heavy: bool
    most_shadows: int

    @property
    def typical(self) -> int:
        return int(np.median(self.sizes))

    @property
    def records(self) -> int:
        """How many a typical client really has."""
        return round(self.typical * self.stretch)

    @property
    def updates_to_search(self) -> float:
        """How many passes over a client's records the search for its recipe may take."""
        return max(
            _SEARCH_WORK / self.step_work / math.ceil(self.records / BATCH_SIZE), _MIN_SEARCH
        )

    def shrunk(self, label_counts: Floats | Ints) -> Ints:
        """Whole counts with the right sum. Rounded one by one, those of many labels all vanish."""
        running = np.round(np.cumsum(label_counts) / self.stretch).astype(np.int64)
        return np.diff(running, prepend=0)

    def following(
        self, numbers: Sequence[int], steps: int, attendance: float, by_round: bool, sums: bool
    ) -> FollowedRounds:
        """`attendance` is the share of clients in a round. With `by_round`, a trial is one turn."""
        updates = _WORK / self.step_work / steps
        most = _MAX_HEAVY_ROUNDS if self.heavy or by_round else _MAX_ROUNDS
        if sums and not by_round:  # only many rounds can undo them, and shadows teach little
            rounds = _spread(numbers, min(max(updates / _IN_SUMS / attendance, _MIN_TURNS), most))
            return FollowedRounds(
                _MIN_SHADOWS // 2, rounds, sorted({*rounds, *_spread(numbers, most)})
            )
        if by_round:
            updates = min(updates, _MAX_EPISODES)
            rounds = _spread(numbers, min(max(updates / _MIN_SHADOWS * 2, _MIN_TURNS), most))
            shadows = np.clip(updates / len(rounds), _MIN_SHADOWS / 2, _MAX_SHADOWS)
            return FollowedRounds(int(shadows), rounds, rounds)
        turns = min(len(numbers) * attendance, _USUAL_TURNS)
        shadows = np.clip(updates / turns, _MIN_SHADOWS, self.most_shadows)
        turns = np.clip(updates / shadows, _MIN_TURNS, _MAX_TURNS)
        rounds = _spread(numbers, min(turns / attendance, most))
        return FollowedRounds(int(shadows), rounds, sorted({*rounds, *_spread(numbers, most)}))


def budget(sizes: list[int], modality: Modality[Any], weights: int, faint: bool = False) -> Budget:
    """Where a property is known to leave only a `faint` mark, there may be more shadows."""
    most = modality.surrogate_records
    stretch = max(1.0, float(np.median(sizes)) / most)
    shrunk = tuple(min(math.ceil(size / stretch), 2 * most) for size in sizes)
    return Budget(
        shrunk,
        stretch,
        step_work(weights, BATCH_SIZE, modality),
        modality.heavy,
        _MAX_SHADOWS * (3 if faint else 1),
    )


def _spread(numbers: Sequence[int], count: float) -> list[int]:
    places = np.linspace(0, len(numbers) - 1, round(min(count, len(numbers)))).round().astype(int)
    return [numbers[place] for place in np.unique(places)]
