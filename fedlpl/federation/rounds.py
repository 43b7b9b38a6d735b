"""A federation's rounds, as a generator of what its server sees."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedlpl.defenses.eraser import fit_eraser
from fedlpl.defenses.turn import State
from fedlpl.federation.base import Federation, Trained
from fedlpl.federation.client import client_app
from fedlpl.federation.evaluation import HeldOut
from fedlpl.federation.flower_dp import NoisedAverage
from fedlpl.federation.grid import (
    NumberedGrid,
    WorkerGrid,
    client_of,
    flower_contained,
    node_of,
    server_identity,
)
from fedlpl.federation.server import (
    Aggregating,
    GradientSteps,
    QuickAverage,
    Recorder,
    Server,
    SplitServer,
    in_client_order,
    record_view,
)
from fedlpl.federation.wire import (
    ERASER,
    MOMENTS,
    STATISTICS,
    WEIGHTS,
    arrays_of,
    pack,
    request,
    unpack,
)
from fedlpl.models.network import Network
from fedlpl.runtime.workers import Workers
from fedlpl.sharing.view import RecordView, RoundView, View
from fedlpl.storage.checkpoints import TrainingState

_CURVE_POINTS = 15
_MIN_ROUNDS_APART = 10
_CPU = torch.device("cpu")


def worker_grid(
    federation: Federation, workers: Workers, start: TrainingState | None
) -> WorkerGrid:
    """Return a Grid of the federation's clients on these workers, with their states at `start`."""
    clients = federation.clients
    build, attacker = partial(client_app, clients), federation.schedule.attacker
    grid = WorkerGrid(workers, federation.plan.clients, build, clients.cohort_size, attacker)
    for client, state in start.states.items() if start else ():
        grid.restore(client, state)
    return grid


class TrainingLoop:
    """Trains a federation on a Grid, from its first round or from `start`."""

    def __init__(
        self, federation: Federation, grid: NumberedGrid, start: TrainingState | None = None
    ) -> None:
        self._federation, self._grid, self._held_out = federation, grid, HeldOut(federation)
        self._network = federation.protocol.network(federation.clients.device)
        self._model = _shared_tensors(self._network)
        start = start or TrainingState(0, self._model, [], 0.0, {})
        for name, tensor in self._model.items():
            tensor.copy_(start.model[name])
        self._arrays, self._server = pack(self._model), Server(federation, start.model)
        self._round, self._curve = start.round, list(start.curve)
        self._began = time.perf_counter() - start.seconds

    def views(self) -> Generator[View]:
        """Yield each round, and then any records that the clients send after training."""
        federation, grid, seen = self._federation, self._grid, list[View]()
        identity = server_identity() if isinstance(grid, WorkerGrid) else nullcontext()
        with flower_contained(), identity:
            strategy = _strategy(federation, self._server, seen.append)
            for number in range(self._round + 1, federation.plan.rounds + 1):
                if federation.plan.sharing.split:  # its clients answer while a round is configured
                    yield from _emptied(seen)
                asked = strategy.configure_train(number, self._arrays, ConfigRecord(), grid)
                replies = grid.send(asked)
                yield from _emptied(seen)  # the attacker reads these while the clients work
                self._score()
                self._arrays = strategy.aggregate_train(number, replies())[0] or self._arrays
                self._round = number
            yield from seen
            self._score()
            self._seconds = time.perf_counter() - self._began
            yield from _released(federation, grid, self._model)
            self._states = _states(grid)

    def state(self) -> TrainingState:
        """Return all that it needs to go on after the round that was last yielded."""
        assert isinstance(self._grid, WorkerGrid)
        self._score()
        model = unpack(self._arrays, _CPU) | self._server.state()
        seconds = time.perf_counter() - self._began
        return TrainingState(self._round, model, [*self._curve], seconds, self._grid.states())

    def trained(self) -> Trained:
        """Return what it left, once all its views were taken."""
        plan, network = self._federation.plan, self._network
        speed = plan.senders * plan.rounds / self._seconds
        return Trained(network.weights, network.statistics, self._curve, self._states, speed)

    def _score(self) -> None:
        """Add the latest round to the learning curve, if it is one of its points."""
        federation, plan, number = self._federation, self._federation.plan, self._round
        every = max(math.ceil(plan.rounds / _CURVE_POINTS), 1 if plan.epochs else _MIN_ROUNDS_APART)
        if federation.data.modality.heavy:  # scoring must not take longer than training
            rows = len(federation.data.split.held_out)
            every = max(every, math.ceil(2 * rows / (plan.clients * plan.batch_size)))
        is_due = number % every == 0 or number == plan.rounds
        if not is_due or (self._curve and self._curve[-1].round == number):
            return
        paused = time.perf_counter()
        for name, tensor in unpack(self._arrays, self._network.device).items():
            self._model[name].copy_(tensor)
        states = _states(self._grid) if federation.protocol.recipe.local else ()
        self._curve.append(self._held_out.curve_point(self._network, number, states))
        self._began += time.perf_counter() - paused  # which is no part of the rounds


