"""Finds a plug-in that remembers its messages somewhere of its own, where all clients share it."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

REMEDY = (
    "to keep something for each client, override protect_with_state(self, messages, generator, "
    "state) in place of protect, and keep tensors in the dict `state`"
)
_PLAIN = (dict, list, set, tuple, int, float, Tensor, np.ndarray)


def hidden_state(defense: object, send: Callable[[], Tensor]) -> Iterator[str]:
    """Name what changes between two like calls that differ. Noise, or a cache, is no state."""
    first, before = send(), _snapshot(defense)
    if torch.equal(first, send()):
        return
    if changed := [name for name, value in _snapshot(defense).items() if before.get(name) != value]:
        yield (
            f"it keeps state in {changed[0]}, which the clients and the attacker would all share, "
            f"and which no checkpoint holds; {REMEDY}"
        )


def _snapshot(defense: object) -> dict[str, bytes]:
    found = {**vars(defense), **(getattr(defense, "__pydantic_private__", None) or {})}
    for kind in type(defense).__mro__:
        if kind.__module__.partition(".")[0] in ("fedlpl", "pydantic", "builtins"):
            continue
        for name, member in vars(kind).items():
            found[name] = member
            if inspect.isfunction(member):
                found |= {**member.__globals__, **inspect.getclosurevars(member).nonlocals}
                found[f"the defaults of {name}"] = member.__defaults__, vars(member)
    values = {}
    for name, value in found.items():
        if isinstance(value, _PLAIN) and not name.startswith("__"):
            with suppress(Exception):  # it is never loaded, and need not be whole
                values[name] = pickle.dumps(value)
    return values
