"""An example plug-in, and the same one with a common mistake.

fedlpl audit --defense strategies/plugin.py:BoxLaplace
fedlpl audit --defense strategies/plugin.py:BoxLaplaceByCoordinate
"""

import torch
from pydantic import PositiveFloat

from fedlpl import CustomDefense


class BoxLaplace(CustomDefense):
    """Clamp every coordinate, and add Laplace noise."""

    epsilon: PositiveFloat = 1.0  # a setting, and the claim that `fedlpl audit` tests
    limit: PositiveFloat = 0.01

    def protect(self, messages: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """`messages` is [row, coordinate]. Each row needs noise of its own, from `generator`."""
        up, down = (torch.empty_like(messages).exponential_(generator=generator) for _ in range(2))
        scale = self.sensitivity(messages.shape[1]) / self.epsilon
        return messages.clamp(-self.limit, self.limit) + scale * (up - down)

    def sensitivity(self, coordinates: int) -> float:
        return 2 * self.limit * coordinates


class BoxLaplaceByCoordinate(BoxLaplace):
    """Wrong: it spends epsilon on every coordinate, but claims it for the whole message."""

    def sensitivity(self, coordinates: int) -> float:
        return 2 * self.limit
