"""Undoes a sum by a regression on who took part, after Kerkouche et al. (2023).

A linear score of a sum is the sum of its clients' scores. So where the clients vary from round to
round, each round is one equation in their shares.
"""

import math

import numpy as np

from fedlpl.attacks.property.accumulating import SHARE_VARIANCE
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful

_ROUNDS_A_LEVEL = 12
_MAX_ENTRIES = 2 * 10**7  # rounds times clients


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
        varied = len({tuple(each) for each in self._clients}) > 1
        if not varied or len(self._clients) * clients > _MAX_ENTRIES:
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
        taking_part = np.zeros((len(sums), clients))
        taking_part[np.repeat(np.arange(len(sums)), sizes), np.concatenate(self._clients)] = 1
        both = np.column_stack([taking_part, sums])
        # The filter's own error drifts slowly, so each stretch of rounds has a level of its own.
        for at in np.array_split(np.arange(len(sums)), math.ceil(len(sums) / _ROUNDS_A_LEVEL)):
            both[at] -= (
                np.outer(sizes[at], (weights * sizes)[at] @ both[at])
                / (weights * sizes**2)[at].sum()
            )
        both *= np.sqrt(weights)[:, None]
        return _ridge(both[:, :-1], both[:, -1])


def _ridge(design: Floats, target: Floats) -> Floats:
    """Regress with the ridge that makes the target likeliest, so that noise gives next to zero."""
    left, values, right = np.linalg.svd(design, full_matrices=False)
    along, squares = left.T @ target, values**2
    rank = len(target) - math.ceil(len(target) / _ROUNDS_A_LEVEL)

    def surprise(ridge: float) -> float:
        left_over = target @ target - along**2 @ (squares / (squares + ridge))
        return float(rank * np.log(left_over + 1e-30) + np.log1p(squares / ridge).sum())

    ridge = min((squares.mean() + 1e-30) * np.logspace(-3, 3, 25), key=surprise)
    solution: Floats = (along * values / (squares + ridge)) @ right
    return solution
