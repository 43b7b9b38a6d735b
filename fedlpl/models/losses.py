"""The task's loss, for each `--objective`. Whatever it is, every record also has one label."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


@dataclass(frozen=True)
class Loss:
    """Cross-entropy. With `weights`, each record's is multiplied by its class's."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced-accuracy", "auroc", "f1")
    of_classes: ClassVar[bool] = True  # the model has an output for each label

    weights: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is unweighted cross-entropy, which the fast paths assume."""
        return self.of_classes and self.weights is None

    def each(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        """Return every record's loss."""
        return cross_entropy(outputs, labels, self._weights(outputs), reduction="none")

    def total(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        """Return the sum of the records' losses."""
        if self.is_plain:
            return cross_entropy(outputs, labels, reduction="sum")
        return self.each(outputs, labels, targets).sum()

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        """Return the total for an attacker that knows only each record's chance of each label."""
        weights = self._weights(outputs)
        return -((chances if weights is None else chances * weights) * outputs.log_softmax(1)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        """Return the labels that these outputs predict, or -1 where no record has that one."""
        return outputs.argmax(dim=1)

    def outputs(self, chances: Tensor) -> Tensor:
        """Return the outputs of a model that gives the labels these chances."""
        return chances.clamp(min=1e-30).log()

    def _weights(self, like: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights.to(like)


@dataclass(frozen=True, kw_only=True)
class TagLoss(Loss):
    """The mean over tags of a binary cross-entropy. `patterns` is [label, tag].

    `weights` are for the records that have a tag.
    """

    metrics = ("auroc", "accuracy", "balanced-accuracy", "f1")
    of_classes = False

    patterns: Tensor

    def each(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return binary_cross_entropy_with_logits(
            outputs, targets, pos_weight=self._weights(outputs), reduction="none"
        ).mean(dim=1)

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return self.each(outputs, chances, chances @ self.patterns.to(outputs)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        signs = 2 * self.patterns.to(outputs) - 1
        agreement, labels = ((2 * (outputs > 0).to(outputs) - 1) @ signs.T).max(dim=1)
        return labels.where(agreement == outputs.shape[1], -1)

    def outputs(self, chances: Tensor) -> Tensor:
        return (chances @ self.patterns.to(chances)).logit(1e-6)


@dataclass(frozen=True, kw_only=True)
class SquaredLoss(Loss):
    """Half the squared error of a standardized target. A label is the bin between two `cuts`.

    `means` is each bin's mean target.
    """

    metrics = ("r2", "accuracy", "balanced-accuracy")
    of_classes = False

    cuts: Tensor
    means: Tensor

    def each(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return (outputs - targets).square().sum(dim=1) / 2

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return self.each(outputs, chances, self.outputs(chances)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        return torch.bucketize(outputs[:, 0].contiguous(), self.cuts.to(outputs))

    def outputs(self, chances: Tensor) -> Tensor:
        return chances @ self.means.to(chances)[:, None]


LOSSES: dict[str, type[Loss]] = {
    "classification": Loss,
    "regression": SquaredLoss,
    "multilabel": TagLoss,
}
