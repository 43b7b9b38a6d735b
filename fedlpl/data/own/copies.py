"""Finds rows that are copies of one another, as oversampling and careless joins leave them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import pdtrc

from fedlpl.common.arrays import Ints
from fedlpl.data.dataset import FEW, Dataset, is_numeric
from fedlpl.data.split import MIN_UNITS

MIN_SHARE = 0.01  # of the rows, that repeat another
_BEYOND_CHANCE = 10  # times as many equal rows as independent columns would give
_LEVEL = 1e-3
_UNSEEN = 0.1  # equal rows that chance may give a row that has no near match
_BLOCKS = (2, 4, 16)
_MIN_COARSE_ROWS = 50
_MIN_WITH_NEIGHBORS = 0.1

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
    if _are_kinds(fields, distinct):
        return None
    fields = _one_hot_joined([cells.iloc[judged] for cells in fields])
    if len(fields) < 2 or not (_beyond_chance(fields) or _rare_rows_repeat(fields)):
        return None
    return rows


def _are_kinds(fields: Sequence[pd.Series], distinct: int) -> bool:
    """Whether the different rows are just the few that such columns allow, and no people."""
    fine = [cells for cells in fields if cells.nunique() > FEW]
    if distinct < MIN_UNITS or len(fields) < 2:
        return True
    if not fine:
        return distinct < _MIN_COARSE_ROWS
    # As where the label follows from the age, and nothing else is known.
    return len(fine) == 1 and fine[0].name is not None and fine[0].nunique() == distinct


def _beyond_chance(fields: Sequence[pd.Series]) -> bool:
    """Where chance makes rows equal, it also makes many that are equal in all but some columns.

    If a block of columns is independent of the rest, the rows that match only inside it and those
    that match only outside it predict the rows that match in both. Copies far exceed that for
    every block: either over the whole table, or for enough single rows.
    """
    rows = len(fields[0])
    whole = _hashed(fields, rows)
    equal, pairs_by_chance, equal_by_chance = _others_like(whole), 0.0, np.zeros(rows)
    for block in _blocks(len(fields)):
        inside = _hashed(fields[block.start : block.stop], rows, block.start)
        only_inside = _others_like(inside) - equal
        only_outside = _others_like(whole - inside) - equal
        neither = rows - 1 - equal - only_inside - only_outside
        pairs = only_inside.sum() * only_outside.sum() / max(neither.sum(), 1) / 2
        pairs_by_chance = max(pairs_by_chance, pairs)
        equal_by_chance = np.fmax(equal_by_chance, only_inside * only_outside / neither.clip(min=1))
    if _is_unlikely(equal.sum() / 2, pairs_by_chance):
        return True
    copied = _is_unlikely(equal, equal_by_chance + _UNSEEN)
    return bool(copied.mean() > MIN_SHARE)


def _rare_rows_repeat(fields: Sequence[pd.Series]) -> bool:
    """Whether rows that resemble no other have copies, as after resampling a fairly coarse table.

    Its common rows are equal so often by chance that they hide this. Chance gives a rare row a
    neighbor that differs in one block far more often than an equal, by odds that the block shows.
    """
    whole = _hashed(fields, len(fields[0]))
    _, firsts, counts = np.unique(whole, return_index=True, return_counts=True)
    fields, whole = [cells.iloc[firsts] for cells in fields], whole[firsts]
    neighbors, by_chance = np.zeros(len(whole)), []
    for block in _blocks(len(fields), _BLOCKS[-1:]):
        inside = _hashed(fields[block.start : block.stop], len(whole), block.start)
        near, alike = _others_like(whole - inside), _others_like(inside)
        neighbors += near
        by_chance.append(near * alike / (len(whole) - 1 - alike).clip(min=1) / 2)
    # With hardly any neighbors, the columns may follow from one another, as a total does.
    if (neighbors > 0).mean() < _MIN_WITH_NEIGHBORS:
        return False
    copied = counts[neighbors == 0] > 1
    expected = max(each[neighbors == 1].sum() for each in by_chance)
    return bool(copied.sum() > MIN_SHARE * len(copied) and _is_unlikely(copied.sum(), expected))


def _one_hot_joined(fields: Sequence[pd.Series]) -> list[pd.Series]:
    """Make one field of a run of flags that no row has two of, since none can differ alone."""
    joined: list[pd.Series] = []
    run = None  # which flag each row has, or 0
    for place, cells in enumerate(fields, start=1):
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        has = codes != np.bincount(codes).argmax()
        if len(values) > 2:
            run = None
            joined.append(cells)
        elif run is None or run[has].any():
            run = np.where(has, place, 0)
            joined.append(pd.Series(run))
        else:
            run = np.where(has, place, run)
            joined[-1] = pd.Series(run)
    return joined


def _is_unlikely(count: Any, by_chance: Any) -> Any:
    return pdtrc(count - 1, _BEYOND_CHANCE * by_chance) < _LEVEL


def _payload(dataset: Dataset) -> Iterator[pd.Series]:
    """Each row's image, signal or text, as a hash. Unlike a column, these have no name."""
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
        hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        total += pd.util.hash_array(hashes + np.uint64(place))
    return total


def _blocks(fields: int, counts: Sequence[int] = _BLOCKS) -> list[range]:
    """Runs of adjacent fields, since those often depend on one another."""
    cuts = (np.array_split(np.arange(fields), min(count, fields)) for count in counts)
    return list(dict.fromkeys(range(run[0], run[-1] + 1) for runs in cuts for run in runs))


def _others_like(hashes: Hashes) -> NDArray[np.float64]:
    """Count for each row the other rows that have its hash."""
    codes = pd.factorize(hashes)[0]
    return (np.bincount(codes)[codes] - 1).astype(np.float64)
