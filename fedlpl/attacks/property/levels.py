"""What the filter reads in recent sums whoever is in them, which is its own drifting error.

Clients have their turns in different rounds, so left in, it would pass for a difference in them.
"""

import numpy as np

from fedlpl.attacks.property.accumulating import solved
from fedlpl.common.arrays import Floats
from fedlpl.common.state import Stateful

_MEMORY = 0.75
_SURE = 1e3  # a level is not drawn to zero, as a share is


class Level(Stateful):
    STATE = ("_earlier", "_latest")

    def __init__(self) -> None:
        self._earlier: Floats | None = None
        self._latest: list[Floats] = []

    def next_round(self) -> None:
        if self._latest:
            mean, self._latest = np.concatenate(self._latest).mean(axis=0), []
            self._earlier = mean if self._earlier is None else _MEMORY * self._earlier + mean

    def removed(self, sides: Floats) -> Floats:
        """Return [message, property, 1 + property], less the level of the rounds before."""
        self._latest.append(sides)
        if self._earlier is None:
            return sides
        left = sides.copy()
        left[..., 0] -= sides[..., 1:] @ solved(self._earlier * _SURE)
        return left
