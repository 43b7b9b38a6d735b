"""Popular measures that prove nothing: compression, dropout and unclipped noise."""

import math
from dataclasses import replace
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.defenses.base import LossDefense, MessageDefense, Norm, probed_noise
from fedlpl.defenses.layout import Layout
from fedlpl.defenses.plan import Plan
from fedlpl.models.random_layers import Dropout, followed_by

_ACTIVATION_NORM = 5.0  # at a gradient's length, the server's layers barely learn


class TopK(MessageDefense):
    """Send the largest share `keep` of the coordinates, and zero for the rest."""

    usual_strengths = "keep=0.1/0.01/0.001"

    keep: Annotated[float, Field(gt=0, le=1)] = 0.1

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        return self.expected(messages)

    def expected(self, messages: Tensor) -> Tensor:
        count = max(1, round(self.keep * messages.shape[1]))
        largest = messages.abs().topk(count, dim=1, sorted=False).indices
        return torch.zeros_like(messages).scatter(1, largest, messages.gather(1, largest))


class Sign(MessageDefense):
    """Send each coordinate's sign. A public factor gives the message the length `norm` at most."""

    norm: Norm = 1.0

    def calibrated(self, plan: Plan) -> Self:
        if not plan.sharing.activations or "norm" in self.model_fields_set:
            return self
        return self.model_copy(update={"norm": _ACTIVATION_NORM})

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        return messages.sign() * (self.norm / math.sqrt(messages.shape[1]))

    def expected(self, messages: Tensor) -> Tensor:
        """A step has no gradient to learn from, so split learning takes that of a smooth one."""
        smooth = messages.tanh() * (self.norm / math.sqrt(messages.shape[1]))
        return self.protect(messages.detach(), torch.Generator()) + (smooth - smooth.detach())


class Qsgd(MessageDefense):
    """Round each coordinate, without bias, to a multiple of the message's length over `levels`."""

    usual_strengths = "levels=16/4/1"

    levels: Annotated[int, Field(ge=1, le=2**16)] = 4

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        unit = torch.linalg.vector_norm(messages, dim=1, keepdim=True) / self.levels
        exact = messages.abs() / unit.where(unit > 0, 1)
        coins = torch.rand(messages.shape, generator=generator, device=messages.device)
        rounded: Tensor = (exact.floor() + (coins < exact.frac())) * messages.sign() * unit
        return rounded

    def message_noise(self, plan: Plan) -> float:
        return probed_noise(self.protect, plan)

    def relative_variance(self, plan: Plan) -> float:
        return probed_noise(self.protect, replace(plan, message_norm=1.0)) ** 2 * plan.message_size


class RelativeNoise(MessageDefense):
    """Add Gaussian noise of `scale` times the message's own root mean square."""

    usual_strengths = "scale=1/4/16"

    scale: Annotated[float, Field(ge=0, le=1e3)] = 1.0

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        deviation = self.scale * messages.square().mean(dim=1, keepdim=True).sqrt()
        noise = torch.randn(messages.shape, generator=generator, device=messages.device)
        return messages + deviation * noise

    def message_noise(self, plan: Plan) -> float:
        return self.scale * plan.message_norm / math.sqrt(plan.message_size)

    def relative_variance(self, plan: Plan) -> float:
        return self.scale**2


class DropUnits(LossDefense):
    """Dropout after `--layer`: in training, and on every activation that is sent."""

    usual_strengths = "rate=0.2/0.5/0.8"

    rate: Annotated[float, Field(ge=0, le=0.99)] = 0.5

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        return followed_by(model, layout.cut - 1, Dropout(self.rate, layout.sends_activations))
