"""A narrow code: the cut layer gives only a few bounded numbers. Nothing is proved."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.defenses.base import LossDefense
from fedlpl.defenses.layout import Layout
from fedlpl.models.random_layers import followed_by
from fedlpl.runtime.randomness import torch_rng

_RADIUS, _MAX_RADIUS = 3.0, 24.0
_REACH, _USUAL_INPUTS = 4.0, 128


class Narrow(LossDefense):
    """Release `width` numbers: by default one for each class, and with 0 the whole layer.

    By itself it is the control for censoring, which trains in the same way and adds an adversary.
    """

    usual_strengths = "width=16/4/2/1"
    optimizer = "adam:beta1=0.5,weight_decay=0.0001,schedule=cosine"

    width: Annotated[int, Field(ge=0, le=65_536)] | None = None

    def code_width(self, layout: Layout) -> int:
        """Return how many of the layer's units or channels are kept, or 0 if it is left alone."""
        units, *extent = layout.shape(layout.cut)
        usual = 0 if extent else max(2, layout.label.values)
        width = usual if self.width is None else self.width
        return width if width < units else 0

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        if not (width := self.code_width(layout)):
            return model
        units, size = layout.shape(layout.cut)[0], radius(layout)
        if any(isinstance(layer, Code) for layer in model.modules()):  # by an earlier link
            return followed_by(model, layout.cut - 1, Code(torch.eye(units, width) / size, size))
        signs = 2 * torch.randint(2, (units, width), generator=torch_rng(0, "code")) - 1
        # Adam moves all the units at once, and the further the more inputs each has. Any larger,
        # and their sum saturates the tanh for good.
        damping = min(1.0, _USUAL_INPUTS / layout.width(layout.cut - 1)) ** 0.5
        scale = damping * min(_REACH / units, units**-0.5)
        return followed_by(model, layout.cut - 1, Code(scale * signs, size))


def radius(layout: Layout) -> float:
    """Return the bound of a code's numbers, at which small output weights give large enough logits.

    Any less, and the code saturates just to say how common each of many classes is.
    """
    return layout.stretch * min(_RADIUS * max(layout.label.values - 1, 1), _MAX_RADIUS)


class Code(nn.Module):
    """A fixed projection and a tanh, padded with zeros so that the model keeps its weights' shapes.

    Unbounded, the encoder could outrun an adversary by growing.
    """

    def __init__(self, projection: Tensor, bound: float) -> None:
        super().__init__()
        self.bound = bound
        # Not a buffer, which would be shared as one of BatchNorm's statistics.
        self.projection = projection

    def forward(self, features: Tensor) -> Tensor:
        units, width = self.projection.shape
        code = self.bound * torch.tanh(features.movedim(1, -1) @ self.projection.to(features))
        return nn.functional.pad(code, (0, units - width)).movedim(-1, 1)
