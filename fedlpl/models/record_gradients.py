"""Each record's own gradient, in a form that is cheap to clip, compare and mix into batches.

A dense layer's gradient for one record is an outer product of two vectors. Keeping the vectors
instead of the product saves a factor of the layer's width in memory and time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from fedlpl.models.network import Network, Records


class Block(Protocol):
    """Some columns of the [record, weight] matrix of gradients."""

    @property
    def width(self) -> int: ...
    def squared_norms(self) -> Tensor: ...
    def dot(self, vectors: Tensor) -> Tensor: ...
    def mix(self, shares: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Dense:
    rows: Tensor

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def squared_norms(self) -> Tensor:
        return self.rows.square().sum(dim=1)

    def dot(self, vectors: Tensor) -> Tensor:
        return self.rows @ vectors.T

    def mix(self, shares: Tensor) -> Tensor:
        return shares @ self.rows


@dataclass(frozen=True)
class Outer:
    """Record i's gradient is errors[i] times inputs[i], as a matrix."""

    errors: Tensor
    inputs: Tensor

    @property
    def width(self) -> int:
        return self.errors.shape[1] * self.inputs.shape[1]

    def squared_norms(self) -> Tensor:
        return self.errors.square().sum(dim=1) * self.inputs.square().sum(dim=1)

    def dot(self, vectors: Tensor) -> Tensor:
        outputs = self.inputs @ vectors.reshape(-1, self.inputs.shape[1]).T
        return (outputs.view(len(outputs), len(vectors), -1) * self.errors[:, None]).sum(dim=2)

    def mix(self, shares: Tensor) -> Tensor:
        # A batch uses few of the records, so gather those instead of multiplying by zeros.
        most_used = int((shares != 0).sum(dim=1).max())
        if 2 * most_used > shares.shape[1]:
            scaled = (shares[:, None] * self.errors.T).flatten(0, 1)
            return (scaled @ self.inputs).reshape(len(shares), -1)
        used = shares.abs().topk(most_used, dim=1).indices
        scaled = shares.gather(1, used)[..., None] * self.errors[used]
        return (scaled.mT @ self.inputs[used]).flatten(1)


@dataclass(frozen=True)
class RecordGradients:
    """The [record, weight] matrix, with each row multiplied by its `scale`."""

    blocks: Sequence[Block]
    scale: Tensor

    def __len__(self) -> int:
        return len(self.scale)

    def norms(self) -> Tensor:
        squares = torch.stack([block.squared_norms() for block in self.blocks]).sum(dim=0)
        return squares.sqrt() * self.scale

    def clipped(self, norm: float) -> "RecordGradients":
        factor = (norm / (self.norms() + 1e-6)).clamp(max=1.0)  # the same guard as Opacus's
        return RecordGradients(self.blocks, self.scale * factor)

    def dot(self, vectors: Tensor) -> Tensor:
        """[record, vector]: each gradient's inner product with each vector."""
        pieces = vectors.split([block.width for block in self.blocks], dim=1)
        products = [block.dot(piece) for block, piece in zip(self.blocks, pieces, strict=True)]
        return torch.stack(products).sum(dim=0) * self.scale[:, None]

    def mix(self, shares: Tensor) -> Tensor:
        """[mixture, weight]: the sums of the gradients, weighted by each row of `shares`."""
        scaled = shares * self.scale
        return torch.cat([block.mix(scaled) for block in self.blocks], dim=1)


def record_gradients(network: Network, records: Records) -> RecordGradients:
    """One pass forwards and backwards over all the records."""
    layers = [layer for layer in network.module.modules() if isinstance(layer, nn.Linear)]
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def remember(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[layer] = inputs[0].detach(), output

    hooks = [layer.register_forward_hook(remember) for layer in layers]
    try:
        loss = network.loss(records)
    finally:
        for hook in hooks:
            hook.remove()
    errors = torch.autograd.grad(loss, [seen[layer][1] for layer in layers])
    blocks: list[Block] = []
    for layer, error in zip(layers, errors, strict=True):
        blocks.append(Outer(error, seen[layer][0]))
        if layer.bias is not None:
            blocks.append(Dense(error))
    return RecordGradients(blocks, network.weights.new_ones(len(records)))
