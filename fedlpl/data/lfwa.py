"""LFWA+: the faces of Labeled Faces in the Wild, joined to their attributes."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import PIL
from numpy.typing import NDArray
from PIL import Image

from fedlpl.common.arrays import Floats
from fedlpl.common.files import decode
from fedlpl.common.words import listed
from fedlpl.data.dataset import Dataset
from fedlpl.data.known import Archive, KnownDataset, Verification, place
from fedlpl.data.readers import delimited, values
from fedlpl.data.readers.base import MAX_NAMED, abridged
from fedlpl.data.readers.layout import Record
from fedlpl.data.readers.values import Spellings
from fedlpl.errors import InputError
from fedlpl.storage import cache

CREDIT = (
    "Labeled Faces in the Wild (Huang, Ramesh, Berg and Learned-Miller), with the attributes of "
    "LFWA+ (Liu, Luo, Wang and Tang) and of Kumar, Berg, Belhumeur and Nayar"
)
PERSON = "identity"
# The address and checksum are those of scikit-learn's `fetch_lfw_people`.
FUNNELED = Archive(
    url="https://ndownloader.figshare.com/files/5976015",
    sha256="b47c8422c8cded889dc5a13418c4bc2abbda121092b3533a83306f90d900100a",
    folder="lfw_funneled",
)
_PUBLISHED_ROWS = 13_143
_SENSITIVE = ("Male", "White", "Pale_Skin")
_SEE_ALL = "`fedlpl data verify lfwa` names them all"

FILES = ("lfw_att_40.mat", "lfw_att_73.mat", "lfw_attributes.txt")  # the earlier one wins
_MAT_VARIABLES = ("name", "AttrName", "label")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_REMEDY = "download it again"

# image names, attribute names, and [image, attribute] scores that are above 0 where present
_Scores = tuple[list[str], list[str], Floats]

SHAPE = (3, 62, 47)
# In order of preference. The nested ones are how archive managers and scikit-learn unpack them.
_LAYOUTS = (
    *("lfw-deepfunneled", "lfw-deepfunneled/lfw-deepfunneled"),
    *("lfw_funneled", "lfw_home/lfw_funneled"),
)
_ORIGINAL_SIZE = (250, 250)
_CROP = (78, 70, 172, 195)  # left, top, right, bottom
_RECIPE = f"crop {_CROP}, bicubic to {SHAPE}, Pillow {PIL.__version__}".encode()


def load(folder: Path | None) -> Dataset:
    """Read the faces, and join them to their attributes."""
    root, files = _parts(folder)
    labels = read_attributes(files)
    on_disk = set(image_names(root))
    if absent := _absent_images(labels, on_disk, root):
        raise abridged(absent, _SEE_ALL)
    try:
        images = read_images(root, list(labels.index))
    except InputError as error:
        raise abridged(error.problems, _SEE_ALL) from None
    columns = {
        str(name): pd.Categorical.from_codes(
            column.fillna(-1).to_numpy(int), pd.Index(["no", "yes"])
        )
        for name, column in labels.items()
    }
    columns[PERSON] = pd.Categorical([name.partition("/")[0] for name in labels.index])
    return Dataset(
        name="lfwa",
        table=pd.DataFrame(columns),
        credit=f"{CREDIT}; images from {root.name}",
        task="Smiling",
        sensitive=tuple(name for name in _SENSITIVE if name in columns),
        images=images,
        modality="image",
        person=PERSON,
        model="cnn256",
        notices=_notices(labels, on_disk, MAX_NAMED),
    )


def verify(folder: Path | None) -> Verification:
    """Check every file, never from the cache, and name every fault."""
    root, files = _parts(folder)
    on_disk = set(image_names(root))
    rows, faults = None, []
    notices: tuple[str, ...] = ()
    try:
        labels = read_attributes(files)
        rows, notices = len(labels), _notices(labels, on_disk, most_named=None)
        faults += _absent_images(labels, on_disk, root)
    except InputError as error:
        faults += error.problems
    try:
        _decode_all(root, sorted(on_disk))
    except InputError as error:
        faults += error.problems
    checks = (
        *(f"{path.name} parses" for path in files),
        f"all {len(on_disk):,} images in {root.name} decode",
        "every label row has its image",
    )
    return Verification(rows, checks, tuple(faults), notices)


def lacks(folder: Path | None) -> list[str]:
    """Say which of the images and the attributes are missing, and where to get them."""
    where = place(folder, "lfw")
    lacking = []
    if folder is None or not find_folder(folder):
        lacking.append(
            "the aligned LFW images are missing; run `fedlpl data fetch lfwa`, or unpack "
            f"lfw-deepfunneled.tgz or lfw-funneled.tgz in {where}"
        )
    if folder is None or not find_files(folder):
        lacking.append(
            "the LFW attributes are missing; get lfw_att_40.mat and lfw_att_73.mat (the LFWA+ "
            "link at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html) or "
            "https://www.cs.columbia.edu/CAVE/databases/pubfig/download/lfw_attributes.txt, "
            f"and put any of them in {where}"
        )
    return lacking


def downloads(folder: Path) -> list[Archive]:
    """Return the archive of images, unless they are there."""
    return [] if find_folder(folder) else [FUNNELED]


def _parts(folder: Path | None) -> tuple[Path, list[Path]]:
    root = find_folder(folder) if folder else None
    files = find_files(folder) if folder else []
    if root is None or not files:
        raise InputError(lacks(folder))
    return root, files


def _absent_images(labels: pd.DataFrame, on_disk: set[str], root: Path) -> list[str]:
    return [
        f"{name} has a label row, but no image in {root}; restore it from LFW's archive"
        for name in labels.index
        if name not in on_disk
    ]


def _notices(labels: pd.DataFrame, on_disk: set[str], most_named: int | None) -> tuple[str, ...]:
    def counted(names: Sequence[str]) -> str:
        return f"({len(names):,}): {listed(names, most_named)}"

    notices = []
    if unlabeled := sorted(on_disk.difference(labels.index)):
        notices.append(f"images with no label row are left out {counted(unlabeled)}")
    if partial := list(labels.index[labels.isna().any(axis="columns")]):
        notices.append(
            f"images that some attribute file omits have missing values {counted(partial)}"
        )
    if len(labels) != _PUBLISHED_ROWS:
        notices.append(f"there are {len(labels):,} label rows; LFWA+ has {_PUBLISHED_ROWS:,}")
    return tuple(notices)


SOURCE = KnownDataset("lfw", load, verify, lacks, downloads)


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


def _attribute_name(text: str) -> str:
    """Return an attribute's name as lfw_att_40.mat spells it.

    >>> _attribute_name("pale skin"), _attribute_name("5 o' Clock Shadow")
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
        columns=[_attribute_name(attribute) for attribute in attributes],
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
    grid = delimited.with_layout(
        ((line, _without_margins(cells)) for line, cells in records), names, path
    )
    columns = [Spellings(grid, name) for name in names[1:]]
    for column in columns:
        column.refuse_missing(_REMEDY)
    numbers, *scores = (column.as_numbers() for column in columns)
    columns[0].refuse(values.numbers(columns[0].texts).values % 1 != 0, "not whole; correct it")
    people = ("_".join(person.split()) for person in grid.columns["person"].to_pylist())
    images = [f"{who}/{who}_{int(n):04d}.jpg" for who, n in zip(people, numbers, strict=True)]
    return images, attributes, np.array(scores).T


