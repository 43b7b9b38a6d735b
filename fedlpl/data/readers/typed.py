"""Reads the formats whose columns declare their types: Parquet, Arrow, Stata, SAS, DataFrames."""

import json
import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.common.files import decode
from fedlpl.data.readers.content import Content, damaged
from fedlpl.data.readers.grid import Grid, check_size, column_names
from fedlpl.data.readers.nested import flatten
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

_XPORT_MEMBER = b"HEADER RECORD*******MEMBER"
_XPORT_ZERO = 16.0**-65  # what pandas makes of 0


def read_parquet(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    """Read a Parquet file, with the types that it declares."""
    from pyarrow import parquet

    with damaged(content, "Parquet file"), content.open() as stream:
        file = parquet.ParquetFile(stream)
        check_size(content, file.metadata.num_rows, len(file.schema_arrow))
        return _from_arrow(file.read(use_threads=False), content)


def read_arrow(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    """Read a Feather file, or an Arrow stream as Hugging Face's save_to_disk writes it."""
    from pyarrow import feather

    with damaged(content, "Feather or Arrow file"), content.open() as stream:
        if content.read(1) == b"\xff":
            return _from_arrow(pa.ipc.open_stream(stream).read_all(), content)
        return _from_arrow(feather.read_table(stream, use_threads=False), content)


def _from_arrow(table: Any, content: Content) -> Grid:
    options = content.options
    check_size(content, *table.shape)
    table.validate(full=True)
    # Parquet has no type for categories of numbers, nor for periods; pandas notes them here.
    notes = {
        each.get("field_name"): "category"
        if each["pandas_type"] == "categorical"
        else str(each["numpy_type"])
        for each in (table.schema.pandas_metadata or {}).get("columns", ())
    }
    columns = dict(zip(column_names(table.column_names), table.columns, strict=True))
    grid = Grid(str(content), columns, range(1, len(table) + 1))
    _declare(grid, [notes.get(name, "") for name in table.column_names], options)
    if options.rules == "current" and options.types == "declared":
        _name_classes(grid, table.schema)
    grid.columns.pop("__index_level_0__", None)  # the row numbers of pandas
    if options.rules == "current":
        flatten(grid, content)
    return grid


def _name_classes(grid: Grid, schema: Any) -> None:
    """Put the names of Hugging Face's ClassLabel in place of its numbers. -1 means no label."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    for name, stored in zip(grid.columns, schema, strict=True):
        feature = features.get(stored.name)
        if not (isinstance(feature, dict) and "names" in feature):
            continue
        if pa.types.is_integer(stored.type):
            names = feature["names"]
            if len(set(names)) < len(names):  # ImageNet has two kinds of crane
                names = [f"{each} ({number})" for number, each in enumerate(names)]
            numbers = grid.columns[name].fill_null(-1).to_numpy()
            named = pa.array(names, pa.string()).take(pa.array(numbers, mask=numbers < 0))
            grid.columns[name], grid.declared[name] = pa.chunked_array([named]), "category"


def read_stata(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    """Read a Stata file, with its value labels unless `types=guessed`."""
    labeled = options.types == "declared"
    remedy = "if two values share a label, pass --read types=guessed, and else export it again"
    with damaged(content, "Stata file", remedy), content.open() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about text that is Latin-1
        frame = pd.read_stata(file, convert_categoricals=labeled)
    for name, cells in frame.select_dtypes("category").items():
        # Labels on only some values, as on 99 among ages, do not make the column a category.
        if not all(isinstance(each, str) for each in cells.cat.categories):
            frame[name] = cells.astype("string")
    return _from_frame(frame, content)


def read_sas(content: Content, options: Options, wanted: Collection[str]) -> Grid:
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


def read_xport(content: Content, options: Options, wanted: Collection[str]) -> Grid:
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
    grid = Grid(source, dict(zip(names, columns, strict=True)), range(len(frame)))
    _declare(grid, [str(each) for each in frame.dtypes], options)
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


def _declare(grid: Grid, pandas_types: Sequence[str], options: Options) -> None:
    """Note each column's kind, and make dates of periods and hours of durations."""
    if options.types == "guessed":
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
