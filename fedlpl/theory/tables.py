"""Turns what users hand over, as arrays or a JSON file, into checked probability tables."""

import json
import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Table = NDArray[np.float64]

# Wide enough for float32 arithmetic; tables that pass are rescaled to sum to 1.
SUM_TOLERANCE = 1e-6

MAX_LABELS = 10_000
MAX_TABLE_CELLS = 25_000_000
MAX_PRODUCTS = 10_000_000_000

_LAYOUTS = {
    "joint": "joint[x][y] = P(x, y)",
    "channel": "channel[x][z] = P(z | x), or channel[x][y][z] = P(z | x, y)",
    "attribute": "one value for each input, attribute[x][s] = P(s | x), "
    "or attribute[x][y][s] = P(s | x, y)",
}

_REQUIRED = ("joint", "channel")
_OPTIONAL = ("attribute", "description")
_SHAPE = '{"joint": [[P(x, y), ...], ...], "channel": [[P(z | x), ...], ...]}'


def as_joint(joint: ArrayLike) -> Table:
    """Return P(x, y), checked and rescaled to sum to 1."""
    table = _probabilities("joint", joint, dimensions=(2,))
    if table.shape[1] > MAX_LABELS:
        raise ValueError(
            f"joint has {table.shape[1]:,} labels and the limit is {MAX_LABELS:,}; merge labels"
        )
    total = float(table.sum())
    if abs(total - 1) > SUM_TOLERANCE:
        raise ValueError(
            f"joint sums to {total:.10g}, not 1; it holds P(x, y), so divide every entry by "
            "the total (and if its rows are P(y | x), first multiply each by P(x))"
        )
    return table / total


def as_problem(joint: ArrayLike, channel: ArrayLike) -> tuple[Table, Table]:
    """Return the joint and the channel, each checked, and checked against the other."""
    joint = as_joint(joint)
    channel = _conditional("channel", channel, joint)
    (inputs, labels), outputs = joint.shape, channel.shape[-1]
    if labels * outputs > MAX_TABLE_CELLS or inputs * labels * outputs > MAX_PRODUCTS:
        raise ValueError(
            f"{inputs:,} inputs, {labels:,} labels and {outputs:,} outputs are too many: the "
            f"limits are {MAX_TABLE_CELLS:,} for labels × outputs and {MAX_PRODUCTS:,} for all "
            "three multiplied; merge labels or outputs"
        )
    return joint, channel


def as_attribute(attribute: ArrayLike, joint: Table) -> Table:
    """Return P(s | x) or P(s | x, y), from such a table or from each input's value."""
    values = _plain(attribute)
    if _is_row(values) and len(values) > 0 and not _is_row(values[0]):
        return _one_hot(list(values), len(joint))
    return _conditional("attribute", values, joint)


def given_label(table: Table, label: int) -> Table:
    """Return one row for each input, whether or not the table depends on the label."""
    return table if table.ndim == 2 else table[:, label]


def _conditional(name: str, values: ArrayLike, joint: Table) -> Table:
    table = _probabilities(name, values, dimensions=(2, 3))
    if len(table) != len(joint):
        raise ValueError(
            f"{name} has {len(table):,} rows but joint has {len(joint):,}; "
            "give both one row for each input"
        )
    if table.ndim == 3 and table.shape[1] != joint.shape[1]:
        raise ValueError(
            f"{name}[x] has {table.shape[1]:,} rows but joint has {joint.shape[1]:,} labels; "
            "give it one row for each label"
        )
    sums = table.sum(axis=-1)
    wrong = np.argwhere(np.abs(sums - 1) > SUM_TOLERANCE)
    if len(wrong):
        others = f" ({len(wrong):,} rows are off)" if len(wrong) > 1 else ""
        raise ValueError(
            f"{_place(name, wrong[0])} sums to {sums[tuple(wrong[0])]:.10g}, not 1{others}; "
            "each row is a distribution, so give more digits or divide the row by its sum"
        )
    normalized: Table = table / sums[..., None]
    return normalized


def _probabilities(name: str, values: Any, dimensions: tuple[int, ...]) -> Table:
    values = _plain(values)
    shape = _leading_shape(values)
    if 0 in shape:
        raise ValueError(f"{name} has an empty list; write {_LAYOUTS[name]}")
    if len(shape) not in dimensions:
        raise ValueError(f"{name} is not a table of the right depth; write {_LAYOUTS[name]}")
    _check_numbers(name, values, shape)
    try:
        table = np.asarray(values, dtype=np.float64)
    except OverflowError:
        raise ValueError(f"{name} holds a huge integer; a probability is from 0 to 1") from None
    # Entries above 1 are left to the check of sums, whose advice suits counts and percentages.
    wrong = ~((table >= 0) & (table < 1e100))
    if wrong.any():
        where = np.argwhere(wrong)[0]
        raise ValueError(
            f"{_place(name, where)} is {table[tuple(where)]:g}; "
            "a probability is a number from 0 to 1"
        )
    return table


