"""Reads how widely a client's inputs are spread along the way that a property moves them.

BatchNorm takes out a batch's mean, and so does a client that standardizes its own records. A mix
of records with and without the property still has more variance along its shift, and the first
layer's update is noisier in that direction.
"""

import numpy as np
from torch import Tensor

from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.common.arrays import Floats, Ints
from fedlpl.models.network import Network

_FLOOR = 1e-6  # of the largest variance
_MAX_UNITS = 128  # whose covariance some hundreds of shadows can teach


class Spread:
    """Takes rows that begin with two messages' `kept` coordinates, such as a mean and a drift."""

    name = "spread along the property's shift"

    def __init__(self, knowledge: PropertyKnowledge, network: Network, kept: Tensor) -> None:
        self._own, self._kept = knowledge.auxiliary, len(kept)
        inputs, first = self._own.records.inputs, network.parameters[0]
        width, places = inputs[0].numel(), kept.cpu().numpy()
        self._places = np.flatnonzero(places < min(len(first), _MAX_UNITS) * width)
        self._units, self._columns = np.divmod(places[self._places], width)
        dense = inputs.is_floating_point() and first.shape[1:] == (width,)
        self.applies = dense and len(self._places) > 0

    def read(
        self, index: int, shadows: Floats, folds: Ints, victims: Floats
    ) -> tuple[Floats, Floats]:
        """Return the shadows' scores and the victims'. A shadow's shift is the other fold's."""
        known, asked = np.zeros(len(shadows)), np.zeros(len(victims))
        for fold, rows in enumerate(reversed(self._own.folds)):
            shift = self._shift(index, rows)
            ours, theirs = (self._along(shift, each) for each in (shadows, victims))
            # The victims are whitened as the shadows are, which have all kinds of share.
            center = ours.mean(axis=0)
            values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(ours.T)))
            white = vectors / np.sqrt(values.clip(min=0) + _FLOOR * values.max() + 1e-300)
            one, other = (np.square((x - center) @ white).sum(axis=1) for x in (ours, theirs))
            known[folds == fold] = np.log1p(one[folds == fold])
            asked += np.log1p(other) / len(self._own.folds)
        return known, asked

    def _shift(self, index: int, rows: Ints) -> Floats:
        """Compare holders with others of the same label."""
        records, holds = self._own.records.subset(rows), self._own.holds[index, rows]
        labels = records.labels.numpy()
        usual = np.bincount(labels, holds) / np.bincount(labels).clip(min=1)
        shift: Floats = (holds - usual[labels]) @ records.inputs.flatten(1).numpy() / len(rows)
        return shift

    def _along(self, shift: Floats, rows: Floats) -> Floats:
        onto = np.eye(self._units.max() + 1)[self._units] * shift[self._columns, None]
        return np.hstack([rows[:, at + self._places] @ onto for at in (0, self._kept)])
