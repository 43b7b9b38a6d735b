"""Finds the rows of a table that give these activations exactly, from rows that are near them.

Each active unit is an equation in the row. A row has few numbers, so once they are solved for, the
equations that are left over tell the right categories from the wrong.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedlpl.attacks.linalg import add_ridge
from fedlpl.modalities.spaces import Table

_MOVES = 10
_RESTARTS = 12
_REDRAWN = 0.4  # of the columns, at a restart
_FINITE_DIFFERENCE = 1e-2
_RIDGE = 1e-5
_ROUNDING = 1e-4  # of the activations' length
_VALUES_AT_ONCE = 2**22


class Preimage:
    """A search for the rows behind activations. `encode` is the model up to the cut.

    The attacker's `own` rows, and what was `sent` for them, show what the defense does: how it
    scales the units that it keeps, whether it drops only the smallest, and how much noise it adds.
    """

    def __init__(
        self, encode: Callable[[Tensor], Tensor], table: Table, own: Tensor, sent: Tensor
    ) -> None:
        self._encode, self._table, self._own = encode, table, own
        self._features = torch.eye(len(table.numeric), device=table.numeric.device)
        self._numbers = self._features[table.numeric]
        self._other_columns = 1 - table.members @ table.members.T
        plain = encode(own).flatten(1)
        kept = plain.where(sent != 0, 0)
        self._gain = (kept * sent).sum() / kept.square().sum().clamp(min=1e-30)
        dropped = self._gain * (plain - kept).abs()
        self._drops_smallest = bool((dropped <= (1 + _ROUNDING) * _smallest(sent)).all())
        self._tolerance = max(float(self._misfits(own, sent).max()), _ROUNDING)

    def rows(self, starts: Tensor, activations: Tensor, generator: torch.Generator) -> Tensor:
        """Return `starts`, each replaced by a row that fits as well as true ones do, if any does.

        A search that fails begins again, with some cells taken from one of its own rows.
        """
        rows, device, columns = starts.clone(), starts.device, len(self._table.widths)
        # With no equation to spare, any categories would fit.
        left = (activations.count_nonzero(dim=1) > len(self._numbers)).nonzero()[:, 0]
        points = starts[left]
        for _ in range(_RESTARTS):
            if not len(left):
                break
            found, misfits = self._searched(points, activations[left])
            fits = misfits < self._tolerance
            rows[left[fits]], left = found[fits], left[~fits]
            others = torch.randint(len(self._own), left.shape, generator=generator, device=device)
            redrawn = torch.rand(len(left), columns, generator=generator, device=device) < _REDRAWN
            points = self._own[others].where(redrawn[:, self._table.column_of], starts[left])
        return rows

    def _searched(self, starts: Tensor, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best row that each start leads to, and its misfit."""
        rows, points = starts.clone(), starts.clone()
        least = starts.new_full([len(starts)], torch.inf)
        width = max(starts.shape[1], activations.shape[1])
        at_once = max(1, _VALUES_AT_ONCE // (starts.shape[1] * width))
        for _ in range(_MOVES):
            unsolved = (least >= _ROUNDING).nonzero()[:, 0]
            if not len(unsolved):
                break
            for some in unsolved.split(at_once):
                points[some] = self._moved(points[some], activations[some])
            misfits = self._misfits(points, activations)
            better = misfits < least
            rows[better], least[better] = points[better], misfits[better]
        return rows, least

    def _misfits(self, rows: Tensor, activations: Tensor) -> Tensor:
        """Return how far each row's activations are from those given, over their length."""
        errors = self._errors(rows[:, None], activations)[:, 0]
        misfits: Tensor = errors.norm(dim=1) / activations.norm(dim=1).clamp(min=1e-30)
        return misfits

    def _moved(self, points: Tensor, activations: Tensor) -> Tensor:
        """Change the one category that fits best after a Gauss-Newton step in the numbers."""
        changed = points[:, None] * self._other_columns + self._features
        tried = torch.cat([points[:, None], changed[:, ~self._table.numeric]], dim=1)
        nudged = points[:, None] + _FINITE_DIFFERENCE * self._numbers
        errors = self._errors(torch.cat([tried, nudged], dim=1), activations)
        errors, near = errors.split([tried.shape[1], nudged.shape[1]], dim=1)
        jacobian = (near - errors[:, :1]) / _FINITE_DIFFERENCE
        gram = add_ridge(jacobian @ jacobian.mT, _RIDGE)
        steps = torch.linalg.solve_ex(gram, jacobian @ errors.mT)[0].mT.nan_to_num(0, 0, 0)
        best = (errors - steps @ jacobian).norm(dim=2).argmin(dim=1)
        moved: Tensor = tried - steps @ self._numbers
        return moved[torch.arange(len(best), device=best.device), best]

    def _errors(self, rows: Tensor, activations: Tensor) -> Tensor:
        """Return [message, row, unit] for rows of [message, row, feature]."""
        given = self._gain * self._encode(rows.flatten(0, 1)).reshape(*rows.shape[:2], -1)
        most = _smallest(activations)[:, None]
        excess = given - given.clamp(-most, most) if self._drops_smallest else 0
        return (given - activations[:, None]).where(activations[:, None] != 0, excess)


def _smallest(activations: Tensor) -> Tensor:
    """Return [message, 1]: the size of the smallest activation that is not zero."""
    return activations.abs().where(activations != 0, torch.inf).amin(dim=1, keepdim=True)
