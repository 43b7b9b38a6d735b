"""Words for the faults that any reader of files can meet."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedlpl.errors import InputError

MAX_NAMED = 5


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
