"""Reads a property out of the directions that a LoRA adapter's update spans.

Errors have opposite signs for the two labels, so a property's shift cancels in a batch's gradient,
and a linear filter finds little. But an adapter of rank r sends r mixtures of its tokens' features,
and their span has no sign. This asks whether the span lies nearer to those of the attacker's texts
that have the property, or of those that do not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.property.pool import Sample
from fedlpl.common.state import Stateful
from fedlpl.models.network import Network
from fedlpl.models.per_sample import Shares
from fedlpl.models.stages import sequence_parameters

_THIN = 3  # an adapter's long side is at least so many times its rank
_MAX_RANK = 128
_MAX_FEATURES = 768  # of the long side; the last are kept, which in GPT-2 are the values'
# Shares of the mean variance, below which a direction is not blown up.
_RANK_DAMPING, _FEATURE_DAMPING, _RECORD_DAMPING, _MESSAGE_DAMPING = 0.01, 0.2, 0.3, 0.1
_TINY = 1e-30


def adapters_of(network: Network) -> list[int]:
    """Return the positions of the thin matrices of linear layers that see every token."""
    linear = sequence_parameters(network.module) & {
        id(layer.weight)
        for layer in network.module.modules()
        if isinstance(layer, torch.nn.Linear) and layer.bias is None
    }
    return [
        position
        for position, weight in enumerate(network.parameters)
        if id(weight) in linear and min(weight.shape) <= min(_MAX_RANK, max(weight.shape) / _THIN)
    ]


class AdapterSpans(Stateful):
    """Each fold of the attacker's rows has a quadratic form of its own for each matrix."""

    name = "spans of the adapters"

    STATE = ("_scales", "_left", "_right", "_forms")

    def __init__(self, network: Network, positions: Sequence[int], adapts: bool) -> None:
        """If the clients' optimizer `adapts`, it divides each weight's step by its usual size."""
        self._shapes = {position: network.parameters[position].shape for position in positions}
        self._adapts = adapts
        self._scales: list[Tensor] = []
        self._left: list[Tensor] = []
        self._right: list[Tensor] = []
        self._forms: list[Tensor] = []

    def learn(self, samples: Sequence[Sample]) -> None:
        for kept in (self._scales, self._left, self._right, self._forms):
            kept.clear()
        for position, shape in self._shapes.items():
            spans = _wide(torch.cat([_spelled_out(x, position) for x in samples]).view(-1, *shape))
            usual = spans.square().mean(dim=0).sqrt()
            spans = _unit(spans)
            left = _whitening(spans.mT.flatten(0, 1), _RANK_DAMPING).T
            spans = _orthonormal(left @ spans, _RECORD_DAMPING)
            right = _whitening(spans.flatten(0, 1), _FEATURE_DAMPING)
            spans = _orthonormal(spans @ right, _RECORD_DAMPING)
            by_fold = zip(samples, spans.split([len(x.gradients) for x in samples]), strict=True)
            forms = [
                [
                    (own * x[:, None, None]).flatten(0, 1).T @ own.flatten(0, 1)
                    for x in each.contrasts
                ]
                for each, own in by_fold
            ]
            self._scales.append(usual if self._adapts else usual.new_ones(1))
            self._left.append(left)
            self._right.append(right)
            self._forms.append(_unit(torch.stack([torch.stack(own) for own in forms])))

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """[fold, message, property], from messages shaped like the parameters."""
        scores = []
        for at, position in enumerate(self._shapes):
            scaled = _unit(_wide(parameters[position]) * self._scales[at])
            spans = _orthonormal(self._left[at] @ scaled @ self._right[at], _MESSAGE_DAMPING)
            scores.append(torch.einsum("mab,fpab->fmp", spans.mT @ spans, self._forms[at]))
        return torch.stack(scores).nan_to_num(0, 0, 0).sum(dim=0) * spans.shape[2]


def _spelled_out(sample: Sample, position: int) -> Tensor:
    block, scale = sample.gradients.blocks[position], sample.gradients.scale
    rows = scale.new_empty(len(scale), block.width)
    block.mix(Shares(scale.diag()), rows)
    return rows


def _wide(matrices: Tensor) -> Tensor:
    """Return [..., rank, feature], of an A or a B."""
    wide = matrices.mT if matrices.shape[-2] > matrices.shape[-1] else matrices
    return wide[..., -_MAX_FEATURES:]


def _unit(matrices: Tensor) -> Tensor:
    return normalize(matrices.flatten(-2), dim=-1, eps=_TINY).view(matrices.shape)


def _whitening(rows: Tensor, damping: float) -> Tensor:
    variances, directions = torch.linalg.eigh(rows.T @ rows)
    sizes = variances.clamp(min=0) / (variances.mean() + _TINY)
    whitening: Tensor = directions * (sizes + damping).rsqrt()
    return whitening


def _orthonormal(matrices: Tensor, damping: float) -> Tensor:
    """Return rows with the same span, at right angles and alike in length but for the damping."""
    gram = (unit := _unit(matrices)) @ unit.mT
    gram.diagonal(dim1=1, dim2=2).add_(damping / gram.shape[1])
    factor = torch.linalg.cholesky_ex(gram).L
    return _unit(torch.linalg.solve_triangular(factor, unit, upper=False))
