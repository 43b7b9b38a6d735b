"""Writes one exchange of an app's trace: what was sent, and the replies. See docs/traces.md."""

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

from fedlpl_record import files

FORMAT = 3
ORIGIN = "flower"
SENT, MEAN = "sent", "mean"  # owners of arrays, beside the nodes
SERVERS, _LOST = "server", "lost"  # parts: the server's begin so; the note of a full disk

# A message's records of arrays by name, and the keys of each in their order.
Content = Mapping[str, files.Arrays]

log = logging.getLogger("flwr")  # which `flwr run --stream` shows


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
            "replies": [{**asdict(sender), "keys": _keys(own)} for sender, own in self.replies],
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
