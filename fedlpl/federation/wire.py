"""How tensors travel in Flower's records. One flat array is much faster than one a layer.

The bytes are the ones that Flower's own `Array(ndarray)` makes, so stock strategies read them.
Flower formats and parses the same header for every array, which costs more than a small model's
gradient does; this does it once a shape. A tensor on a GPU stays there until its bytes are needed.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor

from fedlpl.federation.flower_internals import HeldArray, from_each, unchecked_array
from fedlpl.runtime.devices import CPU

ARRAYS = "arrays"
WEIGHTS = "weights"  # or their gradient
STATISTICS = "statistics"  # BatchNorm's
ROWS = "rows"  # one for each record
LABELS = "labels"
TARGETS = "targets"  # of a loss that needs more than the labels
MOMENTS = "moments"  # of the activations and secrets, which the ERASER is fitted to
ERASER = "eraser"
ERROR = "error"  # the gradient at the cut

Values = Tensor | NDArray[Any]


@dataclass(frozen=True)
class Replies:
    """Training replies as they cross between processes: each array has a row for each client.

    Ray shares an array's memory, where it would pickle messages one record at a time.
    """

    arrays: Mapping[str, Values]
    examples: int

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {name: _on_host(rows) for name, rows in self.arrays.items()}
        return Replies, (arrays, self.examples)

    def to(self, messages: Sequence[Message]) -> list[Message]:
        """Return a reply to each of a cohort's messages, which holds its row without a copy."""
        metrics = MetricRecord({"num-examples": self.examples})
        content = RecordDict({ARRAYS: ArrayRecord(), "metrics": metrics})
        each: list[dict[str, Array]] = [{} for _ in messages]
        for name, rows in self.arrays.items():
            rows = rows if _is_on_a_gpu(rows) else _on_host(rows)
            kind, shape = _kind(rows), tuple(rows.shape[1:])
            for own, row in zip(each, rows, strict=True):
                own[name] = HeldArray(kind, shape, row, _bytes)
        reply = Message(content, reply_to=messages[0])
        return list(from_each(reply, ARRAYS, zip(messages, each, strict=True)))


def request(node: int, kind: str, number: int, tensors: Mapping[str, Tensor]) -> Message:
    """Return a message of this kind and round, with these tensors, for a node."""
    config = ConfigRecord({"server-round": number})
    return Message(RecordDict({ARRAYS: pack(tensors), "config": config}), node, kind)


def pack(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """Return the tensors as a record of Flower."""
    record = ArrayRecord()
    for name, tensor in tensors.items():
        record[name] = to_array(tensor)
    return record


def unpack(record: ArrayRecord, device: torch.device) -> dict[str, Tensor]:
    """Return copies of a record's arrays, as tensors."""
    return {name: to_tensor(array, device) for name, array in record.items()}


def arrays_of(message: Message) -> ArrayRecord:
    """Return a message's one record of arrays."""
    return cast("ArrayRecord", message.content[ARRAYS])


def vector(record: ArrayRecord, device: torch.device) -> Tensor:
    """Return a record's flat weights, or their gradient."""
    return to_tensor(record[WEIGHTS], device)


def to_array(tensor: Tensor) -> Array:
    """Return a copy, whose bytes are those that Flower's own `Array` would make."""
    if _is_on_a_gpu(tensor):
        return HeldArray(_kind(tensor), tuple(tensor.shape), tensor.detach().clone(), _bytes)
    return unchecked_array(_kind(tensor), tuple(tensor.shape), _bytes(tensor))


def _is_on_a_gpu(values: Values) -> bool:
    return isinstance(values, Tensor) and values.device != CPU


def _on_host(values: Values) -> NDArray[Any]:
    return values.cpu().contiguous().numpy() if isinstance(values, Tensor) else values


def _kind(values: Values) -> str:
    if isinstance(values, Tensor):
        return str(values.dtype).removeprefix("torch.")
    return _name(values.dtype.str)


def _bytes(values: Values) -> bytes:
    values = _on_host(values)
    return b"".join([_header(values.dtype.str, values.shape), values.reshape(-1).data])


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return a copy of Flower's array on the device."""
    if (held := _held(array)) is not None:
        return held.to(device, copy=True)
    return torch.from_numpy(_read(array).copy()).to(device)


def stacked(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """Return arrays of one shape as the rows of one tensor."""
    if _held(arrays[0]) is not None:
        return torch.stack([to_tensor(array, device) for array in arrays])
    return torch.from_numpy(np.stack([_read(array) for array in arrays])).to(device)


def mean(arrays: Sequence[Array], shares: Tensor | None = None) -> Tensor:
    """Average the arrays, summed in their order where they lie."""
    device = CPU if (held := _held(arrays[0])) is None else held.device
    if shares is not None:
        return shares.to(device) @ stacked(arrays, device) / len(arrays)
    if held is not None:
        return stacked(arrays, device).mean(dim=0)
    total = _read(arrays[0]).copy()
    for array in arrays[1:]:
        total += _read(array)
    return torch.from_numpy(total).div_(len(arrays))


def _held(array: Array) -> Tensor | None:
    """Return its tensor, if it has stayed on a GPU."""
    return array.value if isinstance(array, HeldArray) and isinstance(array.value, Tensor) else None


def _read(array: Array) -> NDArray[Any]:
    if isinstance(array, HeldArray):
        return _on_host(array.value)
    header = _header(array.dtype, tuple(array.shape))
    if not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)


@lru_cache
def _name(dtype: str) -> str:
    return np.dtype(dtype).name  # which NumPy works out slowly


@lru_cache(maxsize=1024)
def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()
