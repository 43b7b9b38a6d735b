"""Keeps users' text as text."""


def printable(text: str) -> str:
    r"""Spell out control characters, which a terminal would otherwise obey.

    >>> printable("a\x1b[31m")
    'a\\x1b[31m'
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Spell out control characters, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))
