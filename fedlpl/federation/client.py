"""The one Flower ClientApp."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from fedlpl.defenses.turn import State, Step
from fedlpl.federation.base import Clients
from fedlpl.federation.wire import (
    ARRAYS,
    ERASER,
    ERROR,
    LABELS,
    MOMENTS,
    ROWS,
    STATISTICS,
    TARGETS,
    WEIGHTS,
    Replies,
    arrays_of,
    pack,
    unpack,
)
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import torch_rng
from fedlpl.runtime.workers import load
from fedlpl.training.step import Trainer

_STATE = "fedlpl"
_NO_STATE = ArrayRecord()


class CohortApp(ClientApp):
    """A ClientApp that can take one training message for several clients with one protocol."""

    train_together: Callable[[Message, Sequence[Context]], Replies]


@dataclass(frozen=True)
class _Turn:
    """One client answering one message."""

    client: int
    number: int
    received: dict[str, Tensor]
    trainer: Trainer
    records: Records
    step: Step


def client_app(clients: Clients, own_device: torch.device | None = None) -> CohortApp:
    """Return the ClientApp of these clients. A worker's `own_device` need not be the server's."""
    app = CohortApp()
    if clients.protocol.defense.on_message or clients.cohort_size == 1:
        load(clients.protocol.defense.slow_imports)  # now, and not against a round's timeout
    schedule, device = clients.schedule, own_device or clients.device
    honest = attacker = Trainer(clients.protocol, device), clients.records
    if malicious := clients.malicious:
        attacker = (
            Trainer(malicious.protocol, device),
            replace(clients.records, secrets=malicious.secrets),
        )

    @cache
    def sizes(client: int) -> tuple[int, float, int]:
        held = len(schedule.partitions[client])
        return schedule.expected_size(client), schedule.highest_rate(client), held

    def step_of(context: Context, number: int, purpose: str = "noise") -> Step:
        size, rate, held = sizes(client := _client(context))
        draws = partial(torch_rng, schedule.seed, purpose, client, number, device=device)
        return Step(size, rate, draws, state_of(context, device), held)

    def begin(message: Message, context: Context, purpose: str = "noise") -> _Turn:
        client, received = _client(context), unpack(arrays_of(message), device)
        number = cast(int, message.content["config"]["server-round"])
        trainer, records = attacker if client == schedule.attacker else honest
        if STATISTICS in received:
            trainer.network.statistics.copy_(received[STATISTICS])
        return _Turn(client, number, received, trainer, records, step_of(context, number, purpose))

    @contextmanager
    def turn_of(message: Message, context: Context, purpose: str = "noise") -> Iterator[_Turn]:
        yield (turn := begin(message, context, purpose))
        remember(context, turn.step.state)

    def batches(turn: _Turn) -> list[Records]:
        drawn = schedule.draw(turn.client, turn.number).batches
        return [turn.records.take(rows, device) for rows in drawn]

    def training_replies(turn: _Turn, sent: Tensor) -> Replies:
        arrays = {WEIGHTS: sent}
        if STATISTICS in turn.received:
            arrays[STATISTICS] = turn.trainer.network.statistics[None].clone()
        # The planned size. A Poisson batch's real one, or a tiny client's, voids a guarantee.
        examples = schedule.batching.size * schedule.batching.steps
        return Replies(arrays, examples)

    def train_together(message: Message, contexts: Sequence[Context]) -> Replies:
        first = begin(message, contexts[0])
        weights, number = first.received[WEIGHTS], first.number
        steps = [first.step, *(step_of(context, number) for context in contexts[1:])]
        drawn = [schedule.draw(_client(context), number).batches for context in contexts]
        sent = first.trainer.messages(weights, first.records, drawn, steps)
        sent = clients.protocol.sharing.reply(weights, sent, clients.protocol.step_size)
        for step, context in zip(steps, contexts, strict=True):
            remember(context, step.state)
        return training_replies(first, sent)

    app.train_together = train_together

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return train_together(message, [context]).to([message])[0]

    @app.train("forward")
    def forward(message: Message, context: Context) -> Message:
        with turn_of(message, context) as turn:
            (batch,) = batches(turn)
            rows = turn.trainer.forward(turn.received[WEIGHTS], batch, turn.step)
            targets = {} if batch.targets is None else {TARGETS: batch.targets}
            return _reply(message, pack({ROWS: rows, LABELS: batch.labels, **targets}))

    @app.train("backward")
    def backward(message: Message, context: Context) -> Message:
        with turn_of(message, context) as turn:
            (batch,) = batches(turn)
            weights, error = turn.received[WEIGHTS], turn.received[ERROR]
            sent = turn.trainer.backward(weights, batch, error, turn.step)
            return training_replies(turn, sent[None]).to([message])[0]

    @app.query("moments")
    def moments(message: Message, context: Context) -> Message:
        with turn_of(message, context, "moments noise") as turn:
            held = turn.records.subset(schedule.partitions[turn.client])
            sent = turn.trainer.moments(turn.received[WEIGHTS], held, turn.step)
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


def remember(context: Context, state: State) -> None:
    """Keep a client's state in its Flower context, and off the GPU, which all would fill."""
    if state:
        context.state[_STATE] = pack({name: tensor.cpu() for name, tensor in state.items()})


def state_of(context: Context, device: torch.device) -> State:
    """Return the state that `remember` kept, or an empty one."""
    return unpack(_state(context), device) if _STATE in context.state else {}


def _client(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _reply(message: Message, arrays: ArrayRecord) -> Message:
    return Message(RecordDict({ARRAYS: arrays}), reply_to=message)


def _state(context: Context) -> ArrayRecord:
    return cast(ArrayRecord, context.state.get(_STATE, _NO_STATE))
