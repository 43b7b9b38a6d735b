"""Plain words for bad input: a misspelled name, a wrong type, or what pydantic complains of."""

import difflib
from collections.abc import Iterable, Iterator
from types import UnionType

from pydantic import ValidationError

from fedlpl.common.words import listed
from fedlpl.errors import InputError

_MAX_LISTED = 20


def choices(unknown: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name.

    >>> choices("Sex", ["age", "sex"])
    "did you mean 'sex'?"
    >>> choices("zip", ["age", "sex"])
    'choose from age, sex'
    """
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(unknown.casefold(), by_folded, n=1, cutoff=0.7):
        return f"did you mean {by_folded[close[0]]!r}?"
    names = list(by_folded.values())
    return f"choose from {listed(names, _MAX_LISTED)}" if names else "it takes none"


def not_found(noun: str, name: str, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with its remedy."""
    return f"no {noun} is called {name!r}; {choices(name, known)}"


def complaints(error: ValidationError, fields: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each fault as (field, what is wrong with it). A fault of no one field has the field ''."""
    known = list(fields)
    for fault in error.errors():
        field = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if fault["type"] == "extra_forbidden":
            yield field, f"is not a setting; {choices(field, known)}"
        elif fault["type"] == "missing":
            yield field, f"is missing; add {field}=VALUE"
        else:
            yield field, f"is {fault['input']!r}, but {reason}" if field else reason


def check_type(value: object, kind: type | UnionType, wanted: str) -> None:
    """Raise InputError unless it is of this kind. The message names its type, and not its content.

    >>> check_type(3, str, "load takes a path")
    Traceback (most recent call last):
    fedlpl.errors.InputError: load takes a path, and got a value of type int
    """
    if not isinstance(value, kind):
        got = f"a value of type {type(value).__name__}"
        if isinstance(value, type):
            got = f"the class {value.__name__} itself"
        raise InputError(f"{wanted}, and got {got}")
