"""Gradient matching for any kind of record: DLG, iDLG and Inverting Gradients."""

import math
from collections.abc import Callable
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.client_model import Factors
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.matching import GradientMatcher, lbfgs, signed_adam, stepped
from fedlpl.modalities.spaces import Space

_BIAS_LOUDNESS = 0.5  # of the length of a dense layer's input

Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Restarts = Annotated[int, Field(ge=1, le=1000)]
Rate = Annotated[float, Field(gt=0)]


class Search(MessageAttack):
    """The base of attacks that search for records whose gradient matches the message.

    `restarts` are chosen among by their loss, never by the truth.
    """

    needs: ClassVar[tuple[str, ...]] = ("gradients", "numbers")
    searches = True

    steps: Steps = 1500
    restarts: Restarts = 1

    def _recovered_targets(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        return known.targets(recovered_labels(seen.message, known), self.restarts)

    def _normal(self, seen: Intercept, *shape: int) -> Tensor:
        device = seen.message.device
        return torch.randn(self.restarts, *shape, generator=seen.generator, device=device)


class Dlg(Search):
    """DLG (Zhu et al., 2019): L-BFGS on the squared distance, over the records and their labels."""

    steps: Steps = 600
    restarts: Restarts = 4

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        matcher = GradientMatcher(known.client, seen.message, known.recipe)
        targets, shape = self._fixed_targets(seen, known), known.space.shape
        features = math.prod(shape)
        width = features + (known.classes if targets is None else 0)

        def records(points: Tensor) -> Tensor:
            rows = points.view(*points.shape[:-1], -1, width)
            return known.space.unstandardized(rows[..., :features].unflatten(-1, shape))

        def loss(points: Tensor) -> Tensor:
            soft = points.unflatten(-1, (-1, width))[..., features:].softmax(dim=-1)
            return matcher.squared_distance(records(points), soft if targets is None else targets)

        steps = self.affordable_steps(self.steps, known)
        descent = lbfgs(loss, self._normal(seen, known.records * width), steps)
        return Guess(known.space.nearest(records(descent.best())))

    def _fixed_targets(self, seen: Intercept, known: MessageKnowledge) -> Tensor | None:
        return None


class Idlg(Dlg):
    """iDLG (Zhao et al., 2020): DLG with the labels read from the gradient first."""

    def _fixed_targets(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        return self._recovered_targets(seen, known)


class InvertingGradients(Search):
    """The attack of Geiping et al. (2020): signed Adam on the cosine plus `tv` total variation."""

    steps: Steps = 1000
    rate: Rate | None = None  # theirs, but higher for images: they take 24,000 steps
    tv: Annotated[float, Field(ge=0)] = 0.05

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        space = known.space
        weightings = known.once(_louder_biases) if space.smooth and known.precise else None
        matcher = GradientMatcher(known.client, seen.message, known.recipe, weightings)
        targets = self._recovered_targets(seen, known)

        def loss(records: Tensor) -> Tensor:
            return matcher.cosine(records, targets) + self.tv * space.roughness(records)

        start = self._normal(seen, known.records, *space.shape)
        steps = self.affordable_steps(self.steps, known)
        return Guess(best_records(loss, space, start, steps, self.rate or space.search_rate))


def best_records(
    loss: Callable[[Tensor], Tensor], space: Space, start: Tensor, steps: int, rate: float
) -> Tensor:
    """Return the records of least loss that signed Adam finds. It steps in standard units."""
    bounds = space.standardized(space.low), space.standardized(space.high)

    def in_units(points: Tensor) -> Tensor:
        return loss(space.unstandardized(points))

    descent = signed_adam(in_units, start, steps, rate, bounds, stepped, keep_best=True)
    return space.nearest(space.unstandardized(descent.best()))


def _louder_biases(known: MessageKnowledge) -> dict[str, Factors]:
    """Return weights for the dense layers' gradients that make their biases count for more.

    Under ReLU, a paler image has nearly the same gradient but for its length, so the prior would
    fade it. Only the biases' gradients tell the two apart, and they are faint.
    """
    inputs, weightings = known.client.layer_inputs(known.sample(32).inputs), {}
    for layer in known.client.dense:
        right = inputs[layer].new_ones(inputs[layer].shape[1] + 1)
        right[-1] = (_BIAS_LOUDNESS * inputs[layer].norm(dim=1).mean()).clamp(min=1)
        weightings[layer] = right.new_ones(1), right
    return weightings
