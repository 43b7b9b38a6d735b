"""Pairs records, and pools as TabLeak does: restarts are aligned, and vote on each cell."""

import torch
from torch import Tensor

from fedlpl.modalities.spaces import TOLERANCE, Space, Table


def costs(space: Space, some: Tensor, others: Tensor) -> Tensor:
    """What an optimal assignment lowers: wrong cells, or the squared error of images."""
    if isinstance(space, Table):
        columns = zip(space.cells(some).T, space.cells(others).T, strict=True)
        wrong = ((a[:, None] - b).abs() > TOLERANCE for a, b in columns)
        return sum(wrong, some.new_zeros(len(some), len(others)))
    return torch.cdist(some.flatten(1), others.flatten(1)).square()


def assignment(cost: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of the cheapest pairing."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(cost.cpu().numpy())
    return torch.tensor(rows, device=cost.device), torch.tensor(columns, device=cost.device)


def aligned(table: Table, restarts: Tensor, reference: int) -> Tensor:
    orders = [assignment(costs(table, restarts[reference], each))[1] for each in restarts]
    return torch.stack([each[order] for each, order in zip(restarts, orders, strict=True)])


def pooled(table: Table, restarts: Tensor) -> tuple[Tensor, Tensor]:
    """The median of aligned restarts, and a confidence from 0 to 1 for each of its cells.

    That falls as the entropy of a category's mean softmax rises, or the variance of a number.
    The two scales differ, so rank the two kinds apart.
    """
    mean = restarts.mean(dim=0)
    entropy = -torch.xlogy(mean, mean).where(~table.numeric, 0) @ table.members
    certainty = 1 - entropy / table.members.sum(dim=0).clamp(min=2).log()
    spread = table.cells(restarts).std(dim=0, correction=0)
    confidence = (1 / (1 + spread / TOLERANCE)).where(table.numeric_columns, certainty)
    return table.nearest(restarts.quantile(0.5, dim=0)), confidence.clamp(0, 1)
