"""Gradient matching for any kind of record: DLG, iDLG and Inverting Gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.batch_statistics import BatchStatistics
from fedlpl.attacks.client_model import Factors
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.matching import GradientMatcher, annealed_adam, lbfgs, signed_adam, stepped
from fedlpl.attacks.spectrum import Spectrum
from fedlpl.attacks.whitened import WhitenedMatcher
from fedlpl.modalities.spaces import Images, Space

_BIAS_LOUDNESS = 0.5  # of the length of a dense layer's input

_DLG_STEPS, _DLG_RESTARTS = 600, 4
_DLG_STEPS_FOR_IMAGES = 2400  # in one restart: an image needs the length more than the luck
_IMAGES_FOR_SPECTRUM = 500
_SPECTRUM_POWER = 0.5  # at 1 the fine detail comes too slowly, and at 0 the coarse
_START_SPREAD = 0.01  # around the mean image; noise that it starts with is slow to leave

_WHITENED_RATE = 0.05
_HELD_IN = 0.9  # of a pixel's way beyond black or white; the rest lets it be pulled back

Steps = Annotated[int, Field(ge=1, le=1_000_000)]
Restarts = Annotated[int, Field(ge=1, le=1000)]
Rate = Annotated[float, Field(gt=0)]


class Search(MessageAttack):
    """The base of attacks that search for records whose gradient matches the message.

    `restarts` are chosen among by their loss, never by the truth.

    Attributes:
        steps: The length of a search. For images, `dlg` and `idlg` take 2,400 and one restart.
        restarts: How many searches are made.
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
    """DLG (Zhu et al., 2019): L-BFGS on the squared distance, over the records and their labels.

    Unlike the paper, it halves a step that triples the loss, and counts gradients as its steps. For
    images it starts at the attacker's mean image, and steps along its images' spectrum.
    """

    steps: Steps = _DLG_STEPS
    restarts: Restarts = _DLG_RESTARTS

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        if not isinstance(known.space, Images):
            return self._searched(seen, known, known.space.unstandardized, 1.0)
        # The copy counts these as set by the user, so the effort is applied here.
        usual = {"steps": known.affordable(_DLG_STEPS_FOR_IMAGES), "restarts": 1}
        unset = {name: x for name, x in usual.items() if name not in self.model_fields_set}
        images = partial(known.once(_spectrum).images, power=_SPECTRUM_POWER)
        return self.model_copy(update=unset)._searched(seen, known, images, _START_SPREAD)

    def _searched(
        self,
        seen: Intercept,
        known: MessageKnowledge,
        records_at: Callable[[Tensor], Tensor],
        spread: float,
    ) -> Guess:
        matcher = GradientMatcher(known.client, seen.message, known.recipe)
        targets, shape = self._fixed_targets(seen, known), known.space.shape
        features = math.prod(shape)
        width = features + (known.classes if targets is None else 0)

        def records(points: Tensor) -> Tensor:
            rows = points.view(*points.shape[:-1], -1, width)
            return records_at(rows[..., :features].unflatten(-1, shape))

        def loss(points: Tensor) -> Tensor:
            soft = points.unflatten(-1, (-1, width))[..., features:].softmax(dim=-1)
            return matcher.squared_distance(records(points), soft if targets is None else targets)

        steps = self.affordable_steps(self.steps, known)
        descent = lbfgs(loss, spread * self._normal(seen, known.records * width), steps)
        return Guess(known.space.nearest(records(descent.best())))

    def _fixed_targets(self, seen: Intercept, known: MessageKnowledge) -> Tensor | None:
        return None


