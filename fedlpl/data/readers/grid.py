"""A table's cells under their names, before anything is made of them."""

import bisect
import itertools
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedlpl.data.dataset import folded
from fedlpl.errors import InputError

Record = tuple[int, list[str]]  # the line's number, and its cells

MAX_ROWS = 10_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 250_000_000
_CHUNK_CELLS = 200_000


@dataclass
class Grid:
    """A table's cells as the file holds them, with what the file says of them.

    `columns` are Arrow's. `lines` says where each row is, counted in `unit`s.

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
        """Say where a row is, for a message: its file, and its line there."""
        parts = self.parts or [(0, self.source, self.unit)]
        _, source, unit = parts[bisect.bisect(parts, row, key=lambda part: part[0]) - 1]
        return f"{source}, {unit} {self.lines[row]}"


def check_size(source: object, rows: int, columns: int) -> None:
    """Raise InputError if a table has too many rows, columns or cells."""
    for count, most, what, remedy in (
        (columns, MAX_COLUMNS, "columns", "keep fewer"),
        (rows, MAX_ROWS, "rows", "use a sample"),
        (rows * columns, MAX_CELLS, "cells", "use a sample"),
    ):
        if count > most:
            raise InputError(f"{source} has more than the limit of {most:,} {what}; {remedy}")


def column_names(cells: Sequence[str]) -> list[str]:
    """Return a header's cells as names.

    Tidy, and all different: repeats are numbered, and a blank one is named by its place.

    >>> column_names([" Age ", "", "home\\n town", "age"])
    ['Age_1', 'column2', 'home town', 'age_2']
    """
    names = [" ".join(unicodedata.normalize("NFC", cell).strip("\ufeff").split()) for cell in cells]
    names = [name or f"column{place}" for place, name in enumerate(names, start=1)]
    uses, numbers = Counter(map(folded, names)), Counter[str]()
    for place, name in enumerate(names):
        while uses[folded(name)] > 1 and (names[place] == name or folded(names[place]) in uses):
            numbers[folded(name)] += 1
            names[place] = f"{name}_{numbers[folded(name)]}"
    return names


def with_layout(records: Iterable[Record], names: Sequence[str], source: object) -> Grid:
    """Gather records whose columns are known beforehand. Those named "" are left out."""
    lines, places = array("q"), [place for place, name in enumerate(names) if name]

    def rows() -> Iterator[list[str]]:
        for line, cells in records:
            if len(cells) < len(names) or filled_width(cells) > len(names):
                raise InputError(
                    f"{source}, line {line}: {len(cells)} fields, not {len(names)}; repair or "
                    "remove the line"
                )
            lines.append(line)
            yield [cells[place] for place in places]

    grid = Grid(str(source), {}, lines, "line")
    grid.columns = dict(
        zip(filter(None, names), text_columns(rows(), len(places), grid), strict=True)
    )
    return grid


def filled_width(cells: Sequence[str]) -> int:
    """Count the cells up to the last that holds anything."""
    return next((len(cells) - back for back, c in enumerate(reversed(cells)) if c.strip()), 0)


def text_columns(rows: Iterator[list[str]], width: int, grid: Grid) -> list[Any]:
    """Return the columns, in chunks, so that the cells are never all Python strings at once."""
    chunks: list[list[Any]] = [[] for _ in range(width)]
    size = max(_CHUNK_CELLS // width, 256)
    while cells := list(itertools.chain.from_iterable(itertools.islice(rows, size))):
        check_size(grid.source, len(grid.lines), width)
        flat = pa.array(cells, pa.string())
        for place, column in enumerate(chunks):
            column.append(flat.take(np.arange(place, len(flat), width)))
    return [pa.chunked_array(column, pa.string()) for column in chunks]
