"""Membership inference: was this record behind a message, or in a client's training?

Both attacks ask how like a message the record's gradient is, by plain and whitened cosines.
Whitening plays down what all records' gradients share, which says nothing of any one of them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Follower, Guess, Intercept, MessageAttack, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Records
from fedlpl.models.per_sample import Outer, PerSampleGradients
from fedlpl.sharing.view import RoundView

_DAMPINGS = (1e-4, 1e-2, 1.0)  # of the mean variance
_AT_ONCE = 256
_MIN_OF_A_CLASS = 20

_SHADOW_MEMBERS = 256
_MAX_SHADOWS = 32

_REFERENCE_RECORDS = 512
_MAX_SHADOWS_A_FIT = 8
_REFIT = 1.25  # times as many rounds as at the last fit
_MIN_OTHERS = 2
_PASSES_TO_FIT = 25
_LEAST_SHIFT = 0.05


class _Whitener:
    """A whitening of one factor of a dense layer's gradients, by some samples' second moments."""

    def __init__(self, samples: Tensor) -> None:
        _, values, self._directions = torch.linalg.svd(samples, full_matrices=False)
        squares = values.square()
        self._variances = squares * samples.shape[1] / squares.sum().clamp(min=1e-30)

    def __call__(self, rows: Tensor, damping: float) -> Tensor:
        gains = (self._variances + damping).rsqrt() - damping**-0.5
        change: Tensor = ((rows @ self._directions.T) * gains) @ self._directions
        return change.add_(rows * damping**-0.5)


class _Similarity:
    """Cosines between records' gradients and messages: plain, and under each whitening.

    Each third of the attacker's records has one use: to whiten, to standardize, and as the
    `shadow_rows`. The whitening is fitted at the network's weights of that moment.
    """

    def __init__(self, known: MessageKnowledge, most: int) -> None:
        self._network, size = known.network, min(most, len(known.own) // 3)
        self._reference = known.own.take(np.arange(size, 2 * size), known.device)
        self.shadow_rows = range(2 * size, len(known.own))
        fitted = self._gradients(known.sample(size))
        self._whiteners = {
            place: [*map(_Whitener, _factors(fitted, place))]
            for place, block in enumerate(fitted[0].blocks)
            if isinstance(block, Outer)
        }
        self.follow()

    def follow(self) -> None:
        """Take the reference records' gradients at the network's present weights."""
        self._usual = self._gradients(self._reference)

    def scores(self, records: Records, messages: Tensor, only: int | None = None) -> Tensor:
        """Return [variant, record, message], standardized; or `only` that of one variant."""
        cosines = self._cosines(self._gradients(records), messages, only)
        usual = self._cosines(self._usual, messages, only)
        return _standardized(cosines, records.labels, usual, self._reference.labels)

    def _gradients(self, records: Records) -> list[PerSampleGradients]:
        """Return them in parts of even sizes, so that BatchNorm is never left with one record."""
        parts = np.array_split(np.arange(len(records)), math.ceil(len(records) / _AT_ONCE))
        batches = (records.take(rows, self._network.device) for rows in parts)
        return [per_sample_gradients(self._network, batch) for batch in batches]

    def _cosines(
        self, parts: Sequence[PerSampleGradients], messages: Tensor, only: int | None
    ) -> Tensor:
        """Return [variant, record, message], each times its message's length."""
        variants, count = [], sum(map(len, parts))
        if not only:
            plain = [part.dot(messages) / (part.norms()[:, None] + 1e-20) for part in parts]
            variants.append(torch.cat(plain))
        matrices, dampings = self._network.unflatten(messages), _DAMPINGS if self._whiteners else ()
        for damping in dampings if only is None else dampings[:only][-1:]:
            dots, squares = messages.new_zeros(count, len(messages)), messages.new_zeros(count)
            for place, (left, right) in self._whiteners.items():
                errors, inputs = _factors(parts, place)
                white = Outer(left(errors, damping), right(inputs, damping))
                dots += white.dot(left(right(matrices[place], damping).mT, damping).mT.flatten(1))
                squares += white.squared_norms()
            variants.append(dots / (squares.sqrt()[:, None] + 1e-20))
        return torch.stack(variants)


