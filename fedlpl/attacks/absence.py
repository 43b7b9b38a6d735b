"""Weights that never move say that nobody at a site has a value."""

from typing import ClassVar

import torch

from fedlpl.attacks import zeros
from fedlpl.attacks.base import Follower, Guess, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.zeros import RareValues
from fedlpl.sharing.view import RoundView


class Absence(RunAttack):
    """The attack that finds the values which no record of a site has. It imitates nothing.

    For each client and each value whose weights never moved there, it guesses how many holders the
    records that it has heard from would usually have. For any other value, its guess is 0.
    """

    finds = "absent values"
    needs: ClassVar[tuple[str, ...]] = zeros.NEEDS

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        return _StillWeights(known)


class _StillWeights(Follower):
    """A follower that notes which values' weights have moved at each client."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known, self._values = known, known.once(RareValues)
        shape = len(known.client_sizes), len(self._values.features)
        self._moved = torch.zeros(shape, dtype=torch.bool, device=known.device)
        self._turns = torch.zeros(shape[0], device=known.device)

    def observe(self, view: RoundView) -> None:
        if (columns := self._values.columns(view)) is not None:
            self._moved[list(view.clients)] |= (columns != 0).any(dim=2)
            self._turns[list(view.clients)] += 1

    def guess(self) -> Guess:
        known = self._known
        sizes = self._turns.new_tensor(known.client_sizes)
        missed = (1 - known.batch_size * known.steps / sizes).clamp(min=0) ** self._turns
        expected = (sizes * (1 - missed))[:, None] * self._values.shares
        return Guess(expected.where(~self._moved, 0.0))
