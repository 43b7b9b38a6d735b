"""Turns bytes into text, and reads small text files."""

from pathlib import Path

from fedlpl.errors import InputError

_MAX_BYTES = 64 * 2**20
# Latin-1 takes any bytes, also the five that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(raw: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Return the text and its encoding: the byte-order mark's, else the first that fits.

    Both are empty if `encoding` is given and does not fit.

    >>> decode("é".encode("utf-16")), decode("é".encode()), decode("€".encode("cp1252"))
    (('é', 'utf_16'), ('é', 'utf_8'), ('€', 'cp1252'))
    """
    from charset_normalizer import from_bytes

    # With no sample to judge, it cannot prefer what looks more like a language to valid UTF-8.
    match = from_bytes(
        raw,
        steps=1,
        chunk_size=0,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return ("", "") if match is None else (str(match), match.encoding)


def read_text(path: Path) -> str:
    """Return a small file's text, with plain line ends, or raise InputError."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(raw) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB; check that it is the right file")
    return decode(raw)[0].replace("\r\n", "\n").replace("\r", "\n")
