"""Focal entropy (Klein and Nabi): fork the representation, and release only the target part.

The layers below `--layer` are a shared trunk. `--layer` gives the target part, and a private twin
of it gives a residual part. The task's head reads the target and the secret's head the residual,
each by cross-entropy. A task adversary on the residual is pushed towards the uniform, and a secret
adversary on the target towards `focal_target`.
"""

import copy
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from fedlpl.defenses.censoring import (
    Adversarial,
    AdversarialObjective,
    Adversary,
    AdversaryDesign,
    Weight,
    divergence,
    mean,
    standardized,
)
from fedlpl.defenses.layout import Attribute, Columns, Layout, SimilarValues
from fedlpl.errors import InputError
from fedlpl.models.network import Objective, Records
from fedlpl.models.random_layers import followed_by

_SIMILAR = 5
_MIN_VALUES = 4  # with fewer, no set of two or more is at most half of them
_RESIDUAL_STEP_SIZE = 3e-4  # a wide layer's units die at the heads' step size


class Focal(Adversarial):
    """Focal entropy (Klein and Nabi): censoring that confuses a value most with similar ones.

    The focal term is our reconstruction, because our copy of the paper ends before it. Of a
    secret's N values, the s similar ones share the mass (N − s)/N of the adversary's target, and
    the others share s/N. For a secret of under four values that target is uniform, as in `maxent`.

    This term gives away which values are similar to the true one, which is worth up to log₂(N/s)
    bits. So use it where that group is the task. The record game reports this leak in `groups`.

    Attributes:
        similar: s, counting the true value and the likeliest others. Without `group` it is 5.
        group: Columns in which similar values agree, as in `Male/Senior`.
    """

    usual_strengths = "weight=0/1/10/100"

    weight: Weight = 1.0
    similar: Annotated[int, Field(ge=2)] | None = None
    group: str | None = None

    @model_validator(mode="after")
    def _one_source_of_similarity(self) -> Self:
        if self.similar is not None and self.group is not None:
            raise ValueError("similar and group both say which values are alike; give only one")
        return self

    def groupings(self, columns: Columns) -> list[SimilarValues]:
        secrets = [columns(name, "hide") for name in self.hide]
        groupings = [self._grouping(s, columns) for s in secrets if s.values >= _MIN_VALUES]
        if not groupings and (self.similar or self.group):
            raise InputError(
                f"only an attribute with {_MIN_VALUES} values or more has similar ones; "
                f"leave out {'similar' if self.similar else 'group'}"
            )
        return groupings

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        model = super().adapted(model, layout)
        if len(layout.task) == 1:
            return model
        return followed_by(model, -1, SoftmaxForEach(layout.targets()[0]))

    def objective(self, layout: Layout) -> Objective:
        by_rule = {grouping.rule: grouping for grouping in self.groupings(layout.columns)}
        groupings = {name: by_rule.get(layout.secrets[name].rule) for name in self.hide}
        return Fork(layout, self, groupings)

    def _grouping(self, secret: Attribute, columns: Columns) -> SimilarValues:
        half = secret.values // 2
        if self.group is None:
            size = self.similar or min(_SIMILAR, half)
            if size > half:
                raise InputError(
                    f"similar is {size}, over half of the {secret.values} values of "
                    f"{secret.rule}, which would favor the others; use at most {half}"
                )
            return SimilarValues(secret.rule, f"among {size} guesses", size=size)
        column = _joined(self.group, columns)
        counts = np.zeros((secret.values, column.values))
        np.add.at(counts, (secret.codes, column.codes), 1)
        groups = counts.argmax(axis=1)
        if not any(2 <= size <= half for size in np.bincount(groups)):
            raise InputError(
                f"{self.group} puts no 2 to {half} values of {secret.rule} into one group; "
                "choose another column, or use similar"
            )
        return SimilarValues(secret.rule, f"its group by {self.group}", groups=groups)


