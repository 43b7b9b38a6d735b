"""Sends one model to chosen clients again and again, and shows what they answer."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from flwr.app import ConfigRecord
from torch import Tensor

from fedlpl.defenses.turn import State
from fedlpl.federation import queries
from fedlpl.federation.client import client_app
from fedlpl.federation.grid import WorkerGrid, flower_contained, node_of, server_identity
from fedlpl.federation.job import Job
from fedlpl.federation.rounds import shared_tensors
from fedlpl.federation.server import Server
from fedlpl.federation.split import SplitServer
from fedlpl.federation.strategy import QuickAverage, Recorder
from fedlpl.federation.wire import ERASER, WEIGHTS, pack, request
from fedlpl.runtime.workers import LocalWorkers
from fedlpl.sharing.view import RoundView, View


def ask_at_fixed_weights(
    job: Job,
    states: Sequence[State],
    turns: Iterable[tuple[int, Sequence[int]]],
    observe: Callable[[View], None],
) -> None:
    """Ask each round's senders, who answer every time from the `states` that training left."""
    clients, sharing, device = job.clients, job.plan.sharing, job.clients.device
    workers = LocalWorkers(job.scenario.study.timeout)
    with flower_contained(), server_identity():
        grid = WorkerGrid(workers, job.plan.clients, partial(client_app, clients))
        model = shared_tensors(job.protocol.network(device))
        if job.protocol.erased:
            model[ERASER] = queries.eraser(grid, model, device)
        for number, senders in turns:
            for client in senders:
                grid.restore(client, states[client] if states else {})
            if sharing.split:
                _split_round(job, grid, number, senders, model, observe)
                continue
            if sharing.activations:
                observe(queries.records(grid, "query.release", number, senders, model, device))
                continue
            asks = [request(node_of(client), "train", number, model) for client in senders]
            replies = queries.answers(grid, asks, device, f"in round {number}")
            sent = sharing.message(
                weights := model[WEIGHTS], torch.stack([x[WEIGHTS] for x in replies])
            )
            observe(RoundView(number, weights, tuple(senders), sent, weights))


def _split_round(
    job: Job,
    grid: WorkerGrid,
    number: int,
    senders: Sequence[int],
    model: dict[str, Tensor],
    observe: Callable[[View], None],
) -> None:
    """Show the activations, and then the gradients that the clients send for their layers."""
    device, protocol = job.clients.device, job.protocol
    recorder = Recorder(
        QuickAverage(None, lambda _: senders), observe, device, protocol.sharing, Server(job, {})
    )
    server = SplitServer(
        recorder, protocol.network(device), observe, job.clients.records.loss, job.schedule.seed
    )
    asks = server.configure_train(number, pack(model), ConfigRecord(), grid)
    server.aggregate_train(number, grid.send_and_receive(asks))
