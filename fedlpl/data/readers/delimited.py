"""Reads delimited text as spreadsheets and people really save it, one record at a time."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fedlpl.errors import InputError

Record = tuple[int, list[str]]  # the line's number, and its cells

_DELIMITERS = "\t;|,"  # the comma last, since cells hold it most often
_LINES_TO_SNIFF = 60
_LONG_CELL = 10_000  # characters
_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


@dataclass(frozen=True)
class _Cut:
    """A delimiter cuts so many `lines`, and `even` of them into the commonest `width`.

    `edges` are the characters that the cells start and end with.
    """

    lines: int
    even: int
    width: int
    edges: set[str]

    @property
    def merit(self) -> int:
        return self.lines + self.even

    @staticmethod
    def of(lines: list[str], delimiter: str) -> "_Cut":
        rows: list[list[str]] = []
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            rows.extend(cells for cells in reader if len(cells) > 1)
        width, even = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        edges = {cell[end] for cells in rows for cell in cells if cell for end in (0, -1)}
        return _Cut(len(rows), even, width, edges)


def lines_of(text: str) -> Iterator[str]:
    """Yield each line with its ending, without a second copy of the whole text."""
    return (line[0] for line in _LINE.finditer(text))


def delimiter_of(text: str) -> str:
    """Return the one that cuts the most of the first lines into equally many cells.

    >>> delimiter_of("1,5;2,5\\n3,5;4,5"), delimiter_of("a,b,c\\nx;y,2,3")
    (';', ',')
    """
    lines = list(itertools.islice(lines_of(text), _LINES_TO_SNIFF))
    cuts = {delimiter: _Cut.of(lines, delimiter) for delimiter in _DELIMITERS}
    # Every cell may have a comma, so it must cut more of them to win a tie.
    best = max(cuts, key=lambda each: (cuts[each].merit, cuts[each].width - (each == ",")))
    usual, spaces = cuts[best], _Cut.of(lines, " ")
    # As in R's tables, where a comma is in some cells, or in every row but not in the header.
    within_cells = (
        spaces.width > usual.width
        and spaces.even >= max(usual.even, 0.8 * len(lines))
        and spaces.lines > usual.lines
        and best not in spaces.edges
    )
    return " " if (usual.merit <= 2 or within_cells) and spaces.merit > max(len(lines), 4) else best


def records(text: str, source: object, delimiter: str | None = None) -> Iterator[Record]:
    """The records that hold anything, by default split at the delimiter of the first lines.

    >>> list(records("a;1,5;x\\n;;\\nb;2;y", "example"))
    [(1, ['a', '1,5', 'x']), (3, ['b', '2', 'y'])]
    """
    delimiter = delimiter or delimiter_of(text)
    reader = csv.reader(lines_of(text), delimiter=delimiter, skipinitialspace=True)
    line = width = 0
    # In prose a space follows a comma, so such a one parts no cells, unless the header's do.
    first = next((each for each in lines_of(text) if delimiter in each), "")
    spaced = first.count(f"{delimiter} ") == first.count(delimiter)
    parting = re.compile(re.escape(delimiter) + "(?! )" * (not spaced))
    try:
        for cells in reader:
            if reader.line_num > line + 1 and (
                _swallows_a_record(cells, parting, width) or _is_never_closed(cells[-1], text)
            ):
                raise InputError(
                    f"{source}, line {line + 1}: a quote opens a cell, and the cell runs on into "
                    "the rows below; close the quote, or remove it"
                )
            if any(map(str.strip, cells)):
                yield line + 1, cells
                width = len(cells)
            line = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line + 1}: not delimited text ({error}); save it as CSV, and close "
            "every quote"
        ) from None


def _is_never_closed(cell: str, text: str) -> bool:
    return len(cell) > _LONG_CELL and text.endswith(cell[-_LONG_CELL:])


def _swallows_a_record(cells: list[str], parting: re.Pattern[str], width: int) -> bool:
    """Whether a cell of several lines holds what look like whole records of `width` cells."""
    for place, cell in enumerate(cells):
        opening, *others = cell.splitlines() or [""]
        cut = [len(parting.split(line)) for line in others if line.strip()]
        ends_its_own = place + len(parting.split(opening)) == width
        if width > 1 and cut and ends_its_own and (len(cells) != width or cut[0] == width > 2):
            return True
    return False
