"""Runs a user's module from a fixed seed, and compares what two such passes gave."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.models.per_sample import TOLERANCE
from fedlpl.models.random_layers import global_seed
from fedlpl.models.stages import predictions_in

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
    """A copy with other weights, since one that starts at zero would hide what lies behind it."""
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
    weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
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
        | {f"gradient {name}": x for name, x in trial.gradients.items()}
        | {name: x for name, x in trial.changed.items() if x.is_floating_point()}
        for trial in (one, other)
    )
    return ours.keys() == theirs.keys() and all(
        all_alike([ours[name] for name in theirs], list(theirs.values()))
    )


def mixes_records(probe: nn.Module, inputs: Tensor, training: bool) -> bool:
    """Whether a record's output, from the same draws, changes with the others in its batch."""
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
