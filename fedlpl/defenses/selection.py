"""Which of its records a client keeps for the whole run: a public number from each cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.models.network import Records


@dataclass(frozen=True)
class Selection:
    """A quota for each cell, which is one label with one value of each hidden attribute.

    Attributes:
        columns: The attributes' places in `Records.secrets`.
        shape: How many labels there are, and how many values each attribute has.
        places: The cell of each record that is kept, in order.
    """

    ROOM: ClassVar[int] = 2  # a made-up client holds so many times what it keeps

    columns: tuple[int, ...]
    shape: tuple[int, ...]
    places: Ints

    def cells(self, records: Records) -> Ints:
        """Return each record's cell."""
        assert records.secrets is not None
        secrets = records.secrets.cpu().numpy()[:, self.columns].T
        return np.ravel_multi_index((records.labels.cpu().numpy(), *secrets), self.shape)

    def labels(self, cells: Ints) -> Ints:
        """Return these cells' labels."""
        return np.unravel_index(cells, self.shape)[0]

    def is_filled_by(self, cells: Ints) -> bool:
        """Say whether records of these cells are enough for every quota."""
        return all((cells == cell).sum() >= count for cell, count in self._quotas.items())

    def kept(self, rows: Ints, cells: Ints, rng: np.random.Generator) -> Ints:
        """Return each quota's draw from these rows, whose `cells` are given beside them."""
        drawn = (rng.permutation(rows[cells == x])[:count] for x, count in self._quotas.items())
        return np.concatenate([*drawn])

    def of_made_up(
        self, clients: Sequence[Ints], records: Records, pool: Ints, rng: np.random.Generator
    ) -> tuple[list[Ints], list[Ints]]:
        """Return the rows that probes or shadows hold, and those that they keep.

        Their quotas shrink with their size. One that is short of a cell trades spare records for
        others of the `pool` with the same label, since a client that stays out tests nothing.
        """
        cells, held, kept = self.cells(records), [], []
        supply = {cell: pool[cells[pool] == cell] for cell in self._quotas}
        for rows in clients:
            own = self._shrunk(max(len(rows) // self.ROOM, 1))
            held.append(own._traded(rng.permutation(rows), cells, supply, rng))
            kept.append(own.kept(held[-1], cells[held[-1]], rng))
        return held, kept

    @cached_property
    def _quotas(self) -> dict[int, int]:
        cells, counts = np.unique(self.places, return_counts=True)
        return dict(zip(cells.tolist(), counts.tolist(), strict=True))

    def _shrunk(self, size: int) -> "Selection":
        size = min(size, total := len(self.places))
        evenly = (2 * np.arange(size) + 1) * total // (2 * size)
        return type(self)(self.columns, self.shape, self.places[evenly])

    def _traded(
        self, rows: Ints, cells: Ints, supply: dict[int, Ints], rng: np.random.Generator
    ) -> Ints:
        spare, stays = np.ones(len(rows), dtype=bool), np.ones(len(rows), dtype=bool)
        for cell, count in self._quotas.items():
            spare[np.flatnonzero(cells[rows] == cell)[:count]] = False
        added, labels = [], self.labels(cells[rows])
        for cell, count in self._quotas.items():
            if (short := count - int((cells[rows] == cell).sum())) > 0:
                added.append(rng.permutation(supply[cell][~np.isin(supply[cell], rows)])[:short])
                alike = spare & stays & (labels == self.labels(np.array(cell)))
                stays[np.flatnonzero(alike)[: len(added[-1])]] = False
        return np.concatenate([rows[stays], *added])
