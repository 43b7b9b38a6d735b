"""Tells of an error in a user's code, without repeating a value of their records."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.models.withholding import unwrapped, withheld

T = TypeVar("T")


def failure(doing: str, error: BaseException) -> str:
    """Return the fault, for an error from code that was given no records."""
    reason = " ".join(str(error).split())[:300]
    return f"{doing} raised {type(error).__name__} ({reason}); fix the model"


def tried(doing: str, step: Callable[[Records], T], records: Records) -> T:
    """Return `step(records)`, or raise an InputError.

    That quotes the step's error only if made-up records give the very same words.
    """
    try:
        return step(records)
    except InputError:
        raise
    except Exception as raised:
        error = unwrapped(raised)
        if _complaint(step, _made_up(records)) == str(error):
            raise InputError(failure(doing, error)) from None
        raise InputError(withheld(doing, error)) from None


def _complaint(step: Callable[[Records], object], records: Records) -> str | None:
    try:
        step(records)
    except Exception as error:
        return str(unwrapped(error))
    return None


def _made_up(records: Records) -> Records:
    generator = torch.Generator().manual_seed(0)
    blank = {name: torch.zeros_like(tensor) for name, tensor in records.tensors().items()}
    if records.inputs.is_floating_point():
        blank["inputs"].normal_(generator=generator)
    else:
        blank["inputs"] += 1  # a token, where 0 is mostly padding
    return replace(records, **blank)  # type: ignore[arg-type]
