"""Our attack on tables: records that can be found exactly, and a sharper TabLeak for the rest."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.client_model import Factors
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import label_counts, rounded
from fedlpl.attacks.linalg import whitening
from fedlpl.attacks.matching import GradientMatcher, annealed, signed_adam
from fedlpl.attacks.reconstruction.searches import Rate, Restarts, Steps
from fedlpl.attacks.reconstruction.tableak import (
    OWN_RECORDS,
    TableSearch,
    table_of,
    voted,
)
from fedlpl.attacks.subspace import SubspaceTest
from fedlpl.modalities.spaces import MAX_LOGIT, assignment
from fedlpl.models.network import SquaredLoss

_RECORDS_FOR_WHITENING = 2000
_DAMPING = 0.03  # of a factor's mean variance
_DAMPING_BY_MISFIT = 3000.0
_LEAST_PRIOR = 0.03
_PRIOR_FLOOR = 0.01  # added to the variance along every direction
_DOUBT = 0.1  # left to the other categories at the start


class TabLeakPlus(TableSearch):
    """Our attack on tables.

    A subspace test finds records exactly where it can. The search for the others starts from the
    attacker's own records, rules out absent categories, whitens the gradient and has a prior.

    The test needs two hidden dense layers, one local step and no noise. SPEAR (Dimitrov et al.,
    2024) builds on the same low rank.
    """

    steps: Steps = 600
    restarts: Restarts = 12
    rate: Rate = 0.2

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        table, auxiliary = table_of(known), known.sample(OWN_RECORDS).inputs
        subspace = SubspaceTest(known.client, table, seen.message, known.records)
        if known.steps == 1 and subspace.applies:
            subspace.run(auxiliary, known.classes, seen.generator)
        exact = subspace.records
        sure = torch.ones(len(exact), len(table.widths), device=known.device)
        if len(exact) == known.records:
            return Guess(exact, sure)
        if subspace.exhausted:  # so some records occur more than once
            weights = exact.new_tensor(subspace.weights)
            again = torch.repeat_interleave(rounded(weights / weights.sum(), known.records))
            return Guess(exact[subspace.explained][again], sure[again])
        explained, unexplained = exact[subspace.explained], exact[~subspace.explained]
        counts = label_counts(seen.message, known)
        for label in subspace.labels:
            counts[label] -= 1
        left = known.records - len(explained)
        labels = torch.repeat_interleave(rounded(counts / left, left))
        records, confidence = self._search(replace(seen, message=subspace.remainder), known, labels)
        nearest = assignment(table.costs(unexplained, records))[1]
        records[nearest], confidence[nearest] = unexplained, 1.0
        return Guess(
            torch.cat([explained, records]), torch.cat([sure[subspace.explained], confidence])
        )

    def _search(
        self, seen: Intercept, known: MessageKnowledge, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        table, known = table_of(known), known.once(_without_binning)
        weightings = known.once(_suited_whitening) if known.precise else None
        matcher = GradientMatcher(known.client, seen.message, known.recipe, weightings)
        targets = _FreeTargets(known, labels, self.restarts)
        prior = TablePrior(seen, known, labels, self.restarts)
        # The weight that makes the loss a log posterior, if the misfit is Gaussian noise.
        cosine = max(1 - known.misfit, 1e-3)
        heard = max(int(seen.message.count_nonzero()), 1)
        weight = len(labels) * table.shape[0] * (1 - cosine**2) / (2 * cosine * heard)
        if weightings:
            weight += _LEAST_PRIOR

        def parts(free: Tensor) -> tuple[Tensor, Tensor]:
            records, shifts = free.split([table.shape[0], targets.width], dim=-1)
            return table.relaxed(records.contiguous()), shifts

        def loss(free: Tensor) -> Tensor:
            records, shifts = parts(free)
            surprise = (
                prior.surprise(records) + shifts.square().sum(dim=(1, 2)) / records[0].numel()
            )
            return matcher.cosine(records, targets.shifted(shifts)) + weight * surprise

        steps, more = self.affordable_steps(self.steps, known), (0, targets.width)
        low, high = prior.bounds
        bounds = pad(low, more, value=-MAX_LOGIT), pad(high, more, value=MAX_LOGIT)
        descent = signed_adam(loss, pad(prior.start, more), steps, self.rate, bounds, annealed)
        records, shifts = parts(descent.sound().points)
        return voted(table, matcher, records, targets.shifted(shifts))


class _FreeTargets:
    """The targets of a search. Under regression, each record's may leave its bin's mean.

    A record's gradient is its residual times that of the output, so a bin's mean gives it the
    wrong size and often the wrong sign. `width` is how many values a record adds to the search.
    """

    def __init__(self, known: MessageKnowledge, labels: Tensor, restarts: int) -> None:
        self._targets, loss = known.targets(labels, restarts), known.own.loss
        self._directions = self._targets.new_zeros(0, known.classes)
        if isinstance(loss, SquaredLoss):
            self._directions = torch.linalg.pinv(loss.means[:, None]).to(self._targets)
        self.width = len(self._directions)

    def shifted(self, shifts: Tensor) -> Tensor:
        """Return targets as matching takes them, moved by `shifts` of [restart, record, width]."""
        targets = self._targets[: len(shifts)]
        return targets + shifts @ self._directions if self.width else targets


def _without_binning(known: MessageKnowledge) -> MessageKnowledge:
    """Return `known` with targets on their bins' means, or `misfit` takes binning for noise."""
    own = known.own
    if not isinstance(own.loss, SquaredLoss):
        return known
    return replace(known, own=replace(own, targets=own.loss.outputs(known.targets(own.labels)[0])))


