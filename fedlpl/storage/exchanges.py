"""Reads the trace of a user's app, which `fedlpl_record` wrote: arrays by their own keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from fedlpl.storage import container
from fedlpl.storage.container import SERVER, SUFFIX, Stored
from fedlpl_record.exchanges import FORMAT, MEAN, SENT, SERVERS, Content, file_of

Keys = dict[str, list[str]]


class StoredReply(BaseModel):
    """What a file says of one node's reply, in `replies`.

    Attributes:
        name, opaque: From format 2, the client's name, and how many of its bytes were no arrays.
        unread: From format 3, how many numbers each key of its metrics and configs holds. The
            numbers are not stored.
    """

    node: int
    keys: Keys
    partition: int | None = None
    name: str | None = None
    examples: int | None = None
    opaque: int = 0
    unread: dict[str, int] = {}


class StoredExchange(Stored):
    """What one file of an app's trace says of itself, in `about`.

    Attributes:
        run, round, time: The run's id, the round, and Unix time.
        sent: Each record's keys, in their order.
        failed: The nodes that were asked, and sent an error or nothing.
        sent_in: From format 2, the part that holds what was sent, if this one does not.
        settings: From format 2, the config's numbers that are named like a rate, epochs, steps,
            batch size, momentum or mu. Nothing else of a config is stored.
        secure, mean: From format 2, under secure aggregation: `mean`, `plain` (before masking) or
            `masked`; and the mean's keys.
        planned, asked: From format 3, the run's last round, and how many nodes were asked in this
            one.
    """

    format: int = FORMAT
    run: int
    round: int
    time: float
    sent: Keys
    replies: list[StoredReply]
    failed: list[int]
    sent_in: str | None = Field(None, pattern=r"^\w+$")
    settings: dict[str, float] = {}
    secure: Literal["mean", "plain", "masked"] | None = None
    mean: Keys = {}
    planned: int | None = None
    asked: int | None = None


@dataclass(frozen=True)
class Listed:
    """One file of an app's trace, whose arrays are not yet read."""

    path: Path
    about: StoredExchange

    @property
    def is_servers(self) -> bool:
        """Whether the strategy's wrapper wrote it, which knows every node that was asked."""
        return self.path.name.partition("-")[2].startswith(SERVERS)

    def read(self) -> tuple[Content, dict[int, Content]]:
        """Return what was sent, and each node's reply. Where only a mean is known, it is that."""
        about, arrays = self.about, container.read_arrays(self.path, StoredExchange)[1]

        def content(owner: object, keys: Keys) -> Content:
            return {
                record: {key: arrays[f"{owner}/{record}/{key}"] for key in own}
                for record, own in keys.items()
            }

        try:
            sent, mean = content(SENT, about.sent), content(MEAN, about.mean)
            replies = {
                reply.node: mean or content(reply.node, reply.keys) for reply in about.replies
            }
        except KeyError as error:
            raise container.damaged(self.path, f"it lacks the array {error}") from None
        if about.sent_in and replies:
            name = file_of(Path(), about.run, about.round, about.sent_in).name
            other = Listed(
                path := self.path.with_name(name), container.read_about(path, StoredExchange)
            )
            if other.about.replies:
                raise container.damaged(self.path, "it points to another reply for what was sent")
            sent = other.read()[0]
        return sent, replies


def runs_in(trace: Path) -> dict[int, list[Listed]]:
    """Return each run's files in order of rounds, and the runs in order of time."""
    files = [
        Listed(path, container.read_about(path, StoredExchange))
        for path in sorted((trace / SERVER).glob(f"*/[0-9]*{SUFFIX}"))
    ]
    runs: dict[int, list[Listed]] = {
        file.about.run: [] for file in sorted(files, key=lambda file: file.about.time)
    }
    for file in sorted(files, key=lambda file: file.about.round):
        runs[file.about.run].append(file)
    return runs
