"""Pools as TabLeak does: restarts are aligned, and vote on each cell."""

import torch
from torch import Tensor

from fedlpl.modalities.spaces import TOLERANCE, Table, assignment


def aligned(table: Table, restarts: Tensor, reference: int) -> Tensor:
    """Reorder each restart's records to pair with those of the `reference` restart."""
    orders = [assignment(table.costs(restarts[reference], each))[1] for each in restarts]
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
