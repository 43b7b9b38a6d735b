"""Reads JSON and JSON Lines: records, the shapes that pandas writes, and LEAF's users."""

import itertools
import json
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import layout
from fedlpl.data.readers.base import (
    SPLITS,
    Content,
    Grid,
    check_size,
    column_names,
    damaged,
    spelled_as_in,
)
from fedlpl.data.readers.typed import flatten, holds_numbers
from fedlpl.errors import InputError

_Rows = Iterable[tuple[int, Any]]  # each record, after the number of its line or row

START = re.compile(
    r'\s*+(\{\s*+["}]|\[\s*+[{\[\]"])'  # a header such as [id],[name] does not start so
    r"|\s*+\[[-\d].*,.*\]\s*$"  # rows of numbers
    r'|([^\t|;\r\n]*+[\r\n]++){1,3}?[\s\[]*+\{\s*+"\w',  # remarks above it, which are an error
    re.M,
)
_BLANKS = re.compile(r"[\s,]*+")  # some programs end each record with a comma


def read(content: Content) -> Grid:
    """Read JSON or JSON Lines, with a column for each field of a nested record."""
    grid = Grid(str(content), content.options, unit="line")
    with damaged(content, "JSON table"):
        documents = _documents(content)
        head = list(itertools.islice(documents, 2))
        rows: _Rows = itertools.chain(head, documents)
        is_lines = bool({".jsonl", ".ndjson"} & set(content.path.suffixes))
        if len(head) == 1 and not (is_lines and isinstance(head[0][1], dict)):
            grid.unit = "row"
            rows = enumerate(_records_in(head.pop()[1], grid, content.wanted), start=1)
        _gather(_named(rows, grid, content.wanted), grid)
    flatten(grid)
    labels = grid.columns.get("y") if grid.clients else None
    if labels is not None and holds_numbers(labels) and not (labels.to_numpy() % 1).any():
        grid.declared["y"] = "category"  # every task of LEAF is a classification
    return grid


def _documents(content: Content) -> Iterator[tuple[int, Any]]:
    """Yield each value of the file, with the line that it starts on."""
    text, decoder = content.text, json.JSONDecoder(strict=False)
    ending = "\n" if "\n" in text else "\r"
    line, start, end = 1, 0, 0
    while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
        line += text.count(ending, start, blanks.end())
        start = blanks.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{content}, line {line + text.count(ending, start, error.pos)}: the JSON is "
                f"broken at character {error.colno} ({error.msg}); correct the line or remove it. "
                "If the file is a delimited table, pass --read separator=NAME"
            ) from None
        yield line, value


def _records_in(value: Any, grid: Grid, wanted: Collection[str]) -> Iterable[Any]:
    """Return the records of a file that is one JSON value."""
    if isinstance(value, list):
        return value
    if "user_data" in value:
        grid.clients, grid.declared["user"] = "user", "name"
        return (
            {**record, "user": user}
            for user, columns in value["user_data"].items()
            for record in _transposed(columns)
        )
    if {"columns", "data"} <= set(value) and _all_are(list, value["data"]):  # pandas' split
        names = column_names([str(name) for name in value["columns"]])
        return (dict(zip(names, row, strict=True)) for row in value["data"])
    if {"schema", "data"} <= set(value):  # pandas' table
        fields = value["schema"]["fields"]
        if grid.options.types == "declared":
            names = [field["name"] for field in fields if "enum" in field.get("constraints", ())]
            grid.declared |= dict.fromkeys(names, "category")
        if value["schema"].get("primaryKey") == ["index"]:
            grid.declared["index"] = "identifier"
        return list(value["data"])
    if tables := {key: member for key, member in _fields(value) if _is_records(member)}:
        return _chosen(tables, grid)
    if value and _all_are(list, value.values()) and len(set(map(len, value.values()))) == 1:
        return _transposed(value)
    if value and _all_are(dict, value.values()):
        return _keyed(value, grid, wanted)
    raise InputError(
        f"{grid.source} is JSON, but holds no table; save a list with an object for each record, "
        "as DataFrame.to_json(FILE, orient='records') does"
    )


