"""A table's cells under their names, before anything is made of them."""

import bisect
import itertools
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedlpl.data.dataset import folded
from fedlpl.data.readers.delimited import Record
from fedlpl.data.readers.header import column_names, find_header, gives_units
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

MAX_ROWS = 10_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 250_000_000
HEAD = 60  # records among which the header is looked for
_CHUNK_CELLS = 200_000
_RULE = " -=_"  # what a line drawn between rows is made of
_TOTALS = frozenset({"total", "totals", "total:", "grand total", "sum", "average", "mean"})


@dataclass
class Grid:
    """`columns` are Arrow's. `lines` says where each row is, counted in `unit`s.

    `hints_at_commas` if its format is that of a country that writes decimal commas.
    `declared` has the kinds that the file itself gives to columns: number, category, date,
    duration, identifier, or name for the names of files and folders.
    `pixels` are the images, signals or volumes that the file holds, one a row. Where it holds
    image files, such as PNGs, they are an array of one axis with each file's bytes.
    `clients` names the column that gives each row's client, if the format has one.
    `sparse` if a column that it lacks holds zeros, and not missing cells.
    `parts` has the first row, source and unit of each file, if several were joined.
    """

    source: str
    columns: dict[str, Any]
    lines: Sequence[int]
    unit: str = "row"
    hints_at_commas: bool = False
    notices: list[str] = field(default_factory=list)
    has_header: bool = True
    declared: dict[str, str] = field(default_factory=dict)
    pixels: NDArray[Any] | None = None
    clients: str | None = None
    sparse: bool = False
    parts: list[tuple[int, str, str]] = field(default_factory=list)

    def place(self, row: int) -> str:
        parts = self.parts or [(0, self.source, self.unit)]
        _, source, unit = parts[bisect.bisect(parts, row, key=lambda part: part[0]) - 1]
        return f"{source}, {unit} {self.lines[row]}"


def check_size(source: object, rows: int, columns: int) -> None:
    for count, most, what, remedy in (
        (columns, MAX_COLUMNS, "columns", "keep fewer"),
        (rows, MAX_ROWS, "rows", "use a sample"),
        (rows * columns, MAX_CELLS, "cells", "use a sample"),
    ):
        if count > most:
            raise InputError(f"{source} has more than the limit of {most:,} {what}; {remedy}")


def gather(
    records: Iterator[Record],
    source: str,
    options: Options,
    wanted: Collection[str],
    separator: str | None = None,
    expected_rows: int = 0,
) -> Grid:
    """Make a grid of the records of a text file, or of a sheet, which has no `separator`.

    `wanted` are names that the header should hold.
    """
    header, unit = options.header, "line" if separator else "row"
    if header:
        records = itertools.dropwhile(lambda record: record[0] < header, records)
    head = list(itertools.islice(records, HEAD))
    if not head:
        remedy = (
            f" from {unit} {header} on; correct --read header" if header else "; export it again"
        )
        raise InputError(f"{source} is empty{remedy}")
    check_size(source, 0, max(_filled_width(cells) for _, cells in head))
    start, named = (0, True) if header else find_header(head, wanted)
    if header == 0:
        start, named = find_header(head, ["column1"])[0], False
    grid = Grid(source, {}, array("q"), unit, has_header=named)
    if named and _names_rows(head[start:], separator, options, grid):
        short = head[start][1]
        head, records = [*_shifted(head, short)], _shifted(records, short)
    width = max(_filled_width(cells) for _, cells in head[start : start + 1 if named else None])
    if named:  # a spreadsheet's header is as long as its rows, even where it names nothing
        width = max(width, min(len(head[start][1]), max(_filled_width(c) for _, c in head[start:])))
    check_size(source, expected_rows, width)
    titles = (head[start][1] if named else []) + [""] * width
    if start:
        grid.notices.append(
            f"the table starts at {unit} {head[start][0]}; what is above is skipped"
        )
    if not named:
        grid.notices.append(f"there is no header, so the columns are column1 to column{width}")
    below = head[start + named :]
    if named and gives_units(below):
        grid.notices.append(f"{unit} {below.pop(0)[0]} gives units, not a record, and is skipped")
    body = itertools.chain(below, records)
    rows = _rows(_without_footer(body, width, grid), titles[:width], grid)
    grid.columns = dict(zip(column_names(titles[:width]), _columns(rows, width, grid), strict=True))
    return grid


