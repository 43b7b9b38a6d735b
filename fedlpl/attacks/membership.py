"""Was this record among those behind a message?"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.models.layer_gradients import per_sample_gradients
from fedlpl.models.network import Records
from fedlpl.models.per_sample import Outer, PerSampleGradients

_DAMPINGS = (1e-4, 1e-2, 1.0)  # of the mean variance
_SHADOW_MEMBERS = 256
_MAX_SHADOWS = 32
_AT_ONCE = 256
_MIN_OF_A_CLASS = 20


class Membership(MessageAttack):
    """The cosine between a suspect's gradient and the message, plain or whitened.

    Whitening plays down what all records' gradients share. Shadow messages choose how much, and
    scores are standardized on the attacker's own records of the suspect's class.
    """

    finds = "members"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        assert seen.suspects is not None
        judge = known.once(_Judge)
        return Guess(judge.scores(seen.suspects, seen.message)[judge.best])


def by_loss(suspects: Records, known: MessageKnowledge) -> Tensor:
    """The baseline, which sees no message: how well the model already fits each suspect."""

    def fits(records: Records) -> Tensor:
        with known.network.predicting():
            logits = torch.cat([known.model(part.inputs) for part in _parts(records, known)])
        return -torch.nn.functional.cross_entropy(logits, records.labels, reduction="none")[None]

    own = known.sample(known.space.reference_records)
    return _standardized(fits(suspects), suspects.labels, fits(own), own.labels)[0]


@dataclass(frozen=True)
class _Spread:
    """The second moments of one factor of a dense layer's gradients."""

    directions: Tensor
    variances: Tensor

    @staticmethod
    def of(samples: Tensor) -> "_Spread":
        _, values, directions = torch.linalg.svd(samples, full_matrices=False)
        squares = values.square()
        return _Spread(directions, squares * samples.shape[1] / squares.sum().clamp(min=1e-30))

    def whitening(self, damping: float) -> Callable[[Tensor], Tensor]:
        gains = (self.variances + damping).rsqrt() - damping**-0.5
        return lambda x: x * damping**-0.5 + ((x @ self.directions.T) * gains) @ self.directions


class _Judge:
    """Each third of the attacker's records has one use: to whiten, to standardize, to shadow."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known = known
        size = min(known.space.reference_records, len(known.own) // 3)
        fitted = self._gradients(known.sample(size))
        self._spreads = {
            place: [
                _Spread.of(torch.cat([getattr(part.blocks[place], side) for part in fitted]))
                for side in ("errors", "inputs")
            ]
            for place, block in enumerate(fitted[0].blocks)
            if isinstance(block, Outer)
        }
        reference = known.own.take(np.arange(size, 2 * size), known.device)
        self._reference, self._labels = self._gradients(reference), reference.labels
        self.best = self._best(range(2 * size, len(known.own)))

    def scores(self, suspects: Records, message: Tensor) -> Tensor:
        """[variant, suspect]"""
        ours = self._cosines(self._gradients(suspects), message)
        usual = self._cosines(self._reference, message)
        return _standardized(ours, suspects.labels, usual, self._labels)

    def _best(self, rows: range) -> int:
        known, numbers = self._known, itertools.count()
        merits = []
        for _ in range(min(_MAX_SHADOWS, max(4, _SHADOW_MEMBERS // known.batch_size))):
            shadows = [known.shadow(next(numbers), rows) for _ in range(known.senders)]
            message = torch.stack([sent for sent, _ in shadows]).mean(dim=0)
            merits.append(self.scores(shadows[0][1], message).tanh().mean(dim=1))
        return int(torch.stack(merits).mean(dim=0).argmax())

    def _gradients(self, records: Records) -> list[PerSampleGradients]:
        return [per_sample_gradients(self._known.network, x) for x in _parts(records, self._known)]

    def _cosines(self, parts: list[PerSampleGradients], message: Tensor) -> Tensor:
        variants = [torch.cat([x.dot(message[None])[:, 0] / (x.norms() + 1e-20) for x in parts])]
        matrices = self._known.network.unflatten(message)
        for damping in _DAMPINGS if self._spreads else ():
            dots, squares = torch.zeros_like(variants[0]), torch.zeros_like(variants[0])
            for place, spreads in self._spreads.items():
                left, right = (spread.whitening(damping) for spread in spreads)
                blocks = [block for x in parts if isinstance(block := x.blocks[place], Outer)]
                errors = left(torch.cat([block.errors for block in blocks]))
                inputs = right(torch.cat([block.inputs for block in blocks]))
                dots += ((errors @ left(right(matrices[place]).T).T) * inputs).sum(dim=1)
                squares += errors.square().sum(dim=1) * inputs.square().sum(dim=1)
            variants.append(dots / (squares.sqrt() + 1e-20))
        return torch.stack(variants)


def _parts(records: Records, known: MessageKnowledge) -> list[Records]:
    """Of even sizes, so that BatchNorm is never left with one record."""
    parts = np.array_split(np.arange(len(records)), -(-len(records) // _AT_ONCE))
    return [records.take(rows, known.device) for rows in parts]


def _standardized(scores: Tensor, labels: Tensor, usual: Tensor, own_labels: Tensor) -> Tensor:
    standard = torch.empty_like(scores)
    for label in labels.unique():
        alike = own_labels == label
        reference = usual[:, alike] if alike.sum() >= _MIN_OF_A_CLASS else usual
        spread, mean = torch.std_mean(reference, dim=1, keepdim=True, correction=0)
        standard[:, labels == label] = (scores[:, labels == label] - mean) / (spread + 1e-20)
    return standard
