"""Many clients' copies of one model, run as one computation.

It suits a model whose weights are all in dense layers. One record's gradient of such a layer is
its error times its input, so a batch's gradient is one matrix product, and each record's norm is
known without forming its gradient (ghost clipping).
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.models.copies import shared_by_copies
from fedlpl.models.network import Network, Records
from fedlpl.models.per_sample import (
    TOLERANCE,
    Block,
    Contributions,
    Dense,
    Outer,
    PerSampleGradients,
)
from fedlpl.models.random_layers import RandomLayer
from fedlpl.runtime.devices import full_precision


class _StackedLinear(nn.Module):
    """A linear layer whose weights are one matrix for all clients, or one for each."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor
    errors: Tensor

    def __init__(self, start: int, layer: nn.Linear) -> None:
        super().__init__()
        self.shape = layer.weight.shape
        self.has_bias = layer.bias is not None
        self.start, self.middle = start, start + layer.weight.numel()
        self.end = self.middle + layer.out_features if self.has_bias else self.middle
        # Autograd goes back only as far as something that wants a gradient.
        self.anchor = layer.weight.new_zeros(()).requires_grad_()

    def views(self, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = vectors[..., self.start : self.middle].view(*vectors.shape[:-1], *self.shape)
        return weight, vectors[..., self.middle : self.end] if self.has_bias else None

    def forward(self, inputs: Tensor) -> Any:
        return _Product.apply(inputs, self.anchor, self)  # type: ignore[no-untyped-call]


class _Product(torch.autograd.Function):
    """Keeps the layer's inputs and errors, and leaves the weights' gradient for later."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, anchor: Tensor, layer: _StackedLinear) -> Tensor:
        context.layer, layer.inputs = layer, inputs.detach()
        if layer.weight.dim() == 2:
            return nn.functional.linear(inputs, layer.weight, layer.bias)
        outputs = inputs.new_empty(len(inputs), layer.shape[0])
        by_client = _by_client(outputs, layer.weight)
        torch.bmm(_by_client(inputs, layer.weight), layer.weight.mT, out=by_client)
        if layer.bias is not None:
            by_client += layer.bias[:, None]
        return outputs

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor | None, None, None]:
        layer = context.layer
        layer.errors = errors
        if not context.needs_input_grad[0]:
            return None, None, None
        if layer.weight.dim() == 2:
            return errors @ layer.weight, None, None
        return (_by_client(errors, layer.weight) @ layer.weight).flatten(0, 1), None, None


def _by_client(rows: Tensor, one_a_client: Tensor) -> Tensor:
    return rows.reshape(len(one_a_client), -1, rows.shape[1])


class Stack:
    """A network that takes the gradients of many clients' batches at once."""

    def __init__(self, network: Network) -> None:
        self._size = len(network.weights)
        self._layers: list[_StackedLinear] = []
        replacements: dict[int, Any] = {}
        for layer in network.module.modules():
            if type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter):  # not frozen
                start = self._layers[-1].end if self._layers else 0
                self._layers.append(_StackedLinear(start, layer))
                replacements[id(layer)] = self._layers[-1]
        self._module = copy.deepcopy(
            network.module, shared_by_copies(network.module) | replacements
        )

    def gradients(
        self, weights: Tensor, batch: Records, shares: Tensor, contributions: Contributions | None
    ) -> Tensor:
        """Return a row for each client: what its records contribute, times their shares.

        `shares` is [client, record], and `batch` holds those records client after client.
        `weights` is one vector for all, or a row for each client. Without `contributions`, a
        record contributes its gradient.
        """
        for layer in self._layers:
            layer.weight, layer.bias = layer.views(weights)
        with torch.enable_grad():
            losses = batch.losses(self._module(batch.inputs))
            total = losses.sum() if contributions else losses @ shares.flatten()
        # The products below, and each record's norm, rest on this.
        if any(layer.inputs.shape[:-1] != losses.shape for layer in self._layers):
            raise ValueError("a dense layer did not take one row for each record")
        total.backward()
        factors = shares.flatten() * contributions(self._records()).scale if contributions else None
        sums = shares.new_empty(len(shares), self._size)
        for layer in self._layers:
            errors = layer.errors if factors is None else layer.errors * factors[:, None]
            errors, (weight, bias) = _by_client(errors, shares), layer.views(sums)
            torch.bmm(errors.mT, _by_client(layer.inputs, shares), out=weight)
            if bias is not None:
                torch.sum(errors, dim=1, out=bias)
        return sums

    def _records(self) -> PerSampleGradients:
        blocks: list[Block] = []
        for layer in self._layers:
            blocks.append(Outer(layer.errors, layer.inputs))
            if layer.has_bias:
                blocks.append(Dense(layer.errors))
        return PerSampleGradients(blocks, [], layer.errors.new_ones(len(layer.errors)))


def stack_of(network: Network, example: Records) -> Stack | None:
    """Return a Stack, or None if it would not give the network's gradients on such records."""
    layers = list(network.module.modules())
    owners = [layer for layer in layers if any(True for _ in layer.parameters(recurse=False))]
    dense = all(type(layer) is nn.Linear for layer in owners)
    draws = any(isinstance(layer, RandomLayer) for layer in layers)
    if draws or not dense or network.objective is not None or len(network.statistics):
        return None
    stack = Stack(network)
    return stack if _agrees(stack, network, example) else None


@full_precision()
def _agrees(stack: Stack, network: Network, example: Records) -> bool:
    """Test the stack's gradients against the network's.

    A user's `forward` can do anything: use a layer twice, say, or mix a batch's records.
    """
    # Weights of its own, since the model's may start at zero and so hide a difference.
    generator, first = torch.Generator().manual_seed(0), network.weights.clone()
    shape = 4, *example.inputs.shape[1:]
    some = example.take(np.zeros(4, dtype=np.int64), first.device)
    batch = replace(some, inputs=torch.randn(shape, generator=generator).to(first))
    weights = first + 0.01 * torch.randn(first.shape, generator=generator).to(first)
    try:
        network.load(weights)
        halves = (batch.subset(np.arange(at, at + 2)) for at in (0, 2))
        plain = torch.stack([network.gradient(network.loss(half)) for half in halves])
        stacked = stack.gradients(weights, batch, first.new_ones(2, 2), None)
        pieces = zip(network.unflatten(stacked), network.unflatten(plain), strict=True)
        return all((ours - its).norm() <= TOLERANCE * its.norm() for ours, its in pieces)
    except Exception:  # the plain path will say what is wrong, if anything is
        return False
    finally:
        network.load(first)
