"""The one cache, of whatever is slow to make. If anything goes wrong, the caller makes it again."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from fedlpl.errors import InputError
from fedlpl.storage.container import SUFFIX, Arrays, Stored, read_arrays, write_arrays
from fedlpl_record.files import private_folder

T = TypeVar("T")


class _Entry(Stored, Generic[T]):
    """What a file of the cache says of itself."""

    key: str
    value: T


def recall(shelf: str, key: str, kind: type[T], slot: str = "") -> tuple[T, Arrays] | None:
    """Return the value and the arrays that were kept under this key, if they are undamaged."""
    with suppress(OSError, RuntimeError, InputError):
        entry, arrays = read_arrays(_path(shelf, slot or key), _Entry[kind])  # type: ignore[valid-type]
        return (entry.value, arrays) if entry.key == key else None
    return None


def keep(shelf: str, key: str, value: object, arrays: Arrays, slot: str = "") -> None:
    """Store an entry. It replaces the one in its `slot`, so that stale ones do not pile up."""
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        write_arrays(_path(shelf, slot or key), _Entry(key=key, value=value), arrays)


def _path(shelf: str, name: str) -> Path:
    """Return an entry's place. The folder may be the user's own, but the shelves are ours."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("FEDLPL_CACHE_DIR") or Path(home).expanduser() / "fedlpl")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if shelf:
        private_folder(folder / shelf)
    return folder / shelf / f"{name}{SUFFIX}"
