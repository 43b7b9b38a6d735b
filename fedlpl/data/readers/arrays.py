"""Reads arrays of records with their labels: NumPy archives, IDX files and CIFAR's batches."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedlpl.common.words import listed
from fedlpl.data.readers.base import (
    SPLITS,
    Content,
    Grid,
    Options,
    check_size,
    column_names,
    content_of,
    damaged,
    numbered,
)
from fedlpl.data.readers.typed import chosen_input
from fedlpl.errors import InputError

Array = NDArray[Any]

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NAMES_CLASSES = re.compile(r"label|class|target|^y$|^arr_\d+$", re.I)
_CIFAR_IMAGE = (3, 32, 32)
# The bytes in front of each image of CIFAR-10 and of CIFAR-100, and how many classes each has.
_CIFAR_LABELS = ({"label": 10}, {"coarse_label": 20, "label": 100})


def read_npz(content: Content) -> Grid:
    """Read a NumPy archive, and join splits such as train_images and test_images under one name."""
    splits: dict[str, dict[str, Array]] = defaultdict(dict)
    unused = []
    for member in content.members():
        key = member.removesuffix(".npy")
        words = re.split(r"[\W_]+", key)
        split = next((word for word in words if word.lower() in SPLITS), "")
        name = "_".join(word for word in words if word != split) if split else key
        if (loaded := _npy(content, member)) is None or name in splits[split.lower()]:
            unused.append(key)
        else:
            splits[split.lower()][name] = loaded
    order = [split for split in SPLITS if split in splits] or [""]
    shared = [name for name in splits[order[0]] if all(name in splits[split] for split in order)]
    if not shared:
        raise InputError(
            f"{content} has no array of numbers or text that all its splits share, and Python "
            "objects are never unpickled; save it with numpy.savez(FILE, images=..., labels=...)"
        )
    largest = max(shared, key=lambda name: splits[order[0]][name].size)
    counts = [len(splits[split][largest]) for split in order]
    arrays = {}
    for name in shared:
        parts = [_upright(splits[split][name], n) for split, n in zip(order, counts, strict=True)]
        if [len(part) for part in parts] == counts:
            if len({(part.shape[1:], part.dtype.kind in "SU") for part in parts}) > 1:
                raise InputError(
                    f"{content}: the splits of {name} differ in shape; save them alike"
                )
            arrays[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
    unused += [
        f"{split}_{name}".strip("_") + f" ({len(values):,} long)"
        for split in splits
        for name, values in splits[split].items()
        if split not in order or name not in arrays
    ]
    if len(order) > 1:
        arrays.setdefault("split", np.repeat(order, counts))
    grid = _grid(content, arrays, unused)
    if len(order) > 1:
        grid.notices.append(f"{', '.join(order)} are joined, and the study makes its own split")
    return grid


def _upright(values: Array, records: int) -> Array:
    """Make a column of one row with a value for each record, as MATLAB keeps labels."""
    return values[0] if values.shape == (1, records) else values


def is_idx(content: Content) -> bool:
    """Say whether it starts as an IDX file does, such as MNIST's."""
    mark = content.read(4)
    return len(mark) == 4 and mark[:2] == b"\0\0" and mark[2] in _IDX_TYPES and 0 < mark[3] < 5


def read_idx(content: Content) -> Grid:
    """Read an IDX file of images, and the file of their labels."""
    images = _idx(content)
    if images.ndim < 3:
        raise InputError(f"{content} holds labels but no images; pass the images' file instead")
    source = content_of(_labels_file(content.path, content.options), content.options)
    if not is_idx(source) or (labels := _idx(source)).ndim > 2:
        raise InputError(f"{source} is no IDX file of labels; name one with --read labels=FILE")
    if len(labels) != len(images):
        raise InputError(
            f"{content} holds {len(images):,} images, but {source} holds {len(labels):,} labels; "
            "name the right ones with --read labels=FILE"
        )
    return _grid(content, {"images": images, "label": labels}, [])


def is_cifar(content: Content) -> bool:
    """Say whether its length and its labels fit a binary batch of CIFAR-10 or CIFAR-100."""
    return _cifar(content) is not None


def read_cifar(content: Content) -> Grid:
    """Read a binary batch of CIFAR's images and labels."""
    return _grid(content, _cifar(content) or {}, [])


