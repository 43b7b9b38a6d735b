"""Runs one federation from its first round to its last."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedlpl.defenses.base import ServerNoise
from fedlpl.defenses.turn import State
from fedlpl.errors import RunError
from fedlpl.federation import queries
from fedlpl.federation.client import Clients, client_app
from fedlpl.federation.flower_dp import NoisedAverage
from fedlpl.federation.grid import WorkerGrid, flower_contained, server_identity
from fedlpl.federation.split import SplitLearning
from fedlpl.federation.strategy import Continued, GradientSteps, QuickAverage, Recorder
from fedlpl.federation.wire import STATISTICS, WEIGHTS, pack, unpack
from fedlpl.models.network import Network, Records
from fedlpl.results.simulation import CurvePoint
from fedlpl.runtime.randomness import torch_rng
from fedlpl.runtime.workers import Workers
from fedlpl.sharing.view import View
from fedlpl.training.step import at_cut

_CHECKPOINTS = 15
_MIN_ROUNDS_APART = 10
_DIVERGED_LOSS = 1e4  # nats a record; guessing among a thousand classes costs 7


@dataclass(frozen=True)
class Trained:
    weights: Tensor
    statistics: Tensor
    curve: list[CurvePoint]
    states: list[State]
    updates_per_second: float


@dataclass(frozen=True)
class TrainingState:
    """All that training needs to go on after a round. `states` are by client."""

    round: int
    model: dict[str, Tensor]
    curve: list[CurvePoint]
    seconds: float
    states: dict[int, State]


@dataclass(frozen=True)
class Checkpointing:
    """Training goes on from `start`. After a round, it is kept if that is `due`."""

    start: TrainingState | None
    due: Callable[[], bool] = lambda: False
    keep: Callable[[TrainingState], None] = lambda standing: None


def train(
    clients: Clients,
    rounds: int,
    held_out: Records,
    workers: Workers,
    observe: Callable[[View], None],
    server_noise: ServerNoise | None = None,
    checkpointing: Checkpointing | None = None,
) -> Trained:
    """On our own Grid, which can stop and go on again."""
    schedule = clients.schedule
    build = partial(client_app, clients)
    count, alone = len(schedule.partitions), schedule.roles.attacker
    grid = WorkerGrid(workers, count, build, clients.cohort_size, alone)
    start = checkpointing.start if checkpointing else None
    for client, state in start.states.items() if start else ():
        grid.restore(client, state)

    def round_over(number: int, standing: Callable[[], TrainingState]) -> None:
        if checkpointing and 0 < number < rounds and checkpointing.due():
            checkpointing.keep(replace(standing(), states=grid.states()))

    with server_identity():
        return train_on(grid, clients, rounds, held_out, observe, server_noise, start, round_over)


@flower_contained()
def train_on(
    grid: Grid,
    clients: Clients,
    rounds: int,
    held_out: Records,
    observe: Callable[[View], None],
    server_noise: ServerNoise | None = None,
    start: TrainingState | None = None,
    round_over: Callable[[int, Callable[[], TrainingState]], None] = lambda number, standing: None,
) -> Trained:
    """On any Grid whose nodes are numbered as `node_of` says."""
    network, cpu = clients.protocol.network(clients.device), torch.device("cpu")
    model = {WEIGHTS: network.weights}
    if len(network.statistics):
        model[STATISTICS] = network.statistics
    start = start or TrainingState(0, model, [], 0.0, {})
    for name, tensor in start.model.items():  # no round may be left to do it
        model[name].copy_(tensor)
    curve = list(start.curve)
    every = max(math.ceil(rounds / _CHECKPOINTS), _MIN_ROUNDS_APART)
    if held_out.inputs.dim() > 2:  # scoring images must not take longer than training on them
        a_round = len(clients.schedule.partitions) * clients.schedule.batching.size
        every = max(every, math.ceil(2 * len(held_out) / a_round))

    started = time.perf_counter()

    def seconds() -> float:
        """Of the rounds alone: scoring the model on held-out rows is no part of them."""
        return start.seconds + time.perf_counter() - started

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        nonlocal started
        if not number and start.round:  # it was evaluated before it stopped
            return
        number += start.round
        if number % every == 0 or number == rounds:
            paused = time.perf_counter()
            for name, tensor in unpack(arrays, clients.device).items():
                model[name].copy_(tensor)
            curve.append(checkpoint(clients, network, held_out, number))
            started += time.perf_counter() - paused
        round_over(
            number, lambda: TrainingState(number, unpack(arrays, cpu), [*curve], seconds(), {})
        )

    strategy = Continued(_strategy(clients, observe, server_noise), start.round)
    strategy.start(grid, pack(start.model), rounds - start.round, evaluate_fn=evaluate)
    elapsed = seconds()
    queries.release(clients, grid, model, observe)
    states = queries.states(grid)
    messages = sum(len(clients.schedule.present(number + 1)) for number in range(rounds))
    return Trained(network.weights, network.statistics, curve, states, messages / elapsed)


def _strategy(
    clients: Clients, observe: Callable[[View], None], server_noise: ServerNoise | None
) -> Strategy:
    protocol, schedule = clients.protocol, clients.schedule
    step = None if protocol.share == "updates" else protocol.learning_rate
    strategy: Strategy = QuickAverage(step, schedule.present)
    if server_noise:  # Flower's wrapper clips weights, so gradients become weights before it
        average = QuickAverage(None, schedule.present)
        strategy = NoisedAverage(average, server_noise, protocol.learning_rate, schedule.seed)
        strategy = GradientSteps(strategy, step) if step else strategy
    if protocol.split:
        strategy = SplitLearning(strategy, protocol.network(clients.device), observe)
    return Recorder(strategy, observe, clients.device, protocol.share == "updates")


def checkpoint(clients: Clients, network: Network, held_out: Records, number: int) -> CurvePoint:
    defended: Callable[[Tensor], Tensor] | None = None
    noise = torch_rng(clients.schedule.seed, "held-out noise", number, device=clients.device)
    network.draw_from(noise)
    if clients.protocol.split:  # its server never has clean activations
        defended = partial(at_cut, clients.protocol.defense, generator=noise)
    accuracy, loss = network.evaluate(held_out, defended)
    if not loss < _DIVERGED_LOSS:
        raise RunError(
            f"the model that all clients share diverged by round {number} "
            f"(held-out loss {loss:.3g}); lower --learning-rate"
        )
    return CurvePoint(round=number, accuracy=accuracy, loss=loss)