def _check_numbers(place: str, values: Any, shape: tuple[int, ...]) -> None:
    """Check the shape and types. NumPy would take True and "0.5", and not name a ragged row."""
    values = _plain(values)
    if not _is_row(values):
        raise ValueError(f"{place} is {_shown(values)}; write a list of {shape[0]:,} entries")
    if len(values) != shape[0]:
        raise ValueError(
            f"{place} has length {len(values):,} but the first row has length {shape[0]:,}; "
            "make all rows equally long"
        )
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and values.shape == shape:
        return
    if len(shape) > 1:
        for index, row in enumerate(values):
            _check_numbers(f"{place}[{index}]", row, shape[1:])
    elif not set(map(type, values)) <= {int, float}:
        for index, value in enumerate(values):
            if isinstance(value, bool) or not isinstance(value, Real):
                raise ValueError(
                    f"{place}[{index}] is {_shown(value)}; write a plain number, such as 0.25"
                )


def _one_hot(values: list[Any], inputs: int) -> Table:
    if len(values) != inputs:
        raise ValueError(
            f"attribute has {len(values):,} values but joint has {inputs:,} rows; "
            "give one value for each input"
        )
    for index, value in enumerate(values):
        # A fraction is more likely meant as P(S = 1 | x) than as the name of a value.
        if not (isinstance(value, str | np.bool_) or (isinstance(value, Real) and value % 1 == 0)):
            raise ValueError(
                f"attribute[{index}] is {_shown(value)}; name each input's value by a word or a "
                "whole number, or give each input a row of probabilities P(s | x)"
            )
    columns = {value: column for column, value in enumerate(dict.fromkeys(values))}
    if inputs * len(columns) > MAX_TABLE_CELLS:
        raise ValueError(
            f"attribute has {len(columns):,} values over {inputs:,} inputs, and the limit is "
            f"{MAX_TABLE_CELLS:,} for their product; merge values"
        )
    table = np.zeros((inputs, len(columns)))
    table[np.arange(inputs), [columns[value] for value in values]] = 1
    return table


def _leading_shape(values: Any) -> tuple[int, ...]:
    shape: list[int] = []
    while _is_row(values) and len(shape) < 4:
        shape.append(len(values))
        values = _plain(values[0]) if len(values) else None
    return tuple(shape)


def _plain(values: Any) -> Any:
    """Data frames and tensors as arrays; anything else as it is."""
    return np.asarray(values) if hasattr(values, "__array__") else values


def _is_row(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.ndim > 0
    return isinstance(values, Sequence) and not isinstance(values, str | bytes)


def _place(name: str, indices: NDArray[np.intp]) -> str:
    return name + "".join(f"[{index}]" for index in indices)


def _shown(value: object) -> str:
    return "null" if value is None else reprlib.repr(value)


@dataclass(frozen=True, eq=False)
class Problem:
    """The checked tables of a file for `fedlpl bound`."""

    joint: Table
    channel: Table
    attribute: Table | None


def parse_problem(text: str) -> Problem:
    """Parse and check a problem's JSON.

    Raises ValueError with what is wrong, in words that follow the file's name.
    """
    document = _parse(text)
    _check_keys(document)
    joint, channel = as_problem(document["joint"], document["channel"])
    attribute = document.get("attribute")
    return Problem(joint, channel, None if attribute is None else as_attribute(attribute, joint))


def _parse(text: str) -> Any:
    text = text.replace("\0", "")  # what UTF-16 without its byte-order mark leaves between letters
    if not text.strip():
        raise ValueError(f"is empty; write {_SHAPE}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON ({error.msg}: line {error.lineno}, column {error.colno}); "
            f"write {_SHAPE}, without comments or trailing commas"
        ) from None
    except RecursionError:
        raise ValueError(f"is nested too deeply; write {_SHAPE}") from None


def _integer(digits: str) -> float:
    # Python refuses very long integers, with advice meant for programmers.
    return int(digits) if len(digits) < 300 else float(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"has the key {reprlib.repr(key)} {count} times; keep one")
    return dict(pairs)


def _check_keys(document: Any) -> None:
    if not isinstance(document, dict):
        raise ValueError(f"does not hold a JSON object; write {_SHAPE}")
    for key in document:
        if key not in _REQUIRED + _OPTIONAL:
            raise ValueError(
                f"has the unknown key {reprlib.repr(key)}; the keys are "
                f"{' and '.join(_REQUIRED)}, and optionally {' and '.join(_OPTIONAL)}"
            )
    for key in _REQUIRED:
        if key not in document:
            raise ValueError(f"has no {key!r}; write {_SHAPE}")
