"""Reads delimited text and workbooks' sheets, whose records hold plain texts."""

import csv
import itertools
import re
import warnings
from array import array
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from fedlpl.common.words import counted
from fedlpl.data.dataset import folded
from fedlpl.data.readers import layout
from fedlpl.data.readers.base import (
    Content,
    Grid,
    Options,
    check_size,
    column_names,
    damaged,
    parse_options,
    spelled_as_in,
)
from fedlpl.data.readers.layout import HEAD, Record, filled_width
from fedlpl.errors import InputError

CHUNK_CELLS = 200_000
_QUOTING = parse_options((), examples=True)  # built-in data is public
_LONG_CELL = 10_000  # characters
_MAX_LINE = 2**22
_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")
_RULE = " -=_"  # what a line drawn between rows is made of

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


def read(content: Content) -> Grid:
    """Read CSV or other delimited text, guessing its layout where its options are silent."""
    text, options = content.text, content.options
    rows = max(text.count("\n"), text.count("\r")) - layout.HEAD
    check_size(content, rows, 1)
    if any(len(line) > _MAX_LINE for line in lines_of(text)):
        raise InputError(
            f"{content} has a line of over {_MAX_LINE >> 20} MiB, so it is no table; save it as "
            "CSV, with a line for each record"
        )
    separator = options.separator or layout.separator_of(lines_of(text))
    parsed = records(text, content, separator)
    if "\xa0" in text:
        parsed = layout.cut_at_no_break_spaces(parsed)
    if separator != ";" and options.rules == "current":
        parsed = layout.without_terminators(parsed)
    grid = Grid(str(content), options, unit="line", hints_at_commas=separator == ";")
    return gather(parsed, grid, content.wanted, separator, rows)


def gather(
    records: Iterator[Record],
    grid: Grid,
    wanted: Collection[str],
    separator: str | None = None,
    expected_rows: int = 0,
) -> Grid:
    """Fill the grid with the records of a text file, or of a sheet, which has no `separator`."""
    titles, body = layout.find_table(records, grid, wanted, separator)
    check_size(grid.source, expected_rows, len(titles))
    return _filled(
        grid, column_names(titles), _rows(_of_width(body, len(titles), grid), titles, grid)
    )


def with_layout(
    records: Iterable[Record], names: Sequence[str], source: object, options: Options = _QUOTING
) -> Grid:
    """Gather records whose columns are known beforehand. Those named "" are left out."""
    places = [place for place, name in enumerate(names) if name]

    def rows() -> Iterator[Record]:
        for line, cells in records:
            if len(cells) < len(names) or filled_width(cells) > len(names):
                raise InputError(
                    f"{source}, line {line}: {len(cells)} fields, not {len(names)}; repair or "
                    "remove the line"
                )
            yield line, [cells[place] for place in places]

    return _filled(Grid(str(source), options, unit="line"), list(filter(None, names)), rows())


