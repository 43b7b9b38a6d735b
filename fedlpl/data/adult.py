"""UCI Adult: the copy in this package, or the user's copy of the same two files."""

import gzip
import hashlib
import itertools
import re
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fedlpl.common.files import decode
from fedlpl.data.dataset import Dataset
from fedlpl.data.known import KnownDataset, Verification
from fedlpl.data.readers import delimited, values
from fedlpl.data.readers.values import Spellings
from fedlpl.errors import InputError

CREDIT = "UCI Adult (Becker and Kohavi; CC BY 4.0; DOI 10.24432/C5XW20)"
SHA256 = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
FILES = tuple(SHA256)
_ROWS = 48_842
_NUMERIC = ("age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week")
_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
_INCOMES = ("<=50K", ">50K")
# Adult's numbers are whole, so these marks cannot be decimal ones.
_THOUSANDS = r"^[1-9]\d{0,2}([,.]\d{3})+$"
_REMEDY = "restore UCI's file, or remove its folder to use the packaged copy"


def load(folder: Path | None) -> Dataset:
    """Read Adult's two files.

    `folder` is used if it exists; otherwise the packaged copy is.
    """
    if lacking := lacks(folder):
        raise InputError(lacking)
    users_copy = folder if folder is not None and folder.is_dir() else None
    parts = [
        _parse((users_copy / name).read_bytes(), users_copy / name)
        if users_copy
        else _parse(packaged(name), name)
        for name in FILES
    ]
    table = pd.concat(parts, ignore_index=True)
    for name in _COLUMNS:
        if name not in _NUMERIC:
            table[name] = _categories(table[name])
    notices = []
    if len(table) != _ROWS:
        notices.append(f"the files in {folder} hold {len(table):,} rows; UCI's hold {_ROWS:,}")
    sensitive = ("sex", "race", "age", "education")
    return Dataset("adult", table, CREDIT, "income", sensitive, notices=tuple(notices))


def lacks(folder: Path | None) -> list[str]:
    """Return a complaint for each file that the user's copy lacks."""
    if folder is None or not folder.is_dir():
        return []
    paths = [folder / name for name in FILES]
    return [f"{path} is missing; {_REMEDY}" for path in paths if not path.is_file()]


def verify(folder: Path | None) -> Verification:
    """Check both files' digests, and that every row parses."""
    faults = []
    try:
        rows = len(load(folder))
    except InputError as error:
        rows, faults = None, error.problems
    for name, expected in SHA256.items():
        path = folder / name if folder is not None and folder.is_dir() else None
        if path and not path.is_file():
            continue
        digest = hashlib.sha256(path.read_bytes() if path else packaged(name)).hexdigest()
        if digest != expected:
            faults.append(f"{path or name} has SHA-256 {digest}, not {expected}; {_REMEDY}")
    return Verification(rows, ("both files' SHA-256", "every row parses"), tuple(faults))


def packaged(name: str) -> bytes:
    """Return the bytes of this package's copy of a file."""
    return gzip.decompress((resources.files(__package__) / f"adult_files/{name}.gz").read_bytes())


def _parse(content: bytes, source: object) -> pd.DataFrame:
    records = delimited.records(decode(content)[0], source)
    records = (row for row in records if not row[1][0].startswith("|"))  # adult.test's remark
    body = itertools.dropwhile(lambda record: _is_preamble(record[1]), records)
    grid = delimited.with_layout(body, _COLUMNS, source)
    if not grid.lines:
        raise InputError(f"{source} holds no record; {_REMEDY}")
    return pd.DataFrame({name: _column(Spellings(grid, name)) for name in _COLUMNS})


def _is_preamble(cells: list[str]) -> bool:
    """A title, or a header in UCI's order. The last column goes by many names."""
    names = [re.sub(r"[\W_]+", "-", cell.strip().lower()) for cell in cells if cell.strip()]
    return len(names) == 1 or tuple(names[:-1]) == _COLUMNS[:-1]


def _column(cells: Spellings) -> pd.Series:
    if cells.name in _NUMERIC:
        digits = pc.replace_substring_regex(cells.texts, r"\D", "")
        cells.texts = pc.if_else(values.matches(cells.texts, _THOUSANDS), digits, cells.texts)
        return pd.Series(cells.as_numbers())
    texts = cells.texts.to_pylist()
    cells.refuse(values.matches(cells.texts, r"\pC"), f"which holds a control character; {_REMEDY}")
    if cells.name == "income":
        texts = [text.removesuffix(".").upper() for text in texts]
        cells.refuse(~np.isin(texts, _INCOMES), f"not {' or '.join(_INCOMES)}; {_REMEDY}")
        cells.refuse_missing(_REMEDY)
    return cells.spread(texts)


def _categories(column: pd.Series) -> pd.Series:
    """Spellings that differ only in case are one value, under the commonest of them."""
    spellings = [str(text) for text in column.value_counts().index]
    usual = {text.casefold(): text for text in reversed(spellings)}
    return column.map({text: usual[text.casefold()] for text in spellings}).astype("category")


SOURCE = KnownDataset("adult", load, verify, lacks, packaged=True)
