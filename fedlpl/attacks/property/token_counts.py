"""Reads how many of a batch's texts have each token, out of the embedding's gradient.

A token's row is a sum of the errors of the texts that have it. Errors differ wildly in size and
sign, but once they are whitened each text's has the same length and they are at right angles. The
row's squared length then counts the texts, and a linear score of the counts tells the property.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.property.pool import Sample
from fedlpl.common.state import Stateful
from fedlpl.models.token_gradients import Bag, Lookup

_MEMORY = 0.9
_RIDGE = 1e-3
_SMOOTHING = 0.03  # of the texts; a rarer token's link to the property is mostly luck
_MAX_WHITENED = 128  # features; more are cut
_TINY = 1e-30


class TokenCounts(Stateful):
    """Each fold of the attacker's rows has a score of its own."""

    name = "token counts in the embedding"

    STATE = ("_shifts", "_uses", "_texts", "_scales", "_probes")

    def __init__(self, position: int, height: int) -> None:
        """The embedding is parameter number `position`, and has `height` rows."""
        self._position, self._height = position, height
        self._shifts: Tensor | float = 0.0
        self._uses: Tensor | float = 0.0
        self._texts = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        shifts, uses = [], []
        for sample in samples:
            block, contrasts = sample.gradients.blocks[self._position], sample.contrasts
            records = tokens = contrasts.new_zeros(0, dtype=torch.long)
            if isinstance(block, Bag | Lookup):  # or else the clients keep it
                records, tokens = block.tokens()
            zeros = contrasts.new_zeros(len(contrasts), self._height)
            shifts.append(zeros.index_add_(1, tokens, contrasts[:, records]))
            uses.append(torch.bincount(tokens, minlength=self._height))
        self._shifts = _MEMORY * self._shifts + torch.stack(shifts)
        self._uses = _MEMORY * self._uses + torch.stack(uses).sum(dim=0)
        self._texts = _MEMORY * self._texts + sum(len(x.gradients) for x in samples)
        shares = self._uses / self._texts
        # The commonest tokens are in every text, and would decide the whitening alone.
        self._scales = (1 - shares).clamp(min=0.05)
        self._probes = normalize(
            self._shifts / (shares * (1 - shares) + _SMOOTHING), dim=2, eps=_TINY
        )

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """[fold, message, property], from messages shaped like the parameters."""
        rows = parameters[self._position][..., :_MAX_WHITENED] * self._scales[:, None]
        rows = rows / (torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True) + _TINY)
        gram = rows.mT @ rows
        gram.diagonal(dim1=1, dim2=2).add_(_RIDGE / gram.shape[1])
        counts = (rows @ torch.linalg.inv_ex(gram).inverse).mul_(rows).sum(dim=2)
        shares = normalize(counts / self._scales.square(), dim=1, p=1, eps=_TINY)
        return torch.nan_to_num(self._height * shares @ self._probes.mT, 0, 0, 0)
