"""How like a message a record's gradient is, by plain and whitened cosines.

Whitening plays down what all records' gradients share, which says nothing of any one of them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Records
from fedlpl.models.per_sample import Outer, PerSampleGradients

SHADOW_MEMBERS = 256  # on which a whitening is chosen

_DAMPINGS = (1e-4, 1e-2, 1.0)  # of the mean variance
_AT_ONCE = 256
_MIN_OF_A_CLASS = 20


class _Whitener:
    """A whitening of one factor of a dense layer's gradients, by some samples' second moments."""

    def __init__(self, samples: Tensor) -> None:
        _, values, self._directions = torch.linalg.svd(samples, full_matrices=False)
        squares = values.square()
        self._variances = squares * samples.shape[1] / squares.sum().clamp(min=1e-30)

    def __call__(self, rows: Tensor, damping: float) -> Tensor:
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

    def scores(self, records: Records, messages: Tensor, only: int | None = None) -> Tensor:
        """Return [variant, record, message], standardized; or `only` that of one variant."""
        cosines = self._cosines(self._gradients(records), messages, only)
        usual = self._cosines(self._usual, messages, only)
        return standardized(cosines, records.labels, usual, self._reference.labels)

    def _gradients(self, records: Records) -> list[PerSampleGradients]:
        """Return them in parts of even sizes, so that BatchNorm is never left with one record."""
        parts = np.array_split(np.arange(len(records)), math.ceil(len(records) / _AT_ONCE))
        batches = (records.take(rows, self._network.device) for rows in parts)
        return [per_sample_gradients(self._network, batch) for batch in batches]

    def _cosines(
        self, parts: Sequence[PerSampleGradients], messages: Tensor, only: int | None
    ) -> Tensor:
        """Return [variant, record, message], each times its message's length."""
        variants, count = [], sum(map(len, parts))
        if not only:
            plain = [part.dot(messages) / (part.norms()[:, None] + 1e-20) for part in parts]
            variants.append(torch.cat(plain))
        matrices, dampings = self._network.unflatten(messages), _DAMPINGS if self._whiteners else ()
        for damping in dampings if only is None else dampings[:only][-1:]:
            dots, squares = messages.new_zeros(count, len(messages)), messages.new_zeros(count)
            for place, (left, right) in self._whiteners.items():
                errors, inputs = _factors(parts, place)
                white = Outer(left(errors, damping), right(inputs, damping))
                dots += white.dot(left(right(matrices[place], damping).mT, damping).mT.flatten(1))
                squares += white.squared_norms()
            variants.append(dots / (squares.sqrt()[:, None] + 1e-20))
        return torch.stack(variants)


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
