"""Adam for a client's private heads, with its memory in the client's state."""

import torch
from torch import Tensor

from fedlpl.defenses.turn import State

_DECAYS = (0.9, 0.999)


def direction(gradient: Tensor, state: State, name: str = "adam") -> Tensor:
    """Return what the weights lose for each unit of the rate.

    The state gets new tensors, since shadow clients share the old ones.
    """
    decays = gradient.new_tensor(_DECAYS)[:, None]
    fresh = torch.stack([gradient, gradient.square()])
    state[name] = decays * state.get(name, 0.0) + (1 - decays) * fresh
    steps = state[f"{name}-steps"] = state.get(f"{name}-steps", gradient.new_zeros(1)) + 1
    mean, square = state[name] / (1 - decays**steps)
    # A square root of zero takes a slow path, and a dead unit's gradient is zero.
    return torch.div(mean, square.clamp(min=1e-36).sqrt() + 1e-8)


def steps_taken(state: State) -> int:
    return int(state.get("adam-steps", 0))
