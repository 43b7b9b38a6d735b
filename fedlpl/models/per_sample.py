"""Per-sample gradients, in a form that is cheap to clip, compare and mix into batches.

A dense layer's gradient for one record is an outer product of two vectors. Keeping the vectors
instead of the product saves a factor of the layer's width in memory and time.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

TOLERANCE = 1e-3  # of a gradient's length; rounding is far below, and a wrong rule far above
_MIN_WEIGHTS_TO_LOOP = 100_000  # weights in a layer


@dataclass(frozen=True)
class Shares:
    """[mixture, record]: how much of each record's gradient goes into each sum."""

    values: Tensor

    @cached_property
    def used(self) -> tuple[slice | Tensor, Tensor]:
        """The records that count, as one range or else as a row for each mixture; and their shares.

        A batch uses few of the records, so those are gathered and not multiplied by zeros.
        """
        counted = (self.values != 0).cpu().numpy()
        most, places = int(counted.sum(axis=1).max()), np.flatnonzero(counted.any(axis=0))
        span = slice(places[0], places[-1] + 1) if most else slice(0, 0)
        if 2 * most > span.stop - span.start:
            return span, self.values[:, span]
        rows = self.values.abs().topk(most, dim=1).indices
        return rows, self.values.gather(1, rows)


class Block(Protocol):
    """Some columns of the [record, weight] matrix of gradients."""

    @property
    def width(self) -> int:
        """How many columns it has."""

    def squared_norms(self) -> Tensor:
        """Return each record's squared length within these columns."""

    def gram(self) -> Tensor:
        """Return the records' inner products, as [record, record]."""

    def dot(self, vectors: Tensor) -> Tensor:
        """Return each record's inner product with each vector, as [record, vector]."""

    def mix(self, shares: Shares, out: Tensor) -> None:
        """Write each mixture's weighted sum of the records into `out`."""


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return lengths


@dataclass(frozen=True)
class Dense:
    """A block that is spelled out, with a row for each record."""

    rows: Tensor

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def squared_norms(self) -> Tensor:
        return torch.square(_lengths(self.rows))

    def gram(self) -> Tensor:
        return self.rows @ self.rows.T

    def dot(self, vectors: Tensor) -> Tensor:
        return self.rows @ vectors.T

    def mix(self, shares: Shares, out: Tensor) -> None:
        out.addmm_(shares.values, self.rows, beta=0)


@dataclass(frozen=True)
class Outer:
    """A block in which record i's gradient is errors[i] times inputs[i], as a matrix."""

    errors: Tensor
    inputs: Tensor

    @property
    def width(self) -> int:
        return self.errors.shape[1] * self.inputs.shape[1]

    def squared_norms(self) -> Tensor:
        return torch.square(_lengths(self.errors) * _lengths(self.inputs))

    def gram(self) -> Tensor:
        return (self.errors @ self.errors.T).mul_(self.inputs @ self.inputs.T)

    def dot(self, vectors: Tensor) -> Tensor:
        outputs = self.inputs @ vectors.reshape(-1, self.inputs.shape[1]).T
        return outputs.view(len(outputs), len(vectors), -1).mul_(self.errors[:, None]).sum(dim=2)

    def mix(self, shares: Shares, out: Tensor) -> None:
        used, weights = shares.used
        matrices = out.view(len(weights), self.errors.shape[1], -1)
        if isinstance(used, slice):
            errors = (weights.T[..., None] * self.errors[used, None]).permute(1, 2, 0)
            inputs = self.inputs[used]
        else:
            errors = nn.functional.embedding(used, self.errors).mul_(weights[..., None]).mT
            inputs = nn.functional.embedding(used, self.inputs)
        if self.width < _MIN_WEIGHTS_TO_LOOP:
            matrices.copy_(errors @ inputs)
            return
        for row, matrix in enumerate(matrices):  # in place, which spares a large copy
            matrix.addmm_(errors[row], inputs if inputs.dim() == 2 else inputs[row], beta=0)


@dataclass(frozen=True)
class Omitted:
    """Columns that cost too much to work out record by record. They read as zero."""

    width: int
    zeros: Tensor  # one a record

    def squared_norms(self) -> Tensor:
        return self.zeros

    def gram(self) -> Tensor:
        return self.zeros.outer(self.zeros)

    def dot(self, vectors: Tensor) -> Tensor:
        return self.zeros[:, None].expand(-1, len(vectors))

    def mix(self, shares: Shares, out: Tensor) -> None:
        out.zero_()


@dataclass(frozen=True)
class PerSampleGradients:
    """The [record, weight] matrix, with each row multiplied by its `scale`.

    There is a block for each shared parameter. The `private` blocks count only towards norms.
    Unless `exact`, the rows show what sets records apart, but do not add up to a batch's gradient.
    """

    blocks: Sequence[Block]
    private: Sequence[Block]
    scale: Tensor
    exact: bool = True

    @property
    def complete(self) -> bool:
        """Whether the rows are the whole gradients: exact, with no block omitted."""
        omits = any(isinstance(block, Omitted) for block in (*self.blocks, *self.private))
        return self.exact and not omits

    def __len__(self) -> int:
        return len(self.scale)

    def norms(self) -> Tensor:
        """Return each record's length, with its private part."""
        blocks = (*self.blocks, *self.private)
        squares = torch.stack([block.squared_norms() for block in blocks]).sum(dim=0)
        return squares.sqrt() * self.scale

    def clipped(self, norm: float) -> "PerSampleGradients":
        """Return them with each record scaled down to at most this norm."""
        factor = (norm / (self.norms() + 1e-6)).clamp(max=1.0)  # the same guard as Opacus's
        return replace(self, scale=self.scale * factor)

    def gram(self) -> Tensor:
        """[record, record]: the inner products of the shared parts."""
        first, *others = (block.gram() for block in self.blocks)
        return sum(others, first) * self.scale.outer(self.scale)

    def without(self, places: Tensor) -> "PerSampleGradients":
        """Leave out the parameters that begin at any of these places."""
        starts = itertools.accumulate((block.width for block in self.blocks), initial=0)
        blocks = [
            Omitted(block.width, 0 * self.scale) if start in places else block
            for block, start in zip(self.blocks, starts, strict=False)
        ]
        return replace(self, blocks=blocks)

    def dot(self, vectors: Tensor) -> Tensor:
        """[record, vector]: each gradient's inner product with each vector."""
        pieces = vectors.split([block.width for block in self.blocks], dim=1)
        products = [block.dot(piece) for block, piece in zip(self.blocks, pieces, strict=True)]
        return torch.stack(products).sum(dim=0) * self.scale[:, None]

    def mix(self, shares: Tensor, out: Tensor | None = None) -> Tensor:
        """[mixture, weight]: the sums of the gradients, weighted by each row of `shares`."""
        widths, scaled = [block.width for block in self.blocks], Shares(shares * self.scale)
        out = shares.new_empty(len(shares), sum(widths)) if out is None else out
        for block, columns in zip(self.blocks, out.split(widths, dim=1), strict=True):
            block.mix(scaled, columns)
        return out


# What a defense makes of each record's gradient before they are summed.
Contributions = Callable[[PerSampleGradients], PerSampleGradients]
