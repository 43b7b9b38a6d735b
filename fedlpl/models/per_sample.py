"""Per-sample gradients, in a form that is cheap to clip, compare and mix into batches.

A dense layer's gradient for one record is an outer product of two vectors. Keeping the vectors
instead of the product saves a factor of the layer's width in memory and time. On a sequence, it is
a sum of such products over the record's positions.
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
    """How much of each record's gradient goes into each sum, as [mixture, record]."""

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
        """Return the inner products of the shared parts, as [record, record]."""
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
        """Return each gradient's inner product with each vector, as [record, vector]."""
        pieces = vectors.split([block.width for block in self.blocks], dim=1)
        products = [block.dot(piece) for block, piece in zip(self.blocks, pieces, strict=True)]
        return torch.stack(products).sum(dim=0) * self.scale[:, None]

    def mix(self, shares: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the gradients' sums, weighted by each row of `shares`, as [mixture, weight]."""
        widths, scaled = [block.width for block in self.blocks], Shares(shares * self.scale)
        out = shares.new_empty(len(shares), sum(widths)) if out is None else out
        for block, columns in zip(self.blocks, out.split(widths, dim=1), strict=True):
            block.mix(scaled, columns)
        return out


# What a defense makes of each record's gradient before they are summed.
Contributions = Callable[[PerSampleGradients], PerSampleGradients]


class Bag(Outer):
    """The block of a pooled embedding: `errors` are each record's weights for the tokens."""

    def tokens(self) -> tuple[Tensor, Tensor]:
        """Return the record and the token of each distinct pair that occurs."""
        records, tokens = self.errors.nonzero(as_tuple=True)
        return records, tokens


@dataclass(frozen=True)
class Lookup:
    """The block of an embedding: record `owners[i]` has the gradient `values[i]` in `rows[i]`.

    No pair of a record and a row comes twice, and they are in the records' order.
    """

    owners: Tensor
    rows: Tensor
    values: Tensor
    records: int
    height: int

    @staticmethod
    def of(tokens: Tensor, errors: Tensor, height: int, padding: int | None) -> "Lookup":
        """Return the block for these tokens, adding up the errors of one that repeats.

        `tokens` is [record, position], and `errors` is [record, position, feature].
        """
        kept = errors.any(dim=2) & (tokens != (-1 if padding is None else padding))
        starts = height * torch.arange(len(tokens), device=tokens.device)[:, None]
        pairs, places = (starts + tokens)[kept].unique(return_inverse=True)
        values = errors.new_zeros(len(pairs), errors.shape[2]).index_add_(0, places, errors[kept])
        return Lookup(pairs // height, pairs % height, values, len(tokens), height)

    @property
    def width(self) -> int:
        return self.height * self.values.shape[1]

    def tokens(self) -> tuple[Tensor, Tensor]:
        """Return the record and the token of each distinct pair that occurs."""
        return self.owners, self.rows

    def squared_norms(self) -> Tensor:
        return self._by_record(self.values.square().sum(dim=1))

    def gram(self) -> Tensor:
        used, places = self.rows.unique(return_inverse=True)
        columns = []
        for record in range(self.records):
            entries = self.owners == record
            table = self.values.new_zeros(len(used), self.values.shape[1])
            table[places[entries]] = self.values[entries]
            columns.append(self._by_record(torch.linalg.vecdot(table[places], self.values)))
        return torch.stack(columns, dim=1)

    def dot(self, vectors: Tensor) -> Tensor:
        tables = vectors.unflatten(1, (self.height, -1))
        products = [self._by_record(torch.linalg.vecdot(x[self.rows], self.values)) for x in tables]
        return torch.stack(products, dim=1)

    def mix(self, shares: Shares, out: Tensor) -> None:
        for mixture, table in zip(
            shares.values, out.zero_().unflatten(1, (self.height, -1)), strict=True
        ):
            used = (weights := mixture[self.owners]) != 0
            table.index_add_(0, self.rows[used], self.values[used] * weights[used, None])

    def _by_record(self, terms: Tensor) -> Tensor:
        return terms.new_zeros(self.records).index_add_(0, self.owners, terms)


@dataclass(frozen=True)
class Summed:
    """The block of a linear layer on sequences. Both factors are [record, position, feature]."""

    errors: Tensor
    inputs: Tensor

    @property
    def width(self) -> int:
        return self.errors.shape[2] * self.inputs.shape[2]

    def squared_norms(self) -> Tensor:
        products = (self.errors @ self.errors.mT).mul_(self.inputs @ self.inputs.mT)
        return products.sum(dim=(1, 2)).clamp(min=0)

    def gram(self) -> Tensor:
        factors = zip(self.errors, self.inputs, strict=True)
        return torch.cat(
            [self.dot((errors.T @ inputs).view(1, -1)) for errors, inputs in factors], 1
        )

    def dot(self, vectors: Tensor) -> Tensor:
        matrices = vectors.unflatten(1, (self.errors.shape[2], -1))
        products = [(self.inputs @ x.T).mul_(self.errors).sum(dim=(1, 2)) for x in matrices]
        return torch.stack(products, dim=1)

    def mix(self, shares: Shares, out: Tensor) -> None:
        for mixture, matrix in zip(
            shares.values, out.unflatten(1, (self.errors.shape[2], -1)), strict=True
        ):
            used = mixture != 0
            errors = (self.errors[used] * mixture[used, None, None]).flatten(0, 1)
            matrix.copy_(errors.T @ self.inputs[used].flatten(0, 1))


def summed(errors: Tensor, inputs: Tensor) -> Block:
    """Return whichever form is smaller: the factors, or an adapter's few weights in full."""
    (_, positions, outputs), features = errors.shape, inputs.shape[2]
    if outputs * features <= positions * (outputs + features):
        return Dense((errors.mT @ inputs).flatten(1))
    return Summed(errors, inputs)


def concatenated(parts: Sequence[Block]) -> Block:
    """Return one block for the records of all the parts, in their order."""
    first = parts[0]
    if any(isinstance(part, Omitted) for part in parts):
        return Omitted(first.width, 0 * torch.cat([part.squared_norms() for part in parts]))
    if len(lookups := [x for x in parts if isinstance(x, Lookup)]) == len(parts):
        ends = torch.tensor([0, *(x.records for x in lookups)]).cumsum(dim=0).tolist()
        owners = torch.cat([x.owners + start for x, start in zip(lookups, ends, strict=False)])
        rows, values = torch.cat([x.rows for x in lookups]), torch.cat([x.values for x in lookups])
        return Lookup(owners, rows, values, ends[-1], lookups[0].height)
    if len(outers := [part for part in parts if isinstance(part, Outer)]) == len(parts):
        errors = torch.cat([part.errors for part in outers])
        return type(outers[0])(errors, torch.cat([part.inputs for part in outers]))
    if len(sums := [part for part in parts if isinstance(part, Summed)]) == len(parts):
        errors = _padded([part.errors for part in sums])
        return Summed(errors, _padded([part.inputs for part in sums]))
    return Dense(torch.cat([_spelled_out(part) for part in parts]))


def _padded(parts: Sequence[Tensor]) -> Tensor:
    longest = max(part.shape[1] for part in parts)
    return torch.cat([nn.functional.pad(x, (0, 0, 0, longest - x.shape[1])) for x in parts])


def _spelled_out(block: Block) -> Tensor:
    if isinstance(block, Summed):
        return (block.errors.mT @ block.inputs).flatten(1)
    assert isinstance(block, Dense)
    return block.rows
