"""Finds columns that the joined files write in different ways, as f/m against Female/Male."""

import itertools
import math
import shlex
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedlpl.common.arrays import Ints
from fedlpl.common.words import listed
from fedlpl.data.bins import number_in, plain
from fedlpl.data.dataset import FEW, is_numeric
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.readers.base import Grid, abridged
from fedlpl.data.readers.values import MAX_SHOWN, YES_OR_NO

_MIN_EXPECTED = 5  # rows that a file would have of a value, if it used the value at all
_MAX_CODINGS = 3  # more sets of values than this are sites that each hold some of the classes
_MIN_UNSHARED = 0.5  # of each file's rows, that have a value which the other file lacks
_MIN_ROWS_FOR_UNITS = 20
_MIN_RATIO_OF_UNITS = 1.8


class _Odds(IntEnum):
    """The odds that two files' different values stand for the same things."""

    POSSIBLE = 1
    FAIR = 2  # they might also be each site's own wards
    HIGH = 3  # they might also be each client's own classes
    SURE = 4


def check(
    table: pd.DataFrame, grid: Grid, vital: Collection[str], trusted: Collection[str]
) -> list[str]:
    """Refuse the columns that seem to be coded in two ways, and return notices of other doubts.

    Less of a doubt refuses a `vital` column, and only a sure sign refuses a `trusted` one.
    """
    starts, sources, _ = zip(*grid.parts, strict=True)
    files = np.searchsorted(starts, np.arange(len(table)), side="right") - 1
    examples = grid.options.examples
    faults: list[str] = []
    notices: list[str] = []
    for name, cells in table.items():
        if is_numeric(cells) and cells.nunique() > FEW:
            notices += _units(cells, files, sources)
        elif clash := _two_codings(cells, files):
            odds, sides = clash
            first, second = (
                sources[file] + (f" ({listed(values, MAX_SHOWN)})" if examples else "")
                for file, values in sides
            )
            said = f"{name} has other values in {first} than in {second}"
            enough = _Odds.SURE if name in trusted else _Odds.FAIR if name in vital else _Odds.HIGH
            if odds < enough:
                notices.append(f"{said}; if they mean the same, write them alike in every file")
                continue
            if not examples:
                said += " (`fedlpl data show` prints them)"
            kind = shlex.quote(f"{name}={'number' if is_numeric(cells) else 'category'}")
            faults.append(
                f"{said}, so the files seem to code it differently; write it alike in every file, "
                f"or pass --kinds {kind} if the values do mean different things"
            )
    if faults:
        raise abridged(faults)
    return notices


def _two_codings(cells: pd.Series, files: Ints) -> tuple[_Odds, list[tuple[int, list[str]]]] | None:
    """Return the odds of the two files that differ most suspiciously, and each with its values."""
    codes, uniques = pd.factorize(cells, sort=True)
    if not 2 <= len(uniques) <= MAX_CLASSES:
        return None
    names = np.array([*map(plain if is_numeric(cells) else str, uniques)], dtype=object)
    counts = np.zeros((files[-1] + 1, len(names)), np.int64)
    np.add.at(counts, (files[codes >= 0], codes[codes >= 0]), 1)
    has, rows = counts > 0, counts.sum(axis=1)
    # Where one file has all the values, they are of one coding.
    are_skewed = len(np.unique(has[rows > 0], axis=0)) > _MAX_CODINGS or has.all(axis=1).any()
    largest, clashes = int(rows.argmax()), []
    for other in np.flatnonzero(rows).tolist():
        pair = sorted((largest, other))
        if odds := _odds(names, counts[pair], bool(are_skewed)):
            clashes.append((odds, [(file, names[has[file]].tolist()) for file in pair]))
    return max(clashes, key=lambda clash: clash[0], default=None)


def _odds(names: NDArray[np.object_], counts: Ints, are_skewed: bool) -> _Odds | None:
    """Judge two files by their `counts` of each value."""
    has, rows = counts > 0, counts.sum(axis=1)
    alone = has & ~has[::-1]
    if not alone.any(axis=1).all():
        return None
    unshared = (counts * alone).sum(axis=1) / rows
    lacking = unshared * rows[::-1]
    if lacking.max() < _MIN_EXPECTED:
        return None
    if _restates(names[alone[0]], names[alone[1]]) or _restates(names[alone[1]], names[alone[0]]):
        return _Odds.SURE
    first, second = ({name.casefold() for name in names[held]} for held in has)
    unpadded = [{name.lstrip("0") for name in side} for side in (first, second)]
    if first != second and unpadded[0] == unpadded[1]:  # as a spreadsheet leaves 01 and 02
        return _Odds.SURE
    if first | second <= YES_OR_NO and len(first) == len(second) == 2:
        return _Odds.HIGH
    both_lack = lacking.min() >= _MIN_EXPECTED
    are_renumbered = _is_renumbered(first, second) or _is_renumbered(second, first)
    if are_renumbered and both_lack and not are_skewed:
        return _Odds.HIGH
    few, most = sorted((len(first), len(second)))
    if most <= FEW and (few == most or first.isdisjoint(second)):
        return _Odds.FAIR if few > 1 and not are_skewed else _Odds.POSSIBLE
    return _Odds.POSSIBLE if (most <= FEW and both_lack) or unshared.min() > _MIN_UNSHARED else None


def _is_renumbered(first: set[str], second: set[str]) -> bool:
    """Whether the first count from 0 as far as the second do from 1, or -1 stands for their 0.

    >>> _is_renumbered({"0", "1", "9"}, {"1", "2"}), _is_renumbered({"0", "1"}, {"1", "2", "3"})
    (True, False)
    """
    from_0, from_1 = (
        next(steps for steps in itertools.count() if str(start + steps) not in side)
        for start, side in enumerate((first, second))
    )
    return "0" not in second and from_0 > 1 and (from_0 == from_1 or second == {"-1", "1"})


def _restates(short: Collection[str], long: Collection[str]) -> bool:
    """Whether the first are numbers and the second words, or the first abbreviate the second."""
    words = [text.casefold() for text in long if not math.isfinite(number_in(text))]
    if len(words) < len(long):
        return False
    return all(math.isfinite(number_in(text)) for text in short) or (
        len(words) <= FEW
        and all(any(word.startswith(text.casefold()) for word in words) for text in short)
    )


def _units(cells: pd.Series, files: Ints, sources: Sequence[str]) -> Iterator[str]:
    """Warn where nearly all of one file's numbers are well above nearly all of another's."""
    by_file = cells.groupby(files)
    enough = by_file.count() >= _MIN_ROWS_FOR_UNITS
    if enough.sum() < 2:
        return
    low, middle, high = (by_file.quantile(share)[enough] for share in (0.1, 0.5, 0.9))
    small, large = middle.sort_values().index[[0, -1]].tolist()
    if high[small] < low[large] and middle[large] >= _MIN_RATIO_OF_UNITS * middle[small] > 0:
        yield (
            f"{cells.name} is far larger in {sources[large]} than in {sources[small]}; if their "
            "units differ, convert one of them"
        )
