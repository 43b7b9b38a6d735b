"""Censoring by the loss: teach the encoder to leave an attribute out. Nothing is proved."""

import math
from collections.abc import Iterator
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.common import adam
from fedlpl.common.words import counted
from fedlpl.defenses.base import Hiding, LossDefense
from fedlpl.defenses.heads import Adversary, AdversaryDesign, divergence, mean
from fedlpl.defenses.layout import Layout
from fedlpl.defenses.narrow import Narrow, radius
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError
from fedlpl.models.network import Objective, Records
from fedlpl.models.random_layers import Sampled, followed_by

Weight = Annotated[float, Field(ge=0, le=1e3)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Adversarial(Hiding, Narrow):
    """Censoring against an adversary that each client keeps to itself.

    The adversary has `depth` hidden layers of `units`, and with `label` it sees the task's label.
    It takes `steps` at `rate` for each of the encoder's, all but one with the client's `memory`
    latest records too. Its `weight` rises from 0 over the first share `warmup` of the training.
    """

    weight: float
    label: bool = True
    depth: Annotated[int, Field(ge=0, le=8)] = 2
    units: Annotated[int, Field(ge=1, le=1024)] = 64
    rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    steps: Annotated[int, Field(ge=1, le=100)] = 3
    memory: Annotated[int, Field(ge=0, le=100_000)] = 224
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.2

    def under_clipping(self) -> Self:
        if self.steps > 1 and "steps" in self.model_fields_set:
            raise InputError(
                "an adversary's further steps are neither clipped nor noised, which would void the "
                "guarantee of DP-SGD; leave out steps"
            )
        return self.model_copy(update={"steps": 1, "memory": 0})

    def in_words(self) -> Iterator[str]:
        yield (
            f"each client keeps an adversary of its own, which takes {counted(self.steps, 'step')} "
            "for each of the encoder's, and nothing is sent for it. It shapes the gradients of "
            "the training, which the server sees"
        )

    def design(self, layout: Layout) -> AdversaryDesign:
        """Return the shape and the training of its adversary, for this model."""
        code, (units, *extent) = self.code_width(layout), layout.shape(layout.cut)
        training = self.model_dump(include={"depth", "units", "rate", "steps", "memory"})
        inputs = (code or units) * math.prod(extent)
        return AdversaryDesign(inputs, code, radius(layout), sees_label=self.label, **training)


class AdversarialObjective(Objective):
    """What the objectives with an `adversary` for the secrets share: its steps and the warm-up."""

    adversary: Adversary

    def __init__(self, layout: Layout, defense: Adversarial) -> None:
        super().__init__()
        self._full_weight, self._warmup = defense.weight, defense.warmup * layout.steps
        self.recall({})

    def step_size(self, parameter: nn.Parameter) -> float:
        return self.adversary.design.rate

    def recall(self, state: State) -> None:
        warmed = adam.steps_taken(state) / self._warmup if self._warmup >= 1 else 1.0
        self.weight = self._full_weight * min(warmed, 1.0)

    def replay(self, features: Tensor, batch: Records, state: State, name: str) -> None:
        assert batch.secrets is not None
        self.adversary.replay(features, batch.labels, batch.secrets, state, name)


class Opposed(AdversarialObjective):
    """The objective of plain adversarial censoring.

    The adversary learns the secrets, and the encoder makes it wrong, or else unsure.
    """

    def __init__(
        self, layout: Layout, defense: Adversarial, task_weight: float, unsure: bool
    ) -> None:
        super().__init__(layout, defense)
        attributes = [layout.hidden(name) for name in defense.hide]
        self.adversary = Adversary(defense.design(layout), attributes, balanced=unsure)
        self.task_weight, self.unsure = task_weight, unsure

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        assert batch.secrets is not None
        adversary, labels = self.adversary, batch.labels
        logits = adversary.frozen_logits(features, labels)
        if self.unsure:
            term = mean(list(map(divergence, logits, adversary.blind_logits(labels))))
        else:
            term = -adversary.errors(logits, batch.secrets)
        return self.weight * term + adversary.own_loss(features, labels, batch.secrets)


class GradientReversal(Adversarial):
    """GRAD of Raff and Sylvester: the task's loss, less `weight` times the adversary's."""

    usual_strengths = "weight=0/1/10/100"

    weight: Weight = 1.0

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, task_weight=1.0, unsure=False)


class MlArl(Adversarial):
    """Xie et al.: `weight` is the share of the loss that goes to making the adversary wrong."""

    usual_strengths = "weight=0/0.5/0.9/0.99"

    weight: Share = 0.5

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, 1 - self.weight, unsure=False)


class MaxEnt(Adversarial):
    """Roy and Boddeti: `weight` is the share that goes to raising the adversary's entropy."""

    usual_strengths = "weight=0/0.7/0.9/0.99"

    weight: Share = 0.7

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, 1 - self.weight, unsure=True)


class Bottleneck(Objective):
    """The divergence of each record's Gaussian from its label's, whose mean the client learns."""

    def __init__(self, width: int, classes: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.means = nn.Linear(classes, width, bias=False)
        nn.init.zeros_(self.means.weight)

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        labels = torch.arange(self.means.in_features, device=features.device)
        centers: Tensor = self.means((batch.labels[:, None] == labels).to(features))
        # The features are a sample, whose own noise adds one to each square on average.
        return self.weight * ((features.flatten(1) - centers).square() - 1).sum() / 2


class Ceb(LossDefense):
    """Fischer's conditional entropy bottleneck: squeeze out all that the label does not need."""

    usual_strengths = "weight=0/0.02/0.1/0.5"

    weight: Weight = 0.0005

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        return followed_by(model, layout.cut - 1, Sampled())

    def objective(self, layout: Layout) -> Objective:
        return Bottleneck(layout.width(layout.cut), layout.label.values, self.weight)
