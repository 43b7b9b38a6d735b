"""Records a Flower app of either API, from its server or its clients, and changes nothing in it.

Messages are read before the app's own code gets them, since DP wrappers clip them in place.
"""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

from fedlpl_record import files
from fedlpl_record.exchanges import (
    SENT,
    SERVERS,
    Exchange,
    Sender,
    file_of,
    harmless,
    log,
    new_run,
    sender_called,
    whole_path,
)
from fedlpl_record.payloads import Payload, identified, recipe_in, whole_number

FOLDER_KEY = "fedlpl-trace"

Message = TypeVar("Message")
Context = TypeVar("Context")


if TYPE_CHECKING:
    _Strategy = Any  # of either API
else:
    _Strategy = object

Method = Callable[..., Any]

_HOOKED = ("configure_train", "aggregate_train", "configure_fit", "aggregate_fit")


class Recording(_Strategy):  # type: ignore[misc]
    """A Flower `strategy`, with each round of training stored in `folder` for `fedlpl attack`.

    It stands for the strategy in all else: attributes are read from it and set on it.
    """

    def __init__(self, strategy: Any, folder: str | os.PathLike[str]) -> None:
        if isinstance(strategy, type) or not any(hasattr(strategy, name) for name in _HOOKED):
            raise TypeError(
                f"Recording takes a Flower strategy, such as FedAvg(), and got {strategy!r}; "
                "for another framework, use TraceWriter"
            )
        object.__setattr__(self, "_inner", strategy)
        object.__setattr__(self, "_hooks", _Hooks(whole_path(folder)))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._inner.__class__  # for the app's own isinstance

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._inner, name)
        if name == "start":
            return partial(self._hooks.start, self._inner)
        return partial(getattr(self._hooks, name), attribute) if name in _HOOKED else attribute

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._inner, name)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._hooks.folder)


class _Asked(NamedTuple):
    """A message of training. Its `metadata` gets an id only when it is sent."""

    node: int
    payload: Payload
    metadata: Any = None


class _Hooks:
    """What `Recording` runs in place of a strategy's methods.

    Each takes the strategy's own method, and then that method's arguments.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._asked: dict[int, list[_Asked]] = {}  # in this round, by node
        self._turns: Counter[int] = Counter()  # and how often each has replied
        self._run, self._number = new_run(), 0
        self._planned: int | None = None  # the last round's number

    def start(self, strategy: Any, *arguments: Any, **named: Any) -> Any:
        """Run the strategy's own loop, which it may have overridden, with two hooks in it."""
        rounds = named.get("num_rounds", arguments[2] if len(arguments) > 2 else None)
        self._planned = self._number + rounds if isinstance(rounds, int) else None
        hooked = {x: partial(getattr(self, x), getattr(strategy, x)) for x in _HOOKED[:2]}
        with mock.patch.multiple(strategy, **hooked):  # type: ignore[call-overload]
            return strategy.start(*arguments, **named)

    def configure_train(self, method: Method, *arguments: Any, **named: Any) -> list[Any]:
        """Note what the Message API sends in a round."""
        messages, given = list(method(*arguments, **named)), [*arguments, *named.values()]
        self._asked = {}
        with harmless(f"round {self._number + 1}", self.folder):
            self._run = next((grid.run.run_id for grid in given if hasattr(grid, "run")), self._run)
            sent = [
                _Asked(x.metadata.dst_node_id, Payload.of_message(x), x.metadata) for x in messages
            ]
            self._begin(given, sent)
        return messages

    def aggregate_train(
        self, method: Method, server_round: int, replies: Iterable[Any], *more: Any, **named: Any
    ) -> Any:
        """Store the round's replies, on the Message API."""
        replies = list(replies)
        with harmless(f"round {server_round}", self.folder):
            good = [(x.metadata, Payload.of_message(x)) for x in replies if not x.has_error()]
            self._end([(Sender(x.src_node_id), reply, x.reply_to_message_id) for x, reply in good])
        return method(server_round, replies, *more, **named)

    def configure_fit(self, method: Method, *arguments: Any, **named: Any) -> Any:
        """Note what the older API sends in a round."""
        asked = method(*arguments, **named)
        self._asked = {}
        with harmless(f"round {self._number + 1}", self.folder):
            self._run = next((getattr(x, "run_id", None) for x, _ in asked), None) or self._run
            sent = [
                _Asked(_sender(x).node, Payload.of_list(i.parameters, i.config)) for x, i in asked
            ]
            self._begin([*arguments, *named.values()], sent)
        return asked

    def aggregate_fit(self, method: Method, *arguments: Any, **named: Any) -> Any:
        """Store the round's replies, on the older API."""
        with harmless(f"round {self._number}", self.folder):
            results = named["results"] if "results" in named else arguments[1]
            replies = [
                (_sender(proxy), Payload.of_list(result.parameters, _counted(result)), "")
                for proxy, result in results
            ]
            # SecAgg+'s workflow puts one object, the unmasked mean, in every client's result.
            summed = len(results) > 1 and len({id(result.parameters) for _, result in results}) == 1
            self._end(replies, summed)
        return method(*arguments, **named)

    def _begin(self, given: list[Any], asked: list[_Asked]) -> None:
        first, server_round = not self._number, next(x for x in given if isinstance(x, int))
        # A second run of a strategy counts from 1 again, and its rounds follow the first one's.
        self._number = max(server_round, self._number + 1)
        while file_of(self.folder, self._run, self._number, f"{SERVERS}0").exists():
            self._number += 1
        self._turns.clear()
        for message in asked:
            self._asked.setdefault(message.node, []).append(message)
        if first:
            self._announce(asked)

    def _end(self, replies: list[tuple[Sender, Payload, str]], summed: bool = False) -> None:
        """Store the replies, each with the id of the message that it answers.

        Those to the same arrays share a file, in which no node has two.
        """
        exchanges: dict[object, Exchange] = {}

        def exchange_of(sent: Payload, turn: int) -> Exchange:
            if (key := (sent.tensors, turn)) not in exchanges:
                exchanges[key] = Exchange(
                    run=self._run,
                    round=self._number,
                    part=f"{SERVERS}{len(exchanges)}",
                    sent=sent.arrays()[0],
                    settings=recipe_in(sent.values),
                    planned=self._planned,
                    asked=len(self._asked),
                )
            return exchanges[key]

        for sender, reply, answers in replies:
            exchange = exchange_of(self._answered(sender.node, answers), self._turns[sender.node])
            self._turns[sender.node] += 1
            if summed and not exchange.mean:
                exchange.secure, exchange.mean = "mean", reply.arrays()[0]
            stored = replace(reply, tensors=()) if summed else reply
            exchange.replies.append(stored.reply_of(sender))
        for node in sorted(self._asked.keys() - self._turns.keys()):
            exchange_of(self._asked[node][0].payload, 0).failed.append(node)
        for exchange in exchanges.values():
            with harmless(f"round {self._number}", self.folder):
                exchange.write(self.folder)

    def _answered(self, node: int, message_id: str) -> Payload:
        """Return what a node's next reply answers. A late one answers nothing of this round."""
        asked = self._asked.get(node, [])
        for message in asked:
            if message_id and getattr(message.metadata, "message_id", None) == message_id:
                return message.payload
        return asked[min(self._turns[node], len(asked) - 1)].payload if asked else Payload((), {})

    def _announce(self, asked: list[_Asked]) -> None:
        sent = [message.payload.tensors for message in asked]
        per_round = sum(len(data) for tensors in (*sent, *set(sent)) for *_, data in tensors)
        size, free = per_round * (self._planned or 1), files.free_bytes(self.folder)
        log.log(
            logging.INFO if size <= free else logging.WARNING,
            "fedlpl: recording to %s, about %s %s; %s is free%s",
            self.folder,
            files.in_units(size),
            "in all" if self._planned else "a round",
            files.in_units(free),
            "" if size <= free else ", so the rounds that do not fit will be left out",
        )