def _factors(parts: Sequence[PerSampleGradients], place: int) -> tuple[Tensor, Tensor]:
    """Return all the records' errors and inputs at one dense layer."""
    blocks = [block for part in parts if isinstance(block := part.blocks[place], Outer)]
    errors = torch.cat([block.errors for block in blocks])
    return errors, torch.cat([block.inputs for block in blocks])


def _standardized(scores: Tensor, labels: Tensor, usual: Tensor, own_labels: Tensor) -> Tensor:
    """Scale [variant, record, ...] by the `usual` scores of the attacker's, label by label."""
    standard = torch.empty_like(scores)
    for label in labels.unique():
        alike = own_labels == label
        reference = usual[:, alike] if alike.sum() >= _MIN_OF_A_CLASS else usual
        spread, mean = torch.std_mean(reference, dim=1, keepdim=True, correction=0)
        standard[:, labels == label] = (scores[:, labels == label] - mean) / (spread + 1e-20)
    return standard


class Membership(MessageAttack):
    """Membership inference from one message, by its cosine with a suspect's gradient.

    Shadow messages choose how much to whiten, and scores are standardized on the attacker's own
    records of the suspect's class.
    """

    finds = "members"

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        assert seen.suspects is not None
        similarity, best = known.once(_best_similarity)
        return Guess(similarity.scores(seen.suspects, seen.message[None], best)[0, :, 0])


def by_loss(suspects: Records, known: MessageKnowledge) -> Tensor:
    """Return the baseline, which sees no message: how well the model already fits each suspect."""

    def fits(records: Records) -> Tensor:
        return -records.losses(known.network.outputs(records).to(known.device))[None]

    auxiliary = known.sample(known.space.reference_records)
    return _standardized(fits(suspects), suspects.labels, fits(auxiliary), auxiliary.labels)[0]


def _best_similarity(known: MessageKnowledge) -> tuple[_Similarity, int]:
    """Return the similarity, and which variant of it does best on shadow messages."""
    similarity, merits = _Similarity(known, known.space.reference_records), []
    usual = min(_MAX_SHADOWS, max(4, _SHADOW_MEMBERS // known.batch_size))
    for number in range(known.affordable(usual)):
        message, records = known.shadow_sum(number, similarity.shadow_rows)
        merits.append(similarity.scores(records[0], message[None])[..., 0].tanh().mean(dim=1))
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
        return _MembershipFollower(known, suspects)


class _MembershipFollower(Follower):
    """The sum of each round's evidence that a suspect was in its client's batches."""

    def __init__(self, known: MessageKnowledge, suspects: Suspects) -> None:
        self._known, self._suspects, self._fitted_at = known, suspects, 0
        self._evidence = torch.zeros(len(suspects.clients), device=known.device)
        self._turns = torch.zeros_like(self._evidence)

    def observe(self, view: RoundView) -> None:
        known, clients = self._known, self._suspects.clients
        if not len(asked := np.flatnonzero(np.isin(clients, view.clients))):
            return
        known.network.load(view.weights)
        if view.number > _REFIT * self._fitted_at:
            self._fit(view)
        else:
            self._similarity.follow()
        summed = len(view.messages) < len(view.clients)
        rows = np.zeros_like(asked) if summed else np.searchsorted(view.clients, clients[asked])
        records = self._suspects.records.take(asked, known.device)
        scores = self._similarity.scores(records, view.messages, self._variant)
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
        self._similarity = _Similarity(known, _REFERENCE_RECORDS)
        others: Tensor | float = 0.0  # what the other clients add, if only their sum is seen
        if len(view.messages) < len(view.clients):
            others = view.messages[0] * (1 - 1 / len(view.clients))
        shifts, rows = [], self._similarity.shadow_rows
        usual = min(
            _MAX_SHADOWS_A_FIT, math.ceil(_SHADOW_MEMBERS / (known.batch_size * known.steps))
        )
        first = view.number * known.affordable(_MAX_SHADOWS_A_FIT)
        for number in range(known.affordable(usual)):
            message, members = known.shadow(first + number, rows)
            members = members.subset(np.arange(min(len(members), _SHADOW_MEMBERS)))
            seen = (message * known.steps + others)[None]
            shifts.append(self._similarity.scores(members, seen)[..., 0].median(dim=1).values)
        best = torch.stack(shifts).mean(dim=0).max(dim=0)
        self._variant, self._shift = int(best.indices), max(float(best.values), _LEAST_SHIFT)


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
