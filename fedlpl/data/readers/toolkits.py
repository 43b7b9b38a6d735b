"""Reads the text formats of machine-learning toolkits: Weka's ARFF, and LIBSVM's sparse rows.

liac-arff parses ARFF's rows. It knows no dates, cuts the fraction off an INTEGER, and can take
forever over a malformed list of values, so it gets the header in a plainer spelling.
"""

import bisect
import io
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import arff
import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.data.readers.base import (
    SEE_IT,
    Content,
    Grid,
    Options,
    check_size,
    column_names,
    damaged,
)
from fedlpl.data.readers.delimited import CHUNK_CELLS, lines_of
from fedlpl.data.readers.layout import HEAD
from fedlpl.errors import InputError

ARFF_START = re.compile(r"(?:\s*+%[^\r\n]*+)*+\s*+@(?:relation|attribute)\s", re.I)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_VALUE = rf"""{_QUOTED}|[^\s,{{}}'"]++"""
_BEFORE_COMMENT = re.compile(rf"""((?:{_QUOTED}|[^%'"])*+)%""")
_ATTRIBUTE = re.compile(rf"@attribute\s++({_QUOTED}|[^\s{{]++)\s*+(.+)", re.I)
_NOMINAL = re.compile(rf"\{{\s*+(?:(?:{_VALUE})\s*+(?:,\s*+|(?=\}})))*+\}}")
_NUMERIC = re.compile(r"(numeric|real|integer)(\s*+[\[(].*)?", re.I)  # perhaps with a range
_DATE = re.compile(r"date(?:\s++(.+))?", re.I)
_WEIGHT = re.compile(r",\s*+\{[\d.]++\}$")
# Java's letters in a date's pattern, and Python's.
_DATE_PARTS = {
    **{"yyyy": "%Y", "yy": "%y", "y": "%Y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m"},
    **{"dd": "%d", "d": "%d", "EEEE": "%A", "EEE": "%a", "HH": "%H", "H": "%H", "hh": "%I"},
    **{"h": "%I", "mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p", "Z": "%z", "XXX": "%z"},
    **{"X": "%z", "z": "%Z"},
}

_NUMBER = r"[-+]?\.?\d[-+.\deE]*+"
_LABELS = rf"{_NUMBER}(,{_NUMBER})*+"  # several, or none, if they are tags
_PAIR = rf"(qid|0|[1-9]\d*+):(?!0\d){_NUMBER}"  # and no time of day, such as 17:00
_LIBSVM_LINE = re.compile(rf"\s*+({_LABELS}(\s++|$))?({_PAIR}(\s++|$))*+")
_QUERY = re.compile(r"qid:(\S+)")


@dataclass(frozen=True)
class _Attribute:
    """A column as the header declares it.

    `plain` is its type as liac-arff gets it. `pattern` is a date's, or None for ISO 8601.
    """

    name: str
    kind: str | None
    plain: str = "STRING"
    pattern: str | None = None


