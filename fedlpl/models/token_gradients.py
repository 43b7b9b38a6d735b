"""Per-sample gradients of layers on sequences, which are sums over a record's positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlpl.models.per_sample import Block, Dense, Omitted, Outer, Shares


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


def joined(parts: Sequence[Block]) -> Block:
    """Return one block for the records of all the parts, in their order."""
    first = parts[0]
    if any(isinstance(part, Omitted) for part in parts):
        return Omitted(first.width, 0 * torch.cat([part.squared_norms() for part in parts]))
    if len(lookups := [x for x in parts if isinstance(x, Lookup)]) == len(parts):
        ends = torch.tensor([0, *(x.records for x in lookups)]).cumsum(dim=0).tolist()
        owners = torch.cat([x.owners + start for x, start in zip(lookups, ends, strict=False)])
        rows, values = torch.cat([x.rows for x in lookups]), torch.cat([x.values for x in lookups])
        return Lookup(owners, rows, values, ends[-1], lookups[0].height)
    if len(outers := [x for x in parts if isinstance(x, Outer)]) == len(parts):
        errors = torch.cat([x.errors for x in outers])
        return type(outers[0])(errors, torch.cat([x.inputs for x in outers]))
    if len(sums := [x for x in parts if isinstance(x, Summed)]) == len(parts):
        errors = _padded([x.errors for x in sums])
        return Summed(errors, _padded([x.inputs for x in sums]))
    return Dense(torch.cat([_spelled_out(part) for part in parts]))


def _padded(parts: Sequence[Tensor]) -> Tensor:
    longest = max(part.shape[1] for part in parts)
    return torch.cat([nn.functional.pad(x, (0, 0, 0, longest - x.shape[1])) for x in parts])


def _spelled_out(block: Block) -> Tensor:
    if isinstance(block, Summed):
        return (block.errors.mT @ block.inputs).flatten(1)
    assert isinstance(block, Dense)
    return block.rows
