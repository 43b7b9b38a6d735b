"""The bytes of a user's file, unpacked if it is compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO, Any

from fedlpl.common.files import decode
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

MAX_BYTES = 4 * 2**30
_HEAD_BYTES = 2**12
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
    options: Options
    unpacked: bytes | None = None

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> IO[bytes]:
        """Return a stream of its bytes."""
        return self.path.open("rb") if self.unpacked is None else io.BytesIO(self.unpacked)

    def read(self, size: int = -1) -> bytes:
        """Return its first `size` bytes, or all."""
        with self.open() as file:
            return file.read(size)

    @property
    def size(self) -> int:
        """Its length in bytes, once unpacked."""
        return self.path.stat().st_size if self.unpacked is None else len(self.unpacked)

    def head(self) -> bytes:
        """Return enough of its start to tell its format."""
        return self.read(_HEAD_BYTES)

    @cached_property
    def decoded(self) -> tuple[str, str]:
        """The text, and the name of its encoding."""
        text, encoding = decode(self.read(), self.options.encoding)
        if not encoding:
            raise InputError(
                f"{self} is not {self.options.encoding} text; pass --read encoding=NAME"
            )
        return text, encoding

    @property
    def text(self) -> str:
        """Its bytes, decoded."""
        return self.decoded[0]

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
        """Return what one file of a zip archive holds."""
        with damaged(self, "zip file"), self.open() as file:
            return Content(self.path, self.options, zipfile.ZipFile(file).read(name))


def content_of(path: Path, options: Options) -> Content:
    """Check the file's size, and unpack it if it is one compressed stream."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    check_bytes(path, path.stat().st_size)
    packed = Content(path, options)
    head = packed.head()
    opener = next((STREAMS[mark] for mark in STREAMS if head.startswith(mark)), None)
    if opener is None:
        return packed
    with packed.open() as file, damaged(packed, "compressed file"), opener(file) as stream:
        # A stream does not state its size, so it is measured before any of it is kept.
        size = stream.seek(MAX_BYTES + 1)
        check_bytes(path, size)
        stream.seek(0)
        return Content(path, options, stream.read(size))


def check_bytes(source: object, size: int) -> None:
    """Raise InputError if that is more than a file may hold."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds more than the limit of {MAX_BYTES >> 30} GiB; use a sample"
        )


@contextmanager
def damaged(content: Content, what: str, remedy: str = "export it again") -> Iterator[None]:
    """Turn a library's failure into an InputError. On damaged files they raise any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # A library's message can quote cells.
        why = str(error)[:200] if content.options.examples else "`fedlpl data show` says more"
        raise InputError(f"{content} is damaged, or is no {what} ({why}); {remedy}") from None