def at_fixed_weights(
    federation: Federation,
    workers: Workers,
    states: Sequence[State],
    turns: Iterable[tuple[int, Sequence[int]]],
) -> Iterator[View]:
    """Yield what each round's senders answer to one model, always from the same `states`."""
    clients, sharing = federation.clients, federation.plan.sharing
    with flower_contained(), server_identity():
        grid = WorkerGrid(workers, federation.plan.clients, partial(client_app, clients))
        model = _shared_tensors(federation.protocol.network(clients.device))
        if federation.protocol.erased:
            model[ERASER] = _eraser(grid, model, clients.device)
        for number, senders in turns:
            for client in senders:
                grid.restore(client, states[client] if states else {})
            if sharing.split:
                yield from _split_round(federation, grid, number, senders, model)
            elif clients.releases:
                yield _records(grid, number, senders, model, clients.device)
            else:
                asks = [request(node_of(client), "train", number, model) for client in senders]
                replies = _answers(grid, asks, clients.device, f"in round {number}")
                weights, sent = model[WEIGHTS], torch.stack([reply[WEIGHTS] for reply in replies])
                messages, before, moved = sharing.message(weights, sent), None, None
                if STATISTICS in model:
                    before = model[STATISTICS]
                    moved = torch.stack([reply[STATISTICS] for reply in replies]) - before
                yield RoundView(number, weights, tuple(senders), messages, weights, before, moved)


def _emptied(views: list[View]) -> Iterator[View]:
    while views:
        yield views.pop(0)


def _shared_tensors(network: Network) -> dict[str, Tensor]:
    """Return the network's own tensors that travel, by their names in a message."""
    both = {WEIGHTS: network.weights, STATISTICS: network.statistics}
    return {name: tensor for name, tensor in both.items() if len(tensor)}


def _strategy(federation: Federation, server: Server, observe: Callable[[View], None]) -> Strategy:
    protocol, schedule, device = federation.protocol, federation.schedule, federation.clients.device
    step = protocol.sharing.server_step(protocol.step_size)
    strategy: Strategy = QuickAverage(step, schedule.present, server.shares)
    if noise := protocol.defense.at_server.server_noise(federation.plan):
        # Flower's wrapper clips weights, so gradients become weights before it.
        average = QuickAverage(None, schedule.present)
        strategy = NoisedAverage(average, noise, protocol.step_size, schedule.seed)
        strategy = GradientSteps(strategy, step) if step else strategy
    if not protocol.defense.at_server.averages:
        strategy = Aggregating(strategy, protocol, schedule.seed, device)
    return _recording(federation, strategy, server, observe)


def _recording(
    federation: Federation, inner: Strategy, server: Server, observe: Callable[[View], None]
) -> Strategy:
    """Return the strategy that shows `observe` all that the server gets."""
    protocol, clients = federation.protocol, federation.clients
    recorder = Recorder(inner, observe, clients.device, protocol.sharing, server)
    if not protocol.sharing.split:
        return recorder
    network = protocol.network(clients.device)
    return SplitServer(recorder, network, observe, clients.records.loss, clients.schedule.seed)


def _split_round(
    federation: Federation,
    grid: Grid,
    number: int,
    senders: Sequence[int],
    model: dict[str, Tensor],
) -> list[View]:
    """Return the activations, and then the gradients that the clients send for their layers."""
    seen, average = list[View](), QuickAverage(None, lambda _: senders)
    server = _recording(federation, average, Server(federation, {}), seen.append)
    asks = server.configure_train(number, pack(model), ConfigRecord(), grid)
    server.aggregate_train(number, grid.send_and_receive(asks))
    return seen


def _released(federation: Federation, grid: Grid, model: dict[str, Tensor]) -> Iterator[View]:
    """Yield the records that clients send after training, if any, a part at a time."""
    releases, device = federation.clients.releases, federation.clients.device
    if releases is None:
        return
    if federation.protocol.erased:
        model = model | {ERASER: _eraser(grid, model, device)}
    for part in range(releases.parts):
        yield _records(grid, part, releases.senders(part), model, device)


def _records(
    grid: Grid,
    number: int,
    senders: Sequence[int],
    model: Mapping[str, Tensor],
    device: torch.device,
) -> RecordView:
    """Ask these clients for a row about each record in this part of their release."""
    nodes = [node_of(client) for client in senders]
    sent = _answers(grid, [request(node, "query.release", number, model) for node in nodes], device)
    return record_view(number, model, dict(zip(nodes, sent, strict=True)))


def _eraser(grid: Grid, model: dict[str, Tensor], device: torch.device) -> Tensor:
    """Fit LEACE's eraser to the clients' moments, one at a time since a wide layer's are large."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for node in grid.get_node_ids():
        (answer,) = _answers(grid, [request(node, "query.moments", 0, model)], device)
        total = total + answer[MOMENTS]
    return fit_eraser(total)


def _states(grid: Grid) -> list[State]:
    """Return every client's state, on the CPU."""
    if isinstance(grid, WorkerGrid):  # it has them at hand, and there may be many thousands
        held = grid.states()
        return [held.get(client_of(node), {}) for node in grid.get_node_ids()]
    queries = [request(node, "query.state", 0, {}) for node in grid.get_node_ids()]
    return _answers(grid, queries, _CPU)


def _answers(
    grid: Grid, queries: list[Message], device: torch.device, when: str = "after the last round"
) -> list[dict[str, Tensor]]:
    """Send queries, and return the replies' tensors in client order. `when` dates a failure."""
    replies = in_client_order(grid.send_and_receive(queries), when)
    return [unpack(arrays_of(reply), device) for reply in replies]
