"""Reads what is passed in Python: a DataFrame, arrays or a data set, whole or for each client."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedlpl.common.words import listed
from fedlpl.config.fields import is_a
from fedlpl.data.readers.base import Grid, Options, check_size, numbered
from fedlpl.data.readers.folders import Opened, joined_rows
from fedlpl.data.readers.typed import read_frame
from fedlpl.errors import InputError

_SHAPES = "(inputs, labels), or (inputs, labels, attributes)"


def read(value: Any, options: Options, classes: bool) -> Opened:
    """Read data that was passed in Python.

    With `classes`, labels that are whole numbers name them.
    """
    try:
        return _read(value, options, classes)
    except InputError:
        raise
    except (ValueError, TypeError) as error:  # from NumPy, for rows of several lengths or the like
        raise InputError(
            f"--data is no regular array ({error}); pass {_SHAPES}, with records of one shape"
        ) from error


def _read(value: Any, options: Options, classes: bool) -> Opened:
    if (parts := _by_client(value)) is None:
        return _one(value, f"the {type(value).__name__}", options, classes)
    if not parts:
        raise InputError("--data holds no client's data set; give one for each")
    by_client = [
        _one(data, f"the data of {name}", options, classes) for name, data in parts.items()
    ]
    codes = np.repeat(range(len(by_client)), [len(part.grid.lines) for part in by_client])
    clients = pd.Series(pd.Categorical.from_codes(codes, pd.Index(list(parts))))
    for part in by_client:
        if (part.inputs, part.task) != (by_client[0].inputs, by_client[0].task):
            raise InputError(
                f"{part.grid.source} has other inputs or labels than {by_client[0].grid.source}; "
                "give every client the same"
            )
    grid = joined_rows([part.grid for part in by_client], "the clients' data")
    attributes = dict.fromkeys(name for part in by_client for name in part.attributes)
    return replace(by_client[0], grid=grid, attributes=tuple(attributes), owners=clients)


def _by_client(value: Any) -> dict[str, Any] | None:
    if is_a(value, "Partitioner"):
        if not value.is_dataset_assigned():
            raise InputError("--data: the partitioner has no data set; pass it as `partition`")
        value = [value.load_partition(client) for client in range(value.num_partitions)]
    if is_a(value, "DatasetDict"):
        raise InputError("--data holds splits, and a study makes its own; pass one of them")
    if isinstance(value, Mapping):
        whole = value and all(map(_is_a_data_set, value.values()))
        return {str(name): data for name, data in value.items()} if whole else None
    if isinstance(value, list | tuple) and all(map(_is_a_data_set, value)):
        first, second = [*value, None, None][:2]
        if (
            isinstance(first, pd.DataFrame)
            and isinstance(second, pd.DataFrame | Mapping)
            and not set(first) & set(second)
        ):
            return None  # inputs and labels
        return {f"client {client}": data for client, data in enumerate(value)}
    return None


def _is_a_data_set(value: object) -> bool:
    if isinstance(value, tuple | list):
        return len(value) in (2, 3) and len(np.shape(value[0])) > 1 and bool(np.shape(value[1]))
    if isinstance(value, Mapping):  # of columns, and not one record
        return all(np.shape(column) for column in value.values())
    return is_a(value, "DataFrame", "Dataset", "DataLoader")


def _one(value: Any, source: str, options: Options, classes: bool) -> Opened:
    if is_a(value, "DataLoader"):
        raise InputError(f"{source} is a DataLoader; pass its `dataset`")
    if isinstance(value, pd.DataFrame):
        return Opened(read_frame(value, source, options))
    if is_a(value, "Dataset") or (isinstance(value, list) and len(value) > 3):
        value = _collated(value, source, options.examples)
    if isinstance(value, Mapping):
        return Opened(_grid([value], source, options)[0])
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise InputError(f"{source} has no labels beside its inputs; pass {_SHAPES}")
    roles = [
        part
        if isinstance(part, Mapping | pd.DataFrame)
        else {getattr(part, "name", None) or name: part}
        for name, part in zip(("x", "label", "attribute"), value, strict=False)
    ]
    fed = [name for name in roles[0] if name in roles[-1] and len(roles) == 3]
    roles[-1] = {name: cells for name, cells in roles[-1].items() if name not in fed}
    roles[0] = {name: _as_numbers(cells) for name, cells in roles[0].items()}
    grid, (inputs, task, *attributes) = _grid(roles, source, options)
    for name in (*inputs, *task):
        if (kind := grid.columns[name].slice(0, 1).to_numpy().dtype.kind) in "iuf":
            whole = kind != "f" or not (grid.columns[name].to_numpy() % 1).any()
            grid.declared.setdefault(name, "number")
            if classes and whole and name in task:
                grid.declared[name] = "category"
    secrets = (*map(str, fed), *attributes[0]) if attributes else ()
    return Opened(grid, inputs=inputs, task=task, attributes=secrets)


def _as_numbers(inputs: Any) -> Any:
    """An array of yes and no goes to the model as ones and zeros, and not as two columns each."""
    if isinstance(inputs, pd.Series):
        return inputs
    return array.astype(np.int8) if (array := _array(inputs)).dtype == bool else array


def _collated(records: Any, source: str, examples: bool) -> Any:
    """Return a data set's items as one: a tuple or a dict of arrays."""
    try:
        indexed = isinstance(records, Sized) and not is_a(records, "IterableDataset")
        items = [records[row] for row in range(len(records))] if indexed else list(records)
        return _stacked(items) if items else {}
    except Exception as error:
        said = error if examples else "--examples shows its message"  # which may quote a record
        raise InputError(
            f"reading {source} raised {type(error).__name__} ({said}); each item should be "
            f"{_SHAPES}, or a dict, and all of one shape"
        ) from error


