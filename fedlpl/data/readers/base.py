"""What every reader takes and returns: a file's bytes, the user's options, and a grid of cells."""

import bisect
import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO, Annotated, Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from fedlpl.common.files import decode
from fedlpl.common.words import choices, not_found
from fedlpl.config.specs import complaints
from fedlpl.data.dataset import folded
from fedlpl.errors import InputError

KINDS = ("number", "category", "date", "image", "skip")
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
# Cut at its slash, n/a would make every N and every A missing.
_WORD = re.compile(r"\s*#?n/a\s*(?=/|$)|[^/]+")

MAX_BYTES = 4 * 2**30
# The first bytes of a compressed stream, and what opens it.
STREAMS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
MAX_ROWS = 10_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 250_000_000
MAX_NAMED = 5  # faults or columns in one message
SEE_IT = "`fedlpl data show` prints it"


class Options(BaseModel):
    """The settings of `--read`. Several go in one flag, as in `--read header=3,ragged=skip`.

    Attributes:
        header: The number of the header's line, or `none`, which is held as 0.
        sheet: A workbook's sheet, by default the only one with the task's column; or a JSON file's
            list of records.
        encoding: Python's name for the text's encoding. By default it is UTF-8, what a byte-order
            mark says, or else Windows-1252.
        separator: One character or several, or `comma`, `semicolon`, `tab`, `bar` or `space`.
        decimal: `point` or `comma`, where the decimal mark is in doubt.
        dates: `day-first` or `month-first`, where the order is in doubt.
        missing, not_missing: More spellings of a missing value, or fewer, as in `-999/refused`.
        labels: The file of labels for an IDX file of images.
        row_names: `yes` if the header is one name short, as in R's tables; or `no`.
        ragged: `skip` leaves out the rows that have too many cells or too few.
        input: The array or column of images or signals that the model takes, or `none`.
        arrays: Whether an array holds `images` or `signals`.
        types: `guessed` ignores the types that a file other than ARFF declares.
        case: `keep` or `merge` values that differ only in case. By default they are merged unless
            both spellings are common, and people's ids stay apart.
        personal: `keep` keeps columns of names, e-mail addresses and phone numbers.
        outliers: `keep` clips no number. By default, up to ten numbers that lie over 1,000 times as
            far from their column's median as all the rest are clipped.
        rules: `earlier` reads the data as an earlier release did, as its traces and checkpoints do.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    header: Annotated[int, Field(ge=0)] | None = None
    sheet: str | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = Field((), alias="not-missing")
    labels: str | None = None
    row_names: Literal["yes", "no"] | None = Field(None, alias="row-names")
    ragged: Literal["skip"] | None = None
    input: str | None = None
    arrays: Literal["images", "signals"] | None = None
    types: Literal["declared", "guessed"] = "declared"
    case: Literal["merge", "keep"] | None = None
    personal: Literal["drop", "keep"] = "drop"
    outliers: Literal["clip", "keep"] = "clip"
    rules: Literal["current", "earlier"] = "current"
    _examples: bool = PrivateAttr(False)

    @property
    def examples(self) -> bool:
        """Whether a message may quote a cell."""
        return self._examples

    @field_validator("header", mode="before")
    @classmethod
    def _line_or_none(cls, value: str) -> str:
        if value != "none" and not value.isdecimal():
            raise ValueError("should be a line's number, or none")
        return "0" if value == "none" else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            "a".encode(value)
        except (LookupError, ValueError):
            raise ValueError("should be an encoding, such as cp1251 or shift_jis") from None
        return codecs.lookup(value).name.removesuffix("-sig")

    @field_validator("separator")
    @classmethod
    def _characters(cls, value: str) -> str:
        characters = _SEPARATORS.get(value, value)
        if not re.fullmatch(r'[^"\r\n]|[^"\r\n\w\\]+', characters):
            raise ValueError(f"should be characters such as ::, or one of {', '.join(_SEPARATORS)}")
        return characters

    @field_validator("missing", "not_missing", mode="before")
    @classmethod
    def _words(cls, value: str) -> list[str]:
        words = (word.strip() for word in (value.lower(), *_WORD.findall(value.lower())))
        return list(filter(None, words))


def parse_options(items: Iterable[str], examples: bool = False) -> Options:
    """Return the settings. Of two items with one key the later wins, but `missing` adds up.

    >>> parse_options(["header=none", "separator=tab"]).model_dump(exclude_defaults=True)
    {'header': 0, 'separator': '\\t'}
    """
    settings: dict[str, str] = {}
    for item in items:
        key, _, value = (part.strip() for part in item.partition("="))
        adds = "missing" in key and key in settings
        settings[key] = f"{settings[key]}/{value}" if adds else value
    try:
        options = Options.model_validate(settings)
    except ValidationError as error:
        keys = [field.alias or name for name, field in Options.model_fields.items()]
        raise InputError(f"--read: {key} {what}" for key, what in complaints(error, keys)) from None
    options._examples = examples
    return options


def parse_kinds(items: Iterable[str]) -> Mapping[str, str]:
    """Return each column's kind, by its name as the user typed it."""
    kinds, start = {}, ""
    for item in items:
        name, equals, kind = (start + item).rpartition("=")
        start = "" if equals else f"{kind}, "  # a name with a comma comes in pieces
        if equals and kind.strip() not in KINDS:
            raise InputError(f"--kinds {item}: {not_found('kind', kind, KINDS)}")
        if equals:
            kinds[name.strip()] = kind.strip()
    if start:
        raise InputError(f"--kinds {start[:-2]}: write COLUMN=KIND, with one of {', '.join(KINDS)}")
    return kinds


