"""How a client steps, beyond plain SGD on all of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.defenses.turn import State
from fedlpl.models.network import Records

if TYPE_CHECKING:
    from fedlpl.config.optimizers import Optimizer

_WEIGHTS, _STATISTICS = "local-weights", "local-statistics"


@dataclass(frozen=True)
class LocalLayers:
    """The places of the weights and of the statistics that a client trains and never sends."""

    weights: Tensor
    statistics: Tensor

    def own(self, weights: Tensor, state: State) -> Tensor:
        """Return the server's weights with the client's own in their places."""
        return _with(weights, self.weights, state.get(_WEIGHTS))

    def own_statistics(self, statistics: Tensor, state: State) -> Tensor:
        """Return the server's statistics with the client's own in their places."""
        return _with(statistics, self.statistics, state.get(_STATISTICS))

    def keep(self, trained: Tensor, state: State) -> None:
        """Put the local part of a client's trained weights in its state."""
        state[_WEIGHTS] = trained[self.weights]

    def keep_statistics(self, trained: Tensor, received: Tensor, state: State) -> None:
        """Put the client's own in its state, and leave in `trained` what it sends."""
        if len(self.statistics):
            state[_STATISTICS] = trained[self.statistics]
            trained[self.statistics] = received[self.statistics]

    def withheld(self, messages: Tensor) -> Tensor:
        """Zero the local weights' places in the messages, in place."""
        return messages.index_fill_(-1, self.weights.to(messages.device), 0)


@dataclass(frozen=True)
class Recipe:
    """How a client steps: its optimizer, FedProx's weight, and its local layers.

    Without an `optimizer`, a step is along the gradient. Its memory lasts for one round.
    """

    optimizer: "Optimizer | None" = None
    prox: float = 0.0
    local: LocalLayers | None = None
    by_epochs: bool = False  # so the last batch of a pass may be short
    step_scale: float = 1.0  # of the optimizer, whether the clients run it or the server

    def starts(self, weights: Tensor, states: Sequence[State]) -> Tensor:
        """Return the weights that clients start from: one vector for all, or a row for each."""
        local = self.local
        return torch.stack([local.own(weights, state) for state in states]) if local else weights


class LocalSteps:
    """The steps so far of one client, or of a row of clients with the busiest first.

    `total` is how far they have come, in units of `step_size`. For SGD it sums the gradients.
    """

    total: Tensor

    def __init__(self, recipe: Recipe, start: Tensor, step_size: float) -> None:
        self._recipe, self._start, self._step_size = recipe, start, step_size
        self._memory: State = {}
        self._taken = 0

    def weights(self, rows: int | None = None) -> Tensor:
        """Return where the first `rows` clients are now."""
        self._now = self._start[:rows] if self._start.dim() == 2 else self._start
        if self._taken:
            self._now = self._now.sub(self.total[:rows], alpha=self._step_size)
        return self._now

    def take(self, gradient: Tensor) -> None:
        """Step along the gradient at the latest `weights`, which it may overwrite."""
        recipe, rows = self._recipe, len(gradient)
        if recipe.prox and self._taken:
            gradient.sub_(self.total[:rows], alpha=recipe.prox * self._step_size)
        self._taken += 1
        if optimizer := recipe.optimizer:
            gradient = optimizer.direction(gradient, self._now, self._memory, self._taken)
        if self._taken > 1:
            self.total[:rows].add_(gradient, alpha=1 / optimizer.step_scale if optimizer else 1)
        else:
            self.total = gradient / optimizer.step_scale if optimizer else gradient


def padded(
    records: Records, batches: Sequence[Ints], divisors: Sequence[int], device: torch.device
) -> tuple[Records, Tensor]:
    """Return a batch for each client, padded to one size, and each record's share in its mean."""
    lengths = np.array([*map(len, batches)])
    held = np.arange(max(1, lengths.max())) < lengths[:, None]
    rows = np.zeros(held.shape, dtype=np.int64)
    rows[held] = np.concatenate(batches)
    shares = (held / np.array(divisors)[:, None]).astype(np.float32)
    return records.take(rows.reshape(-1), device), torch.from_numpy(shares).to(device)


def _with(shared: Tensor, places: Tensor, local: Tensor | None) -> Tensor:
    if local is None:
        return shared
    return shared.index_copy(0, places.to(shared.device), local.to(shared.device))
