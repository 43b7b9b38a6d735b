"""Soteria (Sun et al., 2021), which prunes one dense layer's gradient and proves nothing here."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.defenses.base import StepDefense
from fedlpl.defenses.layout import Layout
from fedlpl.errors import DefenseError
from fedlpl.models.network import Network, Records
from fedlpl.runtime.randomness import torch_rng

_DIRECTIONS = 32
_NUDGE = 1e-2


class Soteria(StepDefense):
    """Soteria (Sun et al., 2021) prunes the gradient of the first dense layer after `--layer`.

    Every other layer's gradient is sent whole. We estimate each feature's sensitivity to the input
    from 32 forward passes, where its authors take a backward pass for each.

    Attributes:
        prune: The share of the columns that are zeroed. They are those of the features that are
            largest beside their sensitivity.
    """

    usual_strengths = "prune=0.4/0.8/0.95"
    prunes = True

    prune: Annotated[float, Field(ge=0, le=1)] = 0.8

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        if not layout.input_type.is_floating_point:
            raise DefenseError(
                "--defense soteria needs inputs that are numbers; for texts use topk"
            )
        if _first_dense(model[layout.cut :]) is None:
            raise DefenseError(
                "--defense soteria needs a trained dense layer after --layer; name an earlier one"
            )
        return model

    def gradient(self, network: Network, batch: Records, gradient: Tensor) -> Tensor:
        layer = _first_dense(network.top)
        assert layer is not None
        sizes, slopes = _sizes_and_slopes(network, layer, batch.inputs)
        telling = sizes / slopes.clamp(min=torch.finfo(slopes.dtype).eps)
        pruned = telling.topk(round(self.prune * len(telling))).indices
        pieces = network.unflatten(gradient[: len(network.weights)])
        place = next(at for at, weight in enumerate(network.parameters) if weight is layer.weight)
        pieces[place][:, pruned] = 0
        return gradient


def _first_dense(layers: nn.Module) -> nn.Linear | None:
    dense = (layer for layer in layers.modules() if isinstance(layer, nn.Linear))
    return next((layer for layer in dense if isinstance(layer.weight, nn.Parameter)), None)


def _sizes_and_slopes(network: Network, layer: nn.Linear, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the size of each feature that the layer takes, and its gradient's length, summed.

    A gradient's squared length is its mean squared slope along Gaussian directions. That costs a
    few forward passes, where the gradients themselves cost a backward pass for each feature.
    """
    taken: list[Tensor] = []
    generator = torch_rng(0, "soteria", device=inputs.device)
    hook = layer.register_forward_pre_hook(lambda _, given: taken.append(given[0].flatten(0, -2)))
    with hook, network.predicting():
        network.module(inputs)
        features = taken[-1]
        squares = torch.zeros_like(features)
        for _ in range(_DIRECTIONS):
            direction = torch.randn(inputs.shape[1:], generator=generator, device=inputs.device)
            network.module(inputs + _NUDGE * direction)
            squares += (taken.pop() - features).square()
    return features.abs().sum(dim=0), (squares / _DIRECTIONS).sqrt().sum(dim=0) / _NUDGE
