"""Records a Flower app from its clients."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import load_file

from fedlpl_record.exchanges import SENT, Exchange, Sender, harmless, whole_path
from fedlpl_record.payloads import Payload, identified, recipe_in, whole_number

FOLDER_KEY = "fedlpl-trace"

Message = TypeVar("Message")
Context = TypeVar("Context")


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
