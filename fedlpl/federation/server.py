"""The honest-but-curious server: its own step, and strategies that wrap any of Flower's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from fedlpl.config import optimizers
from fedlpl.config.optimizers import Optimizer
from fedlpl.defenses.custom import checked_aggregate
from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation.base import Federation
from fedlpl.federation.flower_internals import to_each
from fedlpl.federation.grid import DIVERGED, client_of, node_of
from fedlpl.federation.wire import (
    ERASER,
    ERROR,
    LABELS,
    ROWS,
    STATISTICS,
    TARGETS,
    WEIGHTS,
    arrays_of,
    mean,
    pack,
    request,
    stacked,
    to_array,
    to_tensor,
    unpack,
    vector,
)
from fedlpl.models.network import Loss, Network, Records
from fedlpl.runtime.randomness import torch_rng
from fedlpl.sharing.view import RecordView, RoundView
from fedlpl.sharing.ways import Sharing
from fedlpl.training.step import Protocol, at_the_server

_PREFIX = "server/"
_STEPS, _TOTAL = "steps", "total"

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class Server:
    """The server's step from the clients' average to the next model.

    Where clients send gradients, it runs the `--optimizer`. Its `--strategy` comes next.
    """

    def __init__(self, federation: Federation, kept: dict[str, Tensor]) -> None:
        protocol, plan = federation.protocol, federation.plan
        self._strategy, self._step_size = federation.strategy, protocol.step_size
        self._chosen, self._rounds = federation.optimizer, plan.rounds
        self._optimizer = Optimizer() if protocol.sharing.local_steps else self._chosen
        self._is_plain = (self._chosen.schedule, self._optimizer, self._strategy) == (
            "constant",
            Optimizer(),
            optimizers.Strategy(),
        )
        self._sizes = [*map(len, federation.schedule.partitions)] if plan.by_size else None
        self._averaged = _last_rounds(federation) if federation.average else []
        self._device, self._local = federation.clients.device, protocol.recipe.local
        self._memory = {
            name.removeprefix(_PREFIX): tensor.to(self._device, copy=True)
            for name, tensor in kept.items()
            if name.startswith(_PREFIX)
        }

    def steps(self, round_number: int) -> bool:
        """Say whether it has more to do in this round than to take the clients' average."""
        averages = bool(self._averaged) and round_number >= self._averaged[0]
        return averages or not self._is_plain

    def state(self) -> dict[str, Tensor]:
        """Return a copy of its optimizers' memory, for a checkpoint."""
        return {
            _PREFIX + name: tensor.to("cpu", copy=True) for name, tensor in self._memory.items()
        }

    def shares(self, clients: Sequence[int]) -> Tensor | None:
        """Return the clients' weights, whose mean is one, unless all are equal."""
        if self._sizes is None:
            return None
        sizes = torch.tensor([float(self._sizes[client]) for client in clients])
        return sizes / sizes.mean()

    def stepped(self, weights: Tensor, average: Tensor, round_number: int) -> Tensor:
        """Return the next weights, given those sent out and the clients' average."""
        memory, change = self._memory, weights - average
        if (optimizer := self._optimizer) != Optimizer():
            memory[_STEPS] = memory.get(_STEPS, torch.zeros(1)) + 1
            direction = optimizer.direction(
                change / self._step_size, weights, memory, int(memory[_STEPS])
            )
            change = direction * (self._step_size / optimizer.step_scale)
        change = self._strategy.step(change, memory, round_number)
        change = change * self._chosen.rate_factor(round_number, self._rounds)
        weights = weights - (self._local.withheld(change) if self._local else change)
        if self._averaged and round_number >= self._averaged[0]:
            memory[_TOTAL] = memory.get(_TOTAL, 0) + weights
            if round_number == self._averaged[-1]:
                return memory[_TOTAL] / len(self._averaged)
        return weights


def _last_rounds(federation: Federation) -> list[int]:
    """Return the rounds whose weights are averaged. An abandoned one has none."""
    held = [*filter(federation.schedule.present, range(1, federation.plan.rounds + 1))]
    return held[-math.ceil(federation.average * len(held)) :]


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
        message = Message(content, node_of(0), MessageType.TRAIN)
        return to_each(message, map(node_of, self._present(server_round)))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        sent = {client_of(reply.metadata.src_node_id): arrays_of(reply) for reply in replies}
        records, shares = list(sent.values()), self._shares(list(sent))
        means = {name: mean([record[name] for record in records], shares) for name in records[0]}
        if self._learning_rate is not None:
            weights = vector(self._sent, means[WEIGHTS].device)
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
        if arrays is not None and self._server.steps(server_round):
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


class SplitServer(Wrapper):
    """The server of split learning, which runs the layers past the cut.

    A round is two exchanges. Clients send activations and labels; the server returns the gradient
    at the cut; clients send their layers' gradient, which is averaged so that they keep one
    encoder. `inner` gets, for each client, the gradient of the whole model.
    """

    def __init__(
        self,
        inner: Strategy,
        network: Network,
        observe: Callable[[RecordView], None],
        loss: Loss,
        seed: int,
    ) -> None:
        super().__init__(inner)
        self._network = network
        self._observe = observe
        self._loss = loss
        self._seed = seed
        self._top_gradients: dict[int, Tensor] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        network = self._network
        chosen = super().configure_train(server_round, arrays, config, grid)
        if not (chosen := list(chosen)):  # all dropped out
            return []
        weights = vector(arrays, network.device)
        network.load(weights)
        network.draw_from(torch_rng(self._seed, "server", server_round, device=network.device))
        bottom = weights[: sum(parameter.numel() for parameter in network.bottom_parameters)]
        asks = [
            request(message.metadata.dst_node_id, "train.forward", server_round, {WEIGHTS: bottom})
            for message in chosen
        ]
        replies = in_client_order(grid.send_and_receive(asks), f"in round {server_round}")
        sent = {r.metadata.src_node_id: unpack(arrays_of(r), network.device) for r in replies}
        self._observe(record_view(server_round, {WEIGHTS: weights}, sent))
        return [
            request(
                node,
                "train.backward",
                server_round,
                {WEIGHTS: bottom, ERROR: self._error(node, batch)},
            )
            for node, batch in sent.items()
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = in_client_order(replies, f"in round {server_round}")
        for reply in replies:
            record = arrays_of(reply)
            bottom = vector(record, self._network.device)
            top = self._top_gradients.pop(reply.metadata.src_node_id)
            record[WEIGHTS] = to_array(torch.cat([bottom, top]))
        return self.inner.aggregate_train(server_round, replies)

    def _error(self, node: int, sent: dict[str, Tensor]) -> Tensor:
        batch = Records(sent[ROWS], sent[LABELS], None, sent.get(TARGETS), self._loss)
        error, self._top_gradients[node] = at_the_server(self._network, batch.inputs, batch)
        return error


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
