"""Trial passes of a user's module, which show how it behaves and which fast paths suit it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.models.grad_samplers import by_rules, looped, vectorized
from fedlpl.models.network import Network, Records
from fedlpl.models.per_sample import TOLERANCE, Omitted, Outer, PerSampleGradients
from fedlpl.models.random_layers import global_seed
from fedlpl.models.stages import predictions_in, stages_of

SIZES = (5, 7)  # of batches: two, so that no other dimension is mistaken for the batch's


@dataclass(frozen=True)
class Pass:
    """One pass from a fixed seed. `changed` holds the new values of what the pass altered."""

    outputs: Tensor
    gradients: dict[str, Tensor]
    changed: dict[str, Tensor]
    replaced: list[str]
    draws: bool


def perturbed(module: nn.Module) -> nn.Module:
    """Return a copy with other weights, since one that is zero would hide what lies behind it."""
    probe, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in probe.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.02)
    return probe


def one_pass(
    module: nn.Module,
    inputs: Tensor,
    training: bool = True,
    seed: int = 0,
    runs: nn.Module | None = None,
) -> Pass:
    """Run the module forwards and backwards, and leave its floats as they were.

    `runs` stands in for it, with the same layers.
    """
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    weights = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    with global_seed(seed):
        state = torch.get_rng_state()
        running = (module if runs is None else runs).eval().train(training)
        outputs = predictions_in(running(inputs[: SIZES[0]].clone()))
        draws = not torch.get_rng_state().equal(state)
        loss = (outputs * torch.arange(outputs.numel()).view(outputs.shape).cos()).sum()
        by_weight = (
            torch.autograd.grad(loss, list(weights.values()), allow_unused=True) if training else ()
        )
    gradients = {name: x for name, x in zip(weights, by_weight, strict=False) if x is not None}
    changed = {n: x.detach().clone() for n, x in tensors.items() if not x.equal(before[n])}
    replaced = [n for n, x in module.named_buffers() if x is not tensors.get(n)]
    with torch.no_grad():
        for name in changed:
            if tensors[name].is_floating_point():
                tensors[name].copy_(before[name])
    module.train()
    return Pass(outputs.detach(), gradients, changed, replaced, draws)


def _alike(one: Tensor, other: Tensor, floor: float) -> bool:
    apart = (one.double() - other.double()).norm() if one.shape == other.shape else np.inf
    return bool(apart <= TOLERANCE * max(float(other.double().norm()), floor))


def all_alike(ones: Sequence[Tensor], others: Sequence[Tensor]) -> list[bool]:
    """Say of each pair of tensors whether they agree but for rounding.

    A gradient that should be zero is rounding alone, so the largest sets a floor.
    """
    floor = TOLERANCE * max((float(other.double().norm()) for other in others), default=0.0)
    return [_alike(one, other, floor) for one, other in zip(ones, others, strict=True)]


def same(one: Pass, other: Pass) -> bool:
    """Say whether two passes agree but for rounding, in outputs, gradients and changed floats."""
    ours, theirs = (
        {"": trial.outputs}
        | {f"gradient {name}": tensor for name, tensor in trial.gradients.items()}
        | {name: tensor for name, tensor in trial.changed.items() if tensor.is_floating_point()}
        for trial in (one, other)
    )
    return ours.keys() == theirs.keys() and all(
        all_alike([ours[name] for name in theirs], list(theirs.values()))
    )


def mixes_records(probe: nn.Module, inputs: Tensor, training: bool) -> bool:
    """Say whether a record's output, from the same draws, changes with the others in its batch."""
    size = SIZES[0]
    usual = one_pass(probe, inputs, training).outputs
    for kept in (0, size - 1):
        others = inputs[size : 2 * size].clone()
        others[kept] = inputs[kept]
        if not torch.allclose(
            one_pass(probe, others, training).outputs[kept], usual[kept], 1e-5, 1e-6
        ):
            return True
    return False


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
        for weight, probed in zip(model.parameters(), network.parameters, strict=True)
        if weight.dim() == 2 and not any(isinstance(use, Outer) for use in uses[id(probed)])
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
        calls[0] if len(calls := uses[id(weight)]) == 1 else Omitted(weight.numel(), shares * 0)
        for weight in network.parameters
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
