"""Rows of a table: standardized numbers and one-hot categories."""

import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Category, Encoding, Number
from fedlpl.data.split import Split
from fedlpl.modalities.base import EXAMPLE_RECORDS, AnyEncoding, Modality, Paired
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
        table = dataset.table[list(inputs)]
        if study.is_earlier:
            encoding = Encoding.fit(table, split.training, with_schema=False)
        else:
            encoding = Encoding.fit(table, split.attacker)
        return torch.from_numpy(encoding.encode(dataset.table)), encoding

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        return torch.cat([holds[:, None].to(inputs), inputs[:, 1:]], dim=1)

    def space(self, encoding: AnyEncoding, own: Records, device: torch.device) -> Table:
        """With no encoding of ours, every feature is a number."""
        columns = (
            encoding.columns if isinstance(encoding, Encoding) else [None] * own.inputs.shape[1]
        )
        widths = [len(x.categories) if isinstance(x, Category) else None for x in columns]
        return Table(widths, own.inputs.amin(dim=0).to(device), own.inputs.amax(dim=0).to(device))

    def recovery(
        self, space: Table, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        right = right_cells(space, pairs)
        scores = {
            "cell_accuracy": right,
            "exact_rows": right_cells(space, pairs, EXACT).all(dim=1),
            "whole_rows": right.all(dim=1),
        }
        if pairs.confidence is not None:
            scores["confident_cell_accuracy"] = _surest(space, right, pairs.confidence)
        return scores | {f"column_accuracy:{name}": right[:, at] for name, at in columns.items()}

    def example(self, space: Table, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        assert isinstance(encoding, Encoding)
        columns = encoding.columns[:_MAX_COLUMNS]
        right = right_cells(space, pairs)[:, :_MAX_COLUMNS]
        sure = None if pairs.confidence is None else pairs.confidence[:, :_MAX_COLUMNS].double()
        rows = [
            RowPair(
                true=[_text(column, true) for column in columns],
                recovered=[_text(column, pairs.guessed[row]) for column in columns],
                right=right[row].tolist(),
                confidence=None if sure is None else sure[row].round(decimals=2).tolist(),
            )
            for row, true in enumerate(pairs.true[:EXAMPLE_RECORDS])
        ]
        return Pairs(columns=[column.name for column in columns], rows=rows)


def right_cells(table: Table, pairs: Paired, tolerance: float = TOLERANCE) -> Tensor:
    """Mark the cells that were guessed right.

    [record, column]. A category that the model has no feature for is never guessed.
    """
    listed = table.numeric_columns | (pairs.true @ table.members > 0)
    return listed & ((table.cells(pairs.true) - table.cells(pairs.guessed)).abs() <= tolerance)


def _surest(table: Table, right: Tensor, confidence: Tensor) -> Tensor:
    """The quarter of the numbers, and of the categories, that the guess is surest of."""
    chosen = []
    for kind in (table.numeric_columns, ~table.numeric_columns):
        order = confidence[:, kind].flatten().argsort(descending=True, stable=True)
        chosen.append(right[:, kind].flatten()[order[: math.ceil(_CONFIDENT_SHARE * len(order))]])
    return torch.cat(chosen)


def _text(column: Number | Category, record: Tensor) -> str:
    """Not held to the attacker's rows' range, which neither record need keep to."""
    block = record[column.features]
    if isinstance(column, Number):
        value = float(block[0]) * column.scale + column.mean
        return str(round(value)) if column.whole else f"{value:.5g}"
    if not block.any():
        return "(unlisted)"
    category = column.categories[int(block.argmax())]
    return "(missing)" if category is None else str(category)
