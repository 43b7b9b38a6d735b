"""Adds up, over the rounds, the evidence that a record was in its client's batches."""

import itertools
import math

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fedlpl.attacks import zeros
from fedlpl.attacks.base import Follower, Guess, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.similarity import SHADOW_MEMBERS, Similarity
from fedlpl.attacks.witnesses import RowSpan, SilentUnits
from fedlpl.common.arrays import Ints
from fedlpl.models.network import Records
from fedlpl.sharing.view import RoundView

_REFERENCE_RECORDS = 512
_MAX_SHADOWS_A_FIT = 8
_REFIT = 1.25  # times as many rounds as at the last fit
_MIN_OTHERS = 2
_IN_A_BLOCK, _RECORDS_FOR_A_BLOCK = 3, 200
_PLAIN_FIRST = 0.1  # under much noise the plain cosine is best, and another wins only by luck
_PASSES_TO_FIT = 25
_LEAST_SHIFT = 0.05
_USUAL_ROUNDS = 2  # that a record is taken to have scattered in as all do


class Presence(Follower):
    """A follower whose guess is each suspect's log-likelihood ratio of having been trained on."""

    def __init__(self, known: MessageKnowledge, suspects: Suspects, witnesses: bool = True) -> None:
        self._known, self._suspects, self._cosines = known, suspects, known.once(_Cosines)
        witnesses = witnesses and known.granted.issuperset(zeros.NEEDS)
        self._span = known.once(RowSpan) if witnesses else None
        self._units = known.once(SilentUnits) if witnesses else None
        self._evidence = torch.zeros(len(suspects.clients), device=known.device)
        self._turns = torch.zeros_like(self._evidence)
        self._scatter = self._evidence.new_full((2, len(self._evidence)), _USUAL_ROUNDS)

    def observe(self, view: RoundView) -> None:
        known, clients = self._known, self._suspects.clients
        if not len(asked := np.flatnonzero(np.isin(clients, view.clients))):
            return
        summed = len(view.messages) < len(view.clients)
        places = np.zeros_like(asked) if summed else np.searchsorted(view.clients, clients[asked])
        rows = torch.from_numpy(places).to(known.device)
        known.network.load(view.weights)
        spans = self._span is not None and self._span.follow(view)
        records = self._records(asked, rows)
        odds, left = torch.zeros(len(asked), device=known.device), np.arange(len(asked))
        if self._span and spans:
            odds, settled = self._span.odds(records, rows)
            left = left[~settled.cpu().numpy()]
        if len(left):
            odds[left] += self._softly(view, asked[left], records.subset(left), rows[left])
        # A member is in this round's batches with that chance.
        passes = known.records / known.senders / known.client_records
        chance = min(passes, 1.0)
        odds = (odds + math.log(chance)).logaddexp(odds.new_tensor(1 - chance).log())
        # The more often a record has been trained on, the better it fits and the less it adds.
        self._evidence[asked] += odds / (1 + passes * self._turns[asked] / _PASSES_TO_FIT)
        self._turns[asked] += 1

    def guess(self) -> Guess:
        return Guess(self._evidence)

    def _records(self, asked: Ints, rows: Tensor) -> Records:
        """Return these suspects, each to be held against that row of the round's messages."""
        return self._suspects.records.take(asked, self._known.device)

    def _softly(self, view: RoundView, asked: Ints, records: Records, rows: Tensor) -> Tensor:
        """Return the evidence of their cosines, and of their rare values' silent units."""
        self._cosines.follow(view)
        scores, shifts, scatter = self._cosines.of(records, rows)
        # Some records are like every message now and then, such as those with a rare value.
        self._scatter[:, asked] += torch.stack([scatter, torch.ones_like(scatter)])
        squares, rounds = self._scatter[:, asked]
        odds: Tensor = shifts * (scores - shifts / 2) * rounds / squares
        if self._units and self._units.follow(view):
            odds += self._units.odds(records.inputs, rows)
        return odds


