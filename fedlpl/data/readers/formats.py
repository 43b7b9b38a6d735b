"""Opens delimited text, Parquet, xlsx or a DataFrame as a grid of cells."""

import codecs
import re
import warnings
import zipfile
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fedlpl.common.files import decode
from fedlpl.common.validation import choices
from fedlpl.data.dataset import folded
from fedlpl.data.readers import delimited
from fedlpl.data.readers.delimited import Record
from fedlpl.data.readers.grid import HEAD, Grid, check_size, gather
from fedlpl.data.readers.header import column_names
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

MAX_BYTES = 4 * 2**30
_MAX_LINE = 2**22
_REMEDY = "save it as CSV, TSV, Parquet or xlsx"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"\x1f\x8b": "compressed",
}


def open_grid(path: Path, options: Options, wanted: Collection[str] = ()) -> Grid:
    """By its contents, whatever its name ends in. `wanted` are names that its header may hold."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    _check_bytes(path, path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(4)
    for mark, what in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {what}; {_REMEDY}")
    if start == b"PAR1":
        return _parquet(path)
    wanted = {folded(name) for name in wanted}
    if start == b"PK\x03\x04":
        return _workbook(path, options, wanted)
    return _text(path, options, wanted)


def grid_of(frame: pd.DataFrame, source: str) -> Grid:
    check_size(source, *frame.shape)
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = []
    for _, cells in frame.items():
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.astype("string")
        try:
            columns.append(pa.chunked_array([pa.array(cells, from_pandas=True)]))
        except (pa.ArrowException, OverflowError):  # values of several types
            columns.append(pa.chunked_array([pa.array(cells.astype("string"))]))
    names = column_names([str(name) for name in frame.columns])
    return Grid(source, dict(zip(names, columns, strict=True)), range(len(frame)))


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB; use a sample")


def _text(path: Path, options: Options, wanted: Collection[str]) -> Grid:
    text, encoding = decode(path.read_bytes(), options.encoding)
    is_unicode = encoding.startswith("utf")
    if options.encoding and not _is_kind_of(encoding, options.encoding):
        raise InputError(f"{path} is not {options.encoding} text; pass --read encoding=NAME")
    if "\0" in text:
        raise InputError(f"{path} is not text; {_REMEDY}, or pass --read encoding=NAME")
    rows = max(text.count("\n"), text.count("\r")) - HEAD
    check_size(path, rows, 1)
    if any(len(line) > _MAX_LINE for line in delimited.lines_of(text)):
        raise InputError(f"{path} has a line of over {_MAX_LINE >> 20} MiB; {_REMEDY}")
    separator = options.separator or delimited.delimiter_of(text)
    records = delimited.records(text, path, separator)
    grid = gather(records, str(path), "line", options.header, wanted, rows)
    if not (is_unicode or options.encoding):
        grid.notices.insert(
            0,
            "the file is not UTF-8, so it is read as Windows-1252; if letters look wrong, pass "
            "--read encoding=NAME",
        )
    grid.hints_at_commas = separator == ";"
    return grid


def _is_kind_of(found: str, named: str) -> bool:
    """Whether they agree but for a byte-order mark: utf-16-le and utf-16, utf-8 and utf-8-sig."""
    return codecs.lookup(found).name.startswith(named.removesuffix("-sig"))


def _parquet(path: Path) -> Grid:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            check_size(path, file.metadata.num_rows, len(file.schema_arrow))
            table = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}); export it again") from None
    columns = dict(zip(column_names(table.column_names), table.columns, strict=True))
    columns.pop("__index_level_0__", None)  # the row numbers of pandas
    return Grid(str(path), columns, range(1, len(table) + 1))


def _workbook(path: Path, options: Options, wanted: Collection[str]) -> Grid:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(path, sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl's, about styles and charts
            sheet = _sheet(path, options, wanted)
            with closing(_sheet_records(path, sheet)) as records:
                return gather(records, f"{path}, sheet {sheet}", "row", options.header, wanted)
    except InputError:
        raise
    except Exception as error:  # a damaged workbook fails in every way that zip and XML can
        raise InputError(
            f"{path} is damaged, or is no xlsx workbook ({error}); {_REMEDY}"
        ) from None


def _sheet(path: Path, options: Options, wanted: Collection[str]) -> str:
    """The one that the user named; or else the only one with the wanted names, or with a table."""
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True)) as book:
        names = [sheet.title for sheet in book.worksheets]
        if options.sheet is not None:
            if found := [name for name in names if folded(name) == folded(options.sheet)]:
                return str(found[0])
            raise InputError(
                f"--read sheet: {path} has no sheet {options.sheet!r}; "
                f"{choices(options.sheet, names)}"
            )
        merits = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            head = [
                [folded(_spelled(value)) for value in row if value is not None]
                for row in sheet.iter_rows(max_row=HEAD, values_only=True)
            ]
            named = max((len(set(row).intersection(wanted)) for row in head), default=0)
            is_table = sum(len(row) > 1 for row in head) > 1
            merits[sheet.title] = (is_table, named, sheet.sheet_state == "visible", any(head))
    best = [name for name in names if merits[name] == max(merits.values())]
    if len(best) > 1 and merits[best[0]][0]:
        raise InputError(
            f"{path} has a table in each of the sheets {', '.join(best)}; choose one with "
            "--read sheet=NAME"
        )
    return str(best[0])


def _sheet_rows(path: Path, name: str, results: bool) -> Iterator[tuple[int, Any]]:
    from openpyxl import load_workbook

    with (
        path.open("rb") as file,
        closing(load_workbook(file, read_only=True, data_only=results)) as book,
    ):
        book[name].reset_dimensions()  # what some programs write there is wrong
        yield from enumerate(book[name].iter_rows(), start=1)


def _sheet_records(path: Path, name: str) -> Generator[Record, None, None]:
    """A formula gives the result that was saved with it. Without one it stays text."""
    results = _sheet_rows(path, name, results=True)  # opened only if there is a formula
    for number, row in _sheet_rows(path, name, results=False):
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
