"""Stand-ins for some of torch's functions, however a model calls them.

Normalization is written out, since under `vmap` torch's own has wrong second derivatives, and so
are recurrent layers. Dropout passes its input on: the client's draws are unknown, and that is their
mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedlpl.models.recurrence import RECURRENT


class PlainLayers(TorchFunctionMode):
    """A mode in which the stand-ins run, and running statistics are left as they are."""

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        chosen: Callable[..., Any] = _PLAIN.get(called) or called
        return chosen(*args, **kwargs or {})


def _layer(
    inputs: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    variance, mean = torch.var_mean(inputs, axes, correction=0, keepdim=True)
    return _affine((inputs - mean) * (variance + eps).rsqrt(), weight, bias)


def _by_channel(over_records: bool, flag: str) -> Callable[..., Tensor]:
    """`flag` is the argument that asks for the inputs' own statistics."""

    def normalized(
        inputs: Tensor, running_mean: Any = None, running_var: Any = None, **given: Any
    ) -> Tensor:
        def wide(values: Any) -> Any:
            return None if values is None else values.view(-1, *[1] * (inputs.dim() - 2))

        variance, mean = wide(running_var), wide(running_mean)
        if given[flag]:
            axes = ([0] if over_records else []) + list(range(2, inputs.dim()))
            variance, mean = torch.var_mean(inputs, axes, correction=0, keepdim=True)
        scaled = (inputs - mean) * (variance + given["eps"]).rsqrt()
        return _affine(scaled, wide(given["weight"]), wide(given["bias"]))

    return normalized


def _affine(scaled: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = scaled if weight is None else scaled * weight
    return scaled if bias is None else scaled + bias


def _passed_on(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return inputs


_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.alpha_dropout,
)
_PLAIN: dict[Callable[..., Any], Callable[..., Tensor]] = {
    **RECURRENT,
    **dict.fromkeys(_DROPOUTS, _passed_on),
    functional.layer_norm: _layer,
    functional.batch_norm: _by_channel(True, "training"),
    functional.instance_norm: _by_channel(False, "use_input_stats"),
}