class _Cosines:
    """The evidence of a record's cosine with a message. All of a run's followers share one."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known, self._fitted_at = known, 0
        self._view: RoundView | None = None

    def follow(self, view: RoundView) -> None:
        if view.is_same(self._view):
            return
        self._view = view
        if self._fitted_at <= view.number <= _REFIT * self._fitted_at:
            self._similarity.follow()
        else:
            self._fit(view)
        self._likeness = self._similarity.to(view.messages, self._variant)

    def of(self, records: Records, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each one's score in its row, what being there adds, and its variance elsewhere."""
        assert self._view is not None
        # A record is held against a few messages besides its own, since all would take long.
        count, found = len(self._view.messages), torch.zeros(3, len(rows), device=rows.device)
        blocks = max(1, min(count // _IN_A_BLOCK, len(rows) // _RECORDS_FOR_A_BLOCK))
        for start, end in itertools.pairwise(count * at // blocks for at in range(blocks + 1)):
            if len(own := np.flatnonzero(((rows >= start) & (rows < end)).cpu())):
                (scores,), (lengths,) = self._likeness(records.subset(own), slice(start, end))
                beyond, scatter = _beyond_the_others(scores, rows[own] - start)
                found[:, own] = torch.stack([beyond, _powers(lengths) @ self._weights, scatter])
        return found[0], found[1].clamp(min=_LEAST_SHIFT), found[2]

    def _fit(self, view: RoundView) -> None:
        """Choose the whitening under which shadow messages show their own records most plainly."""
        known, self._fitted_at = self._known, view.number
        self._similarity = Similarity(known, _REFERENCE_RECORDS)
        others: Tensor | float = 0.0  # what the other clients add, if only their sum is seen
        if len(view.messages) < len(view.clients):
            others = view.messages[0] * (1 - 1 / len(view.clients))
        found, rows = [], self._similarity.shadow_rows
        usual = min(
            _MAX_SHADOWS_A_FIT, math.ceil(SHADOW_MEMBERS / (known.batch_size * known.steps))
        )
        first = view.number * known.affordable(_MAX_SHADOWS_A_FIT)
        for number in range(known.affordable(usual)):
            message, members = known.shadow(first + number, rows)
            members = members.subset(np.arange(min(len(members), SHADOW_MEMBERS)))
            seen = (message * known.steps + others)[None]
            found.append(self._similarity.to(seen)(members))
        scores = torch.cat([each.scores[..., 0] for each in found], dim=1)
        merits = scores.median(dim=1).values
        merits[0] += _PLAIN_FIRST
        self._variant = int(merits.argmax())
        lengths = torch.cat([each.lengths[self._variant] for each in found])
        self._weights = _by_length(lengths, scores[self._variant])


def _powers(lengths: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(lengths), lengths.sqrt(), lengths], dim=1)


def _by_length(lengths: Tensor, scores: Tensor) -> Tensor:
    """Fit members' scores to the powers of their lengths. A long gradient shows, unless clipped."""
    table = torch.column_stack([_powers(lengths), scores]) / (1 + lengths[:, None]).sqrt()
    rows = table.nan_to_num(0, 0, 0).cpu().numpy()
    return scores.new_tensor(nnls(rows[:, :-1], rows[:, -1])[0])


def _beyond_the_others(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """From [record, message], take out what the other messages say is usual for the record.

    Their variance about that is returned too.
    """
    at_client, others = scores.gather(1, rows[:, None])[:, 0], scores.shape[1] - 1
    if others < _MIN_OTHERS:
        return at_client, torch.ones_like(at_client)
    usual = (scores.sum(dim=1) - at_client) / others
    scatter = scores.scatter(1, rows[:, None], usual[:, None]).var(dim=1) * others / (others - 1)
    # Least squares on the others says how far they foretell one another, and so the client's.
    trust = 1 - scatter.mean() / others / usual.var(correction=0).clamp(min=1e-12)
    return at_client - trust.clamp(0, 1) * usual, scatter
