"""Membership inference: was this record behind a message, or in a client's training?"""

import torch
from torch import Tensor

from fedlpl.attacks.base import Follower, Guess, Intercept, MessageAttack, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.presence import Presence
from fedlpl.attacks.similarity import SHADOW_MEMBERS, Similarity, standardized
from fedlpl.models.network import Records

_MAX_SHADOWS = 32


class Membership(MessageAttack):
    """Membership inference from one message, by its cosine with a suspect's gradient.

    Shadow messages choose how much to whiten, and scores are standardized on the attacker's own
    records of the suspect's class.
    """

    finds = "members"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        assert seen.suspects is not None
        similarity, best = known.once(_best_similarity)
        return Guess(similarity.to(seen.message[None], best)(seen.suspects).scores[0, :, 0])


def by_loss(suspects: Records, known: MessageKnowledge) -> Tensor:
    """Return the baseline, which sees no message: how well the model already fits each suspect."""

    def fits(records: Records) -> Tensor:
        return -records.losses(known.network.outputs(records).to(known.device))[None]

    auxiliary = known.sample(known.space.reference_records)
    return standardized(fits(suspects), suspects.labels, fits(auxiliary), auxiliary.labels)[0]


def _best_similarity(known: MessageKnowledge) -> tuple[Similarity, int]:
    """Return the similarity, and which variant of it does best on shadow messages."""
    similarity, merits = Similarity(known, known.space.reference_records), []
    usual = min(_MAX_SHADOWS, max(4, SHADOW_MEMBERS // known.batch_size))
    for number in range(known.affordable(usual)):
        message, records = known.shadow_sum(number, similarity.shadow_rows)
        scores = similarity.to(message[None])(records[0]).scores
        merits.append(scores[..., 0].tanh().mean(dim=1))
    return similarity, int(torch.stack(merits).mean(dim=0).argmax())


class FedMia(RunAttack):
    """Membership inference from all the rounds of a run, after FedMIA (Zhu et al., 2025).

    In each round, a suspect's gradient is set against its client's message, and the other clients'
    messages say what is usual for that record. We add whitening, and weigh rounds as likelihoods
    do.
    """

    finds = "members of the run"

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        assert suspects is not None
        return Presence(known, suspects, witnesses=False)


class PersonMember(RunAttack):
    """Membership inference from a whole run: did this client train on this record?

    It adds to `fedmia` what a table's first layer shows exactly: its zeros, and its rows' span.
    Each outsider is asked about at a client that might have held them. If members and outsiders can
    still be told apart with no message, the result is inconclusive.
    """

    finds = "members of the run"

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        assert suspects is not None
        return Presence(known, suspects)
