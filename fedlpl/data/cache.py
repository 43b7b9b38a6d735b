"""Keeps arrays that are slow to make. If anything goes wrong, the caller makes them again."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedlpl.files import write_whole


def recall(name: str, key: bytes, shape: tuple[int, ...]) -> NDArray[np.uint8] | None:
    """The array, if it was stored under this key and is undamaged."""
    array = np.empty(shape, dtype=np.uint8)
    with suppress(OSError, RuntimeError), (folder() / name).open("rb") as file:
        seal = file.read(hashlib.sha256().digest_size)
        if file.readinto(array.data) == array.size and seal == _seal(key, array):
            return array
    return None


def store(name: str, key: bytes, array: NDArray[np.uint8]) -> None:
    """Replaces whatever had this name, so stale entries do not pile up."""
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        write_whole(folder() / name, _seal(key, array) + array.data)


def _seal(key: bytes, array: NDArray[np.uint8]) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(array.data)
    return digest.digest()


def folder(*below: str) -> Path:
    """Made if need be, for this user's eyes only: it may hold faces."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = Path(os.environ.get("FEDLPL_CACHE_DIR") or Path(home).expanduser() / "fedlpl")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.joinpath(*below).mkdir(exist_ok=True)
    return path.joinpath(*below)
