"""Turns bytes into text, and reads small text files."""

import codecs
import logging
from pathlib import Path

from fedlpl.errors import InputError

_MAX_BYTES = 64 * 2**20
# Python's Windows-1252 refuses five bytes. This one writes them as \x81, so it takes any file, and
# the library never goes on to guess.
_WINDOWS = codecs.CodecInfo(
    codecs.getencoder("cp1252"),
    lambda raw, errors="": (str(raw, "cp1252", "backslashreplace"), len(raw)),
    name="windows1252escaped",
)
_ENCODINGS = ("utf-8", _WINDOWS.name)

codecs.register({_WINDOWS.name: _WINDOWS}.get)
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of an empty file


def decode(raw: bytes, preferred: str | None = None) -> tuple[str, str]:
    """Return the text and its encoding: the byte-order mark's, else the first that fits.

    >>> decode("é".encode("utf-16")), decode("é".encode()), decode("€".encode("cp1252"))
    (('é', 'utf-16le'), ('é', 'utf-8'), ('€', 'windows1252escaped'))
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
