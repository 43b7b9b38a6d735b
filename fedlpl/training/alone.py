"""What a site can train by itself, sending nothing."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from fedlpl.config.optimizers import Adam
from fedlpl.errors import DivergenceError
from fedlpl.models.network import Network, Records

_FIRST_CHECKPOINT = 16


def checkpoints_alone(
    network: Network,
    records: Records,
    rate: float,
    steps: int,
    batch_size: int,
    rng: np.random.Generator,
) -> Iterator[int]:
    """Train with Adam at what suits SGD's `rate`, and yield each time that the steps have doubled.

    The network then holds the mean of its weights since the last time, which is steadier.
    """
    adam, memory = Adam(), dict[str, Tensor]()
    total, summed, due = network.weights * 0, 0, _FIRST_CHECKPOINT
    for step in range(1, steps + 1):
        # With replacement, so that a site of one record still has a batch that BatchNorm takes.
        batch = records.take(rng.integers(len(records), size=batch_size), network.device)
        gradient = network.gradient(network.loss(batch) / batch_size)
        direction = adam.direction(gradient, network.weights, memory, step)
        network.weights.sub_(direction, alpha=rate / adam.step_scale)
        total, summed = total + network.weights, summed + 1
        if step in (due, steps):
            if not total.isfinite().all():
                raise DivergenceError("its weights are not finite")
            latest = network.weights.clone()
            network.load(total / summed)
            yield step
            network.load(latest)
            total, summed, due = total * 0, 0, 2 * due
