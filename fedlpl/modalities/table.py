"""Rows of a table: standardized numbers and one-hot categories."""

import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Category, Encoding
from fedlpl.data.split import Split
from fedlpl.modalities.base import AnyEncoding, Modality, Paired
from fedlpl.modalities.spaces import TOLERANCE, Table
from fedlpl.models.network import Records
from fedlpl.results.benchmark import Pairs, RowPair

EXACT = 1e-3  # standard deviations
_CONFIDENT_SHARE = 0.25
_MAX_COLUMNS = 40


class TableModality(Modality[Table]):
    """Rows of a table, scored by the share of cells that are right."""

    headline = "cell_accuracy"

    def inputs(self, dataset: Dataset, left_out: Container[str | None]) -> tuple[str, ...]:
        return tuple(name for name in dataset.table.columns if name not in left_out)

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, Encoding]:
        encoding = Encoding.fit(dataset.table[list(inputs)], split.attacker)
        return torch.from_numpy(encoding.encode(dataset.table)), encoding

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        return torch.cat([holds[:, None].to(inputs), inputs[:, 1:]], dim=1)

    def space(self, encoding: AnyEncoding, auxiliary: Records, device: torch.device) -> Table:
        """Return the valid rows. With no encoding of ours, every feature is a number."""
        inputs = auxiliary.inputs
        columns = encoding.columns if isinstance(encoding, Encoding) else [None] * inputs.shape[1]
        widths = [len(kind.categories) if isinstance(kind, Category) else None for kind in columns]
        return Table(widths, inputs.amin(dim=0).to(device), inputs.amax(dim=0).to(device))

    def recovery(
        self, space: Table, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        right = _right_cells(space, pairs)
        scores = {
            "cell_accuracy": right,
            "exact_rows": _right_cells(space, pairs, EXACT).all(dim=1),
            "whole_rows": right.all(dim=1),
        }
        if pairs.confidence is not None:
            scores["confident_cell_accuracy"] = _surest(space, right, pairs.confidence)
        return scores | {f"column_accuracy:{name}": right[:, at] for name, at in columns.items()}

    def example(self, space: Table, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        assert isinstance(encoding, Encoding)
        columns = encoding.columns[:_MAX_COLUMNS]
        right = _right_cells(space, pairs)[:, :_MAX_COLUMNS]
        sure = None if pairs.confidence is None else pairs.confidence[:, :_MAX_COLUMNS].double()
        rows = [
            RowPair(
                true=[column.text(true.cpu().numpy()) for column in columns],
                recovered=[column.text(pairs.guessed[row].cpu().numpy()) for column in columns],
                right=right[row].tolist(),
                confidence=None if sure is None else sure[row].round(decimals=2).tolist(),
            )
            for row, true in enumerate(pairs.shown[0])
        ]
        return Pairs(columns=[column.name for column in columns], rows=rows)


def _right_cells(table: Table, pairs: Paired, tolerance: float = TOLERANCE) -> Tensor:
    """Mark the cells that were guessed right.

    [record, column]. A category that the model has no feature for is never guessed.
    """
    listed = table.numeric_columns | (pairs.true @ table.members > 0)
    return listed & ((table.cells(pairs.true) - table.cells(pairs.guessed)).abs() <= tolerance)


def _surest(table: Table, right: Tensor, confidence: Tensor) -> Tensor:
    """Return the quarter of the numbers, and of the categories, that the guess is surest of."""
    chosen = []
    for kind in (table.numeric_columns, ~table.numeric_columns):
        order = confidence[:, kind].flatten().argsort(descending=True, stable=True)
        chosen.append(right[:, kind].flatten()[order[: math.ceil(_CONFIDENT_SHARE * len(order))]])
    return torch.cat(chosen)