def _cifar(content: Content) -> dict[str, Array] | None:
    """Return a batch's images and labels. Only its length and its labels' range tell one."""
    for labels in _CIFAR_LABELS:
        length = len(labels) + math.prod(_CIFAR_IMAGE)
        if content.size % length == 0:
            records = np.frombuffer(content.read(), np.uint8).reshape(-1, length)
            if (records[:, : len(labels)] < list(labels.values())).all():
                images = records[:, len(labels) :].reshape(-1, *_CIFAR_IMAGE)
                return {"images": images, **dict(zip(labels, records.T, strict=False))}
    return None


def _npy(content: Content, member: str) -> Array | None:
    """Return the array, or None if it is a single value or holds neither numbers nor text."""
    with (
        damaged(content, "NumPy archive"),
        content.open() as file,
        zipfile.ZipFile(file).open(member) as stream,
    ):
        is_old = npy.read_magic(stream) == (1, 0)
        shape, _, kind = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(
            stream
        )
        if kind.kind not in "biufSUM" or not shape or not kind.itemsize:
            return None
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _idx(content: Content) -> Array:
    raw = content.read()
    kind, start = np.dtype(_IDX_TYPES[raw[2]]), 4 + 4 * raw[3]
    with damaged(content, "IDX file"):
        shape = np.frombuffer(raw, ">u4", raw[3], offset=4).tolist()
        if len(raw) - start != (size := math.prod(shape) * kind.itemsize):
            raise InputError(
                f"{content} is damaged: its IDX header promises {size:,} bytes, and "
                f"{len(raw) - start:,} follow; fetch it again"
            )
        return np.frombuffer(raw, kind, offset=start).reshape(shape)


def _labels_file(images: Path, options: Options) -> Path:
    if options.labels is not None:
        named = Path(options.labels).expanduser()
        return beside if (beside := images.parent / named).is_file() else named
    name = re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for path in (images.with_name(name), images.with_name(f"{name}.gz")):
        if "labels" in name and path.is_file():
            return path
    raise InputError(
        f"{images} holds images, and their labels' file is missing; put it beside them"
        + (f" as {name}" if "labels" in name else "")
        + ", or pass --read labels=FILE"
    )


def _grid(content: Content, arrays: Mapping[str, Array], unused: list[str]) -> Grid:
    """Make the model's input of the array with three axes or more, and columns of the others."""
    rows = len(next(iter(arrays.values())))
    grid = Grid(str(content), content.options, {}, range(1, rows + 1))
    chosen = chosen_input(grid, {name: array.shape[1:] for name, array in arrays.items()})
    flat = {name: array for name, array in arrays.items() if array.ndim <= 2 and name != chosen}
    unused = [*unused, *(name for name in arrays if name not in flat and name != chosen)]
    check_size(content, rows, sum(math.prod(array.shape[1:]) for array in flat.values()))
    names, columns, kinds = [], [], []
    for name, values in flat.items():
        name = "label" if name in ("labels", "") else name
        parts = values.T if values.ndim == 2 else [values]
        names += numbered(name, len(parts))
        for part in parts:
            with damaged(content, "NumPy archive"):
                columns.append(pa.chunked_array([part.astype(part.dtype.newbyteorder("="))]))
            kinds.append(_kind(name, part, has_input=chosen is not None))
    grid.columns = dict(zip(column_names(names), columns, strict=True))
    grid.declared = {name: kind for name, kind in zip(grid.columns, kinds, strict=True) if kind}
    left_out = (
        f"arrays without one number or text for each record are left out: {listed(unused, 5)}"
    )
    if not grid.columns:
        raise InputError(
            f"{content} holds no labels; save one, as a number or text, for each of the {rows:,} "
            "images or signals along the first axis" + (f" ({left_out})" if unused else "")
        )
    if unused:
        grid.notices.append(left_out)
    if chosen is not None:
        grid.pixels = arrays[chosen] if arrays[chosen].ndim > 2 else arrays[chosen][:, None]
    return grid


def _kind(name: str, cells: Array, has_input: bool) -> str | None:
    """Whole labels of images or signals are classes. A table's follow the rule for any task."""
    if cells.dtype.kind not in "iuf":
        return None
    is_class = has_input and _NAMES_CLASSES.search(name) and (cells == cells.round()).all()
    return "category" if is_class else "number"