class Idlg(Dlg):
    """iDLG (Zhao et al., 2020): DLG with the labels read from the gradient first."""

    def _fixed_targets(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        return self._recovered_targets(seen, known)


class InvertingGradients(Search):
    """The attack of Geiping et al. (2020): signed Adam on the cosine plus total variation.

    It takes far fewer steps than its authors' 24,000, so its settings for images are ours.

    Attributes:
        rate: The step size. By default `rate=0.1`, but 0.3 for images and 0.05 when whitened.
        tv: The weight of the prior on images.
        bn: The weight of the distance from the batch's statistics, where a reply holds BatchNorm's
            (after Yin et al., 2021).
        whitened: Whether images get our search on whitened gradients, if the message is precise and
            the statistics used are known.
    """

    told = ("statistics",)

    steps: Steps = 1000
    rate: Rate | None = None  # theirs, but higher for images: they take 24,000 steps
    tv: Annotated[float, Field(ge=0)] = 0.05
    bn: Annotated[float, Field(ge=0)] = 3.0
    whitened: bool = True

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        space, term = known.space, self._statistics_term(seen, known)
        statistics = term or (lambda _: 0.0)
        # Whitening did not help where a batch is normalized by statistics that stay unknown.
        anchored = term is not None or not known.client.ties_records
        if self.whitened and anchored and _is_deep(known) and known.precise:
            return Guess(self._whitened_search(seen, known, statistics))
        weightings = known.once(_louder_biases) if space.smooth and known.precise else None
        matcher = GradientMatcher(known.client, seen.message, known.recipe, weightings)
        targets = self._recovered_targets(seen, known)

        def loss(records: Tensor) -> Tensor:
            priors = self.tv * space.roughness(records) + statistics(records)
            return matcher.cosine(records, targets) + priors

        start = self._normal(seen, known.records, *space.shape)
        steps = self.affordable_steps(self.steps, known)
        return Guess(best_records(loss, space, start, steps, self.rate or space.search_rate))

    def _statistics_term(
        self, seen: Intercept, known: MessageKnowledge
    ) -> Callable[[Tensor], Tensor | float] | None:
        """After more steps than one, or in a sum, they are no single batch's."""
        one_batch = known.local_steps == known.senders == 1
        if seen.moved_statistics is None or not (self.bn and one_batch):
            return None
        statistics = BatchStatistics(known, seen.moved_statistics)
        return lambda records: self.bn * statistics.misfit(records)

    def _whitened_search(
        self,
        seen: Intercept,
        known: MessageKnowledge,
        statistics: Callable[[Tensor], Tensor | float],
    ) -> Tensor:
        """The prior is a Gaussian with the attacker's spectrum, in place of total variation."""
        space, spectrum = known.space, known.once(_spectrum)
        matcher = WhitenedMatcher(known.client, seen.message, known.recipe)
        targets = self._recovered_targets(seen, known)

        def loss(points: Tensor) -> Tensor:
            images = spectrum.images(points)
            images = images + _HELD_IN * (space.nearest(images) - images).detach()
            prior = self.tv * points.square().flatten(1).mean(dim=1)
            return matcher.cosine(images, targets) + prior + statistics(images)

        start = _START_SPREAD * self._normal(seen, known.records, *space.shape)
        steps = self.affordable_steps(self.steps, known)
        descent = annealed_adam(loss, start, steps, self.rate or _WHITENED_RATE)
        return space.nearest(spectrum.images(descent.best()))


def best_records(
    loss: Callable[[Tensor], Tensor], space: Space, start: Tensor, steps: int, rate: float
) -> Tensor:
    """Return the records of least loss that signed Adam finds. It steps in standard units."""
    bounds = space.standardized(space.low), space.standardized(space.high)

    def in_units(points: Tensor) -> Tensor:
        return loss(space.unstandardized(points))

    descent = signed_adam(in_units, start, steps, rate, bounds, stepped, keep_best=True)
    return space.nearest(space.unstandardized(descent.best()))


def _is_deep(known: MessageKnowledge) -> bool:
    """Say whether images go through BatchNorm, and convolutions that the clients train."""
    client = known.client
    normalizes = any(isinstance(layer, nn.BatchNorm2d) for layer in client.model.modules())
    convolves = any(weight.dim() == 4 for weight in client.weights.values())
    return isinstance(known.space, Images) and normalizes and convolves


def _spectrum(known: MessageKnowledge) -> Spectrum:
    return Spectrum.of(known.sample(_IMAGES_FOR_SPECTRUM).inputs)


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
