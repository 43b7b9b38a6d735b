"""The private heads of censoring, and the terms that they put into the encoder's loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm, linear

from fedlpl.defenses.layout import Hidden

_WIDTH = 64


class Adversary(nn.Module):
    """Predicts several attributes from the features, with one softmax each.

    It learns from detached features, and the encoder from its detached weights. So one summed
    loss trains both sides, and each layer is called once, as Opacus needs.
    """

    shares: Tensor

    def __init__(self, width: int, attributes: Sequence[Hidden], balanced: bool) -> None:
        super().__init__()
        self.columns = [attribute.column for attribute in attributes]
        self.sizes = [len(attribute.frequencies) for attribute in attributes]
        self.hidden = nn.Linear(width, _WIDTH)
        self.output = nn.Linear(_WIDTH, sum(self.sizes))
        # Unbalanced, a head that is told nothing predicts the prior, not the uniform.
        shares = [
            balancing(each.frequencies) if balanced else torch.ones_like(each.frequencies)
            for each in attributes
        ]
        self.register_buffer("shares", torch.cat(shares))

    def own_loss(self, features: Tensor, codes: Tensor) -> Tensor:
        logits = self.output(self.hidden(standardized(features.detach())).relu())
        return self.errors(logits.split(self.sizes, dim=1), codes)

    def frozen_logits(self, features: Tensor) -> Sequence[Tensor]:
        first, second = ((x.weight.detach(), x.bias.detach()) for x in (self.hidden, self.output))
        logits: Tensor = linear(linear(standardized(features), *first).relu(), *second)
        return torch.split(logits, self.sizes, dim=1)

    def errors(self, logits: Sequence[Tensor], codes: Tensor) -> Tensor:
        """Cross-entropy, summed over the records and averaged over the attributes."""
        parts = zip(logits, self.columns, self.shares.split(self.sizes), strict=True)
        return mean([cross_entropy(x, codes[:, c], w, reduction="sum") for x, c, w in parts])


def standardized(features: Tensor) -> Tensor:
    """Each record standardized, so that the encoder cannot win by growing or by shrinking."""
    rows = features.flatten(1)
    return layer_norm(rows, rows.shape[1:], eps=1e-3)


def balancing(frequencies: Tensor) -> Tensor:
    """Weights with a mean of one, under which every value that occurs counts the same."""
    occurs = frequencies > 0
    return (frequencies * occurs.sum()).reciprocal().where(occurs, 0)


def divergence(logits: Tensor, log_target: Tensor | None = None) -> Tensor:
    """KL(softmax || target), summed over the records. The default target is uniform."""
    logs = logits.log_softmax(dim=1)
    target = -math.log(logits.shape[1]) if log_target is None else log_target
    return (logs.exp() * (logs - target)).sum()


def mean(terms: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(terms)).mean()
