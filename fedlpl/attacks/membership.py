"""Was this record among those behind a message?"""

import itertools

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.similarity import Similarity, standardized
from fedlpl.models.network import Records

_SHADOW_MEMBERS = 256
_MAX_SHADOWS = 32


class Membership(MessageAttack):
    """The cosine between a suspect's gradient and the message, plain or whitened.

    Shadow messages choose how much to whiten, and scores are standardized on the attacker's own
    records of the suspect's class.
    """

    finds = "members"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        assert seen.suspects is not None
        judge = known.once(_Judge)
        return Guess(judge.scores(seen.suspects, seen.message)[judge.best])


def by_loss(suspects: Records, known: MessageKnowledge) -> Tensor:
    """The baseline, which sees no message: how well the model already fits each suspect."""

    def fits(records: Records) -> Tensor:
        return -records.losses(known.network.outputs(records).to(known.device))[None]

    auxiliary = known.sample(known.space.reference_records)
    return standardized(fits(suspects), suspects.labels, fits(auxiliary), auxiliary.labels)[0]


class _Judge:
    """Scores suspects under each whitening, and knows which did `best` on shadow messages.

    Each third of the attacker's records has one use: to whiten, to standardize, to shadow.
    """

    def __init__(self, known: MessageKnowledge) -> None:
        self._known = known
        size = min(known.space.reference_records, len(known.own) // 3)
        self._similarity = Similarity(known.network, known.sample(size))
        reference = known.own.take(np.arange(size, 2 * size), known.device)
        self._reference, self._labels = self._similarity.gradients(reference), reference.labels
        self.best = self._best(range(2 * size, len(known.own)))

    def scores(self, suspects: Records, message: Tensor) -> Tensor:
        """[variant, suspect]"""
        both = self._similarity.gradients(suspects), self._reference
        ours, usual = (self._similarity.cosines(each, message[None])[..., 0] for each in both)
        return standardized(ours, suspects.labels, usual, self._labels)

    def _best(self, rows: range) -> int:
        known, numbers = self._known, itertools.count()
        merits = []
        usual = min(_MAX_SHADOWS, max(4, _SHADOW_MEMBERS // known.batch_size))
        for _ in range(known.affordable(usual)):
            shadows = [known.shadow(next(numbers), rows) for _ in range(known.senders)]
            message = torch.stack([sent for sent, _ in shadows]).mean(dim=0)
            merits.append(self.scores(shadows[0][1], message).tanh().mean(dim=1))
        return int(torch.stack(merits).mean(dim=0).argmax())
