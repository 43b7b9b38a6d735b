"""The one Flower ClientApp."""

from dataclasses import dataclass
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedlpl.defenses.base import Step
from fedlpl.federation.wire import ARRAYS, WEIGHTS, arrays_of, pack, unpack, vector
from fedlpl.models.network import Records
from fedlpl.randomness import torch_rng
from fedlpl.step import Protocol, Trainer
from fedlpl.trace.truth import Schedule

_STATE = "fedlpl"
_NO_STATE = ArrayRecord()


@dataclass(frozen=True)
class Clients:
    """All that the clients hold between them. Each reads only the rows that it is scheduled."""

    protocol: Protocol
    records: Records
    schedule: Schedule
    device: torch.device


def client_app(clients: Clients) -> ClientApp:
    app = ClientApp()
    protocol, schedule, device = clients.protocol, clients.schedule, clients.device
    trainer = Trainer(protocol, device)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = int(context.node_config["partition-id"])
        number = cast(int, message.content["config"]["server-round"])
        weights = vector(arrays_of(message), device)
        step = Step(
            schedule.expected_size(client),
            schedule.highest_rate(client),
            torch_rng(schedule.seed, "noise", client, number, device=device),
            unpack(_state(context), device),
        )
        rows = schedule.draw(client, number).batches
        sent = trainer.message(weights, [clients.records.take(r, device) for r in rows], step)
        if protocol.share == "updates":
            sent = weights - protocol.learning_rate * sent
        if step.state:
            context.state[_STATE] = pack(step.state)
        # The expected size: a Poisson batch's real size would void the guarantee.
        metrics = MetricRecord({"num-examples": step.expected_size * len(rows)})
        content = RecordDict({ARRAYS: pack({WEIGHTS: sent}), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.query("state")
    def state(message: Message, context: Context) -> Message:
        """For the experimenter's accounts after the run. No attack sees it."""
        return Message(RecordDict({ARRAYS: _state(context)}), reply_to=message)

    return app


def _state(context: Context) -> ArrayRecord:
    return cast(ArrayRecord, context.state.get(_STATE, _NO_STATE))
