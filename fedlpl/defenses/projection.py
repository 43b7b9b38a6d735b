"""A few directions along which messages are read, and Gaussian noise as it looks along them.

Noise on 20,000 coordinates takes 20,000 draws, and its products with 16 directions only 16. Those
have exactly the distribution that the whole noise would give them.
"""

from functools import cached_property

import torch
from torch import Tensor

_NEGLIGIBLE = 1e-6  # of the largest variance; below it, float32 has only rounding


class Projection:
    """A projection from [message, weight] to [message, direction]."""

    def __init__(self, directions: Tensor) -> None:
        self.directions = directions

    def __call__(self, messages: Tensor) -> Tensor:
        return (self.directions @ messages.T).T  # twice as quick as the other way round

    def noise(self, count: int, deviation: float, generator: torch.Generator) -> Tensor:
        """Return so many projections of independent noise on every coordinate."""
        return self._normal(count, len(self.directions), generator) @ (deviation * self._roots[0])

    def noise_beside(self, projected: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw standard noise for each unit vector, of which only the projection is given.

        Returns the noise's projection, and as a column the noise's product with the vector.
        """
        root, inverse = self._roots
        draws = self._normal(len(projected), len(self.directions) + 1, generator)
        within = projected @ inverse
        outside = (1 - within.square().sum(dim=1, keepdim=True)).clamp(min=0).sqrt()
        products = (draws * torch.cat([within, outside], dim=1)).sum(dim=1, keepdim=True)
        return draws[:, :-1] @ root, products

    @cached_property
    def _roots(self) -> tuple[Tensor, Tensor]:
        """The maps from an orthonormal basis of the directions to projections, and back."""
        gram = self(self.directions).double().nan_to_num(0, 0, 0)
        lengths = gram.diagonal().sqrt().clamp(min=1e-30)  # so that a short one is not negligible
        values, vectors = torch.linalg.eigh(gram / lengths.outer(lengths))
        kept = values > _NEGLIGIBLE * values[-1]
        spreads = values.where(kept, 1).sqrt()
        root = (vectors * spreads * kept).T * lengths
        inverse = vectors * kept / spreads / lengths[:, None] * (gram.diagonal() > 0)[:, None]
        return root.to(self.directions), inverse.to(self.directions)

    def _normal(self, rows: int, columns: int, generator: torch.Generator) -> Tensor:
        return self.directions.new_empty(rows, columns).normal_(generator=generator)
