"""Tells of an error in a user's code, without repeating a value of their records."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from fedlpl.errors import InputError
from fedlpl.models.network import Records

T = TypeVar("T")

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]


def failure(doing: str, error: BaseException) -> str:
    """Return the fault, for an error from code that was given no records."""
    reason = " ".join(str(error).split())[:300]
    return f"{doing} raised {type(error).__name__} ({reason}); fix the model"


def withheld(doing: str, error: BaseException) -> str:
    """Return the fault with the line that raised it, in place of the error's own words."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not any(map(Path(x.filename).is_relative_to, _LIBRARIES))]
    place = f" at line {theirs[-1].lineno} of {Path(theirs[-1].filename).name}" if theirs else ""
    return (
        f"{doing} raised {type(error).__name__}{place} (its words are left out, since they may "
        "hold values of the records); fix the model"
    )


def tried(doing: str, step: Callable[[Records], T], records: Records) -> T:
    """Return `step(records)`, or raise an InputError.

    That quotes the step's error only if made-up records give the very same words.
    """
    try:
        return step(records)
    except InputError:
        raise
    except Exception as error:
        if _complaint(step, _made_up(records)) == str(error):
            raise InputError(failure(doing, error)) from None
        raise InputError(withheld(doing, error)) from None


def _complaint(step: Callable[[Records], object], records: Records) -> str | None:
    try:
        step(records)
    except Exception as error:
        return str(error)
    return None


def _made_up(records: Records) -> Records:
    generator = torch.Generator().manual_seed(0)
    blank = {name: torch.zeros_like(tensor) for name, tensor in records.tensors().items()}
    if records.inputs.is_floating_point():
        blank["inputs"].normal_(generator=generator)
    else:
        blank["inputs"] += 1  # a token, where 0 is mostly padding
    return replace(records, **blank)  # type: ignore[arg-type]