class TablePrior:
    """Where restarts begin and may go: at the attacker's own records, less absent categories."""

    def __init__(
        self, seen: Intercept, known: MessageKnowledge, labels: Tensor, restarts: int
    ) -> None:
        table, auxiliary = table_of(known), known.sample(OWN_RECORDS)
        alike = (labels[:, None] == auxiliary.labels) + 1e-6
        drawn = torch.multinomial(alike, restarts, replacement=True, generator=seen.generator)
        self._centers, self._unmixing = auxiliary.inputs[drawn.T], known.once(_unmixing)
        lowest = torch.full_like(table.low, -MAX_LOGIT)
        self.bounds = lowest, lowest.where(_absent(seen.message, known), MAX_LOGIT)
        self.start = table.unrelaxed(self._centers, _DOUBT).clamp(*self.bounds)

    def surprise(self, records: Tensor) -> Tensor:
        """Return the loss of a Gaussian around each start, which spreads them as a posterior."""
        return ((records - self._centers) @ self._unmixing).square().mean(dim=(1, 2))


def _absent(message: Tensor, known: MessageKnowledge) -> Tensor:
    """Return the categories that no record has, whose first layer's gradient is exactly 0."""
    numeric = table_of(known).numeric
    if not (known.client.starts_dense and known.once(_zeros_mean_absence)):
        return torch.zeros_like(numeric)
    return _silent(message, known) & ~numeric


def _silent(message: Tensor, known: MessageKnowledge) -> Tensor:
    return (known.client.matrix(message, known.client.dense[0])[:, :-1] == 0).all(dim=0)


def _zeros_mean_absence(known: MessageKnowledge) -> bool:
    """Not if the defense makes zeros of its own."""
    shadows = (known.shadow(number) for number in range(8))
    return not any(batch.inputs[:, _silent(sent, known)].any() for sent, batch in shadows)


def _suited_whitening(known: MessageKnowledge) -> dict[str, Factors]:
    return layer_whitening(known, _DAMPING + _DAMPING_BY_MISFIT * known.misfit)


def layer_whitening(known: MessageKnowledge, damping: float) -> dict[str, Factors]:
    """Return two whitening matrices for each dense layer: its errors', and its inputs'.

    A few directions carry most of every record's gradient, and say least about which it is.
    """
    auxiliary = known.sample(_RECORDS_FOR_WHITENING)
    factors = known.client.factored(auxiliary.inputs[None], known.targets(auxiliary.labels))[0]

    def whitened(factor: Tensor) -> Tensor:
        samples = factor[0].detach()
        return whitening(samples.T @ samples / len(samples), damping)

    return {
        layer: (whitened(errors), whitened(inputs))
        for layer, (errors, inputs) in zip(known.client.dense, factors, strict=True)
    }


def _unmixing(known: MessageKnowledge) -> Tensor:
    covariance = torch.cov(known.sample(OWN_RECORDS).inputs.T)
    return whitening(torch.atleast_2d(covariance), floor=_PRIOR_FLOOR)
