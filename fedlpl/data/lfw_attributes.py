"""Reads the attribute files of LFWA+ into one form: a row an image, 1 for present, 0 for absent."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Floats
from fedlpl.common.files import decode
from fedlpl.data.readers import delimited, values
from fedlpl.data.readers.grid import with_layout
from fedlpl.data.readers.spellings import Spellings
from fedlpl.errors import InputError

FILES = ("lfw_att_40.mat", "lfw_att_73.mat", "lfw_attributes.txt")  # the earlier one wins
_MAT_VARIABLES = ("name", "AttrName", "label")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_REMEDY = "download it again"

# image names, attribute names, and [image, attribute] scores that are above 0 where present
_Scores = tuple[list[str], list[str], Floats]


def find_files(folder: Path) -> list[Path]:
    """Return the attribute files that the folder holds, in order of preference."""
    return [folder / name for name in FILES if (folder / name).is_file()]


def read_attributes(paths: list[Path]) -> pd.DataFrame:
    """Read attribute files into one table.

    Merged by image and sorted by it. NaN where no file gives an image that attribute.
    """
    tables, faults = [], []
    for path in paths:
        try:
            tables.append(_table(path))
        except InputError as error:
            faults += error.problems
    if faults:
        raise InputError(faults)
    merged = tables[0]
    for table in tables[1:]:
        merged = merged.combine_first(table)
    return merged.sort_index().sort_index(axis="columns")


def attribute_name(text: str) -> str:
    """Return an attribute's name as lfw_att_40.mat spells it.

    >>> attribute_name("pale skin"), attribute_name("5 o' Clock Shadow")
    ('Pale_Skin', '5_o_Clock_Shadow')
    """
    return "_".join(re.findall(r"[^\s_'\u2019]+", text)).title().replace("_O_", "_o_")


def _table(path: Path) -> pd.DataFrame:
    images, attributes, scores = _read_mat(path) if path.suffix == ".mat" else _read_text(path)
    if not scores.size:
        raise InputError(f"{path} holds no label; {_REMEDY}")
    table = pd.DataFrame(
        (scores > 0).astype(np.float32),
        index=["/".join(re.split(r"[\\/]", image.strip())[-2:]) for image in images],
        columns=[attribute_name(attribute) for attribute in attributes],
    )
    for names in (table.index, table.columns):
        if names.has_duplicates:
            raise InputError(f"{path} lists {names[names.duplicated()][0]!r} twice; keep one")
    return table


def _read_mat(path: Path) -> _Scores:
    try:
        images, attributes, labels = (_mat_73 if _is_hdf5(path) else _mat_5)(path)
    except ModuleNotFoundError:
        raise InputError(
            f"{path} is a MAT file of version 7.3, which needs h5py; pip install 'fedlpl[hdf5]'"
        ) from None
    except KeyError:
        raise InputError(
            f"{path} lacks one of the variables {', '.join(_MAT_VARIABLES)}; {_REMEDY}"
        ) from None
    except Exception as error:  # on a damaged file these parsers raise a dozen unrelated types
        raise InputError(f"{path} is no readable MAT file ({error}); {_REMEDY}") from None
    if labels.shape != (len(images), len(attributes)):
        labels = labels.T  # converters between the two versions often leave it as they found it
    if labels.shape != (len(images), len(attributes)):
        raise InputError(
            f"{path} names {len(images):,} images and {len(attributes)} attributes, but its "
            f"labels have the shape {labels.T.shape}; {_REMEDY}"
        )
    if not np.isin(labels, (-1, 0, 1)).all():
        raise InputError(f"{path} has labels other than 0 and 1; {_REMEDY}")
    return images, attributes, labels


def _is_hdf5(path: Path) -> bool:
    """Say whether HDF5's signature starts the file, or follows MATLAB's header of 512 bytes."""
    with path.open("rb") as file:
        start = file.read(512 + len(_HDF5_SIGNATURE))
    return start.startswith(_HDF5_SIGNATURE) or start[512:] == _HDF5_SIGNATURE


def _mat_5(path: Path) -> _Scores:
    from scipy.io import loadmat

    variables = loadmat(path, variable_names=_MAT_VARIABLES)

    def texts(name: str) -> list[str]:
        return [str(np.asarray(cell).item()) for cell in variables[name].ravel()]

    return texts("name"), texts("AttrName"), np.asarray(variables["label"], dtype=float)


def _mat_73(path: Path) -> _Scores:
    """HDF5 holds MATLAB's arrays transposed, and each text as a reference to UTF-16 codes."""
    import h5py

    with h5py.File(path, "r") as file:

        def texts(name: str) -> list[str]:
            codes: Iterator[Any] = (file[cell][()] for cell in file[name][()].ravel())
            return [text.astype("<u2").tobytes().decode("utf-16-le") for text in codes]

        return texts("name"), texts("AttrName"), np.asarray(file["label"], dtype=float).T


def _read_text(path: Path) -> _Scores:
    records = delimited.records(decode(path.read_bytes())[0], path)
    attributes = _text_header(records, path)
    names = ["person", "imagenum", *attributes]
    if twice := [name for name in attributes if names.count(name) > 1]:
        raise InputError(f"{path} lists {twice[0]!r} twice; keep one")
    grid = with_layout(((line, _without_margins(cells)) for line, cells in records), names, path)
    columns = [Spellings(grid, name) for name in names[1:]]
    for column in columns:
        column.refuse_missing(_REMEDY)
    numbers, *scores = (column.numbers() for column in columns)
    columns[0].refuse(values.numbers(columns[0].texts).values % 1 != 0, "not whole; correct it")
    people = ("_".join(person.split()) for person in grid.columns["person"].to_pylist())
    images = [f"{who}/{who}_{int(n):04d}.jpg" for who, n in zip(people, numbers, strict=True)]
    return images, attributes, np.array(scores).T


def _text_header(records: Iterator[delimited.Record], path: Path) -> list[str]:
    """The published header starts with a `#` field, which the rows under it do not have."""
    for _, cells in records:
        names = _without_margins([cells[0].strip().removeprefix("#"), *cells[1:]])
        if [name.lower() for name in names[:2]] == ["person", "imagenum"]:
            return names[2:]
    raise InputError(f"{path} has no header that starts with person and imagenum; {_REMEDY}")


def _without_margins(cells: list[str]) -> list[str]:
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return [cell.strip() for cell in cells[filled[0] : filled[-1] + 1]] if filled else []
