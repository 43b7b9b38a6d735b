"""Runs one federation from its first round to its last."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from fedlpl.defenses.base import ServerNoise, State
from fedlpl.errors import RunError
from fedlpl.federation.client import Clients, client_app
from fedlpl.federation.flower_dp import NoisedAverage
from fedlpl.federation.grid import WorkerGrid, server_identity
from fedlpl.federation.strategy import GradientSteps, Recorder, in_client_order
from fedlpl.federation.wire import WEIGHTS, arrays_of, pack, unpack, vector
from fedlpl.models.network import Network, Records
from fedlpl.result import Checkpoint
from fedlpl.scheduling import Workers
from fedlpl.trace.view import RoundView

_CHECKPOINTS = 20
_DIVERGED_LOSS = 1e4  # nats a record; guessing among a thousand classes costs 7


@dataclass(frozen=True)
class Trained:
    weights: Tensor
    curve: list[Checkpoint]
    states: list[State]
    updates_per_second: float


@contextmanager
def _flower_contained() -> Iterator[None]:
    """Flower logs several lines a round and draws on the global `random`. Keep both to the run."""
    logger = logging.getLogger("flwr")
    level, state = logger.level, random.getstate()
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        random.setstate(state)


@_flower_contained()
def train(
    clients: Clients,
    rounds: int,
    held_out: Records,
    workers: Workers,
    observe: Callable[[RoundView], None],
    server_noise: ServerNoise | None = None,
) -> Trained:
    protocol, count = clients.protocol, len(clients.schedule.partitions)
    network = Network(protocol.model, clients.device)
    curve: list[Checkpoint] = []

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        if number % math.ceil(rounds / _CHECKPOINTS) and number != rounds:
            return
        network.load(vector(arrays, clients.device))
        accuracy, loss = network.evaluate(held_out)
        if not loss < _DIVERGED_LOSS:
            raise RunError(
                f"the model that all clients share diverged by round {number} "
                f"(held-out loss {loss:.3g}); lower --learning-rate"
            )
        curve.append(Checkpoint(round=number, accuracy=accuracy, loss=loss))

    strategy: Strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=1, min_available_nodes=1)
    if server_noise:
        seed = clients.schedule.seed
        strategy = NoisedAverage(strategy, server_noise, protocol.learning_rate, seed)
    if protocol.share == "gradients":
        strategy = GradientSteps(strategy, protocol.learning_rate)
    strategy = Recorder(strategy, observe, clients.device, protocol.share == "updates")
    grid = WorkerGrid(workers, count, partial(client_app, clients))
    with server_identity():
        started = time.perf_counter()
        strategy.start(grid, pack({WEIGHTS: network.weights}), rounds, evaluate_fn=evaluate)
        elapsed = time.perf_counter() - started
        states = _client_states(grid)
    return Trained(network.weights, curve, states, count * rounds / elapsed)


def _client_states(grid: WorkerGrid) -> list[State]:
    queries = [Message(RecordDict(), node, "query.state") for node in grid.get_node_ids()]
    replies = in_client_order(grid.send_and_receive(queries), "after the last round")
    return [unpack(arrays_of(reply), torch.device("cpu")) for reply in replies]
