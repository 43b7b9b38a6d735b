"""How tensors travel in Flower's records. One flat array is much faster than one a layer.

The bytes are the ones that Flower's own `Array(ndarray)` makes, so stock strategies read them.
Flower formats and parses the same header for every array, which costs more than a small model's
gradient does; this does it once a shape.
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

ARRAYS = "arrays"
WEIGHTS = "weights"  # or their gradient
STATISTICS = "statistics"  # BatchNorm's
ROWS = "rows"  # one for each record
LABELS = "labels"
TARGETS = "targets"  # of a loss that needs more than the labels
MOMENTS = "moments"  # of the activations and secrets, which the ERASER is fitted to
ERASER = "eraser"
ERROR = "error"  # the gradient at the cut


@dataclass(frozen=True)
class Replies:
    """Training replies as they cross between processes: each array has a row for each client.

    Ray shares an array's memory, where it would pickle messages one record at a time.
    """

    arrays: dict[str, NDArray[Any]]
    examples: int

    def to(self, messages: Sequence[Message]) -> list[Message]:
        """Return a reply to each of a cohort's messages, which holds its row without a copy."""
        metrics = MetricRecord({"num-examples": self.examples})
        content = RecordDict({ARRAYS: ArrayRecord(), "metrics": metrics})
        each: list[dict[str, Array]] = [{} for _ in messages]
        for name, rows in self.arrays.items():
            kind, shape = _name(rows.dtype.str), rows.shape[1:]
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
    """Return a tensor in the bytes that Flower's own `Array` would make."""
    values = tensor.cpu().contiguous().numpy()
    return unchecked_array(_name(values.dtype.str), values.shape, _bytes(values))


def _bytes(values: NDArray[Any]) -> bytes:
    return b"".join([_header(values.dtype.str, values.shape), values.reshape(-1).data])


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return a copy of Flower's array on the device."""
    return torch.from_numpy(_read(array).copy()).to(device)


def stacked(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """Return arrays of one shape as the rows of one tensor."""
    return torch.from_numpy(np.stack([_read(array) for array in arrays])).to(device)


def mean(arrays: Sequence[Array], shares: Tensor | None = None) -> Tensor:
    """Average the arrays, summed in their order where they lie."""
    if shares is not None:
        return shares @ stacked(arrays, shares.device) / len(arrays)
    total = _read(arrays[0]).copy()
    for array in arrays[1:]:
        total += _read(array)
    return torch.from_numpy(total).div_(len(arrays))


def _read(array: Array) -> NDArray[Any]:
    if isinstance(array, HeldArray):
        held: NDArray[Any] = array.value
        return held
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
