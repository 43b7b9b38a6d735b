"""What the catalog knows of each data set, besides its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedlpl.data.dataset import Dataset
from fedlpl.data.fetch import Archive


@dataclass(frozen=True)
class Verification:
    """The outcome of checking a data set's files.

    `checks` says what was looked at, so that no one reads more into a pass.
    """

    rows: int | None
    checks: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownDataset:
    """A data set that is known by name.

    Each function takes the data set's own folder, or None if no data folder is named.

    `lacks` says what to get and where to put it, without opening a file. `downloads` are those
    lacking parts that have a public address and a known checksum. A `packaged` data set falls
    back on its copy in this package.
    """

    folder: str
    load: Callable[[Path | None], Dataset]
    verify: Callable[[Path | None], Verification]
    lacks: Callable[[Path | None], list[str]]
    downloads: Callable[[Path], list[Archive]] | None = None
    packaged: bool = False


def place(folder: Path | None, name: str) -> str:
    """Where a data set's files belong, for a message."""
    return str(folder) if folder else f"DIR/{name} (name DIR with --data-dir or FEDLPL_DATA_DIR)"