@dataclass(frozen=True)
class Content:
    """What the file at `path` holds: its own bytes, or else those `unpacked` from it.

    `wanted` are the folded names that the user typed, which help to find the table's header.
    """

    path: Path
    options: Options
    wanted: frozenset[str] = frozenset()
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
            return replace(self, unpacked=zipfile.ZipFile(file).read(name))


def content_of(path: Path, options: Options, wanted: Iterable[str] = ()) -> Content:
    """Check the file's size, and unpack it if it is one compressed stream."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    check_bytes(path, path.stat().st_size)
    packed = Content(path, options, frozenset(map(folded, wanted)) - {"none"})  # --sensitive none
    head = packed.read(8)
    opener = next((STREAMS[mark] for mark in STREAMS if head.startswith(mark)), None)
    if opener is None:
        return packed
    with packed.open() as file, damaged(packed, "compressed file"), opener(file) as stream:
        # A stream does not state its size, so it is measured before any of it is kept.
        size = stream.seek(MAX_BYTES + 1)
        check_bytes(path, size)
        stream.seek(0)
        return replace(packed, unpacked=stream.read(size))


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


@dataclass
class Grid:
    """A table's cells as the file holds them, with what the file says of them.

    `options` are what the user says of them.
    `columns` are Arrow's. `lines` says where each row is, counted in `unit`s.
    `hints_at_commas` if its format is that of a country that writes decimal commas.
    `declared` has the kinds that the file itself gives to columns: number, category, date,
    duration, identifier, or name for the names of files and folders.
    `pixels` are the images, signals or volumes that the file holds, one a row. Where it holds
    image files, such as PNGs, they are an array of one axis with each file's bytes.
    `clients` names the column that gives each row's client, if the format has one.
    `sparse` if a column that it lacks holds zeros, and not missing cells.
    `parts` has the first row, source and unit of each file, if several were joined.
    """

    source: str
    options: Options
    columns: dict[str, Any] = field(default_factory=dict)
    lines: Sequence[int] = ()
    unit: str = "row"
    hints_at_commas: bool = False
    notices: list[str] = field(default_factory=list)
    has_header: bool = True
    declared: dict[str, str] = field(default_factory=dict)
    pixels: NDArray[Any] | None = None
    clients: str | None = None
    sparse: bool = False
    parts: list[tuple[int, str, str]] = field(default_factory=list)

    def place(self, row: int) -> str:
        """Say where a row is, for a message: its file, and its line there."""
        parts = self.parts or [(0, self.source, self.unit)]
        _, source, unit = parts[bisect.bisect(parts, row, key=lambda part: part[0]) - 1]
        return f"{source}, {unit} {self.lines[row]}"

    def named(self, typed: str, asked_by: str) -> str:
        """Return a column's name as the file spells it, or raise an error that blames a flag."""
        return spelled_as_in(typed, self.columns, f"{asked_by}: {self.source} has no column")


def spelled_as_in(typed: str, names: Collection[str], lacking: str) -> str:
    """Return the name that the user typed in any case, or raise an error that starts `lacking`."""
    for name in names:
        if folded(name) == folded(typed):
            return name
    raise InputError(f"{lacking} {typed!r}; {choices(typed, names)}")


def numbered(name: str, count: int) -> list[str]:
    """Return the names of the columns that an array with `count` entries a record becomes.

    >>> numbered("y", 2), numbered("y", 1)
    (['y_1', 'y_2'], ['y'])
    """
    return [name] if count == 1 else [f"{name}_{place}" for place in range(1, count + 1)]


def check_size(source: object, rows: int, columns: int) -> None:
    """Raise InputError if a table has too many rows, columns or cells."""
    for count, most, what, remedy in (
        (columns, MAX_COLUMNS, "columns", "keep fewer"),
        (rows, MAX_ROWS, "rows", "use a sample"),
        (rows * columns, MAX_CELLS, "cells", "use a sample"),
    ):
        if count > most:
            raise InputError(f"{source} has more than the limit of {most:,} {what}; {remedy}")


def column_names(cells: Sequence[str]) -> list[str]:
    """Return a header's cells as names.

    Tidy, and all different: repeats are numbered, and a blank one is named by its place.

    >>> column_names([" Age ", "", "home\\n town", "age"])
    ['Age_1', 'column2', 'home town', 'age_2']
    """
    names = [" ".join(unicodedata.normalize("NFC", cell).strip("\ufeff").split()) for cell in cells]
    names = [name or f"column{place}" for place, name in enumerate(names, start=1)]
    uses, numbers = Counter(map(folded, names)), Counter[str]()
    for place, name in enumerate(names):
        while uses[folded(name)] > 1 and (names[place] == name or folded(names[place]) in uses):
            numbers[folded(name)] += 1
            names[place] = f"{name}_{numbers[folded(name)]}"
    return names


def abridged(faults: list[str], remedy: str = "") -> InputError:
    """Return an error that names the first few faults. `remedy` says how to see the others."""
    if (more := len(faults) - MAX_NAMED) <= 0:
        return InputError(faults)
    rest = f"and {more:,} more like these" + (f"; {remedy}" if remedy else "")
    return InputError([*faults[:MAX_NAMED], rest])


@contextmanager
def readable(path: object) -> Iterator[None]:
    """Turn a failure to read a file into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror}; "
            "check the path and its permissions"
        ) from None
