"""Writes an app's trace, one exchange at a time: what was sent, and the replies.

`server/RUN_ID/ROUND-PART.safetensors` holds `sent/RECORD/KEY` and `NODE_ID/RECORD/KEY`: every array
of a training message and of its replies, in its own type. Under secure aggregation the server's
file has `mean/RECORD/KEY` in place of the replies. A list from Flower's older API is the record
`parameters`, with the keys 0, 1, 2 and on.

`PART` is `server0` for the strategy's wrapper (`server1` and on, if nodes were sent different
arrays), the node id for one client's reply, or `sentN` for what a `TraceWriter` sent. A client's
further replies in one round get `-2`, `-3` and on after the part. The part `lost` has no arrays,
and marks a round of which something did not fit on the disk.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedlpl_record import files

FORMAT = 3
ORIGIN = "flower"
SENT, MEAN = "sent", "mean"  # owners of arrays, beside the nodes
SERVERS, _LOST = "server", "lost"  # parts: the server's begin so; the note of a full disk

# A message's records of arrays by name, and the keys of each in their order.
Content = Mapping[str, files.Arrays]

log = logging.getLogger("flwr")  # which `flwr run --stream` shows

_RECORD = "arrays"


@dataclass
class Sender:
    """A client, and what its reply holds besides arrays. That is counted, and not stored.

    `opaque` counts bytes. `unread` counts the numbers under each key of its metrics and configs.
    """

    node: int
    partition: int | None = None
    name: str | None = None
    examples: int | None = None
    opaque: int = 0
    unread: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Exchange:
    """What was sent in a round, and some replies to it: one file of a trace.

    Many processes may write to one trace, each its own `part` of a round.

    `secure` says where it was taken under secure aggregation: the server has only the `mean`, and
    a client's reply is `plain` before it is masked, and `masked` after.
    """

    run: int
    round: int
    part: str
    sent: Content
    replies: list[tuple[Sender, Content]] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    settings: Mapping[str, float] = field(default_factory=dict)
    secure: str | None = None
    mean: Content = field(default_factory=dict)
    sent_in: str | None = None  # the part that holds what was sent, if this one does not
    planned: int | None = None  # the run's last round, if that is known
    asked: int | None = None  # how many nodes were, in the whole round

    def file_in(self, trace: Path) -> Path:
        """Return its path in this trace."""
        return file_of(trace, self.run, self.round, self.part)

    def write(self, trace: Path) -> None:
        """Store it beside any earlier one of its round and part. If it does not fit, note that."""
        if sum(map(size_of, self._owners().values())) > files.free_bytes(trace):
            nodes = [*self.failed, *(sender.node for sender, _ in self.replies)]
            Exchange(self.run, self.round, _LOST, {}, failed=nodes)._store(trace)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        exchange, turns = self, itertools.count(2)
        while exchange.file_in(trace).exists():
            exchange = replace(self, part=f"{self.part}-{next(turns)}")
        exchange._store(trace)
        for sender, _ in self.replies:
            for name in (name for name, count in sender.unread.items() if count > 1):
                _warn_of_list(name, trace)

    def _owners(self) -> dict[str, Content]:
        replies = {str(sender.node): content for sender, content in self.replies}
        return {SENT: self.sent, MEAN: self.mean, **replies}

    def _store(self, trace: Path) -> None:
        _claim(trace)
        about = {
            "format": FORMAT,
            "run": self.run,
            "round": self.round,
            "time": time.time(),
            "sent": _keys(self.sent),
            "sent_in": self.sent_in,
            "replies": [
                {**asdict(sender), "keys": _keys(content)} for sender, content in self.replies
            ],
            "failed": list(self.failed),
            "settings": dict(self.settings),
            "secure": self.secure,
            "mean": _keys(self.mean),
            "planned": self.planned,
            "asked": self.asked,
        }
        arrays = {
            f"{owner}/{name}/{key}": array
            for owner, content in self._owners().items()
            for name, record in content.items()
            for key, array in record.items()
        }
        files.write_arrays(self.file_in(trace), json.dumps(about), arrays)


def file_of(trace: Path, run: int, number: int, part: str) -> Path:
    """Return the path of one part of a run's round."""
    return trace / files.SERVER / str(run) / f"{number:07d}-{part}{files.SUFFIX}"


