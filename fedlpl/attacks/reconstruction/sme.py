"""Records from many local steps, after the surrogate model extension (Zhu et al., 2023).

Nothing is unrolled, so the cost does not grow with the steps. The update is taken for one gradient
of all the records, at a point between the first weights and the last.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.inversion.descent import signed_adam, stepped
from fedlpl.attacks.inversion.matching import Matcher
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.reconstruction.searches import Restarts, Search, Steps
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus, Target, absent, whitening
from fedlpl.modalities.spaces import Table
from fedlpl.models.network import Records, with_weights
from fedlpl.training.recipe import Recipe

_SHADOWS = 4
_POSITIONS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_DAMPINGS = (0.1, 1.0, 30.0)
_BATCHES_FOR_ADAM = 32
_ROUGHNESS = 0.05


class Sme(Search):
    """The point's position is learned on the attacker's own updates, as is how much to whiten."""

    steps: Steps = 300
    restarts: Restarts | None = None  # type: ignore[assignment]  # 6 for a table, and else 1

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        fit, labels = known.once(_fit), recovered_labels(seen.message, known)
        one = _one_step(known, seen.message, fit.position)
        matcher = _matcher(one, seen.message * known.once(_adams_divisors), fit.damping)
        if isinstance(known.space, Table):
            target = Target(matcher, fit.misfit, True, absent(seen.message, known))
            search = TabLeakPlus(steps=self.steps, restarts=self.restarts or 6)
            return Guess(*search.search(seen, known, labels, target))
        space, restarts = known.space, self.restarts or 1
        targets = one_hot(labels, known.classes).to(seen.message).expand(restarts, -1, -1)
        shape = restarts, known.records, *space.shape
        found = signed_adam(
            lambda x: matcher.cosine(x, targets) + _ROUGHNESS * space.roughness(x),
            torch.randn(shape, generator=seen.generator, device=known.device),
            self.steps,
            space.search_rate,
            (space.low, space.high),
            stepped,
            keep_best=True,
        )
        return Guess(space.nearest(found.best()))


@dataclass(frozen=True)
class _Fit:
    position: float
    damping: float | None
    misfit: float


def _fit(known: MessageKnowledge) -> _Fit:
    """Choose so that an update fits its own records, and not another's, as well as can be."""
    shadows = [known.shadow(number) for number in range(_SHADOWS)]
    dampings = _DAMPINGS if known.client.dense and not known.recipe.kept else (None,)
    tried = []
    for position in _POSITIONS if known.steps > 1 or known.protocol.surrogate else (0.0,):
        points = [_one_step(known, message, position) for message, _ in shadows]
        for damping in dampings:
            misfits = torch.zeros(2)
            for at, ((message, records), one) in enumerate(zip(shadows, points, strict=True)):
                matcher = _matcher(one, message * known.once(_adams_divisors), damping)
                both = records, shadows[at - 1][1]
                misfits += torch.tensor([_misfit(matcher, each, known) for each in both])
            own, others = (misfits / _SHADOWS).tolist()
            tried.append(((own + 1e-4) / (others + 1e-4), _Fit(position, damping, max(own, 0.0))))
    return min(tried, key=lambda each: each[0])[1]


def _misfit(matcher: Matcher, records: Records, known: MessageKnowledge) -> float:
    targets = one_hot(records.labels, known.classes).to(records.inputs)
    return float(matcher.cosine(records.inputs[None], targets[None]).detach())


def _one_step(known: MessageKnowledge, message: Tensor, position: float) -> MessageKnowledge:
    """Return the knowledge of a client that took one step, from that far along the update."""
    protocol = known.protocol
    weights = known.network.weights - position * known.steps * protocol.step_size * message
    model = with_weights(protocol.model, weights, None)
    plain = replace(protocol, model=model, recipe=Recipe(local=protocol.recipe.local))
    return replace(known, protocol=plain, batch_size=known.records, steps=1, senders=1)


def _matcher(one: MessageKnowledge, message: Tensor, damping: float | None) -> Matcher:
    return Matcher(one.client, message, one.recipe, whitening(one, damping) if damping else None)


def _adams_divisors(known: MessageKnowledge) -> Tensor | float:
    """Return about what an adaptive optimizer divided each coordinate by, to undo that."""
    optimizer, network = known.protocol.recipe.optimizer, known.network
    if not (optimizer and optimizer.adapts):
        return 1.0
    own = known.sample(_BATCHES_FOR_ADAM * known.batch_size)
    parts = torch.arange(len(own)).split(known.batch_size)
    gradients = [network.gradient(network.loss(own.subset(x.numpy())) / len(x)) for x in parts]
    return torch.stack(gradients)[:, : len(network.weights)].square().mean(dim=0).sqrt()
