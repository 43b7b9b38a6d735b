"""Turns what an object has learned into JSON and arrays, and back, with no pickle."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]


class Stateful:
    """An object whose memory a checkpoint can hold.

    A fresh object, given the attributes named in `STATE`, goes on as this one would.
    """

    STATE: ClassVar[tuple[str, ...]] = ()


def state_dict(value: Any, arrays: Arrays) -> Any:
    """Return the value as a tree for JSON. It names arrays, which are added to `arrays`."""

    def kept(array: NDArray[Any]) -> str:
        arrays[name := f"memory/{len(arrays)}"] = array
        return name

    match value:
        case Stateful():
            known = {name: getattr(value, name) for name in value.STATE if hasattr(value, name)}
            return {"object": {name: state_dict(part, arrays) for name, part in known.items()}}
        case torch.Generator():
            return {"generator": kept(value.get_state().numpy())}
        case Tensor():  # its layout decides the order of sums, and so their last bits
            return {"tensor": kept(value.cpu().numpy()), "strides": value.stride()}
        case np.ndarray():
            return {"array": kept(value)}
        case [np.ndarray() as first, *_] if all(row.dtype == first.dtype for row in value):
            joined = np.concatenate([row.reshape(-1) for row in value])
            return {"arrays": kept(joined), "shapes": [row.shape for row in value]}
        case list():
            return [state_dict(item, arrays) for item in value]
        case dict():
            return {"dict": {name: state_dict(part, arrays) for name, part in value.items()}}
        case np.generic():
            return value.item()
        case None | bool() | int() | float():
            return value
    raise TypeError(f"cannot remember a {type(value).__name__}")


def load_state_dict(tree: Any, fresh: Any, arrays: Arrays, device: torch.device) -> Any:
    """Return what `state_dict` was given. Objects and generators in `fresh` are filled in."""
    match tree:
        case {"object": known}:
            for name in known.keys() & set(fresh.STATE):
                initial = getattr(fresh, name, None)
                setattr(fresh, name, load_state_dict(known[name], initial, arrays, device))
            return fresh
        case {"generator": name}:
            fresh.set_state(torch.from_numpy(arrays[name]))
            return fresh
        case {"tensor": name, "strides": strides}:
            values = torch.from_numpy(arrays[name])
            laid_out = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device)
            return laid_out.copy_(values)
        case {"array": name}:
            return arrays[name]
        case {"arrays": name, "shapes": shapes}:
            pieces = np.split(arrays[name], np.cumsum([math.prod(shape) for shape in shapes])[:-1])
            return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        case {"dict": known}:
            return {
                name: load_state_dict(part, None, arrays, device) for name, part in known.items()
            }
        case list():
            places = fresh or [None] * len(tree)
            return [
                load_state_dict(*pair, arrays, device) for pair in zip(tree, places, strict=True)
            ]
    return tree
