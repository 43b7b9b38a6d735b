"""Runs a model that asks for autocast in 32-bit floats all the same.

Half precision keeps two or three digits. That is too few for the checks of the fast paths and for
the attacks that read a gradient exactly, which would then understate what it leaks.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedlpl.models.random_layers import global_seed

_HALF = torch.float16, torch.bfloat16
_CASTS = Tensor.half, Tensor.bfloat16, Tensor.to, Tensor.type


class WithoutAutocast(TorchFunctionMode):
    """A mode in which autocast and casts to half precision leave floats at 32 bits."""

    met_autocast = False

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.met_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        with torch._C._DisableAutocast():
            result = called(*args, **kwargs or {})
        if not (isinstance(result, Tensor) and result.dtype in _HALF):
            return result
        self.met_autocast = True
        return (args[0] if called in _CASTS else result).float()


def uses_autocast(module: nn.Module, inputs: Tensor) -> bool:
    """Say whether a pass in training or in prediction turns autocast on, or casts to half."""
    mode = WithoutAutocast()
    with mode, global_seed(0):
        for training in (True, False):
            with suppress(Exception):  # which the later trials report
                copy.deepcopy(module).train(training)(inputs.clone())
    return mode.met_autocast
