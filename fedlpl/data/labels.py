"""The task's labels: which classes they stand for, which rows lack one, and what restates them."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.common.arrays import Bools, Ints
from fedlpl.data.bins import plain
from fedlpl.data.dataset import FEW, Dataset, folded, is_numeric, rejoined
from fedlpl.data.encoding import MAX_CLASSES
from fedlpl.data.properties import parse_property
from fedlpl.data.readers.base import Grid, Options
from fedlpl.data.readers.columns import ReadColumn
from fedlpl.data.readers.identifiers import words
from fedlpl.data.readers.values import Spellings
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

_SAMPLE = 5_000
_MAX_DOUBT_LEFT = 0.1
_MIN_CHANCE_CHANGES = 10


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
    spelled = {folded(column): column for column in grid.columns}
    numbered = (f"{folded(name)}_{place}" for place in itertools.count(1))
    parts = [spelled[key] for key in itertools.takewhile(spelled.__contains__, numbered)]
    if folded(name) in spelled or len(parts) < 2:
        return []
    classes = np.full(len(grid.lines), -1)
    for place, part in enumerate(parts):
        cells = Spellings(replace(grid, options=Options()), part)  # --read missing=0 blanks none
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


def labeled_rows(dataset: Dataset, task: Sequence[str]) -> Bools:
    """Mark the rows in which every column and every rule of the task has a value.

    A column with one value is a box that is ticked or left blank, so its blanks are a class.
    """
    labeled = np.ones(len(dataset), bool)
    for spec in map(dataset.spelled, rejoined(task, dataset.table.columns)):
        if spec in dataset.table.columns:
            if dataset.table[spec].nunique() > 1:
                labeled &= dataset.table[spec].notna().to_numpy()
            continue
        with suppress(InputError):  # which is raised again when the task is made
            rule = parse_property(spec, dataset, "--task")
            known = rule.holds | dataset.table[list(rule.columns)].notna().all(axis=1).to_numpy()
            if not rule.holds[known].all():
                labeled &= known
    return labeled


def only_labeled(dataset: Dataset, task: Sequence[str]) -> Dataset:
    """Return the data without the rows that lack a label, and with a notice of them."""
    labeled = labeled_rows(dataset, task)
    if labeled.all():
        return dataset
    if not labeled.any():
        raise InputError(f"--task: no row has all of {', '.join(task)}; name fewer columns")
    notice = (
        f"{(~labeled).sum():,} of {len(dataset):,} rows have no label in {', '.join(task)}, and "
        "are left out"
    )
    return dataset.only(labeled).noting(notice)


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
