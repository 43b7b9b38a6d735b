"""Finds columns that the joined files write in different ways, as f/m against Female/Male."""

import math
import shlex
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.common.words import listed
from fedlpl.data.bins import number_in, plain
from fedlpl.data.dataset import FEW, is_numeric
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.faults import abridged
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.spellings import MAX_SHOWN

_MIN_EXPECTED = 5  # rows that a file would have of a value, if it used the value at all
_MAX_CODINGS = 3  # more sets of values than this are sites that each hold some of the classes
_MIN_ROWS_FOR_UNITS = 20
_MIN_RATIO_OF_UNITS = 1.8


def check(table: pd.DataFrame, grid: Grid, vital: Collection[str], examples: bool) -> list[str]:
    """Refuse columns that are surely coded in two ways, and `vital` ones that may be.

    Return notices of the other doubts: each site may well have its own wards, or older patients.
    """
    starts, sources, _ = zip(*grid.parts, strict=True)
    files = np.searchsorted(starts, np.arange(len(table)), side="right") - 1
    faults: list[str] = []
    notices: list[str] = []
    for name, cells in table.items():
        if is_numeric(cells) and cells.nunique() > FEW:
            notices += _units(cells, files, sources)
        elif found := _two_codings(cells, files):
            sides, is_sure, is_likely = found
            first, second = (
                sources[file] + (f" ({listed(own, MAX_SHOWN)})" if examples else "")
                for file, own in sides
            )
            said = f"{name} has other values in {first} than in {second}"
            if not (is_sure or (is_likely and name in vital)):
                notices.append(f"{said}; if they mean the same, write them alike in every file")
                continue
            said += "" if examples else " (`fedlpl data show` prints them)"
            kind = shlex.quote(f"{name}={'number' if is_numeric(cells) else 'category'}")
            faults.append(
                f"{said}, so the files seem to code it differently; write it alike in every file, "
                f"or pass --kinds {kind} if the values do mean different things"
            )
    if faults:
        raise abridged(faults)
    return notices


def _two_codings(
    cells: pd.Series, files: Ints
) -> tuple[list[tuple[int, list[str]]], bool, bool] | None:
    """Return two files with their values, and whether two codings are sure, and are likely."""
    codes, uniques = pd.factorize(cells, sort=True)
    if not 2 <= len(uniques) <= MAX_CLASSES:
        return None
    names = np.array([plain(x) if is_numeric(cells) else str(x) for x in uniques], dtype=object)
    counts = np.zeros((files[-1] + 1, len(names)), np.int64)
    np.add.at(counts, (files[codes >= 0], codes[codes >= 0]), 1)
    has, rows = counts > 0, counts.sum(axis=1)
    largest, doubt = int(rows.argmax()), None
    for other in np.flatnonzero(rows).tolist():
        ours, theirs = has[largest] & ~has[other], has[other] & ~has[largest]
        if not (ours.any() and theirs.any()):
            continue
        expected = max(
            counts[largest, ours].sum() / rows[largest] * rows[other],
            counts[other, theirs].sum() / rows[other] * rows[largest],
        )
        if expected < _MIN_EXPECTED:
            continue
        sides = [(file, names[has[file]].tolist()) for file in sorted((largest, other))]
        if _restates(names[ours], names[theirs]) or _restates(names[theirs], names[ours]):
            return sides, True, True
        sizes = has[[largest, other]].sum(axis=1)
        is_disjoint = not (has[largest] & has[other]).any()
        if sizes.max() <= FEW and (is_disjoint or sizes[0] == sizes[1]):
            codings = len(np.unique(has[rows > 0], axis=0))
            doubt = doubt or (sides, False, bool(sizes.min() > 1 and codings <= _MAX_CODINGS))
    return doubt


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
