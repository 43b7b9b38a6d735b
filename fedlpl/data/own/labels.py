"""Reads the task's column as the classes that it stands for."""

import itertools
import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.data.bins import plain
from fedlpl.data.dataset import FEW, folded
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.readers.columns import ReadColumn
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.identifiers import words
from fedlpl.data.readers.spellings import Spellings
from fedlpl.errors import InputError

# These match a header as `words` gives it.
_HEADS_CLASSES = re.compile(
    r"(^| )(class(es)?|category|type|code|id|cluster|species|digit|topic|intent)( (no|idx|index))?$"
)
_HEADS_LABELS = re.compile(r"(^| )labels?( (no|idx|index))?$")
_HEADS_EITHER = re.compile(r"y|targets?|arr \d+")
_HEADS_AMOUNTS = re.compile(
    r"(^| )(age|income|salary|wage|price|cost|charges?|amount|revenue|sales|balance|weight|height|"
    r"length|duration|(minute|hour|day|week|month|year)s)( |$)"
)
_MIN_ROWS_FOR_A_CLASS = 2


def as_classes(column: ReadColumn, may_ask: bool) -> ReadColumn:
    """Make categories of whole numbers that number classes, and ask if they may be amounts.

    Up to `FEW` numbers are classes wherever they are used, so those stay as they are.
    """
    cells = column.cells
    if cells is None or column.reading.kind != "number" or (cells % 1).any():
        return column
    header, counts = words(str(cells.name)), cells.value_counts().sort_index()
    if len(counts) <= FEW:
        return column
    numbers = counts.index.to_numpy()
    from_the_start = numbers[0] in (-1, 0, 1) and len(numbers) > 0.8 * np.ptp(numbers)
    has_no_thin_tail = counts.min() >= counts.mean() / 10
    if (
        _HEADS_CLASSES.search(header)
        or (_HEADS_LABELS.search(header) and from_the_start)
        or (_HEADS_EITHER.fullmatch(header) and from_the_start and has_no_thin_tail)
    ):
        classes = pd.Categorical(cells, numbers).rename_categories(plain)
        reading = replace(column.reading, kind="category")
        return replace(column, cells=pd.Series(classes, name=cells.name), reading=reading)
    too_many = len(counts) > min(MAX_CLASSES, counts.sum() / _MIN_ROWS_FOR_A_CLASS)
    if too_many or not may_ask or _HEADS_AMOUNTS.search(header):
        return column
    raise InputError(
        f"--task: {cells.name} holds {len(counts):,} different whole numbers, which could be "
        f"classes or amounts; for classes, pass --kinds {shlex.quote(f'{cells.name}=category')}; "
        "for amounts, --objective regression, or --bins 2 to split them at the median"
    )


def join_one_hot(grid: Grid, name: str) -> list[str]:
    """Replace the columns NAME_1, NAME_2 and so on by their class, from 0, if they are one-hot.

    Return the columns that were replaced. A row of zeros has no label.
    """
    spelled = {folded(each): each for each in grid.columns}
    numbered = (f"{folded(name)}_{place}" for place in itertools.count(1))
    parts = [spelled[each] for each in itertools.takewhile(spelled.__contains__, numbered)]
    if folded(name) in spelled or len(parts) < 2:
        return []
    classes = np.full(len(grid.lines), -1)
    for place, part in enumerate(parts):
        cells = Spellings(grid, part)
        ones = cells.among(frozenset({"1", "1.0", "true"}))
        if not (ones | cells.among(frozenset({"0", "0.0", "false"}))).all():
            return []
        rows = np.append(ones, False)[cells.codes]
        if (classes[rows] >= 0).any():
            return []
        classes[rows] = place
    for part in parts:
        del grid.columns[part]
    name = parts[0].removesuffix("_1")
    grid.columns[name] = pa.chunked_array([pa.array(classes, mask=classes < 0)])
    grid.declared[name] = "category"
    return parts
