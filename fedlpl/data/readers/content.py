"""The bytes of a user's file, unpacked if it is compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from fedlpl.errors import InputError

MAX_BYTES = 4 * 2**30
_HEAD_BYTES = 2**20  # ARFF files can open with pages of comments
# The first bytes of a compressed stream, and what opens it.
STREAMS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


@dataclass(frozen=True)
class Content:
    """What the file at `path` holds: its own bytes, or else those `unpacked` from it."""

    path: Path
    unpacked: bytes | None = None

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.unpacked is None else io.BytesIO(self.unpacked)

    def read(self, size: int = -1) -> bytes:
        with self.open() as file:
            return file.read(size)

    def head(self) -> bytes:
        return self.read(_HEAD_BYTES)

    def members(self) -> list[str]:
        """Return the files in a zip archive, less what macOS adds; none if it is no archive."""
        if self.read(4) != b"PK\x03\x04":
            return []
        with damaged(self, "xlsx, npz or zip file"), self.open() as file:
            parts = zipfile.ZipFile(file).infolist()
        check_bytes(self, sum(part.file_size for part in parts))
        names = [part.filename for part in parts if not part.is_dir()]
        return [name for name in names if not PurePath(name).name.startswith(".")]

    def member(self, name: str) -> "Content":
        with damaged(self, "zip file"), self.open() as file:
            return Content(self.path, zipfile.ZipFile(file).read(name))


def content_of(path: Path) -> Content:
    """Check the file's size, and unpack it if it is one compressed stream."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    check_bytes(path, path.stat().st_size)
    packed = Content(path)
    head = packed.head()
    opener = next((STREAMS[mark] for mark in STREAMS if head.startswith(mark)), None)
    if opener is None:
        return packed
    with packed.open() as file, damaged(path, "compressed file"), opener(file) as stream:
        # A stream does not state its size, so it is measured before any of it is kept.
        size = stream.seek(MAX_BYTES + 1)
        check_bytes(path, size)
        stream.seek(0)
        return Content(path, stream.read(size))


def check_bytes(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds more than the limit of {MAX_BYTES >> 30} GiB; use a sample"
        )


@contextmanager
def damaged(source: object, what: str) -> Iterator[None]:
    """Turn a library's failure into an InputError. On damaged files they raise any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} is damaged, or is no {what} ({str(error)[:200]}); export it again"
        ) from None
