"""Scores the model on the held-out rows."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedlpl.data.split import positions_by_part
from fedlpl.defenses.turn import State
from fedlpl.errors import DivergenceError
from fedlpl.federation.job import Job
from fedlpl.models.network import Network, accuracy_and_loss
from fedlpl.results.simulation import CurvePoint
from fedlpl.runtime.randomness import torch_rng
from fedlpl.training.step import at_cut

_DIVERGED_LOSS = 1e4  # nats a record; guessing among a thousand classes costs 7


def evaluated(job: Job, network: Network, number: int, states: Sequence[State] = ()) -> CurvePoint:
    """Return the learning curve's point after this round."""
    accuracy, loss = accuracy_and_loss(held_out_outputs(job, network, number, states), job.held_out)
    if not loss < _DIVERGED_LOSS:
        raise DivergenceError(
            f"the model that all clients share diverged by round {number} "
            f"(held-out loss {loss:.3g}); lower --learning-rate"
        )
    return CurvePoint(round=number, accuracy=accuracy, loss=loss)


def held_out_outputs(job: Job, network: Network, number: int, states: Sequence[State]) -> Tensor:
    """Return the model's outputs on the held-out rows.

    Where clients keep layers of their own, each row is put to the model of a client like it.
    """
    clients, local = job.clients, job.protocol.recipe.local
    defended: Callable[[Tensor], Tensor] | None = None
    noise = torch_rng(clients.schedule.seed, "held-out noise", number, device=clients.device)
    network.draw_from(noise)
    if clients.protocol.sharing.split:  # its server never has clean activations
        defended = partial(at_cut, clients.protocol.defense, generator=noise)
    if not (local and states):
        return network.outputs(job.held_out, defended)
    weights, statistics = network.weights.clone(), network.statistics.clone()
    parts, outputs = positions_by_part(job.scenario.held_out_owners, len(states)), []
    for rows, state in zip(parts, states, strict=True):
        if len(rows):
            network.load(local.own(weights, state), local.own_statistics(statistics, state))
            outputs.append(network.outputs(job.held_out.subset(rows), defended))
    network.load(weights, statistics)
    return torch.cat(outputs)[torch.from_numpy(np.argsort(np.concatenate(parts)))]