def size_of(content: Content) -> int:
    """Return the bytes of a message's arrays."""
    return sum(array.nbytes for record in content.values() for array in record.values())


def sender_called(client: object) -> Sender:
    """Return a sender whose node id is this number, or is derived from this name.

    >>> sender_called("7").node, sender_called("Leeds").name
    (7, 'Leeds')
    """
    name = str(client)
    if name.isascii() and name.isdecimal() and str(int(name)) == name:
        return Sender(int(name))
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return Sender(int.from_bytes(digest[:8], "big"), name=name)


def new_run() -> int:
    """Return an id for a run that has none. It draws on no generator that training could share."""
    return time.time_ns() // 1000


def whole_path(folder: str | os.PathLike[str]) -> Path:
    """Return the trace's folder as an absolute path, or raise TypeError."""
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"the trace's folder must be a path, and is a {type(folder).__name__}")
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (it never raises)


@contextmanager
def harmless(what: str, folder: Path) -> Iterator[None]:
    """Turn a failure to record into a warning, since training matters more."""
    try:
        yield
    except Exception as error:
        log.warning("fedlpl: %s was not recorded in %s (%s); training goes on", what, folder, error)


@cache  # so that it is said once
def _warn_of_list(name: str, trace: Path) -> None:
    log.warning(
        "fedlpl: the numbers in a reply's %r are not recorded in %s, so they cannot be attacked; "
        "send them as arrays",
        name,
        trace,
    )


def _claim(trace: Path) -> None:
    header = trace / files.HEADER
    if not header.exists():
        files.write_json(header, {"format": 1, "origin": ORIGIN, "id": ""})
    elif json.loads(header.read_bytes()).get("origin") != ORIGIN:
        raise ValueError(f"{trace} holds the trace of a simulation; choose another folder")
    (trace / files.SERVER).mkdir(mode=0o700, exist_ok=True)


def _keys(content: Content) -> dict[str, list[str]]:
    return {name: list(record) for name, record in content.items()}


class TraceWriter:
    """Stores what a server sends and receives in `folder`, for `fedlpl attack`.

    Arrays are NumPy's or PyTorch's: a `state_dict`, a list, or a dict of several of those. Each
    call writes at once, so there is nothing to close.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._run = whole_path(folder), new_run()
        self._number = self._sends = 0
        self._stored = False

    def sent(self, server_round: int, arrays: Any) -> None:
        """Store what goes out in this round, counted from 0 or 1.

        Where clients get different arrays, call it again before each one's reply.
        """
        content = _content(arrays)
        if int(server_round) < 0:
            raise ValueError(f"the round is {server_round}; count rounds from 0 or 1")
        self._number, self._sends, self._stored = int(server_round), self._sends + 1, False
        with harmless(f"round {server_round}", self._folder):
            Exchange(self._run, self._number, f"sent{self._sends}", content).write(self._folder)
            self._stored = True

    def received(self, client: int | str, arrays: Any, examples: int | None = None) -> None:
        """Store a client's reply to what was last sent, and how many records it trained on."""
        if not self._sends:
            raise ValueError("call sent(round, arrays) before received(client, arrays)")
        sender, content = sender_called(client), _content(arrays)
        sender.examples = None if examples is None else int(examples)
        exchange = Exchange(self._run, self._number, str(sender.node), {}, [(sender, content)])
        exchange.sent_in = f"sent{self._sends}"
        if self._stored:
            with harmless(f"the reply of {client}", self._folder):
                exchange.write(self._folder)


def _content(arrays: Any) -> Content:
    several = isinstance(arrays, Mapping) and all(
        isinstance(part, (Mapping, list, tuple)) for part in arrays.values()
    )
    records = arrays if several else {_RECORD: arrays}
    return {str(name): _record(record) for name, record in records.items()}


def _record(arrays: Any) -> dict[str, NDArray[Any]]:
    if hasattr(arrays, "state_dict"):
        arrays = arrays.state_dict()
    elif hasattr(arrays, "shape"):
        arrays = [arrays]
    named = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    return {str(key): _array(key, value) for key, value in named}


def _array(key: object, value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value  # NumPy has none
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{key} is no array of numbers; pass a state_dict, or a list of arrays")
    return array
