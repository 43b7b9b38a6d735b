"""Marks on a user's stages which quick ways to per-sample gradients are right for them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fedlpl.models.layer_gradients import by_rules
from fedlpl.models.network import Network, Records
from fedlpl.models.own.passes import SIZES, all_alike, perturbed
from fedlpl.models.own_gradients import looped, vectorized
from fedlpl.models.per_sample import Omitted, Outer, PerSampleGradients
from fedlpl.models.stages import stages_of


def mark(model: nn.Sequential, sample: Records, mixes: bool) -> None:
    """Try the layers' rules and vmap against plain autograd, and note the outcome on each stage."""
    probe = perturbed(model)
    assert isinstance(probe, nn.Sequential)
    network = Network(probe, torch.device("cpu"))
    network.module.train(not mixes)
    wrong = {
        place for size in SIZES for place in _misruled(network, sample.subset(np.arange(size)))
    }
    irregular = {id(weight) for place, weight in enumerate(model.parameters()) if place in wrong}
    uses = by_rules(network, sample.subset(np.arange(SIZES[0])))
    on_sequences = {
        id(weight)
        for weight, own in zip(model.parameters(), network.parameters, strict=True)
        if weight.dim() == 2 and not any(isinstance(use, Outer) for use in uses[id(own)])
    }
    vectorizes = not mixes and _vectorizes(network, sample.subset(np.arange(3)))
    for stage in stages_of(model):
        stage.irregular = frozenset(n for n, x in stage.named_parameters() if id(x) in irregular)
        stage.on_sequences = frozenset(
            name for name, weight in stage.named_parameters() if id(weight) in on_sequences
        )
        stage.mixes, stage.vectorizes = mixes, vectorizes


def _misruled(network: Network, records: Records) -> Iterator[int]:
    """Yield the position of each parameter whose rule is missing or wrong.

    Each record has a share of its own, so that a rule that mixes records up fails too.
    """
    shares = torch.arange(1.0, len(records) + 1).cos()
    network.draw_from(torch.Generator().manual_seed(0))
    losses = records.losses(network.module(records.inputs))
    expected = [piece.flatten() for piece in network.unflatten(network.gradient(losses @ shares))]
    network.draw_from(torch.Generator().manual_seed(0))
    uses = by_rules(network, records)
    blocks = [
        calls[0] if len(calls := uses[id(x)]) == 1 else Omitted(x.numel(), shares * 0)
        for x in network.parameters
    ]
    ruled = [PerSampleGradients([b], [], shares * 0 + 1).mix(shares[None])[0] for b in blocks]
    for place, (block, alike) in enumerate(zip(blocks, all_alike(ruled, expected), strict=True)):
        if isinstance(block, Omitted) or not alike:
            yield place


def _vectorizes(network: Network, records: Records) -> bool:
    weights = network.parameters
    try:
        vectorized(network, records, weights)
        network.module.eval()  # without draws, so that the two ways can be compared
        return all(
            all_alike(vectorized(network, records, weights), looped(network, records, weights))
        )
    except Exception:  # vmap refuses much that is sound
        return False
