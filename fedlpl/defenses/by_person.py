"""Clips each person's mean gradient, for DP-SGD whose unit is a person.

Every person weighs the same: as much as `weight` records, which is the mean that people have. So a
step is as long as one by records. A person who is only partly in a batch, as in a staged one,
weighs that part.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedlpl.models.network import Network, Records
from fedlpl.models.per_sample import Block, Dense, Outer, PerSampleGradients


def clipped_sum(network: Network, batch: Records, clip: float, weight: float) -> Tensor:
    """Return the sum of what the people of a batch contribute, from one pass for each."""
    assert batch.people is not None
    total = network.weights.new_zeros(len(network.weights) + len(network.private))
    for person in batch.people[:, 0].unique():
        own = batch.subset((batch.people[:, 0] == person).nonzero()[:, 0].cpu().numpy())
        assert own.people is not None
        summed = network.gradient(network.loss(own))
        drawn = summed.new_tensor(len(own))
        total += summed * _factors(summed.norm(), drawn, own.people[0, 1], clip, weight)
    return total


def clipped_in_stack(
    people: Tensor, shares: Tensor, clip: float, weight: float, gradients: PerSampleGradients
) -> PerSampleGradients:
    """Return the same contributions for many clients' batches, without forming a gradient.

    `shares` is [client, record], and is 0 for the records that only pad a batch.
    """
    rows = shares.flatten().nonzero()[:, 0]
    keys = people[rows, 0] * len(shares) + rows // shares.shape[1]
    rows = rows[keys.argsort(stable=True)]
    sizes = keys.unique(return_counts=True)[1]
    starts, scale = sizes.cumsum(0) - sizes, torch.zeros_like(gradients.scale)
    for size in sizes.unique().tolist():
        members = rows[starts[sizes == size][:, None] + torch.arange(size, device=rows.device)]
        squares = torch.stack([_squared_norms(block, members) for block in gradients.blocks])
        norms = squares.sum(dim=0).clamp(min=0).sqrt()
        factors = _factors(norms, norms.new_tensor(size), people[members[:, 0], 1], clip, weight)
        scale[members] = factors[:, None].to(scale)
    return replace(gradients, scale=scale)


def _factors(norms: Tensor, drawn: Tensor, held: Tensor, clip: float, weight: float) -> Tensor:
    """Return what multiplies each record's gradient, given the norm of the sum of those `drawn`."""
    return (clip / (norms / drawn + 1e-6)).clamp(max=1.0) * weight / torch.maximum(drawn, held)


def _squared_norms(block: Block, members: Tensor) -> Tensor:
    """Of the sum over each row of `members`. In doubles, since large gradients may cancel."""

    def products(vectors: Tensor) -> Tensor:
        own = vectors[members].double()
        return own @ own.mT

    if isinstance(block, Outer):
        return (products(block.errors) * products(block.inputs)).sum(dim=(1, 2))
    assert isinstance(block, Dense), "a stack has only dense layers"
    return products(block.rows).sum(dim=(1, 2))
