"""Records a user's own Flower app, from its server or from its clients, and changes nothing in it.

Messages are read before the app's own code gets them, since DP wrappers clip them in place.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedlpl.storage import container, exchanges
from fedlpl.storage.exchanges import Content, Sender

FOLDER_KEY = "fedlpl-trace"
_PARTITION = "partition-id"

_log = logging.getLogger("flwr")  # which `flwr run --stream` shows


class Recording(Strategy):
    """`strategy`, with each round of training stored in `folder` for `fedlpl attack`."""

    def __init__(self, strategy: Strategy, folder: str | os.PathLike[str]) -> None:
        self._inner, self._folder = strategy, _whole_path(folder)
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train
        # Nodes that were sent the same arrays share a file.
        self._sent: list[tuple[Content, set[int]]] = []
        self._run = self._number = 0
        self._planned: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # a copy that is still being made
            raise AttributeError(name)
        return getattr(self._inner, name)

    def start(self, *arguments: Any, **named: Any) -> Result:
        """The strategy's own loop, which it may have overridden, with our two hooks in it."""
        self._planned = named.get("num_rounds", arguments[2] if len(arguments) > 2 else None)
        with (
            mock.patch.object(self._inner, "configure_train", self.configure_train),
            mock.patch.object(self._inner, "aggregate_train", self.aggregate_train),
        ):
            return self._inner.start(*arguments, **named)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self._configure(server_round, arrays, config, grid))
        self._sent = []
        with _harmless(f"round {server_round}", self._folder):
            first = not self._number
            # A second start() counts from 1 again, and must not overwrite the first.
            self._run, self._number = grid.run.run_id, max(server_round, self._number + 1)
            self._sent = _grouped(messages)
            if first:
                self._announce()
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        with _harmless(f"round {server_round}", self._folder):
            for part, (sent, nodes) in enumerate(self._sent):
                answers = [
                    (_sender(reply.metadata.src_node_id, reply.content), _content(reply.content))
                    for reply in replies
                    if reply.metadata.src_node_id in nodes and not reply.has_error()
                ]
                failed = sorted(nodes - {sender.node for sender, _ in answers})
                exchanges.write(
                    self._folder, self._run, self._number, f"server{part}", sent, answers, failed
                )
        return self._aggregate(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self._inner.summary()

    def _announce(self) -> None:
        each = sum(exchanges.size_of(sent) * (1 + len(nodes)) for sent, nodes in self._sent)
        size, free = each * (self._planned or 1), container.free_bytes(self._folder)
        _log.log(
            logging.INFO if size <= free else logging.WARNING,
            "fedlpl: recording to %s, about %s %s; %s is free%s",
            self._folder,
            container.in_units(size),
            "in all" if self._planned else "a round",
            container.in_units(free),
            "" if size <= free else ", so the rounds that do not fit will be left out",
        )


class RecordingMod:
    """A client mod that stores each training message and its reply in `folder`.

    Without a folder it takes the run config's `fedlpl-trace`, and does nothing if that is empty.
    List it first, so that it sees a reply as the other mods leave it.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._folder = folder

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        named = self._folder or str(context.run_config.get(FOLDER_KEY, ""))
        if not named or message.metadata.message_type.partition(".")[0] != "train":
            return call_next(message, context)
        folder, node = _whole_path(named), context.node_id
        what, sent, number = f"a message to node {node}", None, 0
        with _harmless(what, folder):
            number = _whole_number(message.content, "server-round") or 1
            while exchanges.file_of(folder, context.run_id, number, str(node)).exists():
                number += 1  # the server does not number its rounds, or has started again
            sent = _content(message.content)
        reply = call_next(message, context)
        with _harmless(what, folder):
            if sent is not None and not reply.has_error():
                sender = _sender(node, reply.content)
                if str(partition := context.node_config.get(_PARTITION)).isdecimal():
                    sender.partition = int(str(partition))
                answer = sender, _content(reply.content)
                exchanges.write(folder, context.run_id, number, str(node), sent, [answer])
        return reply


@contextmanager
def _harmless(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning(
            "fedlpl: %s was not recorded in %s (%s); training goes on", what, folder, error
        )


def _whole_path(folder: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (it never raises)


def _grouped(messages: list[Message]) -> list[tuple[Content, set[int]]]:
    groups: dict[tuple[tuple[str, str, bytes], ...], tuple[Content, set[int]]] = {}
    for message in messages:
        records = message.content.array_records.items()
        # Bytes remember their hash, so arrays that the messages share are read once.
        same = tuple((name, key, a.data) for name, record in records for key, a in record.items())
        if same not in groups:
            groups[same] = _content(message.content), set()
        groups[same][1].add(message.metadata.dst_node_id)
    return list(groups.values())


def _content(records: RecordDict) -> Content:
    return {
        name: {key: array.numpy() for key, array in record.items()}
        for name, record in records.array_records.items()
    }


def _sender(node: int, reply: RecordDict) -> Sender:
    return Sender(
        node=node,
        partition=_whole_number(reply, _PARTITION),
        examples=_whole_number(reply, "num-examples"),
    )


def _whole_number(records: RecordDict, key: str) -> int | None:
    values: list[object] = [record.get(key) for record in records.metric_records.values()]
    for value in [*values, *(record.get(key) for record in records.config_records.values())]:
        if isinstance(value, int | float) and float(value).is_integer():
            return int(value)
    return None
