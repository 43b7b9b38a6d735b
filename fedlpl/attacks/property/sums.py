"""Each client's features, added up period by period, so that no message has to be kept."""

from collections.abc import Sequence

import numpy as np

from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful


class Sums(Stateful):
    STATE = ("_owners", "_periods", "_rows")

    def __init__(self) -> None:
        self._owners: list[int] = []
        self._periods: list[int] = []
        self._rows: list[Floats] = []
        self._places: dict[tuple[int, int], int] = {}

    @property
    def width(self) -> int:
        return len(self._rows[0]) if self._rows else 0

    def add(self, owners: Sequence[int] | Ints, period: int, rows: Floats) -> None:
        places = self._index()
        for owner, row in zip(map(int, owners), rows, strict=True):
            if (place := places.setdefault((owner, period), len(self._rows))) < len(self._rows):
                self._rows[place] += row
            else:
                self._owners.append(owner)
                self._periods.append(period)
                self._rows.append(row.copy())

    def has(self, owner: int, period: int) -> bool:
        return (owner, period) in self._index()

    def totals(self, episodes: Sequence[tuple[int, Sequence[int]]]) -> Floats:
        """Return a row for each owner and its periods. With nothing added, it has no columns."""
        places = self._index()
        totals = np.zeros((len(episodes), self.width))
        for total, (owner, periods) in zip(totals, episodes, strict=True):
            for period in periods:
                if (owner, period) in places:
                    total += self._rows[places[owner, period]]
        return totals

    def _index(self) -> dict[tuple[int, int], int]:
        if len(self._places) < len(self._rows):  # they were restored
            keys = zip(self._owners, self._periods, strict=True)
            self._places = {key: place for place, key in enumerate(keys)}
        return self._places
