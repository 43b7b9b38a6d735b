"""Turns columns into the numbers that a model takes and predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlpl.arrays import Floats, Ints
from fedlpl.data.dataset import is_numeric
from fedlpl.errors import InputError

MOST_CLASSES = 1000


@dataclass(frozen=True)
class Labels:
    codes: Ints
    classes: tuple[str, ...]


def encode_labels(columns: Sequence[pd.Series], asked_by: str = "--task") -> Labels:
    """Several columns make one joint label. A missing value is a class of its own."""
    names = _class_names(columns[0])
    for column in columns[1:]:
        names = names + " & " + _class_names(column)
    codes, classes = pd.factorize(names, sort=True)
    task = ",".join(str(column.name) for column in columns)
    if len(classes) < 2:
        raise InputError(f"{asked_by}: {task} has only one value; choose a column that varies")
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"{asked_by}: {task} has {len(classes):,} values, over the limit of {MOST_CLASSES:,}; "
            "choose a coarser column, or keep fewer people with --min-records"
        )
    return Labels(codes.astype(np.int64), tuple(classes))


def _class_names(column: pd.Series) -> pd.Series:
    names = column.astype(object).where(column.notna(), "missing")
    if is_numeric(column):
        median = column.median()
        if (column > median).any():
            above = (column > median).map({True: f">{median:g}", False: f"<={median:g}"})
        else:
            above = (column < median).map({True: f"<{median:g}", False: f">={median:g}"})
        names = names.where(column.isna(), above)
    return names.astype(str)


def encode_features(table: pd.DataFrame, training_rows: Ints) -> Floats:
    """Standardized numbers and one-hot categories, fitted on the training rows alone."""
    blocks = []
    for _, column in table.items():
        known = column.iloc[training_rows]
        if is_numeric(column):
            scaled = (column - known.mean()) / (known.std(ddof=0) or 1.0)
            blocks.append(scaled.fillna(0.0).to_numpy(np.float32)[:, None])
        else:
            seen = np.unique(known.cat.codes)  # missing, coded -1, is a category too
            blocks.append((column.cat.codes.to_numpy()[:, None] == seen).astype(np.float32))
    return np.hstack(blocks)
