"""Wording that messages of every layer share."""

from collections.abc import Sequence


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
