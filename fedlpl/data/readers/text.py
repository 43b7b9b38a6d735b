"""Reads a user's text file: its letters, and its cells if it is delimited."""

import codecs
from collections.abc import Collection

from fedlpl.common.files import decode
from fedlpl.data.readers import delimited
from fedlpl.data.readers.content import Content
from fedlpl.data.readers.grid import HEAD, Grid, check_size, gather
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

REMEDY = "save it as CSV, TSV, Parquet, xlsx or ARFF"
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
    grid = gather(records, str(content), options, wanted, separator, rows)
    grid.notices[:0] = notices
    grid.hints_at_commas = separator == ";"
    return grid
