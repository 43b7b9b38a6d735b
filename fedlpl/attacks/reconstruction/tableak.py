"""TabLeak (Vero et al., 2023) and its baseline, as published.

The paper's network takes every feature standardized, one-hot ones too, and ours takes those as 0
and 1. The two are one network in other units, so gradients are compared in the paper's units.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.client_model import Factors
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_targets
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

    def _uniform(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        shape = self.restarts, known.records, *known.space.shape
        return 2 * torch.rand(shape, generator=seen.generator, device=known.device) - 1


class TabLeak(TableSearch):
    """TabLeak, as published.

    Softmax for categories, a sigmoid for numbers, and the median of the aligned restarts.
    """

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        table, matcher = table_of(known), _matcher(seen, known)
        targets = recovered_targets(seen.message, known, self.restarts)
        spread, mean = known.once(_moments)
        spread, mean = spread.where(~table.numeric, 1), mean.where(~table.numeric, 0)

        def relaxed(free: Tensor) -> Tensor:
            return table.relaxed((free * spread).add_(mean))

        descent = signed_adam(
            lambda free: matcher.cosine(relaxed(free), targets),
            self._uniform(seen, known),
            self.affordable_steps(self.steps, known),
            self.rate,
            (-MAX_LOGIT / spread, MAX_LOGIT / spread),
        )
        restarts = relaxed(descent.sound().points)
        reference = best_when_rounded(table, matcher, restarts, targets)
        return Guess(*pooled(table, aligned(table, restarts, reference)))


class Cosine(TableSearch):
    """TabLeak's baseline: the same search straight on the features, with no pooling."""

    restarts: Restarts = 1

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        table, matcher = table_of(known), _matcher(seen, known)
        targets = recovered_targets(seen.message, known, self.restarts)
        descent = signed_adam(
            lambda records: matcher.cosine(records, targets),
            self._uniform(seen, known),
            self.affordable_steps(self.steps, known),
            self.rate,
            (table.low, table.high),
        )
        restarts = descent.sound().points
        return Guess(table.nearest(restarts[best_when_rounded(table, matcher, restarts, targets)]))


def _matcher(seen: Intercept, known: MessageKnowledge) -> GradientMatcher:
    """Those units magnify a rare category's coordinates, and would magnify noise on them too."""
    exact = known.client.starts_dense and known.precise and known.misfit < _EXACT
    lenses = {known.client.dense[0]: known.once(_standardizing)} if exact else None
    return GradientMatcher(known.client, seen.message, known.recipe, lenses)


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


def best_when_rounded(
    table: Table, matcher: GradientMatcher, restarts: Tensor, targets: Tensor
) -> int:
    """Return the restart that matches best once its cells are made valid."""
    return int(matcher.cosine(table.nearest(restarts), targets[: len(restarts)]).argmin())