def _text_header(records: Iterator[Record], path: Path) -> list[str]:
    """The published header starts with a `#` field, which the rows under it do not have."""
    for _, cells in records:
        names = _without_margins([cells[0].strip().removeprefix("#"), *cells[1:]])
        if [name.lower() for name in names[:2]] == ["person", "imagenum"]:
            return names[2:]
    raise InputError(f"{path} has no header that starts with person and imagenum; {_REMEDY}")


def _without_margins(cells: list[str]) -> list[str]:
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return [cell.strip() for cell in cells[filled[0] : filled[-1] + 1]] if filled else []


def find_folder(folder: Path) -> Path | None:
    """Return the folder of people's folders, in the first known layout that has images."""
    candidates = (folder / layout for layout in _LAYOUTS)
    return next((path for path in candidates if any(image_names(path))), None)


def image_names(root: Path) -> Iterator[str]:
    """Yield the name of every image.

    Each as PERSON/PERSON_0001.jpg. Hidden files are what macOS leaves in archives.
    """
    return (f"{path.parent.name}/{path.name}" for path in root.glob("*/[!.]*.jpg"))


def read_images(root: Path, names: Sequence[str]) -> NDArray[np.uint8]:
    """Return the named images, cropped and halved.

    From the cache if the files' contents are those that it was made from.
    """
    slot = f"lfw-{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]}"
    key = _key(hashlib.sha256((root / name).read_bytes()).digest() for name in names)
    if kept := cache.recall("", key, type(None), slot):
        return kept[1]["images"]
    images, key = _decode_all(root, names)
    cache.keep("", key, None, {"images": images}, slot)
    return images


def _decode_all(root: Path, names: Sequence[str]) -> tuple[NDArray[np.uint8], str]:
    """Return the images and the key of the bytes that they came from, or name every bad file."""
    images = np.empty((len(names), *SHAPE), dtype=np.uint8)
    digests, faults = [], []
    for row, name in enumerate(names):
        try:
            content = (root / name).read_bytes()
            digests.append(hashlib.sha256(content).digest())
            images[row] = _decode(content)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            reason = "it is no JPEG" if isinstance(error, PIL.UnidentifiedImageError) else error
            faults.append(f"cannot use {root / name} ({reason}); restore it from LFW's archive")
    if faults:
        raise InputError(faults)
    return images, _key(digests)


def _decode(content: bytes) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        if image.size != _ORIGINAL_SIZE:
            raise ValueError(f"it is {image.width} × {image.height} pixels, not 250 × 250")
        face = image.crop(_CROP).convert("RGB")
    halved = face.resize((SHAPE[2], SHAPE[1]), Image.Resampling.BICUBIC)
    return np.asarray(halved).transpose(2, 0, 1)


def _key(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(_RECIPE + b"".join(digests)).hexdigest()