def read_arff(content: Content) -> Grid:
    """Read an ARFF file's rows, with the kinds that its header declares."""
    lines = _statements(content.text)
    attributes = _header(lines, content)
    check_size(content, content.text.count("\n") - len(attributes) - 1000, len(attributes))
    grid = Grid(str(content), content.options, unit="line")
    chunks: list[list[Any]] = [[] for _ in attributes]
    types = [pa.float64() if column.kind == "number" else pa.string() for column in attributes]
    rows = _rows(lines, attributes, grid)
    while some := list(itertools.islice(rows, max(CHUNK_CELLS // len(attributes), 256))):
        check_size(content, len(grid.lines), len(attributes))
        for column, kind, cells in zip(chunks, types, zip(*some, strict=True), strict=True):
            column.append(pa.array(cells, kind))
    names = column_names([attribute.name for attribute in attributes])
    for name, attribute, column, kind in zip(names, attributes, chunks, types, strict=True):
        cells = pa.chunked_array(column, kind)
        if attribute.kind == "date":
            cells = _dates(cells, attribute, grid)
        grid.columns[name] = cells
        if attribute.kind:
            grid.declared[name] = attribute.kind
    return grid


def _statements(whole: str) -> Iterator[tuple[int, str]]:
    """Yield each line that says anything, with its number and without its comment."""
    for number, line in enumerate(lines_of(whole), start=1):
        if "%" in line and (before := _BEFORE_COMMENT.match(line)):
            line = before[1]
        if line := line.strip():
            yield number, line


def _header(lines: Iterator[tuple[int, str]], source: Content) -> list[_Attribute]:
    attributes: list[_Attribute] = []
    for number, line in lines:
        if line.lower() == "@data" and attributes:
            return attributes
        if not line.lower().startswith("@relation"):
            if (attribute := _attribute(line)) is None:
                raise InputError(
                    f"{source}, line {number}: cannot read the declaration; write @attribute NAME "
                    "and then numeric, string, date or {a, 'b c'}, and @data before the rows"
                )
            attributes.append(attribute)
            check_size(source, 0, len(attributes))
    raise InputError(f"{source} has no @data line; export it again")


def _attribute(line: str) -> _Attribute | None:
    if not (parts := _ATTRIBUTE.fullmatch(line)):
        return None
    name, declared = _unquoted(parts[1]), parts[2]
    if _NUMERIC.fullmatch(declared):
        return _Attribute(name, "number", "NUMERIC")
    if _NOMINAL.fullmatch(declared):
        values = ", ".join(re.findall(_VALUE, declared))
        return _Attribute(name, "category", f"{{{values}}}" if values else "STRING")
    if date := _DATE.fullmatch(declared):
        return _Attribute(name, "date", pattern=date[1] and _python_pattern(_unquoted(date[1])))
    return _Attribute(name, None) if declared.lower() == "string" else None


def _unquoted(word: str) -> str:
    return re.sub(r"\\(.)", r"\1", word[1:-1]) if re.fullmatch(_QUOTED, word) else word


def _python_pattern(java: str) -> str:
    """Return the pattern for strptime.

    >>> _python_pattern("dd/MM/yyyy'T'HH:mm")
    '%d/%m/%YT%H:%M'
    """
    return re.sub(
        r"'([^']*)'|([A-Za-z])\2*", lambda part: part[1] or _DATE_PARTS.get(part[0], part[0]), java
    )


def _rows(
    lines: Iterator[tuple[int, str]], attributes: list[_Attribute], grid: Grid
) -> Iterator[list[Any]]:
    numbers, weighted, last = array("q"), [], ""
    grid.lines = numbers

    def body() -> Iterator[str]:
        nonlocal last
        for number, line in lines:
            numbers.append(number)
            if line[-1] == "}" and (weight := _WEIGHT.search(line)):
                line = line[: weight.start()]
                weighted.append(number)
            last = line if "," in line or line[:1] == "{" else line.replace("\t", ",")
            yield last

    try:
        yield from _parsed([column.plain for column in attributes], body())
    except (arff.BadNominalValue, arff.BadNumericalValue):
        fault = _misfit(last, attributes, grid.options)
        raise InputError(f"{grid.place(len(numbers) - 1)}: {fault}") from None
    except (arff.ArffException, ValueError, IndexError, OverflowError):
        if not numbers:
            raise InputError(
                f"{grid.source}: an @attribute's values are misquoted; correct them"
            ) from None
        raise InputError(
            f"{grid.place(len(numbers) - 1)}: it is not a row of {len(attributes)} values, with "
            "quotes around any with spaces; correct the line, and write ? for a missing value"
        ) from None
    if weighted:
        grid.notices.append(f"{len(weighted):,} rows have weights, which are ignored")


def _parsed(types: Iterable[str], rows: Iterable[str]) -> Any:
    """Return liac-arff's generator of the rows' values."""
    header = (f"@attribute a{place} {kind}" for place, kind in enumerate(types))
    document = itertools.chain(["@relation rows"], header, ["@data"], rows)
    return arff.load(document, return_type=arff.DENSE_GEN)["data"]


def _misfit(row: str, attributes: list[_Attribute], options: Options) -> str:
    """Say which of the row's values is not of its declared type. liac-arff does not."""
    types = ["STRING"] * len(attributes)
    values = next(_parsed(types, [row]))

    def fails(count: int) -> bool:
        try:
            next(_parsed([column.plain for column in attributes[:count]] + types[count:], [row]))
        except arff.ArffException:
            return True
        return False

    place = bisect.bisect(range(1, len(types) + 1), False, key=fails)
    subject = _has_value(attributes[place], values[place], options)
    if attributes[place].kind == "number":
        return f"{subject} is no number; correct it, or write ? for a missing value"
    return f"{subject} its @attribute does not list; add it there, or write ? for a missing value"


def _has_value(attribute: _Attribute, value: str, options: Options) -> str:
    if options.examples:
        return f"{attribute.name} is {value[:40]!r}, which"
    return f"{attribute.name} has a value ({SEE_IT}) that"


def _dates(cells: Any, attribute: _Attribute, grid: Grid) -> Any:
    texts = cells.to_pandas()
    try:
        moments = pd.to_datetime(
            texts, format=attribute.pattern or "ISO8601", errors="coerce", utc=True
        )
    except (ValueError, re.error):
        raise InputError(
            f"{grid.source}: cannot use the pattern of the date {attribute.name}; write its "
            "values as 2020-12-31T23:59:00, and no pattern"
        ) from None
    if (unread := (moments.isna() & texts.notna()).to_numpy()).any():
        row = int(unread.argmax())
        raise InputError(
            f"{grid.place(row)}: {_has_value(attribute, texts[row], grid.options)} does not fit "
            "the pattern of its @attribute; correct either"
        )
    return pa.chunked_array([pa.array(moments.dt.tz_localize(None))])


def _libsvm_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that holds a record, with its number."""
    lines = (line.partition("#")[0] for line in lines_of(text))
    return ((number, line) for number, line in enumerate(lines, start=1) if line.strip())


def is_libsvm(text: str) -> bool:
    """Say whether most first lines are a label and INDEX:VALUE pairs, some with several."""
    lines = [line for _, line in itertools.islice(_libsvm_lines(text), HEAD)]
    fitting = [line for line in lines if _LIBSVM_LINE.fullmatch(line)]
    return 2 * len(fitting) > len(lines) and any(line.count(":") > 1 for line in fitting)


def read_libsvm(content: Content) -> Grid:
    """Read a LIBSVM file. A feature is x_INDEX by the file's index, so that files agree."""
    from sklearn.datasets import load_svmlight_file

    lines, rows, has_tags = array("q"), io.BytesIO(), False
    queries: list[str | None] = []  # scikit-learn takes quadratic time over them
    for number, line in _libsvm_lines(content.text):
        if not _LIBSVM_LINE.fullmatch(line):
            raise InputError(
                f"{content}, line {number}: it is not a label and INDEX:VALUE pairs, as the other "
                "lines of this LIBSVM file are; correct it, or remove it"
            )
        first = line.split(maxsplit=1)[0]
        has_tags = has_tags or "," in first or ":" in first
        lines.append(number)
        queries.append(query[1] if (query := _QUERY.search(line)) else None)
        rows.write(f"{line.strip()}\n".encode())
    rows.seek(0)
    with damaged(content, "LIBSVM file", "give each line's indices in rising order"):
        features, labels = load_svmlight_file(rows, zero_based=True, multilabel=has_tags)
    tags = sorted({tag for row in labels for tag in row}) if has_tags else []
    start = 0 if (features.indices == 0).any() else 1
    check_size(content, len(lines), features.shape[1] - start + max(len(tags), 1))
    dense = features.tocsc().toarray()
    columns = {f"x_{index}": dense[:, index] for index in range(start, dense.shape[1])}
    if has_tags:
        columns |= {
            f"label_{tag:g}": np.array([tag in row for row in labels], "i1") for tag in tags
        }
    else:
        columns["label"] = labels
    grid = Grid(str(content), content.options, {}, lines, "line", sparse=True)
    grid.declared = dict.fromkeys(columns, "number")
    if any(queries):
        columns["qid"], grid.declared["qid"] = queries, "identifier"
    grid.columns = {name: pa.chunked_array([cells]) for name, cells in columns.items()}
    return grid
