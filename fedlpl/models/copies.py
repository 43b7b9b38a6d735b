"""Copies of a model that share its frozen weights, so that a device holds those once."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fedlpl.models.stages import frozen_weights

M = TypeVar("M", bound=nn.Module)

# A frozen tensor's twin on another device, for as long as the tensor lives.
_MOVED: Any = WeakTensorKeyDictionary()


def copy_of(model: M, device: torch.device | None = None, frozen: Iterable[Tensor] = ()) -> M:
    """Return a copy, on `device` if one is given. `frozen` names more tensors to share."""
    clone = copy.deepcopy(model, shared_by_copies(model, device, frozen))
    return clone.to(device) if device else clone


def shared_by_copies(
    model: nn.Module, device: torch.device | None = None, frozen: Iterable[Tensor] = ()
) -> dict[int, Any]:
    """Return the memo under which `copy.deepcopy` shares the frozen weights."""
    return {id(x): _on(device or x.device, x) for x in (*frozen_weights(model), *frozen)}


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    # "cuda" and "cuda:0" are unequal, so it is torch that says whether a tensor is there already.
    known: Tensor = _MOVED.get(tensor, {}).get(device, tensor)
    if (moved := known.to(device)) is not known:
        is_parameter = isinstance(tensor, nn.Parameter)
        known = nn.Parameter(moved, requires_grad=False) if is_parameter else moved
        _MOVED.setdefault(tensor, {})[device] = known
    return known
