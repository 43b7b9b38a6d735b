"""Reads the formats whose columns declare their types: Parquet, Arrow, Stata, SAS, DataFrames.

Their cells may hold lists, records or image files, which become columns or the model's input.
"""

import json
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.common.files import decode
from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import refusals
from fedlpl.data.readers.base import (
    MAX_COLUMNS,
    Content,
    Grid,
    Options,
    check_size,
    column_names,
    damaged,
    numbered,
    spelled_as_in,
)
from fedlpl.errors import InputError

_XPORT_MEMBER = b"HEADER RECORD*******MEMBER"
_XPORT_ZERO = 16.0**-65  # what pandas makes of 0

_Shape = tuple[int, ...]


def read_parquet(content: Content) -> Grid:
    """Read a Parquet file, with the types that it declares."""
    with damaged(content, "Parquet file"):
        return _from_arrow(parquet_table(content), content)


def parquet_table(content: Content) -> Any:
    """Return the Arrow table that a Parquet file holds."""
    from pyarrow import parquet

    with content.open() as stream:
        file = parquet.ParquetFile(stream)
        check_size(content, file.metadata.num_rows, len(file.schema_arrow))
        return file.read(use_threads=False)


def read_arrow(content: Content) -> Grid:
    """Read a Feather file, or an Arrow stream as Hugging Face's save_to_disk writes it."""
    from pyarrow import feather

    with damaged(content, "Feather or Arrow file"), content.open() as stream:
        if content.read(1) == b"\xff":
            return _from_arrow(pa.ipc.open_stream(stream).read_all(), content)
        return _from_arrow(feather.read_table(stream, use_threads=False), content)


def _from_arrow(table: Any, content: Content) -> Grid:
    grid = declared_grid(table, content)
    if content.options.types == "declared":
        _name_classes(grid, table.schema)
    flatten(grid)
    return grid


def declared_grid(table: Any, content: Content) -> Grid:
    """Return an Arrow table's cells as they are, with the kinds that it declares."""
    check_size(content, *table.shape)
    table.validate(full=True)
    # Parquet has no type for categories of numbers, nor for periods; pandas notes them here.
    notes = {}
    for note in (table.schema.pandas_metadata or {}).get("columns", ()):
        is_category = note["pandas_type"] == "categorical"
        notes[note.get("field_name")] = "category" if is_category else str(note["numpy_type"])
    columns = dict(zip(column_names(table.column_names), table.columns, strict=True))
    grid = Grid(str(content), content.options, columns, range(1, len(table) + 1))
    _declare(grid, [notes.get(name, "") for name in table.column_names])
    grid.columns.pop("__index_level_0__", None)  # the row numbers of pandas
    return grid


def _name_classes(grid: Grid, schema: Any) -> None:
    """Put the names of Hugging Face's ClassLabel in place of its numbers. -1 means no label."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    for name, stored in zip(column_names(schema.names), schema, strict=True):
        feature = features.get(stored.name)
        if isinstance(feature, dict) and "names" in feature and pa.types.is_integer(stored.type):
            names = feature["names"]
            if len(set(names)) < len(names):  # ImageNet has two kinds of crane
                names = [f"{label} ({number})" for number, label in enumerate(names)]
            numbers = grid.columns[name].fill_null(-1).to_numpy()
            named = pa.array(names, pa.string()).take(pa.array(numbers, mask=numbers < 0))
            grid.columns[name], grid.declared[name] = pa.chunked_array([named]), "category"


def read_stata(content: Content) -> Grid:
    """Read a Stata file, with its value labels unless `types=guessed`."""
    labeled = content.options.types == "declared"
    remedy = "if two values share a label, pass --read types=guessed, and else export it again"
    with damaged(content, "Stata file", remedy), content.open() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about text that is Latin-1
        frame = pd.read_stata(file, convert_categoricals=labeled)
    for name, cells in frame.select_dtypes("category").items():
        # Labels on only some values, as on 99 among ages, do not make the column a category.
        if not all(isinstance(label, str) for label in cells.cat.categories):
            frame[name] = cells.astype("string")
    return _from_frame(frame, content)


def read_sas(content: Content) -> Grid:
    """Read a sas7bdat file."""
    with damaged(content, "SAS data set", "export it as CSV"), content.open() as file:
        frame = pd.read_sas(file, format="sas7bdat", encoding=None)
    # pandas loses columns of some files that SAS itself did not write, and their names with them.
    if not all(str(name).strip("\0 ") for name in frame):
        raise InputError(
            f"{content} is a SAS data set whose columns cannot all be found; export it as CSV, or "
            "install pyreadstat and run pyreadstat.read_sas7bdat(FILE)[0].to_parquet(NEW)"
        )
    return _from_frame(frame, content)


def read_xport(content: Content) -> Grid:
    """Read a SAS transport file of one data set."""
    raw = content.read()
    if raw.count(_XPORT_MEMBER) > 1:
        raise InputError(f"{content} is a SAS transport file of several data sets; export one")
    with damaged(content, "SAS transport file"), content.open() as file:
        if len(raw) % 80:
            raise ValueError("it ends within a card of 80 bytes")
        reader: Any = pd.read_sas(file, format="xport", encoding=None, iterator=True)
        # pandas takes blank cells in the last rows for padding, and would lose those rows.
        filled = len(raw.rstrip(b" ")) - reader.record_start
        reader.nobs = math.ceil(filled / reader.record_length)
        frame = reader.read().replace(_XPORT_ZERO, 0.0)
    return _from_frame(frame, content)


def _from_frame(frame: pd.DataFrame, content: Content) -> Grid:
    """Make a grid of a file that pandas read. Its texts may still be bytes."""
    for name, cells in frame.items():
        if pd.api.types.infer_dtype(cells) == "bytes":
            texts = {
                raw: decode(raw, content.options.encoding)[0] for raw in cells.dropna().unique()
            }
            frame[name] = cells.map(texts)
    grid = read_frame(frame, str(content), content.options)
    grid.lines = range(1, len(frame) + 1)
    return grid


def read_frame(frame: pd.DataFrame, source: str, options: Options) -> Grid:
    """Return a DataFrame's cells. A named index becomes columns."""
    check_size(source, *frame.shape)
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = column_names([str(name) for name in frame.columns])
    columns = [pa.chunked_array([_arrow(cells)]) for _, cells in frame.items()]
    grid = Grid(source, options, dict(zip(names, columns, strict=True)), range(len(frame)))
    _declare(grid, [str(dtype) for dtype in frame.dtypes])
    return grid


