"""Reads delimited text as spreadsheets and people really save it, one record at a time."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from fedlpl.errors import InputError

Record = tuple[int, list[str]]  # the line's number, and its cells

_DELIMITERS = "\t;|,"  # the comma last, since cells hold it most often
_LINES_TO_SNIFF = 60
_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")


def lines_of(text: str) -> Iterator[str]:
    """Yield each line with its ending, without a second copy of the whole text."""
    return (line[0] for line in _LINE.finditer(text))


def delimiter_of(text: str) -> str:
    """Return the one that cuts the most of the first lines into equally many cells.

    >>> delimiter_of("1,5;2,5\\n3,5;4,5"), delimiter_of("a,b,c\\nx;y,2,3")
    (';', ',')
    """
    lines = list(itertools.islice(lines_of(text), _LINES_TO_SNIFF))

    def merit(delimiter: str) -> tuple[int, int]:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            widths.update(len(cells) for cells in rows if len(cells) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return count + widths.total(), width - (delimiter == ",")  # every cell may have a comma

    best = max(_DELIMITERS, key=merit)
    return " " if merit(best)[0] <= 2 and merit(" ")[0] > max(len(lines), 4) else best


def records(text: str, source: object, delimiter: str | None = None) -> Iterator[Record]:
    """The records that hold anything, by default split at the delimiter of the first lines.

    >>> list(records("a;1,5;x\\n;;\\nb;2;y", "example"))
    [(1, ['a', '1,5', 'x']), (3, ['b', '2', 'y'])]
    """
    delimiter = delimiter or delimiter_of(text)
    reader = csv.reader(lines_of(text), delimiter=delimiter, skipinitialspace=True)
    line = width = 0
    try:
        for cells in reader:
            if reader.line_num > line + 1 and _swallows_a_record(cells, delimiter, width):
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


def _swallows_a_record(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a cell of several lines holds what look like whole records of `width` cells."""
    for place, cell in enumerate(cells):
        opening, *others = cell.splitlines() or [""]
        cut = [line.count(delimiter) + 1 for line in others if line.strip()]
        ends_its_own = place + opening.count(delimiter) + 1 == width
        if width > 1 and cut and ends_its_own and (len(cells) != width or cut[0] == width > 2):
            return True
    return False
