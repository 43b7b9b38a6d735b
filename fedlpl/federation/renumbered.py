"""Lets our strategies run on Flower's own Grid, whose node ids are random."""

import time
from collections.abc import Iterable
from typing import cast

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedlpl.errors import RunError
from fedlpl.federation.apps import ROLL
from fedlpl.federation.flower_internals import Run, set_source_node
from fedlpl.federation.grid import node_of

_POLL_SECONDS = 0.2


class Renumbered(Grid):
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
