"""Finds columns that are the label under another name."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.data.dataset import is_numeric

_SAMPLE = 5_000
_MAX_DOUBT_LEFT = 0.1
_MIN_CHANCE_CHANGES = 10


def restating(table: pd.DataFrame, labels: Ints) -> Iterator[str]:
    """Yield the columns that restate the label.

    Those in whose order the label hardly changes from row to row, as it would by chance.
    """
    rows = np.random.default_rng(0).permutation(len(table))[:_SAMPLE]
    labels = labels[rows]
    shares = np.bincount(labels) / len(rows)
    chance = 1 - shares @ shares
    for name, column in table.iloc[rows].items():
        keys = column.to_numpy() if is_numeric(column) else column.cat.codes.to_numpy()
        order = np.argsort(keys, kind="stable")
        changes = np.diff(labels[order]) != 0
        if is_numeric(column):  # it must change once from each class to the next
            count = changes.sum() - (np.count_nonzero(shares) - 1)
        else:  # neighboring categories have nothing in common
            changes = changes[np.diff(keys[order]) == 0]
            count = changes.sum()
        by_chance = chance * len(changes)
        enough = by_chance >= _MIN_CHANCE_CHANGES and 2 * len(changes) > len(rows)
        if enough and count <= _MAX_DOUBT_LEFT * by_chance:
            yield str(name)
