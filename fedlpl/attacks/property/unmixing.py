"""Undoes a sum by a regression on who took part, after Kerkouche et al. (2023).

A linear score of a sum is the sum of its clients' scores. So where the clients vary from round to
round, each round is one equation in their shares.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr

from fedlpl.attacks.property.accumulating import SHARE_VARIANCE
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful

_ROUNDS_A_LEVEL = 12


class Unmixing(Stateful):
    STATE = ("_clients", "_sides")

    def __init__(self) -> None:
        self._clients: list[Ints] = []
        self._sides: list[Floats] = []

    def add(self, clients: Ints, sides: Floats) -> None:
        """Take one round: its filter's normal equations, as [property, 1 + property]."""
        self._clients.append(clients)
        self._sides.append(sides)

    def deviations(self, index: int, clients: int) -> Floats | None:
        """Return each client's share less what its labels suggest, if who took part varied."""
        if len({tuple(each) for each in self._clients}) < 2:
            return None
        clients = max(clients, *(int(each.max()) + 1 for each in self._clients))
        sides = np.stack(self._sides).astype(float)
        values, vectors = np.linalg.eigh((sides[..., 1:] + sides[..., 1:].mT) / 2)
        sizes = np.array([len(each) for each in self._clients])
        prior = 1 / (SHARE_VARIANCE * sizes[:, None])
        inverse = (vectors / (values.clip(min=0) + prior)[:, None]) @ vectors.mT
        # What the round says of this property's sum, with the other properties solved for.
        weights = (1 / inverse[:, index, index] - prior[:, 0]).clip(min=1e-12)
        sums = (inverse @ sides[..., :1])[:, index, 0] / (inverse[:, index, index] * weights)
        # The filter's own error drifts slowly, so each stretch of rounds has a level of its own.
        rounds = np.arange(len(sums))
        levels = clients + rounds // _ROUNDS_A_LEVEL
        rows = np.concatenate([np.repeat(rounds, sizes), rounds])
        entries = np.concatenate([np.ones(sizes.sum()), sizes]) * np.sqrt(weights)[rows]
        design = csr_array((entries, (rows, np.concatenate([*self._clients, levels]))))
        solution: Floats = lsqr(design, sums * np.sqrt(weights), damp=SHARE_VARIANCE**-0.5)[0]
        return solution[:clients]
