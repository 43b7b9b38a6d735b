"""LEACE (Belrose et al.): the smallest affine edit that leaves no linear trace of an attribute."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedlpl.defenses.base import Hiding, Plan, Stage
from fedlpl.defenses.layout import Hidden

_WIDEST = 4096  # the second moments of as many numbers take 134 MB
_NEGLIGIBLE = 1e-9  # of the largest eigenvalue; single-precision features leave no more


class Leace(Hiding):
    """Fitted after training, on moments that the clients send; applied to every activation."""

    stage = Stage.ERASING

    @property
    def erased(self) -> tuple[str, ...]:
        return self.hide

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.share != "activations" or plan.split:
            yield (
                "leace is fitted after training, and does nothing for what is sent before; "
                "use --share activations with --setting inference, or censor with maxent"
            )
        elif plan.message_size > _WIDEST:
            yield (
                f"leace needs the covariance of the layer's {plan.message_size:,} numbers, and "
                f"takes at most {_WIDEST:,}; choose a narrower --layer"
            )


def moments(features: Tensor, secrets: Tensor, erased: Sequence[Hidden]) -> Tensor:
    """The sum of [1, z]' [1, z, one-hot secrets] over the records, which adds up over clients."""
    left = torch.cat([torch.ones_like(features[:, :1]), features], dim=1).double()
    values = [one_hot(secrets[:, each.column], len(each.frequencies)) for each in erased]
    return left.T @ torch.cat([left, *values], dim=1)


def fit_eraser(total: Tensor) -> Tensor:
    """Rows: the mean, then the directions that are read, then as many that are subtracted."""
    width, means = len(total) - 1, total[0, 1:] / total[0, 0]
    covariances = total[1:, 1:] / total[0, 0] - means[:width, None] * means
    own, cross = covariances[:, :width], covariances[:, width:]
    read = _inverse(own) @ cross
    return torch.cat([means[None, :width], (read @ _inverse(cross.T @ read)).T, cross.T])


def erase(features: Tensor, eraser: Tensor) -> Tensor:
    read, subtracted = eraser[1:].chunk(2)
    return (features - (features - eraser[0]) @ read.T @ subtracted).to(features)


def _inverse(symmetric: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.pinv(symmetric, rtol=_NEGLIGIBLE, hermitian=True)
    return inverse
