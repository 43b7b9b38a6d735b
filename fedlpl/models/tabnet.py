"""TabNet (Arik and Pfister, 2021), as a chain of layers that can be cut anywhere.

Each step needs four things from the one before, so they travel side by side in one tensor:
the record's features, the prior scales, the attention state and the sum of the decisions.
A cut before `encoder` therefore hands over the features themselves.
"""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

STEPS = 3
DECISION_WIDTH = 32
ATTENTION_WIDTH = 32
RELAXATION = 1.3  # the paper's γ: at 1, a feature that one step used in full is closed to the rest
_WIDTH = DECISION_WIDTH + ATTENTION_WIDTH


def tabnet(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build it. With `per_record`, LayerNorm takes the place of BatchNorm."""
    (features,) = input_shape
    shared = _gate_inputs(features), _gate_inputs(_WIDTH)
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=Stem(shared, per_record))
    for step in range(1, STEPS + 1):
        layers[f"step{step}"] = DecisionStep(features, shared, per_record)
    layers.update(encoder=SummedDecisions(), output=nn.Linear(DECISION_WIDTH, classes))
    return nn.Sequential(layers)


def sparsemax(scores: Tensor) -> Tensor:
    """The nearest probability vector to each row (Martins and Astudillo, 2016).

    >>> sparsemax(torch.tensor([[1.0, 0.5, -1.0]]))
    tensor([[0.7500, 0.2500, 0.0000]])
    """
    ranks = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    thresholds = (scores.sort(dim=1, descending=True).values.cumsum(dim=1) - 1) / ranks
    # The candidates rise for as long as their scores stay in the support, and then fall.
    return nn.functional.relu(scores - thresholds.max(dim=1, keepdim=True).values)


class FeatureTransformer(nn.Module):
    """Gated linear units: two whose weights every step shares, then two of this step's own."""

    def __init__(self, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        dense = [*map(_tied, shared), _gate_inputs(_WIDTH), _gate_inputs(_WIDTH)]
        self.units = nn.ModuleList(
            nn.Sequential(layer, _norm(2 * _WIDTH, per_record), nn.GLU()) for layer in dense
        )

    def forward(self, features: Tensor) -> Tensor:
        first, *others = self.units
        hidden: Tensor = first(features)
        for unit in others:
            hidden = (hidden + unit(hidden)) * math.sqrt(0.5)
        return hidden


class Stem(nn.Module):
    """Reads all the features, only to give the first step its attention state."""

    def __init__(self, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        self.transformer = FeatureTransformer(shared, per_record)

    def forward(self, features: Tensor) -> Tensor:
        attention, decision = self.transformer(features).split([ATTENTION_WIDTH, DECISION_WIDTH], 1)
        prior = torch.ones_like(features)
        return torch.cat([features, prior, attention, torch.zeros_like(decision)], dim=1)


class DecisionStep(nn.Module):
    """Masks the features by attention, and adds what it makes of them to the decisions."""

    def __init__(self, features: int, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        self.widths = [features, features, ATTENTION_WIDTH, DECISION_WIDTH]
        norm = _norm(features, per_record)
        # At full gain the first masks pass a few features only, mostly zeros of one-hot columns.
        nn.init.constant_(norm.weight, 0.1)
        self.attend = nn.Sequential(nn.Linear(ATTENTION_WIDTH, features, bias=False), norm)
        self.transformer = FeatureTransformer(shared, per_record)

    def forward(self, state: Tensor) -> Tensor:
        features, prior, attention, decided = state.split(self.widths, dim=1)
        mask = sparsemax(prior * self.attend(attention))
        attention, decision = self.transformer(mask * features).split(self.widths[2:], dim=1)
        prior = prior * (RELAXATION - mask)
        return torch.cat([features, prior, attention, decided + decision.relu()], dim=1)


class SummedDecisions(nn.Module):
    """Keeps only the sum of the steps' decisions."""

    def forward(self, state: Tensor) -> Tensor:
        return state[:, -DECISION_WIDTH:].clone()  # a view would keep the features in its storage


class AnyBatchNorm(nn.BatchNorm1d):
    """BatchNorm that scales a batch of one, which has no variance, by the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def _gate_inputs(inputs: int) -> nn.Linear:
    return nn.Linear(inputs, 2 * _WIDTH, bias=False)


def _tied(layer: nn.Linear) -> nn.Linear:
    """A module of its own with the same weight: Opacus overcounts a module that is listed twice."""
    clone = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    clone.weight = layer.weight
    return clone


def _norm(width: int, per_record: bool) -> nn.LayerNorm | nn.BatchNorm1d:
    # A mask can pass only zeros, and the default eps would then scale the gradient by 316.
    return nn.LayerNorm(width, eps=0.01) if per_record else AnyBatchNorm(width)
