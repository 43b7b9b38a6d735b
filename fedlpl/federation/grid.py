"""A Flower Grid over our workers. It waits on their answers, where Flower's own runtime polls."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedlpl.errors import RunError
from fedlpl.scheduling import WorkerLostError, Workers

_RUN_ID = 1
_SERVER_NODE = 1
_FIRST_CLIENT_NODE = 2


def client_of(node_id: int) -> int:
    return node_id - _FIRST_CLIENT_NODE


class _Host:
    """Runs the ClientApp for the nodes of one worker, and keeps their contexts."""

    def __init__(self, build_app: Callable[[], ClientApp]) -> None:
        self._app = build_app()
        self._contexts: dict[int, Context] = {}

    def __call__(self, messages: list[Message]) -> list[Message]:
        return [self._answer(message) for message in messages]

    def _answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in self._contexts:
            config = {"partition-id": client_of(node)}
            self._contexts[node] = Context(_RUN_ID, node, dict(config), RecordDict(), {})
        try:
            return self._app(message, self._contexts[node])
        except Exception as error:
            return _failure(message, error)


def _failure(message: Message, error: Exception) -> Message:
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
    return Message(Error(code=0, reason=cause), reply_to=message)


class WorkerGrid(Grid):
    """A node always runs on the same worker, which is where its context lives."""

    def __init__(self, workers: Workers, clients: int, build_app: Callable[[], ClientApp]) -> None:
        workers.install(partial(_Host, build_app))
        self._workers = workers
        self._nodes = range(_FIRST_CLIENT_NODE, _FIRST_CLIENT_NODE + clients)
        self._run = Run.create_empty(_RUN_ID)
        self._serial = itertools.count()
        self._pending: dict[str, tuple[Message, Callable[[], list[Message]], int]] = {}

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
        tickets = {str(next(self._serial)): message for message in messages}
        by_worker: dict[int, list[str]] = defaultdict(list)
        for ticket, message in tickets.items():
            by_worker[message.metadata.dst_node_id % len(self._workers)].append(ticket)
        for worker, its_tickets in by_worker.items():
            replies = cache(self._workers.submit(worker, [tickets[t] for t in its_tickets]))
            for position, ticket in enumerate(its_tickets):
                self._pending[ticket] = tickets[ticket], replies, position
        return list(tickets)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._reply(*self._pending.pop(ticket)) for ticket in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    @staticmethod
    def _reply(message: Message, replies: Callable[[], list[Message]], position: int) -> Message:
        try:
            return replies()[position]
        except WorkerLostError as error:
            return _failure(message, error)


@contextmanager
def server_identity() -> Iterator[None]:
    """Flower's runtime sets this before any Message is made; here we are the runtime."""
    ours = {"_task_id": 1, "_run_id": _RUN_ID, "_node_id": _SERVER_NODE}
    with mock.patch.multiple(TaskIdentity, **ours):  # type: ignore[call-overload]
        yield
