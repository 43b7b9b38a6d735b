"""Reads a user's text file: its letters, and its cells if it is delimited."""

import codecs
import itertools
import statistics
from collections.abc import Collection, Iterator

from fedlpl.common.files import decode
from fedlpl.data.readers import delimited
from fedlpl.data.readers.content import Content
from fedlpl.data.readers.delimited import Record
from fedlpl.data.readers.grid import HEAD, Grid, check_size, gather
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

REMEDY = "save it as CSV, TSV, Parquet, xlsx or ARFF"
_NO_BREAK = "\xa0"
_MAX_LINE = 2**22
_NOT_UNICODE = (
    "the file is not UTF-8, so it is read as Windows-1252; if letters look wrong, pass "
    "--read encoding=NAME"
)


def decoded(content: Content, options: Options) -> tuple[str, list[str]]:
    """Return the file's text, and any notice about its encoding."""
    text, encoding = decode(content.read(), options.encoding)
    # A byte-order mark makes utf-16-le of utf-16, and utf-8 of utf-8-sig.
    named = (options.encoding or "").removesuffix("-sig")
    if not codecs.lookup(encoding).name.startswith(named):
        raise InputError(f"{content} is not {options.encoding} text; pass --read encoding=NAME")
    if "\0" in text:
        raise InputError(f"{content} is not text; {REMEDY}, or pass --read encoding=NAME")
    return text, [] if named or encoding.startswith("utf") else [_NOT_UNICODE]


def read(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    text, notices = decoded(content, options)
    rows = max(text.count("\n"), text.count("\r")) - HEAD
    check_size(content, rows, 1)
    if any(len(line) > _MAX_LINE for line in delimited.lines_of(text)):
        raise InputError(f"{content} has a line of over {_MAX_LINE >> 20} MiB; {REMEDY}")
    separator = options.separator or delimited.delimiter_of(text)
    records = delimited.records(text, content, separator)
    if _NO_BREAK in text:
        records = _cut_at_no_break_spaces(records)
    grid = gather(records, str(content), options, wanted, separator, rows)
    grid.notices[:0] = notices
    grid.hints_at_commas = separator == ";"
    return grid


def _cut_at_no_break_spaces(records: Iterator[Record]) -> Iterator[Record]:
    """Part a record at those, as a web page writes them, if only that gives it the table's width.

    Anywhere else they belong to a cell, as in a number's thousands.
    """

    def cut(cells: list[str]) -> list[str]:
        return [part for cell in cells for part in filter(None, cell.split(_NO_BREAK))]

    head = list(itertools.islice(records, HEAD))
    rows = [cells for _, cells in head[len(head) // 2 :]] or [[]]
    width = statistics.mode(map(len, rows))
    if width == 1 and head and len({len(cut(cells)) for cells in [head[0][1], *rows]}) == 1:
        width = len(cut(rows[0]))  # they are the only separator
    for line, cells in itertools.chain(head, records):
        parts = cut(cells) if len(cells) < width else cells
        # A header may be one name short.
        short = len(cells) == 1 < len(parts) == width - 1
        yield line, parts if len(parts) == width or short else cells
