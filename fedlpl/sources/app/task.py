"""An app's task: its loss, and one label for each record, which a leak must go beyond."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.dataset import folded, is_numeric
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.errors import InputError
from fedlpl.models.app_losses import PositionLoss, TargetLoss
from fedlpl.models.network import Loss, Records, SquaredLoss, TagLoss

_BINS = 8
_MAX_GROUPS = 32
_MAX_SHARES = 3  # that sum up a mask, which at two bins each makes `_BINS` labels
_VOID = 255  # the usual target of a pixel that does not count


@dataclass(frozen=True)
class Summary:
    """The columns that a label is made of, where it must come from a record's targets.

    They are the targets themselves; or the share of its positions that each of some `classes`
    has; or the mean of some of its `channels`. Only the `chosen` of those are kept, and a text
    has none. `words` say so to the user.
    """

    words: str = "its targets, in bins"
    classes: Sequence[int] | None = None
    channels: int = 0
    chosen: Sequence[int] | None = None

    @classmethod
    def of(cls, targets: Floats, shape: Sequence[int], logits: int) -> "Summary":
        """`shape` is that of a record's targets, and the model has `logits` for each of them."""
        if logits > 1:  # the shares add up, so that of the first says nothing more
            every = cls("each class's share of its targets, in bins", classes=range(1, logits))
        elif sum(size > 1 for size in shape) > 1:
            channels = shape[0] if len(shape) > 2 else 1
            every = cls("the mean of its targets, in bins", [1] if logits else None, channels)
        else:
            return cls()
        spreads = np.array([column.std() for column in every.columns(targets)])
        return replace(every, chosen=(-spreads).argsort(kind="stable")[:_MAX_SHARES].tolist())

    @property
    def is_empty(self) -> bool:
        return self.chosen is not None and not self.chosen

    def columns(self, targets: Floats) -> list[pd.Series]:
        """Return the columns for these targets, which are [record, target]."""
        if self.is_empty:
            return [pd.Series(np.zeros(len(targets)))]
        if self.classes or self.channels:
            maps = targets.reshape(len(targets), self.channels or 1, -1)
            parts = (maps == each for each in self.classes) if self.classes else [maps]
            targets = np.hstack([part.mean(axis=2) for part in parts])
        return [pd.Series(targets[:, at]) for at in self.chosen or range(targets.shape[1])]


NO_LABEL = Summary(chosen=())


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
    found = given or ("classification" if classes else "multilabel" if tags else "regression")
    if found == "classification" and not (classes and targets.max() < MAX_CLASSES):
        raise InputError(
            f"labels must be class numbers, 0 to {MAX_CLASSES - 1}; for amounts, add --objective "
            "regression"
        )
    if found == "multilabel" and not tags:
        raise InputError("--objective multilabel needs targets of 0 and 1; check the labels")
    return found


def classes_at_positions(targets: Floats, texts: Sequence[Tensor] = ()) -> int:
    """Return how many classes the targets name, if each record has several class numbers; else 0.

    One will do if it is the word that follows one of the `texts`, of too many to be a label.

    >>> [classes_at_positions(np.array(x)) for x in ([[2, -100]], [[1, 255]], [[0.5, 1]], [[2]])]
    [3, 2, 0, 0]
    """
    values = pd.unique(targets.ravel())
    is_label = targets.shape[1] == 1 and not (texts and values.max() >= MAX_CLASSES)
    if is_label or (values % 1 != 0).any() or (values < 0).sum() > 1:
        return 0
    return int(values[values != _VOID].max(initial=0)) + 1


def position_loss(
    targets: Floats, shape: Sequence[int], outputs: Sequence[int], texts: Sequence[Tensor]
) -> PositionLoss | None:
    """Return the cross-entropy at each pixel or token, if the shapes of a record's show that one.

    `texts` are the inputs that hold whole numbers.

    >>> loss = position_loss(np.array([[0, 2, 255, 1]]), (2, 2), (3, 2, 2), [])
    >>> loss.logits, loss.classes_first
    (3, True)
    """
    places, axes = ([size for size in each if size > 1] for each in (shape, outputs))
    count, values = targets.shape[1], pd.unique(targets.ravel())
    first, last = axes[1:] in (places, [count]), axes[:-1] in (places, [count])
    binary = axes == places and len(places) > 1 and 1 in values
    if not classes_at_positions(targets, texts) or not (first or last or binary):
        return None
    logits = math.prod(outputs) // count
    others = values[(values < 0) | (values >= max(logits, 2))]
    if len(others) > 1 or (binary and not np.isin(others, (-100, -1, _VOID)).all()):
        return None
    # Hugging Face's models take the text itself as labels, and shift it in their loss.
    given = (x.flatten(1).numpy() for x in texts if x[0].numel() == count)
    shifted = any(((text == targets) | (targets < 0)).all() for text in given)
    # Where both fit, images have their classes first, and sequences last.
    first = first and (not last or len(places) > 1)
    return PositionLoss(width=logits * count, logits=logits, classes_first=first, shifted=shifted)


def class_numbers(targets: Floats) -> Ints:
    """Return the classes that targets name, by number or one-hot."""
    return (targets.argmax(axis=1) if targets.shape[1] > 1 else targets[:, 0]).astype(np.int64)


def records_of(
    inputs: Tensor, labels: Ints, targets: Floats, objective: str | TargetLoss, balanced: bool
) -> Records:
    """Return the records with the loss of the app's objective."""
    codes, values = torch.from_numpy(labels), torch.tensor(targets, dtype=torch.float32)
    if isinstance(objective, PositionLoss):
        classes = values[objective.counted(values) > 0].long()
        counts = classes.bincount(minlength=max(objective.logits, 2)).clamp(min=1)
        weights = len(classes) / len(counts) / counts if balanced else None
        objective = replace(objective, weights=weights, usual=max(len(classes) / len(values), 1))
    if isinstance(objective, TargetLoss):
        loss = replace(objective, commonest=int(codes.mode().values))
        return Records(inputs, codes, None, values, loss)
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
    return Records(inputs, codes, None, values, SquaredLoss(cuts=cuts, means=means))


def _numbers(column: pd.Series) -> Floats:
    if not is_numeric(column):
        raise InputError(f"{column.name} must hold numbers, as it does in --data; check --task")
    return column.to_numpy(np.float64)
