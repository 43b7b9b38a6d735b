"""The Texas hospital discharge extract of Stadler, Oprisanu and Troncoso (2022)."""

import itertools
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlpl.data import delimited
from fedlpl.data.dataset import Dataset
from fedlpl.data.source import Source, Verification, place
from fedlpl.errors import InputError

CREDIT = (
    "Texas Hospital Inpatient Discharge Public Use Data File (Texas Department of State Health "
    "Services), with the columns chosen by Stadler, Oprisanu and Troncoso"
)
FILE = "texas.csv"
# column: (the pattern of its codes, and the same in words)
CODED = {
    "DISCHARGE": (r"\d{4}Q[1-4]", "a quarter, as 2013Q1"),
    "TYPE_OF_ADMISSION": (r"[1-59]", "1 to 5, or 9"),
    "PAT_STATE": (r"[A-Z]{2}", "two letters"),
    "PAT_STATUS": (r"\d{1,2}", "a code of up to two digits"),
    "SEX_CODE": (r"[FMU]", "F, M or U"),
    "RACE": (r"[1-5]", "1 to 5"),
    "ETHNICITY": (r"[12]", "1 or 2"),
    "ADMIT_WEEKDAY": (r"[1-7]", "1 to 7"),
    "PAT_AGE": (r"[01]\d|2[0-6]", "an age band from 00 to 26"),
    "RISK_MORTALITY": (r"[0-4]", "0 to 4"),
    "ILLNESS_SEVERITY": (r"[0-4]", "0 to 4"),
}
NUMERIC = (
    *("LENGTH_OF_STAY", "TOTAL_CHARGES", "TOTAL_NON_COV_CHARGES", "TOTAL_CHARGES_ACCOMM"),
    *("TOTAL_NON_COV_CHARGES_ACCOMM", "TOTAL_CHARGES_ANCIL", "TOTAL_NON_COV_CHARGES_ANCIL"),
)
COLUMNS = (*CODED, *NUMERIC)
_LINES_ABOVE_HEADER = 20
_CHUNK_ROWS = 500
_LARGEST = float(np.finfo(np.float32).max)
_POINT_FOR_THOUSANDS = re.compile(r"(?m)^\s*-?[1-9]\d{0,2}\.\d{3}\s*$")


def load(folder: Path | None) -> Dataset:
    if folder is None or lacks(folder):
        raise InputError(lacks(folder))
    path = folder / FILE
    with delimited.open_text(path) as lines:
        table = _read(delimited.records(lines, path), path)
    sensitive = ("SEX_CODE", "RACE", "ETHNICITY", "PAT_AGE")
    return Dataset("texas", table, CREDIT, "RISK_MORTALITY", sensitive, model="tabnet")


def lacks(folder: Path | None) -> list[str]:
    if folder is not None and (folder / FILE).is_file():
        return []
    return [
        "the Texas discharge rows are missing; get the Inpatient Public Use Data File from the "
        "Texas Department of State Health Services, under its data use agreement, and save it "
        f"with a header line as {FILE} in {place(folder, 'texas')}"
    ]


def verify(folder: Path | None) -> Verification:
    checks = (f"the {len(COLUMNS)} columns are there", "every code and number is valid")
    return Verification(len(load(folder)), checks)


