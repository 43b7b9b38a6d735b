"""Popular measures that prove nothing: compression, dropout, and noise or clipping alone."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fedlpl.defenses.base import LossDefense, MessageDefense, Norm, clipped, probed_noise
from fedlpl.defenses.layout import Layout
from fedlpl.defenses.plan import Plan
from fedlpl.models.random_layers import Dropout, followed_by

_ACTIVATION_NORM = 5.0  # at a gradient's length, the server's layers barely learn


class TopK(MessageDefense):
    """Send the largest coordinates, and zero for the rest, with no error feedback.

    Attributes:
        keep: The share that is kept.
        per: `message`, or `layer` to prune each tensor of a gradient or an update by itself.
        tensors: Filled in by fedlpl, with the size of each tensor.
    """

    usual_strengths = "keep=0.1/0.01/0.001"

    keep: Annotated[float, Field(gt=0, le=1)] = 0.1
    per: Literal["message", "layer"] = "message"
    tensors: tuple[Annotated[int, Field(ge=1)], ...] = ()

    def problems(self, plan: Plan) -> Iterator[str]:
        if self.per == "layer" and plan.sharing.activations:
            yield "per=layer is for gradients and updates, and not for activations; omit it"

    def calibrated(self, plan: Plan) -> Self:
        return self.model_copy(update={"tensors": plan.tensors}) if self.per == "layer" else self

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        return self.expected(messages)

    def expected(self, messages: Tensor) -> Tensor:
        # What the tensors leave over comes first, as a layer does that a malicious server adds.
        over = messages.shape[1] - sum(self.tensors)
        if self.per == "message" or over < 0:
            return self._largest(messages)
        parts = messages.split([size for size in (over, *self.tensors) if size], dim=1)
        return torch.cat([*map(self._largest, parts)], dim=1)

    def _largest(self, messages: Tensor) -> Tensor:
        count = max(1, round(self.keep * messages.shape[1]))
        largest = messages.abs().topk(count, dim=1, sorted=False).indices
        return torch.zeros_like(messages).scatter(1, largest, messages.gather(1, largest))


class Sign(MessageDefense):
    """Send each coordinate's sign.

    Attributes:
        norm: A public factor gives the message this length at most. For activations it is 5.
    """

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
    """Round each coordinate to a multiple of the message's length over `levels`.

    The rounding is random and has no bias (Alistarh et al.).
    """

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


class Clip(MessageDefense):
    """Scale the message down to the length `norm` at most, and add no noise."""

    usual_strengths = "norm=4/1/0.1"

    norm: Norm = 1.0

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        return self.expected(messages)

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.norm)


class Noise(MessageDefense):
    """Add Gaussian noise, with no clipping. Given both settings, it adds both.

    Attributes:
        scale: The noise's size, as a multiple of the message's own root mean square. Its default
            does not apply if you give `std`.
        std: Its standard deviation, in units of the batch's mean gradient.
    """

    usual_strengths = "scale=1/4/16"

    scale: Annotated[float, Field(ge=0, le=1e3)] = 1.0
    std: Annotated[float, Field(ge=0, le=1e3)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _std_alone(cls, settings: Any) -> Any:
        absolute = isinstance(settings, dict) and "std" in settings
        return {"scale": 0.0} | settings if absolute else settings

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        deviation = self.scale * messages.square().mean(dim=1, keepdim=True).sqrt()
        deviation = deviation.hypot(torch.full_like(deviation, self.std))
        noise = torch.randn(messages.shape, generator=generator, device=messages.device)
        return messages + deviation * noise

    def message_noise(self, plan: Plan) -> float:
        return math.hypot(self.scale * plan.message_norm / math.sqrt(plan.message_size), self.std)

    def relative_variance(self, plan: Plan) -> float:
        return self.scale**2


class DropUnits(LossDefense):
    """Dropout after `--layer`: in training, and on every activation that is sent."""

    usual_strengths = "rate=0.2/0.5/0.8"

    rate: Annotated[float, Field(ge=0, le=0.99)] = 0.5

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        return followed_by(model, layout.cut - 1, Dropout(self.rate, layout.sends_activations))
