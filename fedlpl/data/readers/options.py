"""What the user can say about a file where it is ambiguous: `--read` and `--kinds`."""

import codecs
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from fedlpl.common.validation import complaints, not_found
from fedlpl.errors import InputError

KINDS = ("number", "category", "date", "image", "skip")
# With these, a table is read as it was when traces and checkpoints had format 1.
FORMAT_1_READING: tuple[str, ...] = (
    *("row-names=no", "types=guessed", "case=merge", "personal=keep", "outliers=keep"),
)
# With this, a table means what it meant to the release that stored a trace of format 1.
EARLIER_RULES = "rules=earlier"
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
# Cut at its slash, n/a would make every N and every A missing.
_WORD = re.compile(r"\s*#?n/a\s*(?=/|$)|[^/]+")


class Options(BaseModel):
    """The settings of `--read`. `header` is the number of its line, or 0 if there is none.

    Without `case`, values that differ only in case are merged with a notice, except people's ids.
    `input` names the array or column of images or signals that the model takes, or is "none".
    `examples` is no key of `--read`. It says whether a message may quote a cell.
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
    """Each column's kind, by its name as the user typed it."""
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
