"""An app's task: its loss, and one label for each record, which a leak must go beyond."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.dataset import folded, is_numeric
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.errors import InputError
from fedlpl.models.network import Loss, Records, SquaredLoss, TagLoss

_BINS = 8
_MAX_GROUPS = 32


@dataclass(frozen=True)
class Grouping:
    """Numbers a row by its columns' values. Many values are cut at quantiles, and rare rows pooled.

    >>> grouping = Grouping.of([pd.Series(["a", "b", "b"]), pd.Series([0.0, 1.0, 1.0])])
    >>> grouping.codes([pd.Series(["B", "a"]), pd.Series([1, 0])]).tolist()
    [1, 0]
    """

    cuts: Sequence[Floats | None]
    groups: Sequence[tuple[str, ...]]

    @classmethod
    def of(cls, columns: Sequence[pd.Series]) -> "Grouping":
        steps = np.linspace(0, 1, max(2, round(_BINS ** (1 / len(columns)))) + 1)[1:-1]
        cuts = [
            np.unique(np.nanquantile(x, steps)) if is_numeric(x) and x.nunique() > _BINS else None
            for x in columns
        ]
        counts = pd.Series(cls(cuts, ())._rows(columns)).value_counts()
        return cls(cuts, sorted(counts.index[:_MAX_GROUPS]))

    def codes(self, columns: Sequence[pd.Series]) -> Ints:
        """A row of no listed group goes with the one that it differs from in the fewest columns."""
        codes, rows = pd.factorize(pd.Series(self._rows(columns)))
        same = (np.array([*rows])[:, None] == np.array(self.groups)).sum(axis=2)
        return np.asarray(same.argmax(axis=1)[codes], dtype=np.int64)

    def _rows(self, columns: Sequence[pd.Series]) -> list[tuple[str, ...]]:
        each = (
            spellings(column if cuts is None else pd.Series(cuts.searchsorted(_numbers(column))))
            for column, cuts in zip(columns, self.cuts, strict=True)
        )
        return list(zip(*each, strict=True))


def spellings(column: pd.Series) -> pd.Series:
    """Return text that is alike for a number and its text, and for any letter case."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array([folded(str(v)).removesuffix(".0") for v in values], object)[codes])


def objective_of(targets: Floats, given: str | None) -> str:
    """Return what `targets`, as [record, output], are for.

    >>> [objective_of(np.array(x), None) for x in ([[2], [0]], [[0.5], [1]], [[1, 1], [0, 1]])]
    ['classification', 'regression', 'multilabel']
    """
    whole, tags = ((targets >= 0) & (targets % 1 == 0)).all(), np.isin(targets, (0, 1)).all()
    several = targets.shape[1] > 1
    classes = (targets.sum(axis=1) == 1).all() and tags if several else whole
    if given is None and whole and several and not tags:
        raise InputError(
            "each record has several class numbers, as in a language model or in segmentation, "
            "which fedlpl cannot attack; if they are amounts, add --objective regression"
        )
    found = given or ("classification" if classes else "multilabel" if tags else "regression")
    if found == "classification" and not (classes and targets.max() < MAX_CLASSES):
        raise InputError(
            f"labels must be class numbers, 0 to {MAX_CLASSES - 1}; for amounts, add --objective "
            "regression"
        )
    if found == "multilabel" and not tags:
        raise InputError("--objective multilabel needs targets of 0 and 1; check the labels")
    return found


def class_numbers(targets: Floats) -> Ints:
    """Return the classes that targets name, by number or one-hot."""
    return (targets.argmax(axis=1) if targets.shape[1] > 1 else targets[:, 0]).astype(np.int64)


def records_of(
    inputs: Tensor, labels: Ints, targets: Floats, objective: str, balanced: bool
) -> Records:
    """Return the records with the loss of the app's objective."""
    codes, values = torch.from_numpy(labels), torch.tensor(targets, dtype=torch.float32)
    if objective == "classification":
        counts = codes.bincount().clamp(min=1)
        return Records(
            inputs, codes, loss=Loss(len(codes) / len(counts) / counts if balanced else None)
        )
    means = torch.tensor(pd.DataFrame(targets).groupby(labels).mean().to_numpy(np.float32))
    if objective == "multilabel":
        having = values.sum(dim=0).clamp(min=1)
        odds = (len(values) - having).clamp(min=1) / having if balanced else None
        return Records(inputs, codes, None, values, TagLoss(odds, patterns=means.round()))
    cuts = ((means[1:, 0] + means[:-1, 0]) / 2).sort().values
    return Records(inputs, codes, None, values, SquaredLoss(cuts=cuts, means=means[:, 0]))


def _numbers(column: pd.Series) -> Floats:
    if not is_numeric(column):
        raise InputError(f"{column.name} must hold numbers, as it does in --data; check --task")
    return column.to_numpy(np.float64)
