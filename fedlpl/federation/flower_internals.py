"""Every name of Flower that we use from outside its public API.

tests/federation/test_flower_internals.py fails when a release of Flower changes one of them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any
from unittest import mock

from flwr.app import Array, Message
from flwr.supercore.run import Run as Run  # in the signatures of the public Grid
from flwr.supercore.task_identity import TaskIdentity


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
