"""Reads one sheet of an xlsx workbook."""

import re
import warnings
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import Any

from fedlpl.common.validation import choices
from fedlpl.data.dataset import folded
from fedlpl.data.readers.content import Content, damaged
from fedlpl.data.readers.delimited import gather
from fedlpl.data.readers.grid import Grid, Record
from fedlpl.data.readers.layout import HEAD
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError


def read(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    """Read the sheet that holds the table."""
    with damaged(content, "xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl's, about styles and charts
        sheet = _sheet(content, options, wanted)
        with closing(_sheet_records(content, sheet)) as records:
            return gather(records, f"{content}, sheet {sheet}", options, wanted)


def _sheet(content: Content, options: Options, wanted: Collection[str]) -> str:
    """The one that the user named; or else the only one with the wanted names, or with a table."""
    from openpyxl import load_workbook

    with content.open() as file, closing(load_workbook(file, read_only=True)) as book:
        names = [sheet.title for sheet in book.worksheets]
        if options.sheet is not None:
            if matching := [name for name in names if folded(name) == folded(options.sheet)]:
                return str(matching[0])
            raise InputError(
                f"--read sheet: {content} has no sheet {options.sheet!r}; "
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
