"""Reads Parquet files and DataFrames, whose columns declare their types."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedlpl.data.readers.content import Content, damaged
from fedlpl.data.readers.grid import Grid, check_size
from fedlpl.data.readers.header import column_names
from fedlpl.data.readers.options import Options


def read_parquet(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    from pyarrow import parquet

    with damaged(content, "Parquet file"), content.open() as stream:
        file = parquet.ParquetFile(stream)
        check_size(content, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read(use_threads=False)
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
    grid.columns.pop("__index_level_0__", None)  # the row numbers of pandas
    return grid


def read_frame(frame: pd.DataFrame, source: str, options: Options) -> Grid:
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
