"""The Grids that carry a federation's messages: one over our workers, and Flower's own."""

import itertools
import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import NamedTuple, TypeVar, cast

import torch
from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict, UserConfig
from flwr.serverapp import Grid

from fedlpl.defenses.turn import State
from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation.apps import ROLL
from fedlpl.federation.client import CohortApp, remember, state_of
from fedlpl.federation.flower_internals import Run, set_source_node, task_identity
from fedlpl.federation.wire import Replies
from fedlpl.runtime.cluster import WorkerLostError
from fedlpl.runtime.devices import cause_of
from fedlpl.runtime.hangs import StuckError
from fedlpl.runtime.workers import Workers

DIVERGED = 100  # the code of a reply whose client diverged; Flower's own are far lower

_RUN_ID = 1
_SERVER_NODE = 1
_FIRST_CLIENT_NODE = 2
_POLL_SECONDS = 0.2

T = TypeVar("T")
_BuildApp = Callable[[torch.device | None], CohortApp]


def client_of(node_id: int) -> int:
    """Return the client's number, counted from 0, that has this node id."""
    return node_id - _FIRST_CLIENT_NODE


def node_of(client: int) -> int:
    """Return Flower's node id for a client."""
    return client + _FIRST_CLIENT_NODE


def _context(node: int, state: RecordDict | None = None) -> Context:
    config: UserConfig = {"partition-id": client_of(node)}
    return Context(_RUN_ID, node, config, RecordDict() if state is None else state, {})


class _Order(NamedTuple):
    """One message for a cohort, and the state of each of its nodes."""

    message: Message
    states: dict[int, RecordDict | None]


class _Answer(NamedTuple):
    """The reply of some nodes in a row, and their new states."""

    reply: Replies | Message | Error
    states: dict[int, RecordDict | None]


class _Host:
    """Runs the ClientApp on a worker. A node's state comes and goes with its message."""

    def __init__(self, build_app: _BuildApp, device: torch.device | None) -> None:
        self._app = build_app(device)

    def __call__(self, orders: list[_Order]) -> list[_Answer]:
        return [answer for order in orders for answer in self._answer(order)]

    def _answer(self, order: _Order) -> list[_Answer]:
        contexts = [_context(node, state and state.copy()) for node, state in order.states.items()]
        reply: Replies | Message | Error
        try:
            if order.message.metadata.message_type == MessageType.TRAIN:
                reply = self._app.train_together(order.message, contexts)
            else:
                reply = self._app(order.message, contexts[0])
        except Exception as error:
            if len(contexts) > 1:  # to learn which of them it was
                alone = self([_Order(order.message, dict([own])) for own in order.states.items()])
                if any(isinstance(answer.reply, Error) for answer in alone):
                    return alone
            reply = Error(DIVERGED if isinstance(error, DivergenceError) else 0, cause_of(error))
        return [_Answer(reply, {own.node_id: own.state or None for own in contexts})]


class NumberedGrid(Grid):
    """A Grid whose nodes are numbered as `node_of` says."""

    def send(self, messages: Iterable[Message]) -> Callable[[], Iterable[Message]]:
        """Start an exchange, and return what waits for its replies."""
        return partial(self.send_and_receive, messages)


class WorkerGrid(NumberedGrid):
    """Delivers messages to workers. It keeps the nodes' states, so a lost worker loses nothing.

    Training messages are cut into cohorts by their nodes alone. A stack's last bits depend on who
    is in it, and so must not depend on how many workers there are.
    """

    def __init__(
        self,
        workers: Workers,
        clients: int,
        build_app: _BuildApp,
        cohort_size: int = 1,
        alone: int | None = None,
    ) -> None:
        """The client `alone` follows a protocol of its own, and joins no cohort."""
        workers.install(partial(_Host, build_app))
        self._workers = workers
        self._cohort_size = cohort_size
        self._alone = None if alone is None else node_of(alone)
        self._nodes = range(node_of(0), node_of(clients))
        self._run = Run.create_empty(_RUN_ID)
        self._serial = itertools.count()
        self._pending: dict[str, tuple[Callable[[], list[Message]], int]] = {}
        self._states: dict[int, RecordDict] = {}

    def states(self) -> dict[int, State]:
        """Return the state of each client that has one, on the CPU."""
        cpu = torch.device("cpu")
        return {client_of(n): state_of(_context(n, own), cpu) for n, own in self._states.items()}

    def restore(self, client: int, state: State) -> None:
        """Give a client this state, as a checkpoint or a finished run had it."""
        remember(context := _context(node_of(client)), state)
        self._states[context.node_id] = context.state

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        tickets = {id(message): str(next(self._serial)) for message in messages}
        shares = _runs_of(self._cohorts(messages), len(self._workers))
        for worker, cohorts in enumerate(shares):
            orders = [self._order(cohort) for cohort in cohorts]
            sent = [message for cohort in cohorts for message in cohort]
            replies = cache(partial(self._replies, sent, self._workers.submit(worker, orders)))
            for position, message in enumerate(sent):
                self._pending[tickets[id(message)]] = replies, position
        return list(tickets.values())

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [replies()[position] for replies, position in map(self._pending.pop, message_ids)]

    def send(self, messages: Iterable[Message]) -> Callable[[], Iterable[Message]]:
        return partial(self.pull_messages, self.push_messages(messages))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.send(messages)()

    def _cohorts(self, messages: list[Message]) -> list[list[Message]]:
        alike: dict[int, list[Message]] = defaultdict(list)
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            about = message.metadata
            stacks = about.message_type == MessageType.TRAIN and about.dst_node_id != self._alone
            alike[id(message.content if stacks else message)].append(message)
        return [
            cohort
            for group in alike.values()
            for cohort in _runs_of(group, math.ceil(len(group) / self._cohort_size))
        ]

    def _order(self, cohort: list[Message]) -> _Order:
        nodes = (message.metadata.dst_node_id for message in cohort)
        return _Order(cohort[0], {node: self._states.get(node) for node in nodes})

    def _replies(self, sent: list[Message], wait: Callable[[], list[_Answer]]) -> list[Message]:
        try:
            answers = wait()
        except (StuckError, WorkerLostError) as error:
            others = f" (it shared a worker with {len(sent) - 1} more)" if len(sent) > 1 else ""
            return [Message(Error(0, f"{error}{others}"), reply_to=message) for message in sent]
        replies: list[Message] = []
        for reply, states in answers:
            asked = sent[len(replies) : len(replies) + len(states)]
            if isinstance(reply, Error):
                replies += [Message(reply, reply_to=message) for message in asked]
            else:
                replies += reply.to(asked) if isinstance(reply, Replies) else [reply]
            self._states |= {node: state for node, state in states.items() if state is not None}
        return replies


