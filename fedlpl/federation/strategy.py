"""The honest-but-curious server: strategies that wrap any stock Flower strategy."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from fedlpl.defenses.custom import checked_aggregate
from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation.grid import DIVERGED, client_of, node_of
from fedlpl.federation.server import Server
from fedlpl.federation.wire import (
    ERASER,
    LABELS,
    ROWS,
    STATISTICS,
    WEIGHTS,
    arrays_of,
    mean,
    pack,
    stacked,
    to_array,
    to_tensor,
    vector,
)
from fedlpl.runtime.randomness import torch_rng
from fedlpl.sharing.view import RecordView, RoundView
from fedlpl.sharing.ways import Sharing
from fedlpl.training.step import Protocol

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class Wrapper(Strategy):
    """Passes everything on to `inner`, and remembers the weights that were sent out."""

    def __init__(self, inner: Strategy) -> None:
        self.inner = inner
        self.sent = ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.sent = arrays
        return self.inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        return self.inner.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.inner.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.inner.summary()


class Continued(Wrapper):
    """A strategy that goes on from a checkpoint.

    Flower counts rounds from one. To `inner`, they follow the rounds that are `done`.
    """

    def __init__(self, inner: Strategy, done: int) -> None:
        super().__init__(inner)
        self._done = done

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.inner.configure_train(self._done + server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        return self.inner.aggregate_train(self._done + server_round, replies)


class GradientSteps(Wrapper):
    """Turns each gradient into one step from the weights, which stock strategies aggregate."""

    def __init__(self, inner: Strategy, learning_rate: float) -> None:
        super().__init__(inner)
        self._learning_rate = learning_rate

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = list(replies)
        cpu = torch.device("cpu")
        weights = vector(self.sent, cpu)
        for reply in replies:
            record = arrays_of(reply)
            record[WEIGHTS] = to_array(weights.sub(vector(record, cpu), alpha=self._learning_rate))
        return self.inner.aggregate_train(server_round, replies)


class QuickAverage(FedAvg):
    """FedAvg to rounding, at a fraction of its cost for each reply.

    With a learning rate the replies are gradients, and it does what `GradientSteps` adds too.
    `present` names each round's clients, which Flower would draw from the global `random`, and
    `shares` gives their weights.
    """

    def __init__(
        self,
        learning_rate: float | None,
        present: Callable[[int], Sequence[int]],
        shares: Callable[[Sequence[int]], Tensor | None] = lambda clients: None,
    ) -> None:
        super().__init__(fraction_evaluate=0.0)
        self._learning_rate = learning_rate
        self._present = present
        self._shares = shares
        self._sent = ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [
            Message(content, node_of(c), MessageType.TRAIN) for c in self._present(server_round)
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        sent = {client_of(reply.metadata.src_node_id): arrays_of(reply) for reply in replies}
        records, shares = list(sent.values()), self._shares(list(sent))
        means = {name: mean([record[name] for record in records], shares) for name in records[0]}
        if self._learning_rate is not None:
            weights = vector(self._sent, torch.device("cpu"))
            means[WEIGHTS] = weights.sub_(means[WEIGHTS], alpha=self._learning_rate)
        return pack(means), None


class Aggregating(Wrapper):
    """Steps along what a defense's `aggregate` makes of the messages, in place of their mean."""

    def __init__(
        self, inner: Strategy, protocol: Protocol, seed: int, device: torch.device
    ) -> None:
        super().__init__(inner)
        self._protocol, self._seed, self._device = protocol, seed, device

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies, protocol, device = list(replies), self._protocol, self._device
        weights = vector(self.sent, device)
        sent = stacked([arrays_of(reply)[WEIGHTS] for reply in replies], device)
        messages = protocol.sharing.message(weights, sent) / protocol.scale
        generator = torch_rng(self._seed, "aggregation", server_round, device=device)
        step = checked_aggregate(protocol.defense.at_server, messages, generator)
        arrays, metrics = self.inner.aggregate_train(server_round, replies)
        assert arrays is not None
        arrays[WEIGHTS] = to_array(weights.sub(step, alpha=protocol.step_size))
        return arrays, metrics


class Recorder(Wrapper):
    """Aggregates every round as the protocol says, and shows it to `observe`."""

    def __init__(
        self,
        inner: Strategy,
        observe: Callable[[RoundView], None],
        device: torch.device,
        sharing: Sharing,
        server: Server,
    ) -> None:
        super().__init__(inner)
        self._observe = observe
        self._device = device
        self._sharing = sharing
        self._server = server

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        ordered = in_client_order(replies, f"in round {server_round}")
        if not ordered:  # all dropped out
            return None, None
        weights = vector(self.sent, self._device)
        sent = stacked([arrays_of(reply)[WEIGHTS] for reply in ordered], self._device)
        messages = self._sharing.message(weights, sent)
        before = moved = None
        if STATISTICS in self.sent:
            before = to_tensor(self.sent[STATISTICS], self._device)
            moved = stacked([arrays_of(x)[STATISTICS] for x in ordered], self._device) - before
        clients = tuple(client_of(reply.metadata.src_node_id) for reply in ordered)
        arrays, metrics = self.inner.aggregate_train(server_round, ordered)
        next_weights = weights if arrays is None else vector(arrays, self._device)
        shares, average = self._server.shares(clients), None
        if arrays is not None and self._server.steps:
            average = next_weights
            next_weights = self._server.stepped(weights, average, server_round)
            arrays[WEIGHTS] = to_array(next_weights)
        shares = None if shares is None else shares.to(self._device)
        self._observe(
            RoundView(
                server_round,
                weights,
                clients,
                messages,
                next_weights,
                before,
                moved,
                shares,
                average,
            )
        )
        return arrays, metrics


def record_view(
    number: int, model: Mapping[str, Tensor], sent: Mapping[int, Mapping[str, Tensor]]
) -> RecordView:
    """Join what each node sent."""
    return RecordView(
        number,
        model[WEIGHTS],
        model.get(STATISTICS),
        torch.cat([each[ROWS].flatten(1) for each in sent.values()]),
        torch.cat([each[LABELS] for each in sent.values()]),
        model.get(ERASER),
        tuple(map(client_of, sent)),
    )


def in_client_order(replies: Iterable[Message], when: str) -> list[Message]:
    """Sort the replies by client, and raise the first one's error.

    The order fixes the bits of every sum. A failed client ends the run: FedAvg only logs it.
    """
    ordered = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
    for reply in ordered:
        if reply.has_error():
            client = client_of(reply.metadata.src_node_id)
            kind = DivergenceError if reply.error.code == DIVERGED else RunError
            raise kind(f"client {client} failed {when}: {reply.error.reason}")
    return ordered
