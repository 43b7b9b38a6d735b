"""Writes one exchange of an app's trace: what was sent, and the replies. See docs/traces.md."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fedlpl_record import files

FORMAT = 2
ORIGIN = "flower"
SENT, MEAN = "sent", "mean"  # owners of arrays, beside the nodes

# A message's records of arrays by name, and the keys of each in their order.
Content = Mapping[str, files.Arrays]

log = logging.getLogger("flwr")  # which `flwr run --stream` shows


@dataclass
class Sender:
    """`opaque` counts the bytes of its reply that are no arrays of numbers, and are not stored."""

    node: int
    partition: int | None = None
    name: str | None = None
    examples: int | None = None
    opaque: int = 0


@dataclass
class Exchange:
    """Many processes may write to one trace, each its own `part` of a round.

    `secure` says where it was taken under secure aggregation: the server has only the `mean`, and
    a client's reply is `plain` before it is masked, and `masked` after.
    """

    run: int
    round: int
    part: str
    sent: Content
    replies: Sequence[tuple[Sender, Content]] = ()
    failed: Sequence[int] = ()
    settings: Mapping[str, float] = field(default_factory=dict)
    secure: str | None = None
    mean: Content = field(default_factory=dict)
    sent_in: str | None = None  # the part that holds what was sent, if this one does not

    def file_in(self, trace: Path) -> Path:
        return file_of(trace, self.run, self.round, self.part)

    def write(self, trace: Path) -> None:
        owners = {SENT: self.sent, MEAN: self.mean}
        owners.update({str(sender.node): content for sender, content in self.replies})
        if sum(map(size_of, owners.values())) > files.free_bytes(trace):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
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
        }
        arrays = {
            f"{owner}/{name}/{key}": array
            for owner, content in owners.items()
            for name, record in content.items()
            for key, array in record.items()
        }
        files.write_arrays(self.file_in(trace), json.dumps(about), arrays)


def file_of(trace: Path, run: int, number: int, part: str) -> Path:
    return trace / files.SERVER / str(run) / f"{number:07d}-{part}{files.SUFFIX}"


def size_of(content: Content) -> int:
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
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (it never raises)


@contextmanager
def harmless(what: str, folder: Path) -> Iterator[None]:
    """Turn a failure to record into a warning, since training matters more."""
    try:
        yield
    except Exception as error:
        log.warning("fedlpl: %s was not recorded in %s (%s); training goes on", what, folder, error)


def _claim(trace: Path) -> None:
    header = trace / files.HEADER
    if not header.exists():
        files.write_json(header, {"format": 1, "origin": ORIGIN, "id": ""})
    elif json.loads(header.read_bytes()).get("origin") != ORIGIN:
        raise ValueError(f"{trace} holds the trace of a simulation; choose another folder")
    (trace / files.SERVER).mkdir(mode=0o700, exist_ok=True)


def _keys(content: Content) -> dict[str, list[str]]:
    return {name: list(record) for name, record in content.items()}