class Renumbered(NumberedGrid):
    """Flower's Grid, with its nodes numbered by their partition-id as ours are.

    Making it calls the roll, which also tells each client to start afresh under `defense`.
    """

    def __init__(self, grid: Grid, clients: int, defense: str, timeout: float) -> None:
        self._grid, self._timeout = grid, timeout
        deadline = time.monotonic() + timeout
        while len(nodes := list(grid.get_node_ids())) < clients and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        call = RecordDict({ROLL: ConfigRecord({"defense": defense})})
        calls = [Message(call, node, "query") for node in nodes]
        self._theirs: dict[int, int] = {}
        for reply in grid.send_and_receive(calls, timeout=timeout):
            if reply.has_error():
                raise RunError(f"node {reply.metadata.src_node_id} failed: {reply.error.reason}")
            if (client := cast(int, reply.content[ROLL]["client"])) < clients:
                self._theirs[node_of(client)] = reply.metadata.src_node_id
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        if len(self._theirs) < clients:
            raise RunError(
                f"the study has {clients} clients, but only {len(self._theirs)} nodes with a "
                f"partition-id below that answered; set num-supernodes={clients}"
            )

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def create_message(self, *arguments: object, **named: object) -> Message:
        return self._grid.create_message(*arguments, **named)  # type: ignore[arg-type]

    def get_node_ids(self) -> Iterable[int]:
        return sorted(self._theirs)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(self._outgoing(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._incoming(self._grid.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent = self._outgoing(messages)
        replies = self._incoming(self._grid.send_and_receive(sent, timeout=self._timeout))
        if len(replies) < len(sent):  # a smaller average would pass for the study's own
            raise RunError(
                f"{len(sent) - len(replies)} clients sent nothing in {self._timeout:g} s; "
                "raise timeout"
            )
        return replies

    def _outgoing(self, messages: Iterable[Message]) -> list[Message]:
        return [
            Message(each.content, self._theirs[about.dst_node_id], about.message_type)
            for each in messages
            for about in [each.metadata]
        ]

    def _incoming(self, replies: Iterable[Message]) -> list[Message]:
        replies = list(replies)
        for reply in replies:
            if (theirs := reply.metadata.src_node_id) not in self._ours:  # the SuperLink's own
                raise RunError(f"a client was lost: {reply.error.reason}")
            set_source_node(reply, self._ours[theirs])
        return replies


def _runs_of(items: list[T], most: int) -> list[list[T]]:
    """At most that many runs, of nearly one length.

    >>> _runs_of([1, 2, 3, 4, 5], 2), _runs_of([1], 2)
    ([[1, 2], [3, 4, 5]], [[1]])
    """
    count = min(most, len(items))
    return [items[at * len(items) // count : (at + 1) * len(items) // count] for at in range(count)]


def server_identity() -> AbstractContextManager[object]:
    """Let messages be made as the server, which Flower's runtime would otherwise see to."""
    return task_identity(_RUN_ID, _SERVER_NODE)


@contextmanager
def flower_contained() -> Iterator[None]:
    """Silence Flower's log, and restore the global `random`, which it draws on, afterwards."""
    logger = logging.getLogger("flwr")
    level, state = logger.level, random.getstate()
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        random.setstate(state)