def _all_are(kind: type, values: Iterable[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def _transposed(columns: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _all_are(dict, value)


def _chosen(tables: Mapping[str, list[Any]], grid: Grid) -> Iterable[Any]:
    """Return the one that is asked for, or all of them if their records are alike."""
    if (asked := grid.options.sheet) is not None:
        return tables[spelled_as_in(asked, tables, f"--read sheet: {grid.source} has no list")]
    first, *others = tables.values()
    if not others:
        return first
    name = "split" if all(key.lower() in SPLITS for key in tables) else "key"
    if name in first[0] or any(set(records[0]) != set(first[0]) for records in others):
        # The keys may be people's.
        keys = (
            listed(list(tables), 6) if grid.options.examples else "which `fedlpl data show` names"
        )
        raise InputError(
            f"{grid.source} has {len(tables):,} lists of records, {keys}; choose one with "
            "--read sheet=NAME"
        )
    grid.notices.append(f"{len(tables):,} lists are joined, and the column {name} names each row's")
    return ({**record, name: key} for key, records in tables.items() for record in records)


def _keyed(value: Mapping[str, Any], grid: Grid, wanted: Collection[str]) -> Iterator[Any]:
    """Yield the records of an object of objects, whose outer keys name the rows or the columns."""
    inner = dict.fromkeys(key for member in value.values() for key in member)

    def likeness_to_columns(keys: Collection[str]) -> tuple[bool, bool, int]:
        is_wanted = any(folded(key) in wanted for key in keys)
        return is_wanted, not all(map(str.isdecimal, keys)), -len(keys)

    rows: Iterable[tuple[str, Any]] = value.items()
    keys: Collection[str] = value
    if likeness_to_columns(value) >= likeness_to_columns(inner):
        check_size(grid.source, len(inner), len(value))
        keys = inner
        rows = ((key, {name: cells.get(key) for name, cells in value.items()}) for key in inner)
    if all(map(str.isdecimal, keys)):  # the row numbers of pandas
        return (record for _, record in rows)
    grid.declared["index"] = "identifier"
    return ({"index": key, **record} for key, record in rows)


def _named(rows: _Rows, grid: Grid, wanted: Collection[str]) -> _Rows:
    """Name the values of records that are lists: by the first, if that is a header."""
    head = list(itertools.islice(rows := iter(rows), layout.HEAD))
    if not head or not _all_are(list, (record for _, record in head)):
        return itertools.chain(head, rows)
    spelled = [(line, ["" if cell is None else str(cell) for cell in row]) for line, row in head]
    is_header = grid.options.header == 1 or (
        grid.options.header is None and layout.find_header(spelled, wanted) == (0, True)
    )
    grid.has_header = is_header and _all_are(str, head[0][1])
    names = column_names(head.pop(0)[1] if grid.has_header else [""] * len(head[0][1]))

    def records() -> _Rows:
        for line, values in itertools.chain(head, rows):
            if len(values) != len(names):
                raise InputError(
                    f"{grid.source}, {grid.unit} {line}: {len(values)} values, but the table has "
                    f"{len(names)} columns; correct it, or remove it"
                )
            yield line, dict(zip(names, values, strict=True))

    return records()


def _fields(record: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the record's values, and those of the records within it as OUTER.INNER."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{above}{key}.")
        else:
            yield above + key, value


def _gather(rows: _Rows, grid: Grid) -> None:
    """Fill the grid. A key that a record lacks is a missing cell."""
    lines, columns = array("q"), dict[str, list[Any]]()
    for row, (line, record) in enumerate(rows):
        if not isinstance(record, dict):
            raise InputError(
                f"{grid.source}, {grid.unit} {line}: it is no JSON object, so it is no record; "
                "save an object for each, as DataFrame.to_json(FILE, orient='records') does"
            )
        lines.append(line)
        for name, value in _fields(record):
            if (cells := columns.get(name)) is None:
                cells = columns[name] = []
                check_size(grid.source, row, len(columns))
            if len(cells) < row:
                cells += [None] * (row - len(cells))
            cells[row:] = [value]
    if not columns:
        raise InputError(f"{grid.source} is JSON with no records; export it again")
    check_size(grid.source, len(lines), len(columns))
    # A missing inner record leaves a column of its own name, with nothing in it.
    outer = {name.rpartition(".")[0] for name in columns if "." in name}
    kept = [
        key for key in columns if key not in outer or columns[key].count(None) < len(columns[key])
    ]
    grid.lines = lines
    for name, key in zip(column_names(kept), kept, strict=True):
        cells = columns.pop(key)
        grid.columns[name] = pa.chunked_array([_arrow(cells + [None] * (len(lines) - len(cells)))])


def _arrow(cells: list[Any]) -> Any:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # several types, or half an emoji
        if _all_are(list, (cell for cell in cells if cell is not None)):
            return pa.array([cell and list(map(_text, cell)) for cell in cells])
        return pa.array(map(_text, cells), pa.string())


def _text(value: Any) -> str | None:
    return None if value is None else str(value).encode(errors="replace").decode()