def _arrow(cells: pd.Series) -> Any:
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = pd.Series(cells.to_numpy())
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype("string")
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        return pa.array(cells.astype("string"))


def _declare(grid: Grid, pandas_types: Sequence[str]) -> None:
    """Note each column's kind, and make dates of periods and hours of durations."""
    if grid.options.types == "guessed":
        return
    for (name, cells), pandas_type in zip(grid.columns.items(), pandas_types, strict=True):
        stored = cells.type
        if pandas_type == "category" or pa.types.is_dictionary(stored):
            grid.declared[name] = "category"
        elif pandas_type.startswith("period["):
            grid.columns[name], grid.declared[name] = _starts(cells, pandas_type), "date"
        elif pa.types.is_duration(stored):
            hours = cells.to_numpy() / np.timedelta64(1, "h")
            grid.columns[name] = pa.chunked_array([pa.array(hours, from_pandas=True)])
            grid.declared[name] = "duration"
        elif pa.types.is_floating(stored):
            grid.declared[name] = "number"


def _starts(periods: Any, pandas_type: str) -> Any:
    ordinals = periods.cast(pa.int64()).fill_null(np.iinfo(np.int64).min).to_numpy()  # NaT's
    index = pd.PeriodIndex.from_ordinals(ordinals, freq=pandas_type[len("period[") : -1])
    return pa.chunked_array([pa.array(index.to_timestamp())])


def flatten(grid: Grid) -> None:
    """Make NAME.FIELD of a record, NAME_1 and so on of a list, and `pixels` of an array or image.

    Lists of several lengths stay as they are, and are dropped later with a notice.
    """
    columns = dict(field for column in grid.columns.items() for field in _fields(*column))
    arrays = {name: regular for name, cells in columns.items() if (regular := _regular(cells))}
    files = {name: kind for name, cells in columns.items() if (kind := _kind_of_files(cells))}
    shapes = {name: shape for name, (_, shape) in arrays.items()}
    chosen = chosen_input(grid, shapes, files)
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
    check_size(grid.source, len(grid.lines), sum(widths.get(name, 1) for name in columns))
    names, flat = [], []
    for name, cells in columns.items():
        parts = _entries(cells, arrays[name][0], widths[name]) if name in widths else [cells]
        names += numbered(name, len(parts))
        flat += parts
    grid.columns = dict(zip(column_names(names), flat, strict=True))
    if not grid.columns:
        raise InputError(f"{grid.source} holds no labels; add a column with one for each record")


def chosen_input(
    grid: Grid, shapes: Mapping[str, _Shape], files: Collection[str] = ()
) -> str | None:
    """Return the name of what the model takes whole, if there is one.

    `shapes` has each array's shape for one record, and `files` are the columns of files.
    """
    if (asked := grid.options.input) is not None:
        names = [*files, *(name for name, shape in shapes.items() if shape)]
        if asked == "none" and asked not in map(folded, names):
            return None
        return spelled_as_in(asked, names, f"--read input: {grid.source} has no array")
    inputs = [*files, *(name for name, shape in shapes.items() if len(shape) > 1)]
    long = [name for name, shape in shapes.items() if math.prod(shape) > MAX_COLUMNS]
    if long and not inputs:
        raise InputError(
            f"{grid.source}: {long[0]} would make more than the limit of {MAX_COLUMNS:,} columns; "
            f"keep fewer, or take it as a signal with --read input={long[0]}"
        )
    if len(inputs) > 1:
        raise InputError(
            f"{grid.source}: {listed(inputs, 4)} could each be the model's input; choose one with "
            "--read input=NAME"
        )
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
        cells = pa.chunked_array([part.storage for part in cells.chunks], cells.type.storage_type)
    if not pa.types.is_struct(cells.type) or not cells.type.num_fields:
        yield name, cells
        return
    fields = dict(zip((field.name for field in cells.type), cells.flatten(), strict=True))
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
    return [pa.chunked_array([values.take(rows)]) for rows in places]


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
