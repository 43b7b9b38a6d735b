"""The factors of a plain ReLU network's gradient, with their own gradients written out.

Autograd gives the same for any model by differentiating twice, which takes about twice as long.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_gated = torch.ops.aten.threshold_backward  # the first argument, where the second is above 0


def layers_of(model: nn.Module) -> list[tuple[Tensor, Tensor]] | None:
    """For a ReLU MLP, return each layer's weights, and the same with its bias, passing a 1 on."""
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    leaves = [x for x in modules if type(x) not in (nn.Sequential, nn.Flatten, nn.Identity)]
    dense = [x for x in leaves[::2] if isinstance(x, nn.Linear) and x.bias is not None]
    kinds = [nn.Linear, nn.ReLU] * len(dense)
    if not dense or [type(x) for x in leaves] != kinds[:-1] or len(set(dense)) < len(dense):
        return None
    layers = []
    for layer in dense:
        matrix = torch.cat([layer.weight, layer.bias[:, None]], dim=1)
        carry = nn.functional.pad(matrix.new_ones(1, 1), (layer.in_features, 0))
        layers.append(
            (layer.weight.data, matrix if layer is dense[-1] else torch.cat([matrix, carry]))
        )
    return layers


class MlpFactors(torch.autograd.Function):
    """Maps [record, feature] and targets to every layer's errors, and then every layer's inputs."""

    @staticmethod
    def forward(
        context: Any, records: Tensor, targets: Tensor, layers: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, ...]:
        inputs = [torch.cat([records, records.new_ones(len(records), 1)], dim=1)]
        for _, carrying in layers[:-1]:
            inputs.append((inputs[-1] @ carrying.T).relu_())
        chances = (layers[-1][1] @ inputs[-1].T).softmax(dim=0).T
        errors = [chances - targets]
        for (weight, _), active in zip(layers[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, _gated(errors[0] @ weight, active[:, :-1], 0))
        context.save_for_backward(chances, *inputs)
        context.layers = layers
        return *errors, *inputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (chances, *inputs), layers = context.saved_tensors, context.layers
        of_errors, of_inputs = gradients[: len(layers)], gradients[len(layers) :]
        up = of_errors[0]
        for (weight, _), active, direct in zip(layers[1:], inputs[1:], of_errors[1:], strict=True):
            up = direct.addmm(_gated(up, active[:, :-1], 0), weight.T)
        down = chances * (up - (chances * up).sum(dim=1, keepdim=True))
        for place in reversed(range(len(layers))):
            down = of_inputs[place].addmm(down, layers[place][1])
            down = _gated(down, inputs[place], 0) if place else down
        return down[:, :-1], -up, None
