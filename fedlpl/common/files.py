"""Turns bytes into text, reads small text files, and writes files whole or not at all."""

import logging
import os
from pathlib import Path

from fedlpl.errors import InputError

_MAX_BYTES = 64 * 2**20
# Latin-1 takes any bytes, so the library never goes on to guess.
_ENCODINGS = ("utf-8", "windows-1252", "latin-1")

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of an empty file


def decode(raw: bytes, preferred: str | None = None) -> tuple[str, str]:
    """Return the text and its encoding: the byte-order mark's, else the first that fits.

    >>> decode("é".encode("utf-16")), decode("é".encode()), decode("€".encode("cp1252"))
    (('é', 'utf-16le'), ('é', 'utf-8'), ('€', 'windows-1252'))
    """
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(raw, user_encodings=[*filter(None, [preferred]), *_ENCODINGS])
    return found.unicode_markup or "", str(found.original_encoding)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(raw) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB; check that it is the right file")
    return decode(raw)[0].replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: Path, content: str | bytes) -> None:
    """An interruption or a full disk leaves the earlier file, never half of the new one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
