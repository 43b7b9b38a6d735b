"""Finds rows that are copies of one another, as oversampling and careless joins leave them."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import pdtrc

from fedlpl.common.arrays import Ints
from fedlpl.data.dataset import FEW, Dataset, is_numeric

MIN_SHARE = 0.01  # of the rows, that repeat another
_BEYOND_CHANCE = 10  # times as many equal pairs as independent columns would give
_LEVEL = 1e-3
_BLOCKS = (2, 4, 16)
_MIN_COARSE_ROWS = 50  # fewer different rows of coarse columns are kinds of people, and no people

Hashes = NDArray[np.uint64]


def copies_in(dataset: Dataset, ignored: Collection[str], people: Ints | None) -> Ints | None:
    """Number the rows so that copies share a number, or return None if copies do not matter.

    Given each row's person, only copies that belong to different `people` matter.
    """
    fields = [
        *(cells for name, cells in dataset.table.items() if name not in ignored),
        *_payload(dataset),
    ]
    fields = [cells for cells in fields if not _numbers_the_rows(cells)]
    rows = pd.factorize(_hashed(fields, len(dataset)))[0]
    judged = np.arange(len(rows))
    if people is not None:
        judged = np.flatnonzero(~pd.Series(people * len(rows) + rows).duplicated())
    if len(judged) - (distinct := rows.max() + 1) <= MIN_SHARE * len(rows):
        return None
    # A column that restates another, as a name does its code, tells no more rows apart.
    fields = list({hash(pd.factorize(cells)[0].tobytes()): cells for cells in fields}.values())
    is_coarse = distinct < _MIN_COARSE_ROWS and all(cells.nunique() <= FEW for cells in fields)
    if len(fields) < 2 or is_coarse or not _beyond_chance([x.iloc[judged] for x in fields]):
        return None
    return rows


def _beyond_chance(fields: Sequence[pd.Series]) -> bool:
    """Where chance makes rows equal, it also makes many that are equal in all but some columns."""
    rows = len(fields[0])
    whole = _hashed(fields, rows)
    equal, every = _pairs(whole), rows * (rows - 1) / 2
    for block in _blocks(len(fields)):
        inside = _hashed(fields[block.start : block.stop], rows, block.start)
        only_inside, only_outside = _pairs(inside) - equal, _pairs(whole - inside) - equal
        neither = every - equal - only_inside - only_outside
        by_chance = only_inside * only_outside / max(neither, 1)
        if pdtrc(equal - 1, _BEYOND_CHANCE * by_chance) > _LEVEL:
            return False
    return True


def _payload(dataset: Dataset) -> Iterator[pd.Series]:
    """Each row's image, signal or text, as a hash."""
    if dataset.texts is not None:
        yield pd.Series(pd.util.hash_array(dataset.texts))
    for array in (dataset.images, dataset.signals):
        if array is not None:
            yield pd.Series([hash(record.tobytes()) for record in array])


def _numbers_the_rows(cells: pd.Series) -> bool:
    """Such a column may have been added after the copies were made."""
    is_a_column = cells.name is not None
    return is_a_column and (not is_numeric(cells) or not (cells % 1).any()) and cells.is_unique


def _hashed(fields: Sequence[pd.Series], rows: int, first: int = 0) -> Hashes:
    """Hash each row as a sum over its fields, so that leaving some out is a subtraction."""
    total = np.zeros(rows, np.uint64)
    for place, cells in enumerate(fields, first):
        own = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        total += pd.util.hash_array(own + np.uint64(place))
    return total


def _blocks(fields: int) -> list[range]:
    """Runs of neighbors, since the one-hot columns of a category only ever differ together."""
    cuts = (np.array_split(np.arange(fields), min(count, fields)) for count in _BLOCKS)
    return list(dict.fromkeys(range(run[0], run[-1] + 1) for runs in cuts for run in runs))


def _pairs(hashes: Hashes) -> float:
    counts = np.bincount(pd.factorize(hashes)[0])
    return float(counts @ (counts - 1)) / 2
