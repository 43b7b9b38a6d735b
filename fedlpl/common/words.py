"""Wording that messages of every layer share, in which users' text stays text."""

import difflib
from collections.abc import Iterable, Sequence
from types import UnionType

from fedlpl.errors import InputError

_MAX_LISTED = 20


def listed(names: Sequence[str], most: int | None, between: str = ", ") -> str:
    """Join the first `most` names, and count the rest.

    >>> listed("abcd", 2), listed("ab", 2)
    ('a, b and 2 more', 'a, b')
    """
    shown = names[:most]
    more = len(names) - len(shown)
    return between.join(shown) + (f" and {more:,} more" if more else "")


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, in the plural unless it is 1.

    >>> counted(1, "round"), counted(1200, "round")
    ('1 round', '1,200 rounds')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def choices(unknown: str, known: Iterable[str]) -> str:
    """Return the remedy for an unknown name.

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


def printable(text: str) -> str:
    r"""Spell out control characters, which a terminal would otherwise obey.

    >>> printable("a\x1b[31m")
    'a\\x1b[31m'
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Spell out control characters, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))
