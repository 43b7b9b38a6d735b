"""UCI Adult: the copy in this package, or the user's copy of the same two files."""

import gzip
import hashlib
import math
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import pandas as pd

from fedlpl.data import delimited
from fedlpl.data.dataset import Dataset
from fedlpl.data.source import Source, Verification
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
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.\s]\d{3})+")
_REMEDY = "restore UCI's file, or remove its folder to use the packaged copy"


def load(folder: Path | None) -> Dataset:
    """`folder` is used if it exists; otherwise the packaged copy is."""
    if lacking := lacks(folder):
        raise InputError(lacking)
    parts = []
    for name in FILES:
        if folder is not None and folder.is_dir():
            with delimited.open_text(folder / name) as lines:
                parts.append(_parse(lines, str(folder / name)))
        else:
            parts.append(_parse(packaged(name).decode().splitlines(), name))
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
    if folder is None or not folder.is_dir():
        return []
    paths = [folder / name for name in FILES]
    return [f"{path} is missing; {_REMEDY}" for path in paths if not path.is_file()]


def verify(folder: Path | None) -> Verification:
    faults = []
    try:
        rows = len(load(folder))
    except InputError as error:
        rows, faults = None, error.problems
    for name, expected in SHA256.items():
        path = folder / name if folder is not None and folder.is_dir() else None
        if path and not path.is_file():
            continue
        found = hashlib.sha256(path.read_bytes() if path else packaged(name)).hexdigest()
        if found != expected:
            faults.append(f"{path or name} has SHA-256 {found}, not {expected}; {_REMEDY}")
    return Verification(rows, ("both files' SHA-256", "every row parses"), tuple(faults))


def packaged(name: str) -> bytes:
    return gzip.decompress((resources.files(__package__) / f"adult_files/{name}.gz").read_bytes())


def _parse(lines: Iterable[str], source: str) -> pd.DataFrame:
    rows: dict[int, list[str]] = {}
    for line, cells in delimited.records(lines, source):
        if cells[0].startswith("|") or (not rows and _is_preamble(cells)):
            continue  # adult.test opens with such a remark
        cells = delimited.trimmed(cells, len(_COLUMNS))
        if len(cells) != len(_COLUMNS):
            raise InputError(
                f"{source}, line {line}: {len(cells)} fields, not {len(_COLUMNS)}; {_REMEDY}"
            )
        rows[line] = cells
    if not rows:
        raise InputError(f"{source} holds no record; {_REMEDY}")
    columns = {}
    for name, texts in zip(_COLUMNS, zip(*rows.values(), strict=True), strict=True):
        values = {}
        for text in dict.fromkeys(texts):
            try:
                values[text] = _value(name, text)
            except ValueError as error:
                line = list(rows)[texts.index(text)]
                raise delimited.bad_cell(source, line, name, text, error) from None
        columns[name] = [values[text] for text in texts]
    return pd.DataFrame(columns)


def _is_preamble(cells: list[str]) -> bool:
    """A title, or a header in UCI's order. The last column goes by many names."""
    names = [re.sub(r"[\W_]+", "-", cell.strip().lower()) for cell in cells if cell.strip()]
    return len(names) == 1 or tuple(names[:-1]) == _COLUMNS[:-1]


def _value(name: str, text: str) -> float | str:
    text = text.strip()
    if name == "income":
        income = text.removesuffix(".").upper()
        if income not in _INCOMES:
            raise ValueError(f"not {' or '.join(_INCOMES)}; {_REMEDY}")
        return income
    if delimited.is_missing(text):
        return math.nan
    if name not in _NUMERIC:
        if not text.isprintable() or "\ufffd" in text:
            raise ValueError(f"which holds a control character or is not UTF-8; {_REMEDY}")
        return text
    if _THOUSANDS.fullmatch(text):
        return float(re.sub(r"\D", "", text))
    return delimited.number(text)


def _categories(column: pd.Series) -> pd.Series:
    """Spellings that differ only in case are one value, under the commonest of them."""
    spellings = [str(text) for text in column.value_counts().index]
    usual = {text.casefold(): text for text in reversed(spellings)}
    return column.map({text: usual[text.casefold()] for text in spellings}).astype("category")


SOURCE = Source("adult", load, verify, lacks, packaged=True)
