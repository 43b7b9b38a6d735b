"""MixUp (Zhang et al., 2018) as a defense: fedlpl bench --defense strategies/mixup.py:MixUp."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedlpl import CustomBatch


class MixUp(CustomBatch):
    """Blend each record, and its target, with the next one's. It keeps `least` or more."""

    least: Annotated[float, Field(ge=0, le=1)] = 0.5

    def transform(
        self, inputs: Tensor, targets: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        other = (1 - self.least) * torch.rand((), generator=generator, device=inputs.device)
        return inputs.lerp(inputs.roll(1, 0), other), targets.lerp(targets.roll(1, 0), other)
