"""Keeps float32 arithmetic at its full precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
