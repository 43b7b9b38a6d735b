"""The private heads of censoring, and the terms that they put into the encoder's loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm, linear

from fedlpl.common import adam
from fedlpl.defenses.layout import Hidden
from fedlpl.defenses.turn import State
from fedlpl.models.network import flatten

_MAX_VALUES_REPLAYED = 2**20  # by one client


@dataclass(frozen=True)
class AdversaryDesign:
    """An adversary's shape and training. It reads a `code` of that width, or else all `inputs`."""

    inputs: int
    code: int = 0
    radius: float = 1.0  # of the code
    depth: int = 1
    units: int = 64
    sees_label: bool = False
    rate: float = 0.01
    steps: int = 1
    memory: int = 0


class Adversary(nn.Module):
    """Predicts several attributes from the features, with one softmax each.

    It learns from detached features, and the encoder from its detached weights. So one summed
    loss trains both sides, and each layer is called once, as Opacus needs. One that sees the label
    adds its logits to log P(attribute | label), and so learns only what the features add.
    """

    shares: Tensor
    priors: Tensor

    def __init__(
        self, design: AdversaryDesign, attributes: Sequence[Hidden], balanced: bool
    ) -> None:
        super().__init__()
        self.design = design
        self.columns = [attribute.column for attribute in attributes]
        self.sizes = [len(attribute.frequencies) for attribute in attributes]
        priors = torch.cat([each.by_label.log() for each in attributes], dim=1)
        self.register_buffer("priors", priors if design.sees_label else torch.zeros_like(priors))
        inputs = design.inputs + len(priors) if design.sees_label else design.inputs
        widths = [inputs, *[design.units] * design.depth]
        self.layers = nn.ModuleList(map(nn.Linear, widths, [*widths[1:], sum(self.sizes)]))
        # Unbalanced, a head that is told nothing predicts the prior, not the uniform.
        weighs = balanced and not design.sees_label
        shares = [
            balancing(each.frequencies) if weighs else torch.ones_like(each.frequencies)
            for each in attributes
        ]
        self.register_buffer("shares", torch.cat(shares))

    def own_loss(self, features: Tensor, labels: Tensor, codes: Tensor) -> Tensor:
        """Return the loss that trains the adversary, and leaves the encoder alone."""
        return self.errors(self._logits(self._read(features.detach()), labels), codes)

    def frozen_logits(self, features: Tensor, labels: Tensor) -> Sequence[Tensor]:
        """Return its logits in a form that trains the encoder, and leaves it alone."""
        return self._logits(self._read(features), labels, frozen=True)

    def blind_logits(self, labels: Tensor) -> Sequence[Tensor]:
        """Return what it would learn to say if the features told it nothing."""
        return torch.split(self.priors[labels], self.sizes, dim=1)

    def errors(self, logits: Sequence[Tensor], codes: Tensor) -> Tensor:
        """Cross-entropy, summed over the records and averaged over the attributes."""
        parts = zip(logits, self.columns, self.shares.split(self.sizes), strict=True)
        return mean([cross_entropy(x, codes[:, c], w, reduction="sum") for x, c, w in parts])

    def replay(
        self, features: Tensor, labels: Tensor, codes: Tensor, state: State, name: str
    ) -> None:
        """Take its further steps, on this batch and the client's latest records before it.

        On one small batch alone it would fit noise, and lag behind the encoder.
        """
        design = self.design
        if design.steps == 1 or not len(labels):
            return
        rows = [self._read(features), labels, codes]
        if room := min(design.memory, _MAX_VALUES_REPLAYED // design.inputs):
            for place, fresh in enumerate(rows):
                key = f"{name} rows {place}"
                rows[place] = torch.cat([state[key], fresh]) if key in state else fresh
                state[key] = rows[place][-room:].clone()
        inputs, labels, codes = rows
        parameters = list(self.parameters())
        for _ in range(design.steps - 1):
            loss = self.errors(self._logits(inputs, labels), codes) / len(labels)
            gradient = flatten(torch.autograd.grad(loss, parameters))
            change = design.rate * adam.private_direction(gradient, state, f"{name} adam")
            pieces = change.split([parameter.numel() for parameter in parameters])
            for parameter, piece in zip(parameters, pieces, strict=True):
                parameter.data.sub_(piece.view_as(parameter))

    def _read(self, features: Tensor) -> Tensor:
        code = self.design.code
        return (
            features[:, :code].flatten(1) / self.design.radius if code else standardized(features)
        )

    def _logits(self, rows: Tensor, labels: Tensor, frozen: bool = False) -> Sequence[Tensor]:
        if self.design.sees_label:
            classes = torch.arange(len(self.priors), device=rows.device)
            rows = torch.cat([rows, (labels[:, None] == classes).to(rows)], dim=1)
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Linear)
            rows = rows.relu() if depth else rows
            weights = layer.weight.detach(), layer.bias.detach()
            rows = linear(rows, *weights) if frozen else layer(rows)
        return torch.split(rows + self.priors[labels], self.sizes, dim=1)


def standardized(features: Tensor) -> Tensor:
    """Each record standardized, so that the encoder cannot win by growing or by shrinking."""
    rows = features.flatten(1)
    return layer_norm(rows, rows.shape[1:], eps=1e-3)


def balancing(frequencies: Tensor) -> Tensor:
    """Weights with a mean of one, under which every value that occurs counts the same."""
    occurs = frequencies > 0
    return (frequencies * occurs.sum()).reciprocal().where(occurs, 0)


def divergence(logits: Tensor, target: Tensor | None = None) -> Tensor:
    """KL between the softmaxes of two logits, summed over the records. The default is uniform."""
    logs = logits.log_softmax(dim=1)
    aim = -math.log(logits.shape[1]) if target is None else target.log_softmax(dim=1)
    return (logs.exp() * (logs - aim)).sum()


def mean(terms: Sequence[Tensor]) -> Tensor:
    """Return the mean of some losses."""
    return torch.stack(list(terms)).mean()
