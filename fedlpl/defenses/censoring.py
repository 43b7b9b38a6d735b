"""Censoring by the loss: teach the encoder to leave an attribute out. Nothing is proved."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.defenses.base import Hiding, LossDefense
from fedlpl.defenses.heads import Adversary, divergence, mean
from fedlpl.defenses.layout import Layout
from fedlpl.models.network import Objective, Records
from fedlpl.models.random_layers import Sampled, followed_by

Weight = Annotated[float, Field(ge=0, le=1e3)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Opposed(Objective):
    """The adversary learns the secrets, and the encoder makes it wrong, or else unsure."""

    def __init__(
        self, layout: Layout, hide: tuple[str, ...], weight: float, task_weight: float, unsure: bool
    ) -> None:
        super().__init__()
        attributes = [layout.hidden(name) for name in hide]
        self.adversary = Adversary(layout.width(layout.cut), attributes, balanced=unsure)
        self.weight, self.task_weight, self.unsure = weight, task_weight, unsure

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        assert batch.secrets is not None
        logits = self.adversary.frozen_logits(features)
        if self.unsure:
            term = mean([divergence(each) for each in logits])
        else:
            term = -self.adversary.errors(logits, batch.secrets)
        return self.weight * term + self.adversary.own_loss(features, batch.secrets)


class GradientReversal(Hiding):
    """GRAD of Raff and Sylvester: the task's loss, less `weight` times the adversary's."""

    usual_strengths = "weight=0.3/1/3"

    weight: Weight = 1.0

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self.hide, self.weight, task_weight=1.0, unsure=False)


class MlArl(Hiding):
    """Xie et al.: `weight` is the share of the loss that goes to making the adversary wrong."""

    usual_strengths = "weight=0.1/0.5/0.8"

    weight: Share = 0.5

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self.hide, self.weight, 1 - self.weight, unsure=False)


class MaxEnt(Hiding):
    """Roy and Boddeti: `weight` is the share that goes to raising the adversary's entropy."""

    usual_strengths = "weight=0.1/0.4/0.7"

    weight: Share = 0.7

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self.hide, self.weight, 1 - self.weight, unsure=True)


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

    usual_strengths = "weight=0.0005/0.005/0.02"

    weight: Weight = 0.0005

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        return followed_by(model, layout.cut - 1, Sampled())

    def objective(self, layout: Layout) -> Objective:
        return Bottleneck(layout.width(layout.cut), layout.label.values, self.weight)
