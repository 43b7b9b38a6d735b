"""Keeps messages nearly whole, for an attacker with shadows enough to learn from every weight.

It assumes nothing of the model or its loss. A client that trains on the same records again meets
the same luck of their labels, so how its messages differ from its first shows the inputs alone.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fedlpl.attacks.property.sums import Sums
from fedlpl.common.arrays import Floats
from fedlpl.models.network import Network

_MAX_KEPT = 4096


def kept_coordinates(network: Network, rng: np.random.Generator) -> torch.Tensor:
    """Return all of the small tensors' places, and equally many at random from each large one."""
    sizes = np.array([parameter.numel() for parameter in network.parameters])
    most = next(n for n in range(_MAX_KEPT, -1, -1) if np.minimum(sizes, n).sum() <= _MAX_KEPT)
    places = [
        start + np.sort(rng.choice(size, min(size, max(most, 1)), replace=False))
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True)
    ]
    return torch.from_numpy(np.concatenate(places))


def mean_and_drift(
    kept: Sums, episodes: Sequence[tuple[int, Sequence[int]]], width: int
) -> tuple[Floats, Floats]:
    """Return each episode's mean message, and that less its first. `kept` rows start with 1."""
    if not kept.width:
        return np.zeros((len(episodes), width - 1)), np.zeros((len(episodes), width - 1))
    firsts = [(owner, [x for x in own if kept.has(owner, x)][:1]) for owner, own in episodes]
    mean, first = (x[:, 1:] / x[:, :1].clip(min=1) for x in map(kept.totals, (episodes, firsts)))
    return mean, mean - first
