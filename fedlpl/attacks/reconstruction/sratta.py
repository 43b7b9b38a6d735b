"""Records read from sums of updates over a whole run, after SRATTA (Marchand et al., 2023).

A first-layer unit that one record alone switched on in a round gives that record away, however
many clients and steps are summed. A reading is believed if it lies on the table's grid.
"""

from typing import ClassVar

import torch

from fedlpl.attacks.base import Follower, Guess, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.sharing.view import RoundView

_ON_THE_GRID = 0.01  # in every feature
_SAME = 0.02


class Sratta(RunAttack):
    """Collects the rows of a table that single units give away over a run."""

    finds = "records of the run"
    needs: ClassVar[tuple[str, ...]] = ("gradients", "table", "dense input")

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        return _RecordCollector(known)


class _RecordCollector(Follower):
    """Keeps each distinct reading that lies on the table's grid."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known = known
        self._found = torch.zeros(0, *known.space.shape, device=known.device)

    def observe(self, view: RoundView) -> None:
        client = self._known.client
        units = client.matrix(view.messages, client.dense[0]).flatten(0, 1).double()
        units = units[units[:, -1] != 0]
        readings = (units[:, :-1] / units[:, -1:]).float()
        valid = self._known.space.rounded(readings)
        valid = valid[(readings - valid).abs().amax(dim=1) < _ON_THE_GRID]
        every = torch.cat([self._found, valid])
        same = torch.cdist(valid, every, p=float("inf")) < _SAME
        self._found = torch.cat([self._found, valid[~same.tril(len(self._found) - 1).any(dim=1)]])

    def guess(self) -> Guess:
        return Guess(self._found)
