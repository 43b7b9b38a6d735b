"""Finds which of a model's tensors a message's arrays are: by name, or else by shape and order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedlpl.common.words import listed
from fedlpl_record.exchanges import Content

Arrays = dict[str, NDArray[Any]]

_NORMS = nn.modules.batchnorm._NormBase
_MAX_NAMED = 3


@dataclass
class MatchedArrays:
    """`copies` are the records that fit the model, by its names. `others` are all that is left."""

    copies: dict[str, Arrays] = field(default_factory=dict)
    others: Arrays = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    guessed: bool = False  # other tensors of the model have the same shapes

    def add(self, name: str, arrays: Arrays) -> None:
        """Records that hold different layers are one copy."""
        apart = (own for own in self.copies.values() if own.keys().isdisjoint(arrays))
        if (earlier := next(apart, None)) is None:
            self.copies[name] = arrays
        else:
            earlier.update(arrays)


class Matcher:
    """`local` names tensors that are known never to be sent."""

    def __init__(self, model: nn.Module, local: Sequence[str] = ()) -> None:
        self._shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
        whole = [name for name in self._shapes if name not in local]
        parameters = {name: x for name, x in model.named_parameters() if name not in local}
        norms = {name for name, layer in model.named_modules() if isinstance(layer, _NORMS)}
        self._usual = [
            whole,
            list(parameters),
            [name for name, x in parameters.items() if x.requires_grad],
            [name for name in whole if not name.endswith("num_batches_tracked")],
            [name for name in whole if name.rpartition(".")[0] not in norms],
        ]

    def match(self, content: Content) -> MatchedArrays:
        found = MatchedArrays()
        parts = {}
        for name, record in content.items():
            if not self._shapes.keys().isdisjoint(record):
                self._by_name(name, dict(record), found)
            elif not self._in_order(name, dict(record), found):
                parts[name] = dict(record)
        # Beside a record that plainly fits, a shape in common with some layer is just chance.
        by_chance = bool(found.copies)
        for name, record in parts.items():
            if by_chance or not self._as_a_part(name, list(record.values()), found):
                found.others |= {f"{name}/{key}": array for key, array in record.items()}
        return found

    def _by_name(self, name: str, record: Arrays, found: MatchedArrays) -> None:
        own = {key: array for key, array in record.items() if key in self._shapes}
        faults = [
            f"{key} is {list(array.shape)} there and {list(self._shapes[key])} in the model"
            for key, array in own.items()
            if not self._fits(key, array)
        ]
        if not own.keys() >= set(self._usual[1]):  # with every parameter, more is no mistake
            faults += [f"the model has no {key}" for key in record if key not in own]
        found.faults += faults
        if not faults:
            found.add(name, self._shaped(list(own), list(own.values())))
        found.others |= {f"{name}/{k}": x for k, x in record.items() if faults or k not in own}

    def _in_order(self, name: str, record: Arrays, found: MatchedArrays) -> bool:
        """A list may hold the model several times over, as SCAFFOLD's does on the older API."""
        keys, arrays, at = list(record), list(record.values()), 0
        while at < len(arrays) and (start := next(self._starts(arrays[at:]), None)):
            found.add(f"{name} from {keys[at]}" if at else name, start[0])
            at += start[1]
        if at:
            found.others |= {f"{name}/{key}": record[key] for key in keys[at:]}
        return bool(at or not arrays)

    def _as_a_part(self, name: str, arrays: list[NDArray[Any]], found: MatchedArrays) -> bool:
        whole = self._usual[0]
        if names := self._among(whole, arrays):
            found.guessed |= names != self._among(whole[::-1], arrays[::-1])[::-1]
            found.add(name, self._shaped(names, arrays))
        else:
            found.faults.append(
                f"its {len(arrays)} arrays have the shapes {_shapes([x.shape for x in arrays])}, "
                f"and the model's {len(whole)} have {_shapes([self._shapes[x] for x in whole])}"
            )
        return bool(names)

    def _starts(self, arrays: list[NDArray[Any]]) -> Iterator[tuple[Arrays, int]]:
        """Yield each usual list of tensors that the arrays begin with, and how many that takes."""
        for names in filter(None, self._usual):
            if len(names) <= len(arrays) and all(map(self._fits, names, arrays)):
                yield self._shaped(names, arrays), len(names)
            ends = np.cumsum([np.prod(self._shapes[name], dtype=int) for name in names])
            if arrays[0].shape == (ends[-1],):  # one flat vector
                yield self._shaped(names, np.split(arrays[0], ends[:-1])), 1

    def _among(self, names: list[str], arrays: list[NDArray[Any]]) -> list[str]:
        """Return the first names, in this order, that fit the arrays; none if some do not."""
        left = iter(names)
        chosen = [next((name for name in left if self._fits(name, x)), "") for x in arrays]
        return chosen if all(chosen) else []

    def _fits(self, name: str, array: NDArray[Any]) -> bool:
        shape = self._shapes[name]
        return array.shape == shape or array.size == np.prod(shape) == 1

    def _shaped(self, names: list[str], arrays: list[NDArray[Any]]) -> Arrays:
        return {name: x.reshape(self._shapes[name]) for name, x in zip(names, arrays, strict=False)}


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    return listed([str(list(shape)) for shape in shapes], _MAX_NAMED + 1)
