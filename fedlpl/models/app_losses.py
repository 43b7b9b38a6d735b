"""The losses of apps whose targets are more than a label: masks, texts, survival times."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from fedlpl.errors import RunError
from fedlpl.models.network import Loss, Records, seeded

NO_TARGETS = "it needs each record's targets, and in this app they are more than a label"

_UNITS, _STEPS, _BATCH, _RATE = 64, 600, 256, 0.02


@dataclass(frozen=True, kw_only=True)
class TargetLoss(Loss):
    """A loss on a record's whole targets. The model's `width` outputs do not predict a label.

    So the model is scored as one that always guesses the `commonest` label.
    """

    metrics = ("accuracy",)
    of_classes = False
    predicts_labels = False

    width: int
    commonest: int = 0

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        raise RunError(f"the attack cannot be run, as {NO_TARGETS}")

    def labels(self, outputs: Tensor) -> Tensor:
        return torch.full((len(outputs),), self.commonest, device=outputs.device)

    def outputs_held(self) -> int:
        return self.width


@dataclass(frozen=True, kw_only=True)
class PositionLoss(TargetLoss):
    """The cross-entropy at each pixel or token. With one logit a position, it is the binary one.

    A target that is no class counts for nothing, and `weights` are the classes'.

    Attributes:
        classes_first: Whether the outputs are [class, position], and not [position, class].
        shifted: Whether the output at a position is held to the target at the next.
        usual: How many positions count in a record, on average.
    """

    logits: int
    classes_first: bool = False
    shifted: bool = False
    usual: float = 1.0

    @property
    def takes_softmax(self) -> bool:
        return self.logits > 1

    def counted(self, targets: Tensor) -> Tensor:
        """Return [record, position]: how much each target counts."""
        classes = targets.long().clamp(0, max(self.logits - 1, 1))
        counts = (classes == targets).to(targets)
        return counts if self.weights is None else counts * self.weights.to(targets)[classes]

    def per_record(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        if outputs.shape[1] == 1:  # they were `condensed`
            return outputs[:, 0]
        if self.classes_first:
            logits = outputs.unflatten(1, (self.logits, -1)).mT
        else:
            logits = outputs.unflatten(1, (-1, self.logits))
        if self.shifted:
            logits, targets = logits[:, :-1], targets[:, 1:]
        if self.takes_softmax:
            classes = targets.long().clamp(0, self.logits - 1)[..., None]
            losses = -logits.log_softmax(dim=2).gather(2, classes)[..., 0]
        else:
            losses = binary_cross_entropy_with_logits(logits[..., 0], targets, reduction="none")
        return torch.sum(losses * self.counted(targets), dim=1) / self.usual

    def mean(self, outputs: Tensor, batch: Records) -> Tensor:
        assert batch.targets is not None
        counted = self.counted(batch.targets[:, int(self.shifted) :]).sum()
        return batch.losses(outputs).sum() * self.usual / counted.clamp(min=1e-12)

    def condensed(self, outputs: Tensor, batch: Records) -> Tensor:
        """Keep only each record's loss. A vocabulary's logits at every token would fill memory."""
        return batch.losses(outputs)[:, None]


@dataclass(frozen=True, kw_only=True)
class FittedLoss(TargetLoss):
    """A stand-in for a loss that is not known: a small network of a record's outputs and targets.

    Only its slope in the outputs is fitted, so its values count from those of the usual output.
    It takes a record alone, so of a loss that compares records, such as Cox's, it has the average.
    """

    center: Tensor
    spread: Tensor
    inner: Tensor  # [feature, unit]
    outer: Tensor  # [unit]

    @classmethod
    def of_sum(cls, width: int, targets: int) -> "FittedLoss":
        """Return one that grows with every output, for as long as nothing is known of the loss."""
        inner, ones = torch.zeros(width + 2 * targets + 1, 1), torch.ones(width + targets)
        inner[:width] = 1 / width
        return cls(width=width, center=0 * ones, spread=ones, inner=inner, outer=ones[:1])

    @classmethod
    def of(cls, outputs: Tensor, targets: Tensor, errors: Tensor, commonest: int) -> "FittedLoss":
        """Return the one whose slopes at these records' outputs are nearest to their `errors`."""
        both, width = torch.cat([outputs, targets], dim=1), outputs.shape[1]
        center, spread = both.median(dim=0).values, both.std(dim=0, correction=0)
        spread[:width] = spread[:width].square().mean().sqrt()  # one scale, as the errors have
        spread = spread.where(spread > 1e-6, 1.0)
        features = _features((both - center) / spread, width)
        size = errors.square().mean().sqrt()
        inner, outer = seeded(lambda: _fitted(features, errors / size), 0)
        return cls(
            width=width,
            commonest=commonest,
            center=center,
            spread=spread,
            inner=inner,
            outer=outer * size * spread[0],
        )

    def per_record(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        center, spread, inner = (x.to(outputs) for x in (self.center, self.spread, self.inner))
        both = (torch.cat([outputs, targets], dim=1) - center) / spread
        hidden = _features(both, self.width) @ inner
        at_usual = hidden - both[:, : self.width] @ inner[: self.width]
        return (softplus(hidden) - softplus(at_usual)) @ self.outer.to(outputs)


def _features(standard: Tensor, width: int) -> Tensor:
    """Return the network's inputs, with the targets again on a log-like scale, as suits times."""
    return torch.cat([standard, (4 * standard[:, width:]).asinh(), standard[:, :1] * 0 + 1], dim=1)


def _fitted(features: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the network's two layers. Its slope is written out, to spare a second derivative."""
    inner = nn.Parameter(torch.randn(features.shape[1], _UNITS) / features.shape[1] ** 0.5)
    outer = nn.Parameter(torch.zeros(_UNITS))
    optimizer = torch.optim.Adam([inner, outer], _RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _STEPS)
    for rows in torch.randint(len(features), (_STEPS, _BATCH)):
        slopes = ((features[rows] @ inner).sigmoid() * outer) @ inner[: errors.shape[1]].T
        optimizer.zero_grad()
        torch.autograd.backward((slopes - errors[rows]).square().mean())
        optimizer.step()
        schedule.step()
    return inner.detach(), outer.detach()
