"""Samples the rows of a table that switch on given units of a dense layer, by Gibbs sampling."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedlpl.modalities.spaces import TOLERANCE, Table

MAX_VALUES = 4096  # of all columns together, since the prior weighs every pair

_MOST_OF_A_NUMBER = 32
_RESTATES = 0.995  # the share of rows in which one column gives another
_VARIES = 0.9  # the most rows that have one value, in a column that another restates
_PAIRS = 0.5  # their weight, since a column's many pairs say much the same
_STARTS = 1500
_CHAINS, _SWEEPS, _VOTING = 12, 12, 4
_FIRST_HEAT, _COOLING = 0.03, 1.7


@dataclass(frozen=True)
class Evidence:
    """What is known of some rows.

    Attributes:
        margins: [row, constraint, input and 1]: its product with the row should be 1 or more.
        caps: [row, constraint]: the most that breaking each costs, in nats.
        costs: [row, value]: what each of the prior's values costs besides.
    """

    margins: Tensor
    caps: Tensor
    costs: Tensor


class RowSampler:
    """A prior over a table's rows, with a few values for each column, and a sampler from it.

    Attributes:
        values: [value, feature], each zero outside its own column.
        covers: [value, feature]: the features that it sets.
    """

    def __init__(self, space: Table, inputs: Tensor) -> None:
        """The prior is that of these `inputs`: their columns' frequencies, alone and in pairs."""
        most = max(2, min(_MOST_OF_A_NUMBER, MAX_VALUES // 2 // len(space.widths)))
        cells = space.cells(inputs).T
        columns = [_column(space, at, own, most) for at, own in enumerate(cells)]
        columns = _tied(columns)
        self._sizes = [len(each.values) for each in columns]
        self.values = torch.cat([each.values for each in columns])
        self.covers = torch.cat([each.covers.expand_as(each.values) for each in columns])
        self._ends = [0, *itertools.accumulate(self._sizes)]
        self._rows = torch.stack([each.codes for each in columns], dim=1)
        self._rows += torch.tensor(self._ends[:-1], device=inputs.device)
        self.fits = len(self.values) <= MAX_VALUES
        if self.fits:
            marks = self._marks(self._rows)
            counts = marks.sum(dim=0)
            self._alone = (counts + 0.5).log()
            ratios = (marks.T @ marks + 2) / (counts[:, None] * counts / len(marks) + 2)
            same_column = self.covers.float() @ self.covers.float().T > 0
            self._pairs = _PAIRS * ratios.log() * ~same_column

    def sample(self, known: Evidence, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return [row, sample, feature], and what the constraints that each breaks cost it."""
        effects = self.values @ known.margins[..., :-1].mT  # [row, value, constraint]
        short = 1 - known.margins[:, None, :, -1]
        caps, alone = known.caps[:, None], self._alone - known.costs

        def cost(lacking: Tensor, caps: Tensor, heat: float) -> Tensor:
            return torch.minimum(lacking.relu_().square_().mul_(heat / 4), caps).sum(dim=-1)

        starts = self._marks(self._rows[:_STARTS])
        misfits = cost(short - starts @ effects, caps, _FIRST_HEAT)
        chosen = self._rows[misfits.topk(min(_CHAINS, len(starts)), largest=False).indices]
        marks, samples, costs = self._marks(chosen), [], []
        lacking = short - marks @ effects
        for sweep in range(_SWEEPS):
            heat = min(1.0, _FIRST_HEAT * _COOLING**sweep)
            for own in itertools.starmap(slice, itertools.pairwise(self._ends)):
                lacking += marks[..., own] @ effects[:, own]
                odds = alone[:, None, own] + marks @ self._pairs[:, own]
                odds -= cost(lacking[:, :, None] - effects[:, None, own], caps[:, None], heat)
                gumbel = -torch.empty_like(odds).exponential_(generator=generator).log()
                marks[..., own] = one_hot((odds + gumbel).argmax(dim=2), odds.shape[2])
                lacking -= marks[..., own] @ effects[:, own]
            if sweep >= _SWEEPS - _VOTING:
                samples.append(marks @ self.values)
                costs.append(cost(lacking.clone(), caps, 1.0))
        return torch.cat(samples, dim=1), torch.cat(costs, dim=1)

    def _marks(self, rows: Tensor) -> Tensor:
        return self.values.new_zeros(*rows.shape[:-1], len(self.values)).scatter_(-1, rows, 1.0)


@dataclass(frozen=True)
class _Column:
    """A column's few `values`, the features that it `covers`, and each row's value."""

    values: Tensor
    covers: Tensor
    codes: Tensor


def _column(space: Table, at: int, cells: Tensor, most: int) -> _Column:
    covers = space.column_of == at
    if not space.kinds[at]:
        return _Column(torch.diag(covers.to(cells))[covers], covers, cells.long())
    groups = cells.unique(return_inverse=True)[1]
    if groups.max() >= most:  # the commonest value stays exact, as a gain of nothing must
        groups = ((cells - cells.cpu().mode().values) / (TOLERANCE / 2)).round()
        groups = groups.unique(return_inverse=True)[1]
    commonest = groups.bincount().argsort(descending=True, stable=True)[:most]
    values = torch.stack([cells[groups == group].median() for group in commonest])
    return _Column(values[:, None] * covers, covers, (cells[:, None] - values).abs().argmin(dim=1))


def _tied(columns: list[_Column]) -> list[_Column]:
    """Join each column to one that it restates. One at a time, neither could change."""
    kept: list[_Column] = []
    for column in sorted(columns, key=lambda each: -len(each.values)):
        size, rows = len(column.values), len(column.codes)
        for at, other in enumerate(kept if column.codes.bincount().max() < _VARIES * rows else ()):
            pairs = (other.codes * size + column.codes).bincount(minlength=len(other.values) * size)
            agreeing, partner = pairs.view(-1, size).max(dim=1)
            if agreeing.sum() >= _RESTATES * rows:
                values = other.values + column.values[partner]
                kept[at] = _Column(values, other.covers | column.covers, other.codes)
                break
        else:
            kept.append(column)
    return kept
