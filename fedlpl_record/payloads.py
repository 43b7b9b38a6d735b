"""Reads Flower's messages, of either API and any release, by what they hold and not by class."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedlpl_record.exchanges import Content, Sender

# Only these numbers of a config are stored, since the rest may be nobody's business.
_RECIPE = re.compile(r"(^|[-_. ])(lr|rate|epochs?|steps|batch|batchsize|momentum|mu)($|[-_. ])")
_SECURE_CONFIG, _STATUS = "secaggplus_configs", "fitres.status"  # Flower's own records
_LIST = "parameters"  # the record's name, where the older API has only a list
_READ = ("num-examples", "partition-id", "site-name")
# One that stands alone in a text, as in JSON; not a part of a date, a time or a name.
_NUMBER = re.compile(r"(?<![\w./-])(?<!\d:)-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\w./-]|:\d)")
_LONGEST_REMARK = 100  # a longer text may be encoded data


@dataclass(frozen=True)
class Payload:
    """A message's arrays, still as bytes, which the app cannot change; and its other values."""

    tensors: tuple[tuple[str, str, bytes], ...]
    values: Mapping[str, Any]
    secure: bool = False  # it is a step of SecAgg or SecAgg+
    unread: Mapping[str, int] = field(default_factory=dict)  # how many numbers each value holds

    @classmethod
    def of_message(cls, message: Any) -> Payload:
        """Return the payload of a `Message`."""
        content = message.content
        arrays = _records(content, "array_records", "parameters_records")
        metrics = _records(content, "metric_records", "metrics_records")
        configs = _records(content, "config_records", "configs_records")
        tensors = tuple(
            (_LIST if name.endswith(f".{_LIST}") else name, key, array.data)
            for name, record in arrays.items()
            for key, array in record.items()
            if array.data
        )
        every = (*configs.values(), *metrics.values())
        values = {key: value for record in every for key, value in record.items()}
        from_the_app = [
            record for name, record in configs.items() if name not in (_SECURE_CONFIG, _STATUS)
        ]
        return cls(
            tensors, values, _SECURE_CONFIG in configs, _unread([*from_the_app, *metrics.values()])
        )

    @classmethod
    def of_list(cls, parameters: Any, values: Mapping[str, Any]) -> Payload:
        """Return the payload of the older API's `Parameters`, with its config or metrics."""
        # A simulation lets further lists travel among the metrics.
        lists = {_LIST: parameters, **{k: x for k, x in values.items() if hasattr(x, "tensors")}}
        tensors = tuple(
            (name, str(at), data) for name, x in lists.items() for at, data in enumerate(x.tensors)
        )
        return cls(tensors, dict(values), unread=_unread([values]))

    def arrays(self) -> tuple[Content, int]:
        """Return the arrays of numbers, and how many bytes are something else."""
        content: dict[str, dict[str, NDArray[Any]]] = {}
        opaque = sum(map(len, _bytes_in(list(self.values.values()))))
        for name, key, data in self.tensors:
            if (array := _decoded(data)) is None:
                opaque += len(data)
            else:
                content.setdefault(name, {})[key] = array
        return content, opaque

    def reply_of(self, sender: Sender) -> tuple[Sender, Content]:
        """Fill in what this reply says of its sender, and return that with its arrays."""
        content, sender.opaque = self.arrays()
        sender.unread = self.unread
        sender.examples = whole_number(self.values, "num-examples")
        return identified(sender, self.values), content


def identified(sender: Sender, values: Mapping[str, Any]) -> Sender:
    """Return the sender, with the partition and the name that these values give it."""
    if (partition := whole_number(values, "partition-id")) is not None:
        sender.partition = partition
    if isinstance(name := _spelled(values, "site-name"), str) and name:
        sender.name = name
    return sender


def whole_number(values: Mapping[str, Any], key: str) -> int | None:
    """Return the whole number under a key, spelled with `-` or `_`, or None.

    >>> [whole_number({"num_examples": n}, "num-examples") for n in (3.0, "4", 0.5, "x")]
    [3, 4, None, None]
    """
    value = _spelled(values, key)
    if isinstance(value, str):
        return int(value) if value.isdecimal() else None
    return int(value) if _is_number(value) and float(value).is_integer() else None


def recipe_in(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers of a config that say how clients train.

    >>> recipe_in({"local-epochs": 2, "lr": 0.1, "token": 1234, "batch-norm": True})
    {'local-epochs': 2.0, 'lr': 0.1}
    """
    return {k: float(v) for k, v in values.items() if _is_number(v) and _RECIPE.search(k.lower())}


def _spelled(values: Mapping[str, Any], key: str) -> Any:
    return values.get(key, values.get(key.replace("-", "_")))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating)) and (
        not isinstance(value, bool) and math.isfinite(value)
    )


def _records(content: Any, name: str, older: str) -> Mapping[str, Any]:
    return dict(getattr(content, name if hasattr(content, name) else older).items())


def _unread(records: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Return how many numbers each key holds, of those that the trace does not keep.

    >>> _unread([{"num_examples": 9, "loss": 0.5, "means": [1.0, 2.0], "counts": '{"a":3,"b":4}'}])
    {'loss': 1, 'means': 2, 'counts': 2}
    >>> _unread([{"at": "2020-01-02 12:30:05", "device": "cuda0", "done": True}])
    {}
    """
    counts: dict[str, int] = {}
    for record in records:
        for key, value in record.items():
            if (count := _numbers_in(value)) and str(key).replace("_", "-") not in _READ:
                counts[str(key)] = counts.get(str(key), 0) + count
    return counts


def _numbers_in(value: object) -> int:
    if isinstance(value, str):
        return len(_NUMBER.findall(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return sum(1 if isinstance(item, bool) else _numbers_in(item) for item in value)
    if hasattr(value, "detach"):  # a tensor, which a simulation lets travel among the metrics
        return int(np.prod(np.shape(value)))  # type: ignore[call-overload]
    return int(_is_number(value))


def _bytes_in(value: object) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, str) and len(value) > _LONGEST_REMARK:
        yield value.encode(errors="replace")
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, list):
        for item in value:
            yield from _bytes_in(item)


def _decoded(data: bytes) -> NDArray[Any] | None:
    try:
        array: NDArray[Any] = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError):
        return None
    return array if array.dtype.kind in "biuf" else None
