"""Scores the model on the held-out rows."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedlpl.data.split import positions_by_part
from fedlpl.defenses.turn import State
from fedlpl.errors import DivergenceError
from fedlpl.federation.base import Federation
from fedlpl.models.network import Network, Records, accuracy_and_loss
from fedlpl.results.simulation import CurvePoint
from fedlpl.runtime.randomness import torch_rng
from fedlpl.training.step import at_cut

_DIVERGED_LOSS = 1e4  # nats a record; guessing among a thousand classes costs 7


class HeldOut:
    """A federation's held-out rows, on which its model is scored."""

    def __init__(self, federation: Federation) -> None:
        self._data, self._protocol = federation.data, federation.protocol
        self._seed = federation.schedule.seed

    @cached_property
    def records(self) -> Records:
        """The rows, ready for the model."""
        return self._data.records.subset(self._data.split.held_out)

    def curve_point(
        self, network: Network, number: int, states: Sequence[State] = ()
    ) -> CurvePoint:
        """Return the learning curve's point after this round."""
        accuracy, loss = accuracy_and_loss(self.outputs(network, number, states), self.records)
        if not loss < _DIVERGED_LOSS:
            raise DivergenceError(
                f"the model that all clients share diverged by round {number} "
                f"(held-out loss {loss:.3g}); lower --learning-rate"
            )
        return CurvePoint(round=number, accuracy=accuracy, loss=loss)

    def outputs(self, network: Network, number: int, states: Sequence[State]) -> Tensor:
        """Return the model's outputs on the rows.

        Where clients keep layers of their own, each row is put to the model of a client like it.
        """
        protocol, local = self._protocol, self._protocol.recipe.local
        defended: Callable[[Tensor], Tensor] | None = None
        noise = torch_rng(self._seed, "held-out noise", number, device=network.device)
        network.draw_from(noise)
        if protocol.sharing.split:  # its server never has clean activations
            defended = partial(at_cut, protocol.defense, generator=noise)
        if not (local and states):
            return network.outputs(self.records, defended)
        weights, statistics = network.weights.clone(), network.statistics.clone()
        parts, outputs = positions_by_part(self._data.held_out_owners(self._seed), len(states)), []
        for rows, state in zip(parts, states, strict=True):
            if len(rows):
                network.load(local.own(weights, state), local.own_statistics(statistics, state))
                outputs.append(network.outputs(self.records.subset(rows), defended))
        network.load(weights, statistics)
        return torch.cat(outputs)[torch.from_numpy(np.argsort(np.concatenate(parts)))]
