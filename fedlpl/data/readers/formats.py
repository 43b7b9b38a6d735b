"""The formats that a user's file may have, told apart by its contents."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from fedlpl.common.words import listed
from fedlpl.data.dataset import folded
from fedlpl.data.readers import arff, arrays, text, typed, workbook
from fedlpl.data.readers.content import STREAMS, Content, content_of
from fedlpl.data.readers.file_names import tables_among
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

# The third argument holds folded names that the header may have.
Reader = Callable[[Content, Options, Collection[str]], Grid]


@dataclass(frozen=True)
class Format:
    name: str
    recognizes: Callable[[Content], bool]
    read: Reader


def open_grid(path: Path, options: Options, wanted: Collection[str] = ()) -> Grid:
    """Read a file's cells. `wanted` are names that its header may hold."""
    return _read(content_of(path), options, {folded(name) for name in wanted})


def _read(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    return next(each for each in FORMATS if each.recognizes(content)).read(content, options, wanted)


def _read_zip(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    members = content.members()
    tables = members if len(members) == 1 else tables_among(members)
    if len(tables) != 1 or content.unpacked is not None:
        raise InputError(
            f"{content} is an archive of {listed(members, 4)}, not of one table; unpack it, and "
            "pass the folder or one file"
        )
    return _read(content.member(tables[0]), options, wanted)


def _starts(*marks: bytes, at: int = 0) -> Callable[[Content], bool]:
    return lambda content: content.read(at + 8)[at:].startswith(marks)


def _refused(name: str, recognizes: Callable[[Content], bool], remedy: str) -> Format:
    def refuse(content: Content, options: Options, wanted: Collection[str]) -> Grid:
        raise InputError(f"{content} is {name}; {remedy}")

    return Format(name, recognizes, refuse)


# The first that recognizes a file reads it.
FORMATS = (
    Format("Parquet", _starts(b"PAR1"), typed.read_parquet),
    Format("IDX", arrays.is_idx, arrays.read_idx),
    Format("NumPy archive", arrays.is_npz, arrays.read_npz),
    Format("xlsx", lambda content: "[Content_Types].xml" in content.members(), workbook.read),
    Format("zip", lambda content: bool(content.members()), _read_zip),
    _refused(
        "an old .xls workbook, or one with a password", _starts(b"\xd0\xcf\x11\xe0"), text.REMEDY
    ),
    _refused(
        "one NumPy array, with no labels",
        _starts(b"\x93NUMPY"),
        "save both with numpy.savez(FILE, images=..., labels=...)",
    ),
    _refused("a tar archive", _starts(b"ustar\0", b"ustar  \0", at=257), "unpack it"),
    _refused("compressed twice", _starts(*STREAMS), "unpack it"),
    Format("ARFF", arff.is_arff, arff.read),
    Format("delimited text", lambda content: True, text.read),
)
