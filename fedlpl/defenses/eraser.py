"""The arithmetic of LEACE: clients' moments, the eraser that is fitted to them, and its use."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedlpl.defenses.layout import Hidden

_NEGLIGIBLE = 1e-9  # of the largest eigenvalue; single-precision features leave no more


def moments(features: Tensor, secrets: Tensor, erased: Sequence[Hidden]) -> Tensor:
    """Return the sum of [1, z]' [1, z, one-hot secrets] over the records. Clients' sums add up."""
    left = torch.cat([torch.ones_like(features[:, :1]), features], dim=1).double()
    values = [one_hot(secrets[:, secret.column], len(secret.frequencies)) for secret in erased]
    return left.T @ torch.cat([left, *values], dim=1)


def fit_eraser(total: Tensor) -> Tensor:
    """Return the eraser for the sum of all clients' `moments`.

    Rows: the mean, then the directions that are read, then as many that are subtracted.
    """
    width, means = len(total) - 1, total[0, 1:] / total[0, 0]
    covariances = total[1:, 1:] / total[0, 0] - means[:width, None] * means
    of_features, cross = covariances[:, :width], covariances[:, width:]
    read = _inverse(of_features) @ cross
    return torch.cat([means[None, :width], (read @ _inverse(cross.T @ read)).T, cross.T])


def erase(features: Tensor, eraser: Tensor) -> Tensor:
    """Return the features without their linear trace of the secrets."""
    read, subtracted = eraser[1:].chunk(2)
    return (features - (features - eraser[0]) @ read.T @ subtracted).to(features)


def _inverse(symmetric: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.pinv(symmetric, rtol=_NEGLIGIBLE, hermitian=True)
    return inverse
