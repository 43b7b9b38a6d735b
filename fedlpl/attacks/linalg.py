"""The damped linear algebra that several attacks share."""

import torch
from torch import Tensor


def whitening(covariance: Tensor, damping: float = 0.0, floor: float = 1e-20) -> Tensor:
    """Return the matrix that gives rows with this covariance about unit variance in all directions.

    A `damping` share of the mean variance, and a `floor`, are added to every direction's variance,
    so that the faintest are not blown up.

    >>> whitening(torch.tensor([[0.0, 0.0], [0.0, 3.0]]), floor=1.0).abs().tolist()
    [[1.0, 0.0], [0.0, 0.5]]
    """
    variances, directions = torch.linalg.eigh(covariance)
    added = damping * variances.mean() + floor
    matrix: Tensor = directions * (variances.clamp(min=0) + added).rsqrt()
    return matrix


def add_ridge(matrices: Tensor, share: float) -> Tensor:
    """Add this share of each matrix's mean diagonal to its diagonal, in place, and return them."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    diagonal += share * diagonal.mean(dim=-1, keepdim=True) + 1e-30
    return matrices
