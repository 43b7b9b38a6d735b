"""A matched filter, which still works when noise has drowned every single coordinate."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.property.shadows import Sample
from fedlpl.common.state import Stateful
from fedlpl.defenses.lens import Lens

_MEMORY = 0.9  # a round's sample is small, and the gradients drift slowly
_MAX_LABEL_AXES = 16
_TINY = 1e-30


class MatchedFilter(Stateful):
    """Reads a message along the direction in which each property moves a gradient."""

    STATE = ("_shift", "_mean_by_label", "_variance", "_directions")
    names = ("matched filter", "filter off the label axes")

    def __init__(self, unit: float, noise: float) -> None:
        """A record adds `unit` times its gradient to a message, which has this much noise."""
        self._unit = unit
        self._noise = noise
        self._shift: Tensor | float = 0.0

    def learn(self, sample: Sample) -> None:
        gradients, labels = sample.gradients, sample.labels
        commonest = labels.averaging[labels.counts.argsort(descending=True, stable=True)]
        axes = min(_MAX_LABEL_AXES, int((labels.counts > 0).sum()))
        mixed = gradients.mix(torch.cat([sample.contrasts, commonest[:axes]]))
        self._shift = _MEMORY * self._shift + mixed[:-axes]
        along = normalize(self._shift, dim=1, eps=_TINY)
        readings = self._unit * gradients.dot(along)
        self._mean_by_label = labels.averaging @ readings
        self._variance = labels.centered(readings).square().mean(dim=0)
        # Clipping a whole message changes its scale, and then its mean cannot be subtracted.
        # A direction at right angles to every label's mean gradient needs no subtraction.
        basis = torch.linalg.qr(mixed[-axes:].T).Q
        across = normalize(torch.addmm(along, along @ basis, basis.T, alpha=-1), dim=1, eps=_TINY)
        self._directions = torch.cat([along, across])

    def read(self, messages: Tensor, lengths: Tensor, label_counts: Tensor) -> Tensor:
        """[message, property, reading]"""
        along, across = Lens(self._directions)(messages).chunk(2, dim=1)
        spread = (label_counts.sum(dim=1, keepdim=True) * self._variance + self._noise**2).sqrt()
        surprise = (along - label_counts @ self._mean_by_label) / (spread + _TINY)
        cosine = across / (lengths[:, None] + _TINY)
        return torch.stack([surprise, cosine], dim=2)
