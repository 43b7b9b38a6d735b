"""UCI Adult: the copy in this package, or the user's copy of the same two files."""

import gzip
import io
from importlib import resources
from pathlib import Path

import pandas as pd

from fedlpl.data.dataset import Dataset
from fedlpl.errors import InputError
from fedlpl.files import read_text

CREDIT = "UCI Adult (Becker and Kohavi; CC BY 4.0; DOI 10.24432/C5XW20)"
FILES = ("adult.data", "adult.test")
_NUMERIC = ("age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week")
_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)


def load(folder: Path | None) -> Dataset:
    """`folder` is used if it exists; otherwise the packaged copy is."""
    if folder is not None and folder.is_dir():
        parts = [_parse(read_text(folder / name), str(folder / name)) for name in FILES]
    else:
        parts = [_parse(packaged(name).decode(), name) for name in FILES]
    table = pd.concat(parts, ignore_index=True)
    table["income"] = table["income"].str.removesuffix(".")
    table = table.astype({name: "category" for name in _COLUMNS if name not in _NUMERIC})
    return Dataset("adult", table, CREDIT, "income", ("sex", "race", "age", "education"))


def packaged(name: str) -> bytes:
    return gzip.decompress((resources.files(__package__) / f"adult_files/{name}.gz").read_bytes())


def _parse(text: str, source: str) -> pd.DataFrame:
    remedy = "restore UCI's file, or remove its folder to use the packaged copy"
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip() or line.startswith("|"):  # adult.test opens with such a remark
            continue
        if line.count(",") != len(_COLUMNS) - 1:
            raise InputError(
                f"{source}, line {number}: not {len(_COLUMNS)} comma-separated fields; {remedy}"
            )
        records.append(",".join(map(str.strip, line.split(","))))
    try:
        return pd.read_csv(
            io.StringIO("\n".join(records)),
            names=_COLUMNS,
            na_values=["?", ""],
            keep_default_na=False,
            dtype={name: float if name in _NUMERIC else str for name in _COLUMNS},
        )
    except ValueError as error:
        raise InputError(f"{source} is not Adult data ({error}); {remedy}") from None
