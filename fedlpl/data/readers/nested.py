"""Makes columns, or the model's input, of cells that hold lists, records or image files."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.common.validation import choices
from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import refusals
from fedlpl.data.readers.content import Content
from fedlpl.data.readers.grid import MAX_COLUMNS, Grid, check_size, column_names
from fedlpl.errors import InputError

_Shape = tuple[int, ...]


def flatten(grid: Grid, content: Content) -> None:
    """Make NAME.FIELD of a record, NAME_1 and so on of a list, and `pixels` of an array or image.

    Lists of several lengths stay as they are, and are dropped later with a notice.
    """
    columns = dict(each for name, cells in grid.columns.items() for each in _fields(name, cells))
    arrays = {name: regular for name, cells in columns.items() if (regular := _regular(cells))}
    files = {name: kind for name, cells in columns.items() if (kind := _kind_of_files(cells))}
    shapes = {name: shape for name, (_, shape) in arrays.items()}
    chosen = chosen_input(content, shapes, files)
    if chosen in files:
        grid.pixels = _image_files(columns.pop(chosen), chosen, files[chosen], grid)
    elif chosen is not None:
        _check_filled(columns.pop(chosen), chosen, grid)
        values, shape = arrays[chosen]
        shape = shape if len(shape) > 1 else (1, *shape)
        grid.pixels = values.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    if others := [name for name in files if columns.pop(name, None) is not None]:
        grid.notices.append(f"the files in {listed(others, 4)} are left out")
    widths = {name: shapes[name][0] for name in columns if len(shapes.get(name, ())) == 1}
    check_size(content, len(grid.lines), sum(widths.get(name, 1) for name in columns))
    names, flat = [], []
    for name, cells in columns.items():
        parts = _entries(cells, arrays[name][0], widths[name]) if name in widths else [cells]
        names += [f"{name}_{n}" for n in range(1, len(parts) + 1)] if len(parts) > 1 else [name]
        flat += parts
    grid.columns = dict(zip(column_names(names), flat, strict=True))
    if not grid.columns:
        raise InputError(f"{content} holds no labels; add a column with one for each record")


def chosen_input(
    content: Content, shapes: Mapping[str, _Shape], files: Collection[str] = ()
) -> str | None:
    """Return the name of what the model takes whole, if there is one.

    `shapes` has each array's shape for one record, and `files` are the columns of files.
    """
    if (asked := content.options.input) is None:
        inputs = [*files, *(name for name, shape in shapes.items() if len(shape) > 1)]
        long = [name for name, shape in shapes.items() if math.prod(shape) > MAX_COLUMNS]
        if long and not inputs:
            raise InputError(
                f"{content}: {long[0]} would make more than the limit of {MAX_COLUMNS:,} columns; "
                f"keep fewer, or take it as a signal with --read input={long[0]}"
            )
        if len(inputs) > 1:
            raise InputError(
                f"{content}: {listed(inputs, 4)} could each be the model's input; choose one with "
                "--read input=NAME"
            )
        return inputs[0] if inputs else None
    names = [*files, *(name for name, shape in shapes.items() if shape)]
    inputs = [name for name in names if folded(name) == folded(asked)]
    if not inputs and asked != "none":
        remedy = choices(asked, names) if names else "leave it out"
        raise InputError(f"--read input: {content} has no array {asked!r}; {remedy}")
    return inputs[0] if inputs else None


def _fields(name: str, cells: Any) -> Iterator[tuple[str, Any]]:
    """Yield the column, or each field of its records. Hugging Face keeps a file as a record."""
    if isinstance(cells.type, pa.FixedShapeTensorType) and not cells.null_count:
        tensors = cells.combine_chunks().to_numpy_ndarray()
        lists = pa.array(tensors.ravel())
        for length in reversed(tensors.shape[1:]):
            lists = pa.FixedSizeListArray.from_arrays(lists, length)
        cells = pa.chunked_array([lists])
    elif isinstance(cells.type, pa.BaseExtensionType) and _is_list(cells.type.storage_type):
        cells = pa.chunked_array([each.storage for each in cells.chunks], cells.type.storage_type)
    if not pa.types.is_struct(cells.type) or not cells.type.num_fields:
        yield name, cells
        return
    fields = dict(zip((each.name for each in cells.type), cells.flatten(), strict=True))
    if set(fields) == {"bytes", "path"}:
        yield name, fields["bytes" if fields["bytes"].null_count < len(cells) else "path"]
        return
    for field, inner in fields.items():
        yield from _fields(f"{name}.{field}", inner)


def holds_numbers(cells: Any) -> bool:
    """Say whether an Arrow column holds integers or floats."""
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(kind)
    )


def _regular(cells: Any) -> tuple[Any, _Shape] | None:
    """Return the values of lists that all have one shape, and that shape; else None."""
    shape: _Shape = ()
    while _is_list(cells.type):
        lengths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
        if len(lengths) != 1 or not lengths[0] or (shape and cells.null_count):
            return None
        cells, shape = pc.list_flatten(cells), (*shape, lengths[0])
    is_numbers = cells.type == pa.bool_() or holds_numbers(cells)
    if not shape or pa.types.is_nested(cells.type) or (len(shape) > 1 and not is_numbers):
        return None
    return cells, shape


def _entries(lists: Any, values: Any, width: int) -> list[Any]:
    """Return a column for each place in the lists. A missing list gives missing cells."""
    missing = lists.is_null().to_numpy()
    starts = (np.cumsum(~missing) - 1) * width
    values = values.combine_chunks()
    places = (pa.array(starts + place, mask=missing) for place in range(width))
    return [pa.chunked_array([values.take(each)]) for each in places]


def _kind_of_files(cells: Any) -> str | None:
    """Say what files a column of bytes holds, if it holds any that are known."""
    if not (pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type)):
        return None
    first = next((cell.as_py() for cell in cells if cell.is_valid), b"")
    refusal = refusals.of_bytes(first)
    return refusal.name if refusal else None


def _image_files(cells: Any, name: str, kind: str, grid: Grid) -> NDArray[np.object_]:
    if kind != refusals.IMAGE.name:
        raise InputError(
            f"{grid.source}: each cell of {name} is {kind}, which is not read; store each as a "
            "list of numbers, all of one length, or read only the rest with --read input=none"
        )
    _check_filled(cells, name, grid)
    return np.array(cells.to_pylist(), dtype=object)


def _check_filled(cells: Any, name: str, grid: Grid) -> None:
    if cells.null_count:
        place = grid.place(int(cells.is_null().to_numpy().argmax()))
        raise InputError(f"{place}: {name} is missing; remove the rows that lack it")