def _sender(proxy: Any) -> Sender:
    sender = sender_called(proxy.cid)
    sender.partition = getattr(proxy, "partition_id", None)  # start_simulation's proxies have one
    return sender


def _counted(result: Any) -> dict[str, Any]:
    return {**(result.metrics or {}), "num-examples": result.num_examples}


class RecordingMod:
    """A client mod that stores each training message and its reply in `folder`.

    Without a folder it takes the run config's `fedlpl-trace`, and does nothing if that is empty.
    List it first, so that it sees a reply as the other mods leave it.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if folder is not None:
            whole_path(folder)  # a wrong type is refused now, and not in every round
        self._folder = folder

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        named = self._folder or str(_config(context, "run_config").get(FOLDER_KEY, ""))
        if not named or not _trains(message):
            return call_next(message, context)
        folder, sent = whole_path(named), None
        with harmless("a message", folder):
            sent = Payload.of_message(message)  # first, since the older API's client empties it
        reply = call_next(message, context)
        # SecAgg+'s other stages exchange only keys.
        if sent and (sent.tensors or not sent.secure):
            with harmless("a reply", folder):
                _store(folder, message, context, sent, reply)
        return reply


def _trains(message: Any) -> bool:
    return str(message.metadata.message_type).partition(".")[0] == "train"


def _config(context: Any, name: str) -> dict[str, Any]:
    return dict(getattr(context, name, None) or {})


def _store(folder: Path, message: Any, context: Any, sent: Payload, reply: Any) -> None:
    metadata, config = message.metadata, _config(context, "run_config")
    node = getattr(context, "node_id", metadata.dst_node_id)
    number = whole_number({"server-round": metadata.group_id, **sent.values}, "server-round")
    exchange = Exchange(
        run=getattr(context, "run_id", metadata.run_id),
        round=number or 1,
        part=str(node),
        sent=sent.arrays()[0],
        settings=recipe_in({**config, **sent.values}),
        planned=whole_number(config, "num-server-rounds"),
    )
    while exchange.file_in(folder).exists():
        exchange.round += 1  # the server does not number its rounds, or has started again
    if number and exchange.round > number:
        latest = replace(exchange, round=exchange.round - 1)
        if _was_sent_before(latest, folder):  # so this is a second reply in that round
            exchange = latest
    if reply.has_error():
        exchange.failed = [node]
    else:
        answer = Payload.of_message(reply)
        sender, content = answer.reply_of(Sender(node, getattr(metadata, "partition_id", None)))
        exchange.replies = [(identified(sender, _config(context, "node_config")), content)]
        exchange.secure = "masked" if answer.secure else "plain" if sent.secure else None
    exchange.write(folder)


def _was_sent_before(exchange: Exchange, folder: Path) -> bool:
    """Say whether the file in its place answers the same arrays."""
    stored = load_file(exchange.file_in(folder))
    return all(
        np.array_equal(stored.get(f"{SENT}/{name}/{key}", ()), array)
        for name, record in exchange.sent.items()
        for key, array in record.items()
    )
