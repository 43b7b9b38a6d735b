"""How much of a recorded app's clients an attacker can afford to imitate."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlpl.attacks.property.knowledge import Effort
from fedlpl.common.arrays import Floats, Ints
from fedlpl.modalities.base import Modality

_MIN_SHADOWS, _MAX_SHADOWS = 60, 400
_MAX_SHADOW_ROUNDS = 30


@dataclass(frozen=True)
class Budget:
    """A client of more records than `most` is imitated by fewer, each used `stretch` times."""

    sizes: tuple[int, ...]
    stretch: float
    effort: Effort

    @property
    def typical(self) -> int:
        return int(np.median(self.sizes))

    def shrunk(self, label_counts: Floats | Ints) -> Ints:
        """Whole counts with the right sum. Rounded one by one, those of many labels all vanish."""
        running = np.round(np.cumsum(label_counts) / self.stretch).astype(np.int64)
        return np.diff(running, prepend=0)


def budget(sizes: list[int], modality: Modality[Any], rounds: int) -> Budget:
    most, in_all = modality.surrogate_budget
    typical = float(np.median(sizes))
    stretch = max(1.0, typical / most)
    shrunk = tuple(min(math.ceil(size / stretch), 2 * most) for size in sizes)
    stride = math.ceil(rounds / _MAX_SHADOW_ROUNDS)
    shadows = min(max(in_all / typical, _MIN_SHADOWS), _MAX_SHADOWS)
    pool = min(max(5 * max(shrunk), 160), 3 * most)
    return Budget(shrunk, stretch, Effort(pool, stride, math.ceil(shadows * stride / rounds)))
