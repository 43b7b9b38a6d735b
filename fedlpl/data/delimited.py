"""Reads delimited text as spreadsheets and people really save it, one record at a time."""

import codecs
import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from fedlpl.errors import InputError

Record = tuple[int, list[str]]  # the line's number, and its cells

_DELIMITERS = ",\t;|"
_LINES_TO_SNIFF = 50
_MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "none"})
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?")


def open_text(path: Path) -> TextIO:
    """Bytes that are not text become U+FFFD, so a message can name the cell that holds them."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace", newline="")


def records(lines: Iterable[str], source: object) -> Iterator[Record]:
    """The records that hold anything, split at whichever delimiter the first lines use most.

    >>> list(records(["a;1,5;x", ";;", "b;2;y"], "example"))
    [(1, ['a', '1,5', 'x']), (3, ['b', '2', 'y'])]
    """
    rest = iter(lines)
    first = list(itertools.islice(rest, _LINES_TO_SNIFF))
    delimiter = max(_DELIMITERS, key="".join(first).count)
    reader = csv.reader(itertools.chain(first, rest), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{source}, line {reader.line_num}: not delimited text ({error}); save it as CSV"
        ) from None


def trimmed(cells: list[str], width: int) -> list[str]:
    """Without the empty cells past `width` that a spreadsheet pads its rows with."""
    return cells if any(map(str.strip, cells[width:])) else cells[:width]


def is_missing(text: str) -> bool:
    return text.strip().casefold() in _MISSING


def number(text: str) -> float:
    """Raises ValueError, with the reason, unless the text can be only one finite number.

    >>> number("1,234.5"), number("1.234,5"), number("−0,25")
    (1234.5, 1234.5, -0.25)
    """
    plain = _SPACED_THOUSANDS.sub("", text.strip()).replace("−", "-")
    if plain.startswith("(") and plain.endswith(")"):  # an accountant's negative
        plain = f"-{plain[1:-1]}"
    if _AMBIGUOUS.fullmatch(plain):
        raise ValueError("whose comma could mark decimals or thousands; write it without one")
    if _GROUPED.fullmatch(plain):
        plain = plain.replace(",", "")
    elif _DECIMAL_COMMA.fullmatch(plain):
        plain = plain.replace(".", "").replace(",", ".")
    try:
        value = float(plain)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("which is no number; write a plain one, as 1234.5")
    return value


def bad_cell(source: object, line: int, column: str, text: str, reason: object) -> InputError:
    return InputError(f"{source}, line {line}: {column} is {text[:40]!r}, {reason}")
