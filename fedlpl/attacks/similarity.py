"""How like a message each record's gradient is: the plain cosine, and whitened ones.

Whitening plays down what all records' gradients share, which says nothing of any one of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.models.layer_gradients import per_sample_gradients
from fedlpl.models.network import Network, Records
from fedlpl.models.per_sample import Outer, PerSampleGradients

_DAMPINGS = (1e-4, 1e-2, 1.0)  # of the mean variance
_AT_ONCE = 256
_MIN_OF_A_CLASS = 20


@dataclass(frozen=True)
class _Spread:
    """The second moments of one factor of a dense layer's gradients."""

    directions: Tensor
    variances: Tensor

    @staticmethod
    def of(samples: Tensor) -> "_Spread":
        _, values, directions = torch.linalg.svd(samples, full_matrices=False)
        squares = values.square()
        return _Spread(directions, squares * samples.shape[1] / squares.sum().clamp(min=1e-30))

    def whitening(self, damping: float) -> Callable[[Tensor], Tensor]:
        gains = (self.variances + damping).rsqrt() - damping**-0.5
        return lambda x: x * damping**-0.5 + ((x @ self.directions.T) * gains) @ self.directions


class Similarity:
    """Cosines between records' gradients and messages, plain and whitened.

    The whitening is fitted to the `own` records, at the network's weights of that moment.
    """

    def __init__(self, network: Network, own: Records) -> None:
        self._network = network
        fitted = self.gradients(own)
        self._spreads = {
            place: [
                _Spread.of(torch.cat([getattr(part.blocks[place], side) for part in fitted]))
                for side in ("errors", "inputs")
            ]
            for place, block in enumerate(fitted[0].blocks)
            if isinstance(block, Outer)
        }

    def gradients(self, records: Records) -> list[PerSampleGradients]:
        """Return the records' per-sample gradients.

        In parts of even sizes, so that BatchNorm is never left with one record.
        """
        parts = np.array_split(np.arange(len(records)), -(-len(records) // _AT_ONCE))
        taken = (records.take(rows, self._network.device) for rows in parts)
        return [per_sample_gradients(self._network, each) for each in taken]

    def cosines(
        self, parts: Sequence[PerSampleGradients], messages: Tensor, only: int | None = None
    ) -> Tensor:
        """Return [variant, record, message], each times its message's length; or `only` one."""
        variants, count = [], sum(map(len, parts))
        if not only:
            variants.append(
                torch.cat([x.dot(messages) / (x.norms()[:, None] + 1e-20) for x in parts])
            )
        matrices, dampings = self._network.unflatten(messages), _DAMPINGS if self._spreads else ()
        for damping in dampings if only is None else dampings[:only][-1:]:
            dots, squares = messages.new_zeros(count, len(messages)), messages.new_zeros(count)
            for place, spreads in self._spreads.items():
                left, right = (spread.whitening(damping) for spread in spreads)
                blocks = [block for x in parts if isinstance(block := x.blocks[place], Outer)]
                errors = left(torch.cat([block.errors for block in blocks]))
                white = Outer(errors, right(torch.cat([block.inputs for block in blocks])))
                dots += white.dot(left(right(matrices[place]).mT).mT.flatten(1))
                squares += white.squared_norms()
            variants.append(dots / (squares.sqrt()[:, None] + 1e-20))
        return torch.stack(variants)


def standardized(scores: Tensor, labels: Tensor, usual: Tensor, own_labels: Tensor) -> Tensor:
    """Scale [variant, record, ...] by the `usual` scores of the attacker's, label by label."""
    standard = torch.empty_like(scores)
    for label in labels.unique():
        alike = own_labels == label
        reference = usual[:, alike] if alike.sum() >= _MIN_OF_A_CLASS else usual
        spread, mean = torch.std_mean(reference, dim=1, keepdim=True, correction=0)
        standard[:, labels == label] = (scores[:, labels == label] - mean) / (spread + 1e-20)
    return standard
