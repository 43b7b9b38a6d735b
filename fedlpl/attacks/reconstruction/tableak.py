"""TabLeak (Vero et al., 2023) and its baseline, as published.

The paper's network takes every feature standardized, one-hot ones too, and ours takes those as 0
and 1. The two are one network in other units, so gradients are compared in the paper's units.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.client_model import Factors
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.matching import GradientMatcher, aligned, pooled, signed_adam
from fedlpl.attacks.reconstruction.searches import Rate, Restarts, Search
from fedlpl.modalities.spaces import MAX_LOGIT, Table

OWN_RECORDS = 10_000
_EXACT = 1e-4  # of misfit


class TableSearch(Search):
    """The base of searches for a table's rows."""

    needs = ("gradients", "table")

    restarts: Restarts = 30
    rate: Rate = 0.06

    def _descend(
        self,
        loss: Callable[[Tensor], Tensor],
        seen: Intercept,
        known: MessageKnowledge,
        bounds: tuple[Tensor, Tensor],
    ) -> Tensor:
        """Return where the sound restarts end, from starts that are uniform in [-1, 1]."""
        shape = self.restarts, known.records, *known.space.shape
        start = 2 * torch.rand(shape, generator=seen.generator, device=known.device) - 1
        steps = self.affordable_steps(self.steps, known)
        return signed_adam(loss, start, steps, self.rate, bounds).sound().points


class TabLeak(TableSearch):
    """TabLeak (Vero et al., 2023), as published.

    It takes a softmax for categories, a sigmoid for numbers, and the median of the aligned
    restarts.
    """

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        table, matcher = table_of(known), _matcher(seen, known)
        targets = self._recovered_targets(seen, known)
        spread, mean = known.once(_moments)
        spread, mean = spread.where(~table.numeric, 1), mean.where(~table.numeric, 0)

        def relaxed(free: Tensor) -> Tensor:
            return table.relaxed((free * spread).add_(mean))

        def loss(free: Tensor) -> Tensor:
            return matcher.cosine(relaxed(free), targets)

        points = self._descend(loss, seen, known, (-MAX_LOGIT / spread, MAX_LOGIT / spread))
        return Guess(*voted(table, matcher, relaxed(points), targets))


class Cosine(TableSearch):
    """TabLeak's baseline: the same search straight on the features, with no pooling."""

    restarts: Restarts = 1

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        table, matcher = table_of(known), _matcher(seen, known)
        targets = self._recovered_targets(seen, known)
        loss = partial(matcher.cosine, targets=targets)
        restarts = self._descend(loss, seen, known, (table.low, table.high))
        return Guess(table.nearest(restarts[_best_rounded(table, matcher, restarts, targets)]))


def _matcher(seen: Intercept, known: MessageKnowledge) -> GradientMatcher:
    """The paper's units magnify a rare category's coordinates, and any noise on them too."""
    exact = known.client.starts_dense and known.precise and known.misfit < _EXACT
    weightings = {known.client.dense[0]: known.once(_standardizing)} if exact else None
    return GradientMatcher(known.client, seen.message, known.recipe, weightings)


def _moments(known: MessageKnowledge) -> tuple[Tensor, Tensor]:
    spread, mean = torch.std_mean(known.sample(OWN_RECORDS).inputs, dim=0)
    return spread.clamp(min=OWN_RECORDS**-0.5), mean


def _standardizing(known: MessageKnowledge) -> Factors:
    spread, mean = known.once(_moments)
    right = torch.diag(pad(1 / spread, (0, 1), value=1.0))
    right[-1, :-1] = -mean / spread
    units = len(known.client.weights[f"{known.client.dense[0]}.bias"])
    return torch.eye(units, device=known.device), right


def table_of(known: MessageKnowledge) -> Table:
    """Return the space of valid records, which must be a table's."""
    assert isinstance(known.space, Table)
    return known.space


def voted(
    table: Table, matcher: GradientMatcher, restarts: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the restarts' pooled records and confidence, once aligned with the best restart."""
    return pooled(table, aligned(table, restarts, _best_rounded(table, matcher, restarts, targets)))


def _best_rounded(table: Table, matcher: GradientMatcher, restarts: Tensor, targets: Tensor) -> int:
    """Return the restart that matches best once its cells are made valid."""
    return int(matcher.cosine(table.nearest(restarts), targets[: len(restarts)]).argmin())
