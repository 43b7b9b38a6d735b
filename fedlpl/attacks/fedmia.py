"""Membership across rounds, after FedMIA (Zhu et al., 2025).

In each round, a suspect's gradient is set against its client's message, and the other clients'
messages say what is usual for that record. We add whitening, and weigh rounds as likelihoods do.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Follower, Guess, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.similarity import Similarity, standardized
from fedlpl.models.per_sample import PerSampleGradients
from fedlpl.sharing.view import RoundView

_REFERENCE_RECORDS = 512
_SHADOW_MEMBERS = 256
_MAX_SHADOWS = 8
_REFIT = 1.25  # times as many rounds as at the last fit
_MIN_OTHERS = 2
_PASSES_TO_FIT = 25
_LEAST_SHIFT = 0.05


class FedMia(RunAttack):
    """Membership inference from all the rounds of a run."""

    finds = "members of the run"

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        assert suspects is not None
        return _MembershipFollower(known, suspects)


class _MembershipFollower(Follower):
    """Adds up each round's evidence that a suspect was in its client's batches.

    Each third of the attacker's records has one use: to whiten, to standardize, to shadow.
    """

    def __init__(self, known: MessageKnowledge, suspects: Suspects) -> None:
        self._known, self._suspects, self._fitted_at = known, suspects, 0
        self._size = min(_REFERENCE_RECORDS, len(known.own) // 3)
        self._reference = known.own.take(np.arange(self._size, 2 * self._size), known.device)
        self._evidence = torch.zeros(len(suspects.clients), device=known.device)
        self._turns = torch.zeros_like(self._evidence)

    def observe(self, view: RoundView) -> None:
        known, clients = self._known, self._suspects.clients
        if not len(asked := np.flatnonzero(np.isin(clients, view.clients))):
            return
        known.network.load(view.weights)
        if view.number > _REFIT * self._fitted_at:
            self._fit(view)
        summed = len(view.messages) < len(view.clients)
        rows = (
            np.zeros(len(asked), int) if summed else np.searchsorted(view.clients, clients[asked])
        )
        records = self._suspects.records.take(asked, known.device)
        scores = self._scores(
            self._similarity.gradients(records), records.labels, view.messages, self._variant
        )
        unusual = _beyond_the_others(scores[0], torch.from_numpy(rows).to(known.device))
        # A member is in this round's batches with that chance, and then scores `shift` higher.
        passes = known.records / known.senders / known.client_records
        chance, shift = min(passes, 1.0), self._shift
        odds = shift * unusual - shift**2 / 2 + math.log(chance)
        # The more often a record has been trained on, the better it fits and the less it adds.
        news = 1 / (1 + passes * self._turns[asked] / _PASSES_TO_FIT)
        self._evidence[asked] += news * odds.logaddexp(odds.new_tensor(1 - chance).log())
        self._turns[asked] += 1

    def guess(self) -> Guess:
        return Guess(self._evidence)

    def _fit(self, view: RoundView) -> None:
        """Choose the whitening under which shadow messages show their own records most plainly."""
        known, self._fitted_at = self._known, view.number
        self._similarity = Similarity(known.network, known.sample(self._size))
        others: Tensor | float = 0.0  # what the other clients add, if only their sum is seen
        if len(view.messages) < len(view.clients):
            others = view.messages[0] * (1 - 1 / len(view.clients))
        shifts, rows = [], range(2 * self._size, len(known.own))
        usual = min(_MAX_SHADOWS, math.ceil(_SHADOW_MEMBERS / (known.batch_size * known.steps)))
        first = view.number * known.affordable(_MAX_SHADOWS)
        for number in range(known.affordable(usual)):
            message, members = known.shadow(first + number, rows)
            members = members.subset(np.arange(min(len(members), _SHADOW_MEMBERS)))
            seen = (message * known.steps + others)[None]
            scores = self._scores(self._similarity.gradients(members), members.labels, seen)
            shifts.append(scores[..., 0].median(dim=1).values)
        best = torch.stack(shifts).mean(dim=0).max(dim=0)
        self._variant, self._shift = int(best.indices), max(float(best.values), _LEAST_SHIFT)

    def _scores(
        self,
        gradients: list[PerSampleGradients],
        labels: Tensor,
        messages: Tensor,
        only: int | None = None,
    ) -> Tensor:
        """Return [variant, record, message], in standard deviations of the attacker's records'."""
        both = gradients, self._similarity.gradients(self._reference)
        ours, usual = (self._similarity.cosines(each, messages, only) for each in both)
        return standardized(ours, labels, usual, self._reference.labels)


def _beyond_the_others(scores: Tensor, rows: Tensor) -> Tensor:
    """From [record, message], take out what the other messages say is usual for the record."""
    at_client, others = scores.gather(1, rows[:, None])[:, 0], scores.shape[1] - 1
    if others < _MIN_OTHERS:
        return at_client
    usual = (scores.sum(dim=1) - at_client) / others
    # Least squares on the others says how far they foretell one another, and so the client's.
    spread = scores.scatter(1, rows[:, None], usual[:, None]).var(dim=1).mean()
    trust = (1 - spread / others / usual.var().nan_to_num().clamp(min=1e-12)).clamp(0, 1)
    return at_client - trust * usual