def _stacked(items: list[Any], inside: bool = False) -> Any:
    if isinstance(items[0], Mapping):
        return {name: _stacked([item[name] for item in items], True) for name in items[0]}
    if isinstance(items[0], tuple | list) and not inside:
        return tuple(_stacked(list(part), True) for part in zip(*items, strict=True))
    return np.array(
        [_array(item) for item in items]
        if np.ndim(_array(items[0]))
        else [item.item() if hasattr(item, "item") else item for item in items]
    )


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_short = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_short else tensor).numpy()
    return value.toarray() if sparse.issparse(value) else np.asarray(value)


def _grid(roles: list[Any], source: str, options: Options) -> tuple[Grid, list[tuple[str, ...]]]:
    """Return one grid of these named arrays, and the names of each role's columns."""
    columns, pictures, counts, ends = list[pd.Series](), [], {}, []
    for role in roles:
        for name, values in role.items():
            cells = (
                values.reset_index(drop=True) if isinstance(values, pd.Series) else _array(values)
            )
            counts[str(name)] = len(cells) if cells.ndim else 1
            if cells.ndim > 2:
                pictures.append(np.asarray(cells))
                continue
            check_size(source, counts[str(name)], cells.shape[1] if cells.ndim == 2 else 1)
            parts = cells.T if cells.ndim == 2 else [cells]
            columns += [
                pd.Series(part, name=title).infer_objects()
                for part, title in zip(parts, numbered(name, len(parts)), strict=True)
            ]
        ends.append(len(columns))
    if len(set(counts.values())) > 1:
        sizes = listed([f"{count:,} in {name}" for name, count in counts.items()], 6)
        raise InputError(f"{source} has {sizes}; each array needs one entry for each record")
    if len(pictures) > 1 or not columns or not len(columns[0]):
        raise InputError(f"{source} needs records with labels, and at most one array of images")
    grid = read_frame(pd.concat(columns, axis=1), source, options)
    grid.pixels, names = pictures[0] if pictures else None, tuple(grid.columns)
    return grid, [names[start:end] for start, end in zip([0, *ends], ends, strict=False)]
