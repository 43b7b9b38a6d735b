"""The Texas hospital discharge extract of Stadler, Oprisanu and Troncoso (2022)."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fedlpl.common.files import decode
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.data.known import KnownDataset, Verification, place
from fedlpl.data.readers import delimited, values
from fedlpl.data.readers.base import Grid, parse_options
from fedlpl.data.readers.layout import Record
from fedlpl.data.readers.values import Spellings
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
_CHUNK_ROWS = 100_000
_LARGEST = float(np.finfo(np.float32).max)
# The state's raw files mark an invalid value with a backtick. A row of dashes is no record.
_OPTIONS = parse_options(["missing=INVALID/`", "not-missing=-/--/---"], examples=True)


def load(folder: Path | None) -> Dataset:
    """Read the extract, and check every code and number."""
    if folder is None or lacks(folder):
        raise InputError(lacks(folder))
    path = folder / FILE
    records = delimited.records(decode(path.read_bytes())[0], path)
    header, chunks = _header(records, path), []
    # In chunks, so that the cells of millions of rows are never in memory at once.
    while (grid := _next_chunk(records, header, path)).lines:
        cells = (Spellings(grid, name) for name in COLUMNS)
        chunks.append({c.name: _codes(c) if c.name in CODED else _numbers(c) for c in cells})
    if not chunks:
        raise InputError(f"{path} has a header but no rows; export it again")
    table = pd.DataFrame({name: _joined([chunk[name] for chunk in chunks]) for name in COLUMNS})
    sensitive = ("SEX_CODE", "RACE", "ETHNICITY", "PAT_AGE")
    return Dataset("texas", table, CREDIT, "RISK_MORTALITY", sensitive, model="tabnet")


def lacks(folder: Path | None) -> list[str]:
    """Say where to get the file, if it is missing."""
    if folder is not None and (folder / FILE).is_file():
        return []
    return [
        "the Texas discharge rows are missing; get the Inpatient Public Use Data File from the "
        "Texas Department of State Health Services, under its data use agreement, and save it "
        f"with a header line as {FILE} in {place(folder, 'texas')}"
    ]


def verify(folder: Path | None) -> Verification:
    """Check the file by reading all of it."""
    checks = (f"the {len(COLUMNS)} columns are there", "every code and number is valid")
    return Verification(len(load(folder)), checks)


def _next_chunk(records: Iterator[Record], header: list[str], path: Path) -> Grid:
    return delimited.with_layout(itertools.islice(records, _CHUNK_ROWS), header, path, _OPTIONS)


def _codes(cells: Spellings) -> pd.Series:
    def code(text: str) -> str:
        digits = re.fullmatch(r"0*([0-9]+)([.,]0+)?", text)
        return digits[1].zfill(2 if cells.name == "PAT_AGE" else 1) if digits else text.upper()

    codes = [code(text) for text in cells.texts.to_pylist()]
    pattern, in_words = CODED[cells.name]
    unknown = np.array([not re.fullmatch(pattern, text) for text in codes])
    cells.refuse(unknown, f"not {in_words}; correct it, or write INVALID")
    return cells.spread(codes).astype("category")


def _numbers(cells: Spellings) -> pd.Series:
    cells.refuse(
        values.matches(cells.texts, r"^\W*[1-9]\d{0,2}[.,]\d{3}\W*$"),
        "whose mark could be for decimals or thousands; write at most two decimals",
    )
    too_large = np.abs(values.numbers(cells.texts).values) > _LARGEST
    cells.refuse(too_large, "which is too large; correct it, or write INVALID")
    return pd.Series(cells.as_numbers().astype(np.float32))


def _joined(parts: list[pd.Series]) -> pd.Series:
    if is_numeric(parts[0]):
        return pd.concat(parts, ignore_index=True)
    return pd.Series(pd.api.types.union_categoricals(parts, sort_categories=True))


def _header(records: Iterator[Record], path: Path) -> list[str]:
    """Return each field's name, or "" for other columns. Titles above are passed over."""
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
        return [name if name in COLUMNS else "" for name in names]
    raise InputError(f"{path} has no header; its first line must name {', '.join(COLUMNS)}")


SOURCE = KnownDataset("texas", load, verify, lacks)
