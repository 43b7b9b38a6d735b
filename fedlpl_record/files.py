"""Writes a trace's files: JSON and safetensors, with checksums, each whole or absent.

Only their owner can read them, since the records behind an update can be rebuilt from it.
"""

from __future__ import annotations

import json
import os
import shutil
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

HEADER = "trace.json"
SERVER = "server"
SUFFIX = ".safetensors"
SPARE_BYTES = 2**26  # left free, so that a trace does not cost a run its result

Arrays = Mapping[str, NDArray[Any]]


def write_whole(path: Path, content: str | bytes, private: bool = False) -> None:
    """Write a file whole: an interruption or a full disk leaves the earlier one.

    A `private` file is its owner's alone from the moment that it is created.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.draft")
    try:
        draft.unlink(missing_ok=True)  # one that a kill left would keep its mode
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def private_folder(folder: Path) -> None:
    """Make a folder for its owner alone, or close one that exists. Never pass a user's own."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems have no modes
        folder.chmod(0o700)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    """Write the fields as a private JSON file, with their checksum."""
    _write_private(path, json.dumps({**fields, "crc32": json_checksum(fields)}, indent=1))


def write_arrays(path: Path, about: str, arrays: Arrays) -> None:
    """Write a private safetensors file, with the text `about` it and a checksum of both."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _write_private(path, save(arrays, {"about": about, "crc32": checksum(about, arrays)}))


def _write_private(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_whole(path, content, private=True)


def json_checksum(fields: Mapping[str, Any]) -> str:
    """Return the checksum of the values, so that other line ends or indents do no harm."""
    return checksum(json.dumps(fields, sort_keys=True), {})


def checksum(text: str, arrays: Arrays) -> str:
    """Return the CRC-32 of a text and of the arrays' names, types, shapes and bytes."""
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def free_bytes(folder: Path) -> int:
    """Return what a trace may take, in a folder that need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return max(shutil.disk_usage(existing).free - SPARE_BYTES, 0)


def in_units(size: float) -> str:
    """Write a number of bytes for people to read.

    >>> in_units(900), in_units(3.5e6), in_units(105e9), in_units(2e15)
    ('0.9 kB', '3.5 MB', '105 GB', '2,000 TB')
    """
    power = min(max((len(str(int(size))) - 1) // 3, 1), 4)
    amount = size / 1000**power
    return f"{amount:,.{int(amount < 10)}f} {'kMGT'[power - 1]}B"
