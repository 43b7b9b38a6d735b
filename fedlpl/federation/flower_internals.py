"""Every name of Flower that we use from outside its public API.

tests/federation/test_flower_internals.py fails when a release of Flower changes one of them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar
from unittest import mock

from flwr.app import Array, ArrayRecord, Message
from flwr.supercore.run import Run as Run  # in the signatures of the public Grid
from flwr.supercore.task_identity import TaskIdentity

T = TypeVar("T")


def task_identity(run: int, node: int) -> AbstractContextManager[object]:
    """Set the sender of new messages. Flower's own setters cannot unset it afterwards."""
    return mock.patch.multiple(TaskIdentity, _task_id=1, _run_id=run, _node_id=node)


def set_source_node(message: Message, node: int) -> None:
    """Change `metadata.src_node_id`, which has no setter."""
    vars(message.metadata)["_src_node_id"] = node


def unchecked_array(dtype: str, shape: tuple[int, ...], data: bytes) -> Array:
    """Wrap the bytes of a NumPy file. The constructor's checks cost more than copying them."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype="numpy.ndarray", data=data)
    return array


class HeldArray(Array):
    """An array that holds a `value`, and makes its bytes only if they are read or it travels."""

    value: Any
    _encode: Callable[[Any], bytes]

    def __init__(
        self, dtype: str, shape: tuple[int, ...], value: Any, encode: Callable[[Any], bytes]
    ) -> None:
        vars(self).update(dtype=dtype, shape=shape, stype="numpy.ndarray")
        vars(self).update(value=value, _encode=encode)

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return self._encode(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked_array, (self.dtype, self.shape, self.data)


HeldArray.__name__ = HeldArray.__qualname__ = "Array"  # Flower's runtime sends an object's name


def to_each(message: Message, nodes: Iterable[int]) -> list[Message]:
    """Return this message once for each node. Checking each anew costs several times as much."""
    about = message.metadata
    return [_but(message, {"_metadata": _but(about, {"_dst_node_id": x})}) for x in nodes]


def from_each(
    reply: Message, key: str, answers: Iterable[tuple[Message, dict[str, Array]]]
) -> Iterator[Message]:
    """Yield this reply to each of some like messages, with its own arrays under the `key`."""
    about, content, record = reply.metadata, reply.content, ArrayRecord()
    records = dict(content)
    for message, arrays in answers:
        asked = vars(vars(message)["_metadata"])
        ids = {"_src_node_id": asked["_dst_node_id"], "_reply_to_message_id": asked["_message_id"]}
        own = _but(content, {"_data": {**records, key: _but(record, {"_data": arrays})}})
        yield _but(reply, {"_metadata": _but(about, ids), "_content": own})


def _but(model: T, changes: dict[str, Any]) -> T:
    copy = object.__new__(type(model))
    object.__setattr__(copy, "__dict__", model.__dict__ | changes)
    return copy
