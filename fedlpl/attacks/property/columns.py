"""Plain rules on the first dense layer, whose gradient has one column for each input.

An input that no record has leaves its column exactly zero, however many steps were taken. And the
more records have it, the longer its column is beside that of the input which they then lack.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedlpl.attacks.property.pool import Sample
from fedlpl.common.state import Stateful

_MEMORY = 0.9
_ZERO = 1e-4  # of the longest column; a difference of weights leaves rounding where it is zero
_FLOOR = 1e-3


class ColumnRule(Stateful):
    """For each fold and property, it learns the input that goes most with it, and most against."""

    name: str

    STATE = ("_correlations",)

    def __init__(self, position: int) -> None:
        self._position = position
        self._correlations: Tensor | float = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        fresh = []
        for sample in samples:
            inputs = sample.labels.centered(sample.dense_inputs[self._position])
            fresh.append(sample.contrasts @ inputs / (inputs.square().sum(dim=0).sqrt() + 1e-9))
        self._correlations = _MEMORY * self._correlations + torch.stack(fresh)

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return [fold, message, property], from messages shaped like the parameters."""
        assert isinstance(self._correlations, Tensor)
        lengths = parameters[self._position].square().sum(dim=1).sqrt()  # quicker than a norm
        lengths = lengths / (lengths.amax(dim=1, keepdim=True) + 1e-30)
        own, sibling = self._correlations.argmax(dim=2), self._correlations.argmin(dim=2)
        return self._score(lengths[:, own], lengths[:, sibling]).transpose(0, 1)

    def _score(self, own: Tensor, sibling: Tensor) -> Tensor:
        raise NotImplementedError


class ZeroColumn(ColumnRule):
    name = "zero column"

    def _score(self, own: Tensor, sibling: Tensor) -> Tensor:
        return (own > _ZERO).to(own)


class ColumnRatio(ColumnRule):
    name = "column length over its sibling's"

    def _score(self, own: Tensor, sibling: Tensor) -> Tensor:
        return (own + _FLOOR) / (own + sibling + 2 * _FLOOR)
