"""The one Flower ClientApp."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from fedlpl.defenses.base import Step
from fedlpl.federation.wire import (
    ARRAYS,
    ERASER,
    ERROR,
    LABELS,
    MOMENTS,
    ROWS,
    STATISTICS,
    WEIGHTS,
    arrays_of,
    pack,
    unpack,
)
from fedlpl.models.network import Records
from fedlpl.randomness import torch_rng
from fedlpl.step import Protocol, Trainer
from fedlpl.trace.truth import Releases, Schedule

_STATE = "fedlpl"
_NO_STATE = ArrayRecord()


@dataclass(frozen=True)
class Rogue:
    """An active attacker among the clients: its own protocol, and the secrets that it trains on."""

    protocol: Protocol
    secrets: Tensor


@dataclass(frozen=True)
class Clients:
    """All that the clients hold between them. Each reads only the rows that it is scheduled."""

    protocol: Protocol
    records: Records
    schedule: Schedule
    device: torch.device
    releases: Releases | None = None
    rogue: Rogue | None = None


@dataclass(frozen=True)
class _Turn:
    """One client answering one message."""

    client: int
    number: int
    received: dict[str, Tensor]
    trainer: Trainer
    records: Records
    step: Step


def client_app(clients: Clients) -> ClientApp:
    app = ClientApp()
    schedule, device = clients.schedule, clients.device
    honest = attacker = Trainer(clients.protocol, device), clients.records
    if rogue := clients.rogue:
        attacker = Trainer(rogue.protocol, device), replace(clients.records, secrets=rogue.secrets)

    @contextmanager
    def turn_of(message: Message, context: Context, purpose: str = "noise") -> Iterator[_Turn]:
        client = int(context.node_config["partition-id"])
        number = cast(int, message.content["config"]["server-round"])
        trainer, records = attacker if client == schedule.roles.attacker else honest
        received = unpack(arrays_of(message), device)
        if STATISTICS in received:
            trainer.network.statistics.copy_(received[STATISTICS])
        step = Step(
            schedule.expected_size(client),
            schedule.highest_rate(client),
            torch_rng(schedule.seed, purpose, client, number, device=device),
            unpack(_state(context), device),
        )
        yield _Turn(client, number, received, trainer, records, step)
        if step.state:
            context.state[_STATE] = pack(step.state)

    def batches(turn: _Turn) -> list[Records]:
        drawn = schedule.draw(turn.client, turn.number).batches
        return [turn.records.take(rows, device) for rows in drawn]

    def training_reply(message: Message, turn: _Turn, sent: Tensor) -> Message:
        arrays = {WEIGHTS: sent}
        if STATISTICS in turn.received:
            arrays[STATISTICS] = turn.trainer.network.statistics
        # The planned size. A Poisson batch's real one, or a tiny client's, voids a guarantee.
        metrics = MetricRecord({"num-examples": schedule.batching.size * schedule.batching.steps})
        return Message(RecordDict({ARRAYS: pack(arrays), "metrics": metrics}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        with turn_of(message, context) as turn:
            weights = turn.received[WEIGHTS]
            sent = turn.trainer.message(weights, batches(turn), turn.step)
            if clients.protocol.share == "updates":
                sent = weights - clients.protocol.learning_rate * sent
            return training_reply(message, turn, sent)

    @app.train("forward")
    def forward(message: Message, context: Context) -> Message:
        with turn_of(message, context) as turn:
            (batch,) = batches(turn)
            rows = turn.trainer.forward(turn.received[WEIGHTS], batch, turn.step)
            return _reply(message, pack({ROWS: rows, LABELS: batch.labels}))

    @app.train("backward")
    def backward(message: Message, context: Context) -> Message:
        with turn_of(message, context) as turn:
            (batch,) = batches(turn)
            weights, error = turn.received[WEIGHTS], turn.received[ERROR]
            sent = turn.trainer.backward(weights, batch, error, turn.step)
            return training_reply(message, turn, sent)

    @app.query("moments")
    def moments(message: Message, context: Context) -> Message:
        with turn_of(message, context, "moments noise") as turn:
            own = turn.records.subset(schedule.partitions[turn.client])
            sent = turn.trainer.moments(turn.received[WEIGHTS], own, turn.step)
            return _reply(message, pack({MOMENTS: sent}))

    @app.query("release")
    def release(message: Message, context: Context) -> Message:
        assert clients.releases is not None
        with turn_of(message, context, "release noise") as turn:
            batch = turn.records.take(clients.releases.of(turn.client, turn.number), device)
            weights, eraser = turn.received[WEIGHTS], turn.received.get(ERASER)
            rows = turn.trainer.release(weights, batch, turn.step, eraser)
            return _reply(message, pack({ROWS: rows, LABELS: batch.labels}))

    @app.query("state")
    def state(message: Message, context: Context) -> Message:
        """For the experimenter's accounts after the run. No attack sees it."""
        return _reply(message, _state(context))

    return app


def _reply(message: Message, arrays: ArrayRecord) -> Message:
    return Message(RecordDict({ARRAYS: arrays}), reply_to=message)


def _state(context: Context) -> ArrayRecord:
    return cast(ArrayRecord, context.state.get(_STATE, _NO_STATE))
