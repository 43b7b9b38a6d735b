"""Three ways to balance a secret that look sound and are not. They are the attacker's controls.

Each is played on the quota's own probes, which have some records of every kind.
"""

import numpy as np
import torch

from fedlpl.defenses.base import StepDefense
from fedlpl.defenses.quota import Quota
from fedlpl.defenses.selection import Selection

REPEATS = 30


class Everything(Selection):
    def kept(self, rows, cells, rng):
        return rows


class Repeated(Selection):
    """Lists all of a cell's records so often that any batch has the quota's mix."""

    def kept(self, rows, cells, rng):
        places = np.unique(self.places, return_counts=True)
        lists = ((rows[cells == cell], count) for cell, count in zip(*places, strict=True))
        return np.concatenate([np.resize(own, REPEATS * count) for own, count in lists if len(own)])


class KeepsAll(Quota):
    def selection(self, layout):
        sound = super().selection(layout)
        return Everything(sound.columns, sound.shape, sound.places)


class Resamples(Quota):
    def selection(self, layout):
        sound = super().selection(layout)
        return Repeated(sound.columns, sound.shape, sound.places)


def mean_gradient(network, batch, weights):
    """Return the sum of the gradients of some of the cells' means, with those weights."""
    cells = (2 * batch.labels + batch.secrets[:, 0]).numpy()
    parts = [(weight, np.flatnonzero(cells == cell)) for cell, weight in weights.items()]
    losses = (w * network.loss(batch.subset(rows)) / len(rows) for w, rows in parts if len(rows))
    return network.gradient(sum(losses))


class Reweights(StepDefense):
    """Gives each cell of Adult's income and sex the weight that it has in the population."""

    def gradient(self, network, batch, gradient):
        return mean_gradient(network, batch, {0: 0.29, 1: 0.47, 2: 0.04, 3: 0.2})


class ProjectsOut(StepDefense):
    """Takes out each label's direction from men to women, as some public records give it."""

    def gradient(self, network, batch, gradient):
        key = float(network.weights.sum())
        if PUBLIC.get("at") != key:
            shifts = [mean_gradient(network, PUBLIC["records"], {x: 1, x + 1: -1}) for x in (0, 2)]
            PUBLIC.update(at=key, basis=torch.linalg.qr(torch.stack(shifts).T).Q)
        return gradient - PUBLIC["basis"] @ (gradient @ PUBLIC["basis"])


PUBLIC = {}
