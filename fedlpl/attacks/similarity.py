"""How like a message a record's gradient is, by plain and whitened cosines.

Whitening plays down what all records' gradients share, which says nothing of any one of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Records
from fedlpl.models.per_sample import Outer, PerSampleGradients

SHADOW_MEMBERS = 256  # on which a whitening is chosen

_DAMPINGS = (1e-4, 1e-2, 1.0)  # of the mean variance
_AT_ONCE, _ROWS_AT_ONCE = 256, 2048  # records, and those of a table
_ALL = slice(None)
_MIN_OF_A_CLASS = 20


class Likeness(NamedTuple):
    """Some records' standardized cosines, and their gradients' lengths beside the usual one.

    `scores` are [variant, record, message], and `lengths` are [variant, record].
    """

    scores: Tensor
    lengths: Tensor


class _Whitener:
    """A whitening of one factor of a dense layer's gradients, by some samples' second moments."""

    def __init__(self, samples: Tensor) -> None:
        _, values, self._directions = torch.linalg.svd(samples, full_matrices=False)
        squares = values.square()
        self._variances = squares * samples.shape[1] / squares.sum().clamp(min=1e-30)
        self._matrices: dict[float, Tensor] = {}

    def __call__(self, rows: Tensor, damping: float) -> Tensor:
        if (width := rows.shape[-1]) > len(self._directions):
            return self._by_directions(rows, damping)
        if damping not in self._matrices:  # a narrow factor is quicker in one product
            self._matrices[damping] = self._by_directions(torch.eye(width).to(rows), damping)
        return rows @ self._matrices[damping]

    def _by_directions(self, rows: Tensor, damping: float) -> Tensor:
        gains = (self._variances + damping).rsqrt() - damping**-0.5
        change: Tensor = ((rows @ self._directions.T) * gains) @ self._directions
        return change.add_(rows * damping**-0.5)


class Similarity:
    """Cosines between records' gradients and messages: plain, and under each whitening.

    Each third of the attacker's records has one use: to whiten, to standardize, and as the
    `shadow_rows`. The whitening is fitted at the network's weights of that moment.
    """

    def __init__(self, known: MessageKnowledge, most: int) -> None:
        self._network, size = known.network, min(most, len(known.own) // 3)
        self._at_once = _ROWS_AT_ONCE if known.granted >= {"table", "dense input"} else _AT_ONCE
        self._reference = known.own.take(np.arange(size, 2 * size), known.device)
        self.shadow_rows = range(2 * size, len(known.own))
        fitted = self._gradients(known.sample(size))
        self._whiteners = {
            place: [*map(_Whitener, _factors(fitted, place))]
            for place, block in enumerate(fitted[0].blocks)
            if isinstance(block, Outer)
        }
        self.follow()

    def follow(self) -> None:
        """Take the reference records' gradients at the network's present weights."""
        self._usual = self._gradients(self._reference)

    def to(self, messages: Tensor, only: int | None = None) -> Callable[..., Likeness]:
        """Return what gives records' likeness to these messages, or to a slice of them.

        It does so in every variant, or `only` in one.
        """
        dampings = [None, *(_DAMPINGS if self._whiteners else ())]
        dampings = dampings if only is None else [dampings[only]]
        white = {damping: self._whitened(messages, damping) for damping in dampings}

        def cosines(parts: Sequence[PerSampleGradients], some: slice) -> tuple[Tensor, Tensor]:
            each = (self._products(parts, x, [own[some] for own in white[x]]) for x in white)
            dots, lengths = map(torch.stack, zip(*each, strict=True))
            return dots / (lengths[..., None] + 1e-20), lengths

        usual, usual_lengths = cosines(self._usual, _ALL)
        typical = usual_lengths.square().mean(dim=1, keepdim=True).sqrt() + 1e-20

        def likeness(records: Records, some: slice = _ALL) -> Likeness:
            scores, lengths = cosines(self._gradients(records), some)
            scores = standardized(scores, records.labels, usual[..., some], self._reference.labels)
            return Likeness(scores, lengths / typical)

        return likeness

    def _gradients(self, records: Records) -> list[PerSampleGradients]:
        """Return them in parts of even sizes, so that BatchNorm is never left with one record."""
        parts = np.array_split(np.arange(len(records)), math.ceil(len(records) / self._at_once))
        batches = (records.take(rows, self._network.device) for rows in parts)
        return [per_sample_gradients(self._network, batch) for batch in batches]

    def _whitened(self, messages: Tensor, damping: float | None) -> list[Tensor]:
        """Return the messages at each dense layer; or whole and as they are, with no damping."""
        if damping is None:
            return [messages]
        matrices = self._network.unflatten(messages)
        return [
            left(right(matrices[place], damping).mT, damping).mT.flatten(1)
            for place, (left, right) in self._whiteners.items()
        ]

    def _products(
        self, parts: Sequence[PerSampleGradients], damping: float | None, messages: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients' products with those messages, and their lengths."""
        if damping is None:
            dots = torch.cat([part.dot(messages[0]) for part in parts])
            return dots, torch.cat([part.norms() for part in parts])
        white = []
        for place, (left, right) in self._whiteners.items():
            errors, inputs = _factors(parts, place)
            white.append(Outer(left(errors, damping), right(inputs, damping)))
        products = [block.dot(own) for block, own in zip(white, messages, strict=True)]
        squares = [block.squared_norms() for block in white]
        return torch.stack(products).sum(dim=0), torch.stack(squares).sum(dim=0).sqrt()


def _factors(parts: Sequence[PerSampleGradients], place: int) -> tuple[Tensor, Tensor]:
    """Return all the records' errors and inputs at one dense layer."""
    blocks = [block for part in parts if isinstance(block := part.blocks[place], Outer)]
    errors = torch.cat([block.errors for block in blocks])
    return errors, torch.cat([block.inputs for block in blocks])


def standardized(scores: Tensor, labels: Tensor, usual: Tensor, own_labels: Tensor) -> Tensor:
    """Scale [variant, record, ...] by the `usual` scores of the attacker's, label by label."""
    standard = torch.empty_like(scores)
    for label in labels.unique():
        alike = own_labels == label
        reference = usual[:, alike] if alike.sum() >= _MIN_OF_A_CLASS else usual
        spread, mean = torch.std_mean(reference, dim=1, keepdim=True, correction=0)
        standard[:, labels == label] = (scores[:, labels == label] - mean) / (spread + 1e-20)
    return standard
