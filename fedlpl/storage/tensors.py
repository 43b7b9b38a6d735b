"""How a model and its clients' states are named among a file's arrays, in every stored layout."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedlpl.storage.container import Arrays

States = dict[int, dict[str, Tensor]]

_STATES = "states/"


def as_arrays(
    tensors: Mapping[str, Tensor], states: States | None = None
) -> dict[str, NDArray[Any]]:
    """Return tensors, and clients' states by their stored names, as NumPy arrays."""
    named = {
        f"{_STATES}{client}/{name}": tensor
        for client, state in (states or {}).items()
        for name, tensor in state.items()
    }
    return {name: tensor.detach().cpu().numpy() for name, tensor in {**tensors, **named}.items()}


def as_tensors(arrays: Arrays, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Return copies of stored arrays on the device."""
    # A copy is aligned as the live tensor was, and alignment can change the last bits of a sum.
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def states_among(tensors: Mapping[str, Tensor]) -> States:
    """Pick the clients' states out of a file's tensors."""
    states: States = {}
    for name, tensor in tensors.items():
        if name.startswith(_STATES):
            _, client, key = name.split("/", 2)
            states.setdefault(int(client), {})[key] = tensor
    return states
