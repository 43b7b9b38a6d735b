"""A GPU's memory: given back after each piece of work, and named when it runs out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedlpl.errors import InputError, RunError
from fedlpl.runtime.memory import EXHAUSTED, is_exhaustion

_OUT_OF_MEMORY = "the GPU ran out of memory; lower --workers or --batch-size, or use --device cpu"


def cause_of(error: Exception) -> str:
    """For a message to the user."""
    if isinstance(error, torch.OutOfMemoryError):
        return _OUT_OF_MEMORY
    if is_exhaustion(error):
        return EXHAUSTED
    if isinstance(error, RunError | InputError):
        return "; ".join(str(error).splitlines())
    return f"{type(error).__name__}: {error}"


def release_device_memory() -> None:
    """Torch keeps what it has freed, which other workers on the same GPU then lack."""
    if torch.cuda.is_initialized():
        gc.collect()  # networks with hooks are cycles
        torch.cuda.empty_cache()


@contextmanager
def device_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(_OUT_OF_MEMORY) from None
    finally:
        release_device_memory()