def _filled(grid: Grid, names: Sequence[str], rows: Iterator[Record]) -> Grid:
    """Fill it in chunks, so that the cells are never all Python strings at once."""
    grid.lines = lines = array("q")
    chunks: dict[str, list[Any]] = {name: [] for name in names}

    def next_cells() -> list[str]:
        """Flat, since many lists that stay alive keep Python's garbage collector busy."""
        cells = []
        for line, row in itertools.islice(rows, max(CHUNK_CELLS // len(names), 256)):
            lines.append(line)
            cells += row
        return cells

    while flat := pa.array(next_cells(), pa.string()):
        check_size(grid.source, len(lines), len(names))
        for place, column in enumerate(chunks.values()):
            column.append(flat.take(np.arange(place, len(flat), len(names))))
    grid.columns = {name: pa.chunked_array(column, pa.string()) for name, column in chunks.items()}
    return grid


def lines_of(text: str) -> Iterator[str]:
    """Yield each line with its ending, without a second copy of the whole text."""
    return (line[0] for line in _LINE.finditer(text))


def records(text: str, source: object, separator: str | None = None) -> Iterator[Record]:
    """Yield the records that hold anything, by default split at the first lines' separator.

    >>> list(records("a;1,5;x\\n;;\\nb;2;y", "example"))
    [(1, ['a', '1,5', 'x']), (3, ['b', '2', 'y'])]
    """
    separator = separator or layout.separator_of(lines_of(text))
    start = end = width = 0

    def counting() -> Iterator[str]:
        nonlocal end
        for line in lines_of(text):
            end += 1
            yield line

    # In prose a space follows a comma, so such a one parts no cells, unless the header's do.
    first = next((line for line in lines_of(text) if separator in line), "")
    spaced = first.count(f"{separator} ") == first.count(separator)
    parting = re.compile(re.escape(separator) + ("" if spaced else "(?! )"))
    try:
        for cells in layout.split(counting(), separator):
            if end > start + 1 and (
                _swallows_a_record(cells, parting, width) or _is_never_closed(cells[-1], text)
            ):
                raise InputError(
                    f"{source}, line {start + 1}: a quote opens a cell, and the cell runs on into "
                    "the rows below; close the quote, or remove it"
                )
            if any(map(str.strip, cells)):
                yield start + 1, cells
                width = len(cells)
            start = end
    except csv.Error as error:
        raise InputError(
            f"{source}, line {start + 1}: not delimited text ({error}); save it as CSV, and close "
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


def _of_width(records: Iterator[Record], width: int, grid: Grid) -> Iterator[Record]:
    """Yield the records with `width` cells each, and count those that are ragged."""
    long: list[int] = []
    spilled = 0  # cells in the first long one
    short: list[int] = []
    for line, cells in records:
        if len(cells) == width:
            yield line, cells
        elif filled_width(cells) > width:
            long.append(line)
            spilled = spilled or filled_width(cells)
        else:
            if is_short := len(cells) < width and grid.unit == "line":  # a sheet omits its blanks
                short.append(line)
            if not (is_short and grid.options.ragged == "skip"):
                yield line, (cells + [""] * width)[:width]
    if grid.options.ragged == "skip":
        if ragged := sorted(long + short):
            grid.notices.append(
                f"skipped {counted(len(ragged), 'row')} with more or fewer than {width} cells, "
                f"first at {grid.unit} {ragged[0]}"
            )
    elif long:
        raise InputError(
            f"{grid.source}, {grid.unit} {long[0]}: {spilled} cells, but the table has {width} "
            f"columns ({counted(len(long), 'such row')} in all); put quotes around a cell that "
            "holds the separator, or skip such rows with --read ragged=skip. If the columns are "
            "miscounted, pass --read header=LINE, separator=CHARACTERS or row-names=yes"
        )
    elif short:
        grid.notices.append(
            f"{len(short):,} rows end early, first at line {short[0]}; their last cells count as "
            "missing, so check that the file is whole, or pass --read ragged=skip"
        )


def _rows(records: Iterator[Record], titles: list[str], grid: Grid) -> Iterator[Record]:
    """Yield the records, less repeated headers and drawn lines."""
    header, repeats = [folded(title) for title in titles], 0
    for line, cells in records:
        if cells[-1] == titles[-1] and [folded(cell) for cell in cells] == header:
            repeats += 1
        elif cells[-1].strip(_RULE) or "".join(cells).strip(_RULE):
            yield line, cells
    if repeats:
        grid.notices.append(f"the header is repeated in {repeats:,} rows, which are skipped")


def read_workbook(content: Content) -> Grid:
    """Read the sheet that holds the table."""
    with damaged(content, "xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl's, about styles and charts
        sheet = _sheet(content)
        with closing(_sheet_records(content, sheet)) as records:
            grid = Grid(f"{content}, sheet {sheet}", content.options)
            return gather(records, grid, content.wanted)


def _sheet(content: Content) -> str:
    """The one that the user named; or else the only one with the wanted names, or with a table."""
    from openpyxl import load_workbook

    with content.open() as file, closing(load_workbook(file, read_only=True)) as book:
        names = [sheet.title for sheet in book.worksheets]
        if (asked := content.options.sheet) is not None:
            return spelled_as_in(asked, names, f"--read sheet: {content} has no sheet")
        merits = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            head = [
                [folded(_spelled(value)) for value in row if value is not None]
                for row in sheet.iter_rows(max_row=HEAD, values_only=True)
            ]
            named = max((len(set(row).intersection(content.wanted)) for row in head), default=0)
            is_table = sum(len(row) > 1 for row in head) > 1
            merits[sheet.title] = (is_table, named, sheet.sheet_state == "visible", any(head))
    best = [name for name in names if merits[name] == max(merits.values())]
    if len(best) > 1 and merits[best[0]][0]:
        raise InputError(
            f"{content} has a table in each of the sheets {', '.join(best)}; choose one with "
            "--read sheet=NAME"
        )
    return str(best[0])


def _sheet_rows(content: Content, name: str, results: bool) -> Iterator[tuple[int, Any]]:
    from openpyxl import load_workbook

    with (
        content.open() as file,
        closing(load_workbook(file, read_only=True, data_only=results)) as book,
    ):
        book[name].reset_dimensions()  # what some programs write there is wrong
        yield from enumerate(book[name].iter_rows(), start=1)


def _sheet_records(content: Content, name: str) -> Generator[Record, None, None]:
    """A formula gives the result that was saved with it. Without one it stays text."""
    results = _sheet_rows(content, name, results=True)  # opened only if there is a formula
    for number, row in _sheet_rows(content, name, results=False):
        if any(cell.data_type == "f" for cell in row):
            saved = next(cells for other, cells in results if other == number)
            row = [
                cell if result.value is None and result.data_type == "n" else result
                for cell, result in zip(row, saved, strict=True)
            ]
        cells = [_spelled(cell.value) for cell in row]
        if any(map(str.strip, cells)):
            yield number, cells


def _spelled(value: object) -> str:
    if isinstance(value, float):  # with a fourth decimal, so that its point marks no thousands
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return "" if value is None else str(value)
