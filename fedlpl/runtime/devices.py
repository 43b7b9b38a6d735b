"""A process's device: which it uses, at what precision, and the GPU's memory."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fedlpl.errors import InputError, RunError
from fedlpl.runtime.memory import EXHAUSTED, is_exhaustion

CPU, GPU = torch.device("cpu"), torch.device("cuda")

_LARGE = 1_000_000  # weights. With fewer, a step is mostly Python's time, which no GPU saves
_OUT_OF_MEMORY = "the GPU ran out of memory; lower --workers or --batch-size, or use --device cpu"


def narrowed(choice: str, weights: int, heavy: bool) -> str:
    """Return the value of --device for a model. Where a GPU could gain little, auto is the CPU.

    >>> narrowed("auto", 20_000, False), narrowed("auto", 20_000, True), narrowed("cuda", 1, False)
    ('cpu', 'auto', 'cuda')
    """
    return "cpu" if choice == "auto" and weights < _LARGE and not heavy else choice


def gpus_here(choice: str) -> int:
    """Count the GPUs that this value of --device leaves this process."""
    return 0 if choice == "cpu" else _gpus_seen()


def _gpus_seen() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_here(choice: str, required: bool = True) -> torch.device:
    """Return this process's device. The head of a cluster is not `required` to have the GPU."""
    if not (gpus := gpus_here(choice)) and choice == "cuda" and required:
        raise InputError("--device cuda: PyTorch finds no GPU here; use --device cpu")
    return GPU if gpus else CPU


def workers_device(choice: str, gpus: float) -> torch.device:
    """Return a Ray worker's device. One that was given no GPU must not find its node's."""
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif choice == "cuda" and not gpus_here(choice):
        raise RunError(
            "--device cuda: Ray gave a worker a GPU that its PyTorch cannot use; install a CUDA "
            "build on that node, or use --device cpu"
        )
    return device_here(choice)


def cause_of(error: Exception) -> str:
    """Word an error for a message to the user."""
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
    """Give the GPU's memory back after the block, and name the remedy if it ran out."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(_OUT_OF_MEMORY) from None
    finally:
        release_device_memory()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, which cuDNN uses unasked and a user's file may turn on, and bfloat16.

    TF32 keeps three digits. That is too few for the checks of the fast paths, for a clipped norm
    that a proof rests on, and for the attacks that read a gradient exactly.
    """
    backends: Any = torch.backends
    cudnn, cpu = backends.cudnn, backends.mkldnn
    kinds = backends.cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn

    def use(precisions: list[str]) -> None:
        # Torch has older switches too, and raises where they are read and disagree with these.
        older = "medium" if precisions[3] == "bf16" else "high"
        torch.set_float32_matmul_precision(older if precisions[0] == "tf32" else "highest")
        cudnn.allow_tf32 = precisions[1] == "tf32"
        for kind, precision in zip(kinds, precisions, strict=True):
            kind.fp32_precision = precision

    before = [kind.fp32_precision for kind in kinds]
    use(["ieee"] * len(kinds))
    try:
        yield
    finally:
        use(before)
