"""Keeps the words of a user's error out of ours, since they may hold values of the records."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fedlpl.errors import InputError, RunError

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


class ModelError(RunError):
    """A user's model raised an error, which is this one's hidden `__context__`."""


def withheld(doing: str, error: BaseException) -> str:
    """Return the fault with the line that raised it, in place of the error's own words."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not any(map(Path(x.filename).is_relative_to, _LIBRARIES))]
    place = f" at line {theirs[-1].lineno} of {Path(theirs[-1].filename).name}" if theirs else ""
    return (
        f"{doing} raised {type(error).__name__}{place} (its words are left out, since they may "
        "hold values of the records); fix the model"
    )


@contextmanager
def withholding() -> Iterator[None]:
    """Turn an error in a user's forward pass into a ModelError."""
    try:
        yield
    except (InputError, RunError, MemoryError):
        raise
    except Exception as error:
        if "alloc" in str(error):  # out of memory, for which the run names its own remedy
            raise
        raise ModelError(withheld("--model", error)) from None


def unwrapped(error: BaseException) -> BaseException:
    """Return the user's own error behind a ModelError, and any other as it is."""
    return (error.__context__ or error) if isinstance(error, ModelError) else error