class _Codes(dict[str, int]):
    """Numbers a column's categories as they appear. Each spelling is examined only once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.categories: list[str] = []
        self.codes = array("h")

    def __missing__(self, text: str) -> int:
        if _is_missing(text):
            return self.setdefault(text, -1)
        category = text.strip().upper()
        if digits := re.fullmatch(r"0*([0-9]+)([.,]0+)?", category):
            category = digits[1].zfill(2 if self.name == "PAT_AGE" else 1)
        pattern, in_words = CODED[self.name]
        if not re.fullmatch(pattern, category):
            raise ValueError(f"not {in_words}; correct it, or write INVALID")
        if category not in self.categories:
            self.categories.append(category)
        return self.setdefault(text, self.categories.index(category))

    def read(self, text: str) -> float:
        return self[text]

    def extend(self, cells: Sequence[str]) -> None:
        self.codes.extend(map(self.__getitem__, cells))

    def column(self) -> Any:
        column = pd.Categorical.from_codes(np.asarray(self.codes), pd.Index(self.categories))
        return column.reorder_categories(sorted(self.categories))


class _Numbers:
    def __init__(self) -> None:
        self.values = array("f")

    def read(self, text: str) -> float:
        if _is_missing(text):
            return math.nan
        if _POINT_FOR_THOUSANDS.match(text):
            raise ValueError("whose point could mark thousands; write at most two decimals")
        value = delimited.number(text.replace("$", "", 1))
        if abs(value) > _LARGEST:
            raise ValueError("which is too large; correct it, or write INVALID")
        return value

    def extend(self, cells: Sequence[str]) -> None:
        with suppress(ValueError):  # plain numbers, nearly always, and much faster
            values = array("f", map(float, cells))
            if math.isfinite(sum(values)) and not _POINT_FOR_THOUSANDS.search("\n".join(cells)):
                self.values.extend(values)
                return
        self.values.extend(map(self.read, cells))

    def column(self) -> Any:
        return np.asarray(self.values)


def _is_missing(text: str) -> bool:
    return text.strip().upper() == "INVALID" or delimited.is_missing(text)


def _read(records: Iterator[delimited.Record], path: Path) -> pd.DataFrame:
    """In chunks, so that the text of millions of rows is never in memory at once."""
    header = _header(records, path)
    readers = {name: _Codes(name) if name in CODED else _Numbers() for name in COLUMNS}
    rows = 0
    while chunk := list(itertools.islice(records, _CHUNK_ROWS)):
        rows += len(chunk)
        columns = zip(*(_fitted(record, len(header), path) for record in chunk), strict=True)
        for name, column in zip(header, columns, strict=True):
            if (reader := readers.get(name)) is not None:
                try:
                    reader.extend(column)
                except ValueError:
                    _blame(reader, name, column, [line for line, _ in chunk], path)
                    raise
    if not rows:
        raise InputError(f"{path} has a header but no rows; export it again")
    return pd.DataFrame({name: reader.column() for name, reader in readers.items()}, copy=False)


def _fitted(record: delimited.Record, width: int, path: Path) -> list[str]:
    line, cells = record
    if len(cells) != width and len(cells := delimited.trimmed(cells, width)) != width:
        raise InputError(
            f"{path}, line {line}: {len(cells)} fields, but the header has {width}; "
            "repair or remove the line"
        )
    return cells


def _blame(
    reader: _Codes | _Numbers, name: str, cells: Sequence[str], lines: list[int], path: Path
) -> None:
    for line, text in zip(lines, cells, strict=True):
        try:
            reader.read(text)
        except ValueError as error:
            raise delimited.bad_cell(path, line, name, text, error) from None


def _header(records: Iterator[delimited.Record], path: Path) -> list[str]:
    """Each field's name. Titles above it are passed over, and other columns are allowed."""
    for line, cells in itertools.islice(records, _LINES_ABOVE_HEADER):
        names = [re.sub(r"[\s-]+", "_", cell.strip().upper()) for cell in cells]
        if len(set(names) & set(COLUMNS)) < 2:
            continue
        if absent := [name for name in COLUMNS if name not in names]:
            raise InputError(f"{path}, line {line}: the header lacks {', '.join(absent)}; add them")
        if twice := [name for name in COLUMNS if names.count(name) > 1]:
            raise InputError(f"{path}, line {line}: {twice[0]} is there twice; keep one")
        while not names[-1]:
            names.pop()
        return names
    raise InputError(f"{path} has no header; its first line must name {', '.join(COLUMNS)}")


SOURCE = Source("texas", load, verify, lacks)
