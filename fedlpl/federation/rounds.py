"""Runs one federation from its first round to its last."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedlpl.federation import queries
from fedlpl.federation.client import client_app
from fedlpl.federation.evaluation import evaluated
from fedlpl.federation.flower_dp import NoisedAverage
from fedlpl.federation.grid import WorkerGrid, flower_contained, server_identity
from fedlpl.federation.job import Checkpointing, Job, Trained, TrainingState
from fedlpl.federation.server import Server
from fedlpl.federation.split import SplitServer
from fedlpl.federation.strategy import Aggregating, Continued, GradientSteps, QuickAverage, Recorder
from fedlpl.federation.wire import STATISTICS, WEIGHTS, pack, unpack
from fedlpl.models.network import Network
from fedlpl.runtime.workers import Workers
from fedlpl.sharing.view import View

_CURVE_POINTS = 15
_MIN_ROUNDS_APART = 10


def train(job: Job, workers: Workers, observe: Callable[[View], None]) -> Trained:
    """Train on our own Grid, which can stop and go on again."""
    clients, keeping = job.clients, job.checkpointing or Checkpointing(None)
    count, build = len(job.schedule.partitions), partial(client_app, clients)
    grid = WorkerGrid(workers, count, build, clients.cohort_size, job.schedule.attacker)
    for client, state in keeping.start.states.items() if keeping.start else ():
        grid.restore(client, state)

    def round_over(number: int, state: Callable[[], TrainingState]) -> None:
        if 0 < number < job.plan.rounds and keeping.due():
            keeping.keep(replace(state(), states=grid.states()))

    with server_identity():
        return train_on(grid, job, observe, keeping.start, round_over)


@flower_contained()
def train_on(
    grid: Grid,
    job: Job,
    observe: Callable[[View], None],
    start: TrainingState | None = None,
    round_over: Callable[[int, Callable[[], TrainingState]], None] = lambda number, state: None,
) -> Trained:
    """Train on any Grid whose nodes are numbered as `node_of` says."""
    clients, rounds, plan = job.clients, job.plan.rounds, job.plan
    network, cpu = clients.protocol.network(clients.device), torch.device("cpu")
    model = shared_tensors(network)
    start = start or TrainingState(0, model, [], 0.0, {})
    for name, tensor in model.items():  # no round may be left to do it
        tensor.copy_(start.model[name])
    curve, server = list(start.curve), Server(job, start.model)
    every = max(math.ceil(rounds / _CURVE_POINTS), 1 if plan.epochs else _MIN_ROUNDS_APART)
    if job.scenario.modality.heavy:  # scoring must not take longer than training
        every = max(every, math.ceil(2 * len(job.held_out) / (plan.clients * plan.batch_size)))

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
            states = queries.states(grid) if clients.protocol.recipe.local else ()
            curve.append(evaluated(job, network, number, states))
            started += time.perf_counter() - paused
        round_over(
            number,
            lambda: TrainingState(
                number, unpack(arrays, cpu) | server.state(), [*curve], seconds(), {}
            ),
        )

    strategy = Continued(_strategy(job, server, observe), start.round)
    strategy.start(grid, pack(model), rounds - start.round, evaluate_fn=evaluate)
    elapsed = seconds()
    queries.release(clients, grid, model, observe)
    states = queries.states(grid)
    messages = plan.senders * rounds
    return Trained(network.weights, network.statistics, curve, states, messages / elapsed)


def shared_tensors(network: Network) -> dict[str, Tensor]:
    """Return the network's own tensors that travel, by their names in a message."""
    both = {WEIGHTS: network.weights, STATISTICS: network.statistics}
    return {name: tensor for name, tensor in both.items() if len(tensor)}


def _strategy(job: Job, server: Server, observe: Callable[[View], None]) -> Strategy:
    protocol, schedule, device = job.protocol, job.schedule, job.clients.device
    step = protocol.sharing.server_step(protocol.step_size)
    strategy: Strategy = QuickAverage(step, schedule.present, server.shares)
    if noise := protocol.defense.at_server.server_noise(job.plan):
        # Flower's wrapper clips weights, so gradients become weights before it.
        average = QuickAverage(None, schedule.present)
        strategy = NoisedAverage(average, noise, protocol.step_size, schedule.seed)
        strategy = GradientSteps(strategy, step) if step else strategy
    if not protocol.defense.at_server.averages:
        strategy = Aggregating(strategy, protocol, schedule.seed, device)
    strategy = Recorder(strategy, observe, device, protocol.sharing, server)
    if protocol.sharing.split:
        strategy = SplitServer(
            strategy, protocol.network(device), observe, job.clients.records.loss, schedule.seed
        )
    return strategy