def _names_rows(
    head: Sequence[Record], separator: str | None, options: Options, grid: Grid
) -> bool:
    """Whether the header, the first of `head`, is one name short, as R and CelebA write it."""
    if options.row_names == "no":
        return False
    header, *rows = (cells for _, cells in head)
    names = _filled_width(header)
    if options.row_names is None:
        rows = [cells for cells in rows if cells != header and _filled_width(cells) > 1]
        longer = sum(_filled_width(cells) == names + 1 for cells in rows)
        # R can write a missing last cell as nothing. A stray separator makes rows of two lengths.
        even = all(len(cells) == names + 1 for cells in rows)
        distinct = len({cells[0] for cells in rows}) == len(rows)
        if not (longer and (even or 2 * longer > len(rows)) and distinct and header[0].strip()):
            return False
        # A space at the header's end is no cell, but any other separator could make a blank name.
        if separator is None or (separator != " " and len(header) >= max(map(len, rows))):
            if longer == len(rows):
                grid.notices.append(
                    f"the last column has no name, and is called column{names + 1}; if it is the "
                    "first that has none, pass --read row-names=yes"
                )
            return False
    grid.notices.append(
        "the header is one name short, so the first column is taken to name the rows, and is "
        "called column1"
    )
    grid.declared["column1"] = "identifier"
    return True


def _shifted(records: Iterable[Record], header: list[str]) -> Iterator[Record]:
    """Give the header, wherever it is repeated, a blank name in front."""
    return ((line, ["", *cells] if cells == header else cells) for line, cells in records)


def with_layout(records: Iterable[Record], names: Sequence[str], source: object) -> Grid:
    """Gather records whose columns are known beforehand. Those named "" are left out."""
    lines, places = array("q"), [place for place, name in enumerate(names) if name]

    def rows() -> Iterator[list[str]]:
        for line, cells in records:
            if len(cells) < len(names) or _filled_width(cells) > len(names):
                raise InputError(
                    f"{source}, line {line}: {len(cells)} fields, not {len(names)}; repair or "
                    "remove the line"
                )
            lines.append(line)
            yield [cells[place] for place in places]

    grid = Grid(str(source), {}, lines, "line")
    grid.columns = dict(zip(filter(None, names), _columns(rows(), len(places), grid), strict=True))
    return grid


def _filled_width(cells: Sequence[str]) -> int:
    return next((len(cells) - back for back, c in enumerate(reversed(cells)) if c.strip()), 0)


def _without_footer(records: Iterator[Record], width: int, grid: Grid) -> Iterator[Record]:
    """Totals, and remarks in the first cell, at the very end."""
    held: list[Record] = []
    last = 0
    for record in records:
        line, cells = record
        label = next(cell for cell in cells if cell.strip()).strip()
        remark = width > 2 and (len(cells) == 1 or (" " in label and _filled_width(cells) == 1))
        total = label.lower() in _TOTALS and (line > last + 1 or not all(cells) or bool(held))
        if (remark or total or label.lower() == "total") and len(held) < HEAD:
            held.append(record)
            continue
        if held:
            yield from held
            held.clear()
        last = line
        yield record
    if len(held) >= HEAD:  # too many to be a footer
        yield from held
    elif held:
        grid.notices.append(f"the totals or remarks from {grid.unit} {held[0][0]} on are skipped")


def _rows(records: Iterator[Record], titles: list[str], grid: Grid) -> Iterator[list[str]]:
    width, lines = len(titles), array("q")
    grid.lines, repeats, short = lines, 0, []
    header = [folded(title) for title in titles]
    for line, cells in records:
        if len(cells) != width:
            if _filled_width(cells) > width:
                raise InputError(
                    f"{grid.source}, {grid.unit} {line}: {_filled_width(cells)} cells, but the "
                    f"table has {width} columns; put quotes around a cell that holds the "
                    "separator, or pass --read header=LINE, separator=CHARACTER or row-names=yes"
                )
            short += [line] * (len(cells) < width)
            cells = (cells + [""] * width)[:width]
        if cells[-1] == titles[-1] and [folded(cell) for cell in cells] == header:
            repeats += 1
            continue
        if not cells[-1].strip(_RULE) and not "".join(cells).strip(_RULE):
            continue
        lines.append(line)
        yield cells
    if repeats:
        grid.notices.append(f"the header is repeated in {repeats:,} rows, which are skipped")
    if short and grid.unit == "line":
        grid.notices.append(
            f"{len(short):,} rows end early, first at line {short[0]}; their last cells count as "
            "missing, so check that the file is whole"
        )


def _columns(rows: Iterator[list[str]], width: int, grid: Grid) -> list[Any]:
    """In chunks, so that the cells are never all Python strings at once."""
    chunks: list[list[Any]] = [[] for _ in range(width)]
    size = max(_CHUNK_CELLS // width, 256)
    while cells := list(itertools.chain.from_iterable(itertools.islice(rows, size))):
        check_size(grid.source, len(grid.lines), width)
        flat = pa.array(cells, pa.string())
        for place, column in enumerate(chunks):
            column.append(flat.take(np.arange(place, len(flat), width)))
    return [pa.chunked_array(column, pa.string()) for column in chunks]
