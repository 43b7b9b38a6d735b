"""Records from many local steps, after the surrogate model extension (Zhu et al., 2023).

Nothing is unrolled, so the cost does not grow with the steps. The update is taken for one gradient
of all the records, at a point between the first weights and the last. On a table we match the first
layer alone, whitened, and give each record a free size: its error depends on when it was drawn.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.linalg import add_ridge
from fedlpl.attacks.matching import GradientMatcher, aligned, annealed, signed_adam
from fedlpl.attacks.reconstruction.searches import Restarts, Search, Steps, best_records
from fedlpl.attacks.reconstruction.tableak_plus import TablePrior, layer_whitening
from fedlpl.modalities.spaces import MAX_LOGIT, Table
from fedlpl.models.network import Records, with_weights
from fedlpl.training.recipe import Recipe

_SHADOWS = 3
_POSITIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
_DAMPING = 0.1
_PRIOR = 0.03  # for each record, where the true ones would explain nothing of the update
_RATE = 0.2
_POOLING_PASSES = 3
_BATCHES_FOR_ADAM = 32
_ROUGHNESS = 0.05


class Sme(Search):
    """The attack on updates of many local steps (Zhu et al., 2023).

    It matches one gradient at a point between the first weights and the last, so its cost does not
    grow with the steps. The point's position is learned on the attacker's own updates.
    """

    steps: Steps = 200
    restarts: Restarts = 16  # on a table; other records get one

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        fit, labels = known.once(_fit), recovered_labels(seen.message, known)
        surrogate = _OneStep(known, seen.message, fit.position)
        if not (isinstance(table := known.space, Table) and surrogate.by_first_layer):
            return self._plainly(seen, known, surrogate, labels)
        prior = TablePrior(seen, known, labels, self.restarts)

        def loss(free: Tensor) -> Tensor:
            records, sizes = table.relaxed(free[..., :-1].contiguous()), 1 + free[..., -1:] / 2
            surprise = _PRIOR * len(labels) * fit.misfit * prior.surprise(records)
            return surrogate.misfit(records, labels, sizes) + surprise

        bounds = (
            pad(prior.bounds[0], (0, 1), value=-2),
            pad(prior.bounds[1], (0, 1), value=MAX_LOGIT),
        )
        steps = self.affordable_steps(self.steps, known)
        descent = signed_adam(loss, pad(prior.start, (0, 1)), steps, _RATE, bounds, annealed)
        restarts = table.nearest(table.relaxed(descent.sound().points[..., :-1].contiguous()))
        guess = restarts[0]
        for _ in range(_POOLING_PASSES):
            paired = aligned(table, torch.cat([guess[None], restarts]), 0)[1:]
            guess = table.centers(paired.transpose(0, 1))
        return Guess(guess)

    def _plainly(
        self, seen: Intercept, known: MessageKnowledge, surrogate: "_OneStep", labels: Tensor
    ) -> Guess:
        space = known.space
        start = torch.randn(
            1, len(labels), *space.shape, generator=seen.generator, device=known.device
        )

        def loss(records: Tensor) -> Tensor:
            return surrogate.misfit(records, labels) + _ROUGHNESS * space.roughness(records)

        steps = self.affordable_steps(self.steps, known)
        return Guess(best_records(loss, space, start, steps, space.search_rate))


class _OneStep:
    """The paper's surrogate model: a client that takes one step, at a `position` in the update."""

    def __init__(self, known: MessageKnowledge, message: Tensor, position: float) -> None:
        protocol, self._targets = known.protocol, known.targets
        several = known.steps > 1 or bool(protocol.surrogate)
        moved = known.steps * protocol.step_size * message if several else 0.0
        model = with_weights(protocol.model, known.network.weights - position * moved, None)
        plain = replace(protocol, model=model, recipe=Recipe(local=protocol.recipe.local))
        one = replace(known, protocol=plain, batch_size=known.records, steps=1, senders=1)
        client, message = one.client, message * known.once(_adams_divisors)
        self._client, self._matcher = client, GradientMatcher(client, message, one.recipe)
        self.by_first_layer = (
            isinstance(known.space, Table)
            and client.starts_dense
            and not (client.ties_records or known.recipe.kept)
        )
        if self.by_first_layer:
            self._left, self._right = layer_whitening(one, _DAMPING)[client.dense[0]]
            white = self._left.T @ client.matrix(message, client.dense[0]) @ self._right
            self._target = normalize(white.flatten(), dim=0).view_as(white)

    def misfit(self, records: Tensor, labels: Tensor, sizes: Tensor | float = 1.0) -> Tensor:
        """Return one minus the cosine, for each of [restart, record, ...]."""
        targets = self._targets(labels, len(records))
        if not self.by_first_layer:
            return self._matcher.cosine(records, targets)
        errors, inputs = self._client.factored(records, targets)[0][0]
        ours = self._left.T @ ((errors * sizes).mT @ inputs) @ self._right
        return 1 - normalize(ours.flatten(1)) @ self._target.flatten()

    def least_misfit(self, records: Records) -> float:
        """Return the misfit of these records, at their best sizes."""
        sizes: Tensor | float = 1.0
        if self.by_first_layer:
            targets = self._targets(records.labels)
            errors, inputs = self._client.factored(records.inputs[None], targets)[0][0]
            errors, inputs = errors[0].detach() @ self._left, inputs[0].detach() @ self._right
            gram = add_ridge(((errors @ errors.T) * (inputs @ inputs.T)).double(), 1e-6)
            along = ((errors @ self._target) * inputs).sum(dim=1, keepdim=True)
            sizes = torch.linalg.solve(gram, along.double()).to(errors)
        return float(self.misfit(records.inputs[None], records.labels, sizes).detach())


class _Fit(NamedTuple):
    """A `position` along the update, and the share that true records leave unexplained there."""

    misfit: float
    position: float


def _fit(known: MessageKnowledge) -> _Fit:
    shadows, tried = [known.shadow(number) for number in range(_SHADOWS)], []
    for position in _POSITIONS:
        misfits = [_OneStep(known, sent, position).least_misfit(batch) for sent, batch in shadows]
        tried.append(_Fit(1 - (1 - sum(misfits) / _SHADOWS) ** 2, position))
    return min(tried)


def _adams_divisors(known: MessageKnowledge) -> Tensor | float:
    """Return about what an adaptive optimizer divided each coordinate by, to undo that."""
    optimizer, network = known.protocol.recipe.optimizer, known.network
    if not (optimizer and optimizer.adapts):
        return 1.0
    auxiliary = known.sample(_BATCHES_FOR_ADAM * known.batch_size)
    parts = torch.arange(len(auxiliary)).split(known.batch_size)
    batches = (auxiliary.subset(rows.numpy()) for rows in parts)
    gradients = [network.gradient(network.loss(batch) / len(batch)) for batch in batches]
    return torch.stack(gradients)[:, : len(network.weights)].square().mean(dim=0).sqrt()
