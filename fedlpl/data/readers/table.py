"""Reads all the columns of a table's cells."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fedlpl.data.dataset import folded
from fedlpl.data.faults import readable
from fedlpl.data.readers.columns import ReadColumn, Request, dropped, read_column, skipped
from fedlpl.data.readers.formats import open_grid
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options, parse_options
from fedlpl.data.readers.spellings import Spellings, with_none_as_a_class
from fedlpl.data.readers.typed import read_frame
from fedlpl.data.readers.values import PRESUMED
from fedlpl.errors import InputError

_CONVENTIONS = {"number": {"point", "comma"}, "date": {"day-first", "month-first"}}
_MAX_FAULTS = 10


def read_plain(
    path: Path | pd.DataFrame,
    categories: Collection[str] = (),
    read: Iterable[str] = (),
    examples: bool = False,
    wanted: Collection[str] = (),
) -> pd.DataFrame:
    """Read every column that holds anything. Those in `categories` stay text, even if digits.

    Their names, and those that are `wanted`, help to find the header.
    """
    options = parse_options(read, examples)
    if isinstance(path, pd.DataFrame):
        grid = read_frame(path, "the DataFrame", options)
    else:
        with readable(path):
            grid = open_grid(path, options, [*categories, *wanted])
    check_rows(grid)
    as_text = {folded(name) for name in categories}
    requests = {
        name: Request("category" if folded(name) in as_text else None, keep=True, has_kinds=False)
        for name in grid.columns
    }
    return frame_of(read_columns(grid, options, requests, ()), len(grid.lines))


def check_rows(grid: Grid) -> None:
    """Raise InputError if the table has no rows."""
    if not len(grid.lines):
        raise InputError(f"{grid.source} has a header but no rows; export it again")


def read_columns(
    grid: Grid, options: Options, requests: Mapping[str, Request], unused: Collection[str]
) -> dict[str, ReadColumn]:
    """Read every column as its request asks.

    Uses up the grid's cells. A column in doubt waits to hear what the others prove.
    """

    def read(name: str, conventions: Mapping[str, str | None]) -> ReadColumn:
        request = requests[name]
        if request.kind in ("text", "image"):
            return skipped(name)
        try:
            spellings = Spellings(grid, name, options)
        except pa.ArrowException:
            unread = dropped(name, "not cells", f"it holds {grid.columns[name].type}")
            return skipped(name) if request.kind == "skip" else unread
        if request.is_task and options.rules != "earlier":
            spellings = with_none_as_a_class(spellings)
        return read_column(spellings, request, conventions)

    names, columns, faults = list(grid.columns), {}, []
    conventions: dict[str, str | None] = {"number": options.decimal, "date": options.dates}
    for name in names:
        try:
            columns[name] = read(name, conventions)
        except InputError:
            continue
        del grid.columns[name]
        pa.default_memory_pool().release_unused()
    evidence = {sign for column in columns.values() for sign in column.evidence}
    for kind, both in _CONVENTIONS.items():
        if conventions[kind] is None and len(proved := evidence & both) == 1:
            conventions[kind] = proved.pop()
    if not (evidence & _CONVENTIONS["number"] or grid.hints_at_commas):
        conventions["number"] = conventions["number"] or PRESUMED
    for name in grid.columns:
        try:
            columns[name] = read(name, conventions)
        except InputError as error:
            columns[name] = dropped(name, "unreadable", str(error))
            if folded(name) not in unused:
                faults += error.problems
    if faults:
        raise InputError(faults[:_MAX_FAULTS])
    return {
        name: columns[name]
        for place, name in enumerate(names, start=1)
        if not (
            grid.has_header and name == f"column{place}" and columns[name].reading.kind == "empty"
        )
    }


def frame_of(columns: Mapping[str, ReadColumn], rows: int) -> pd.DataFrame:
    """Return a table of the columns that were not dropped."""
    cells = {name: column.cells for name, column in columns.items() if column.cells is not None}
    return pd.DataFrame(cells, index=pd.RangeIndex(rows), copy=False)