class Fork(AdversarialObjective):
    """Focal entropy's objective.

    The residual part and three of the four heads. The model is the target part and its head.
    """

    targets: Tensor

    def __init__(
        self, layout: Layout, defense: Focal, groupings: dict[str, SimilarValues | None]
    ) -> None:
        super().__init__(layout, defense)
        width, secrets = layout.width(layout.cut), [layout.hidden(name) for name in groupings]
        table, targets = layout.targets()
        self.register_buffer("targets", table)
        self.task_weight = 1 / len(targets)  # the joint label's loss is the attributes' sum
        self.groupings = list(groupings.values())
        self.residual = _clone_of_the_cut_layer(layout)
        self.adversary = Adversary(defense.design(layout), secrets, balanced=True)
        self.task_adversary = Adversary(AdversaryDesign(width), targets, balanced=True)
        self.secret_head = nn.Linear(width, sum(self.adversary.sizes))

    def step_size(self, parameter: nn.Parameter) -> float:
        is_residual = parameter in set(self.residual.parameters())
        return _RESIDUAL_STEP_SIZE if is_residual else super().step_size(parameter)

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        assert batch.secrets is not None
        on_secrets, on_task, labels = self.adversary, self.task_adversary, batch.labels
        residual = self.residual(below)
        scores = self.secret_head(standardized(residual)).split(on_secrets.sizes, dim=1)
        truths = batch.secrets[:, on_secrets.columns].T
        blind = zip(on_secrets.blind_logits(labels), scores, truths, self.groupings, strict=True)
        aims = [
            prior + focal_target(similar(grouping, guessed, truth)).log() if grouping else prior
            for prior, guessed, truth, grouping in blind
        ]
        focal = list(map(divergence, on_secrets.frozen_logits(features, labels), aims))
        told = [cross_entropy(x, y, reduction="sum") for x, y in zip(scores, truths, strict=True)]
        return (
            self.weight * mean(focal)
            + mean(told)
            + mean([divergence(logits) for logits in on_task.frozen_logits(residual, labels)])
            + on_secrets.own_loss(features, labels, batch.secrets)
            + on_task.own_loss(residual, labels, self.targets[labels])
        )


class SoftmaxForEach(nn.Module):
    """Keeps the part of the joint label's logits that is a sum of one logit for each attribute.

    The softmax of such sums is the product of one softmax for each attribute.
    """

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        design = torch.cat([one_hot(column) for column in targets.T], dim=1).double()
        # Not a buffer, which would be shared as one of BatchNorm's statistics.
        self.projection: Tensor = (design @ torch.linalg.pinv(design, rtol=1e-9)).float()

    def forward(self, logits: Tensor) -> Tensor:
        return logits @ self.projection.to(logits)


def similar(grouping: SimilarValues, scores: Tensor, truth: Tensor) -> Tensor:
    """Mark each record's true value and those that are like it, as [record, value]."""
    if grouping.groups is not None:
        groups = torch.from_numpy(grouping.groups).to(truth)
        return groups[truth, None] == groups
    ranked = scores.detach().scatter(1, truth[:, None], torch.inf).topk(grouping.size, dim=1)
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, ranked.indices, True)


def focal_target(alike: Tensor) -> Tensor:
    """Return the distribution that each record's adversary is pushed towards.

    The similar values share the others' part of the mass, and the others share theirs.

    A set of one would teach the secret, and one of over half would favor the rest: those records
    get the uniform target.
    """
    values, near = alike.shape[1], alike.sum(dim=1, keepdim=True)
    odds = ((values - near) / near).where((near >= 2) & (2 * near <= values), 1)
    return odds.where(alike, 1 / odds) / values


def _joined(group: str, columns: Columns) -> Attribute:
    """Return the column of this name, or else the combinations of those between its slashes."""
    try:
        return columns(group, "group")
    except InputError:
        if "/" not in group:
            raise
    table = np.column_stack([columns(name.strip(), "group").codes for name in group.split("/")])
    combinations, codes = np.unique(table, axis=0, return_inverse=True)
    return Attribute(group, codes.reshape(-1), len(combinations))


def _clone_of_the_cut_layer(layout: Layout) -> nn.Module:
    clone = copy.deepcopy(layout.model[layout.cut - 1])
    if not list(clone.parameters()):  # its copy would give the target part again
        dense = nn.Linear(layout.width(layout.cut - 1), layout.width(layout.cut))
        return nn.Sequential(nn.Flatten(), dense, nn.ReLU())
    for layer in clone.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 0.0  # running statistics would be state that no client keeps
    return clone
