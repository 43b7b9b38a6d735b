"""The trace of a user's Flower app: the arrays that went out and came back, by their own keys."""

import errno
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fedlpl.errors import InputError
from fedlpl.storage import container
from fedlpl.storage.container import HEADER, SERVER, SUFFIX, Arrays, Header, Stored

# A message's ArrayRecords by name, and the keys of each in their order.
Content = Mapping[str, Arrays]
Keys = dict[str, list[str]]

_SENT = "sent"


class Sender(BaseModel):
    """`partition` is the node's partition-id, and `examples` the num-examples that it reported."""

    node: int
    partition: int | None = None
    examples: int | None = None


class Reply(Sender):
    keys: Keys


class Exchange(Stored):
    """One file: what was sent to some nodes in a round, and their replies."""

    run: int
    round: int
    time: float
    sent: Keys
    replies: list[Reply]
    failed: list[int]


@dataclass(frozen=True)
class Listed:
    path: Path
    about: Exchange

    def read(self) -> tuple[Content, dict[int, Content]]:
        """What was sent, and each node's reply."""
        about, arrays = container.read_arrays(self.path, Exchange)

        def content(owner: object, keys: Keys) -> Content:
            return {
                record: {key: arrays[f"{owner}/{record}/{key}"] for key in own}
                for record, own in keys.items()
            }

        try:
            replies = {reply.node: content(reply.node, reply.keys) for reply in about.replies}
            return content(_SENT, about.sent), replies
        except KeyError as error:
            raise container.damaged(self.path, f"it lacks the array {error}") from None


def size_of(content: Content) -> int:
    return sum(array.nbytes for record in content.values() for array in record.values())


def file_of(trace: Path, run: int, number: int, part: str) -> Path:
    return trace / SERVER / str(run) / f"{number:07d}-{part}{SUFFIX}"


def write(
    trace: Path,
    run: int,
    number: int,
    part: str,
    sent: Content,
    replies: Sequence[tuple[Sender, Content]],
    failed: Sequence[int] = (),
) -> None:
    """Many processes may write to one trace, each its own `part` of a round."""
    owners = {_SENT: sent} | {str(sender.node): content for sender, content in replies}
    if sum(map(size_of, owners.values())) > container.free_bytes(trace):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if not (trace / HEADER).exists():
        container.write_json(trace / HEADER, Header(origin="flower"))
    elif container.read_json(trace / HEADER, Header).origin != "flower":
        raise InputError(f"{trace} holds the trace of a simulation; choose another folder")
    about = Exchange(
        run=run,
        round=number,
        time=time.time(),
        sent=_keys(sent),
        replies=[Reply(**dict(sender), keys=_keys(content)) for sender, content in replies],
        failed=list(failed),
    )
    arrays = {
        f"{owner}/{name}/{key}": array
        for owner, content in owners.items()
        for name, record in content.items()
        for key, array in record.items()
    }
    container.write_arrays(file_of(trace, run, number, part), about, arrays)


def runs_in(trace: Path) -> dict[int, list[Listed]]:
    """Each Flower run's files in order of rounds, and the runs in order of time."""
    files = [
        Listed(path, container.read_about(path, Exchange))
        for path in sorted((trace / SERVER).glob(f"*/[0-9]*{SUFFIX}"))
    ]
    runs: dict[int, list[Listed]] = {
        file.about.run: [] for file in sorted(files, key=lambda file: file.about.time)
    }
    for file in sorted(files, key=lambda file: file.about.round):
        runs[file.about.run].append(file)
    return runs


def _keys(content: Content) -> Keys:
    return {name: list(record) for name, record in content.items()}
