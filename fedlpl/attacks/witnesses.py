"""Two exact tests of whether a row of a table lies behind an update of a first dense layer.

Each gives a log-likelihood ratio for one message, and says whether a round tells it anything.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks import zeros
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.zeros import RareValues
from fedlpl.models.network import Records
from fedlpl.sharing.view import RoundView

_REFERENCE_RECORDS = 256
_AT_WORST = math.log(0.02)  # against a suspect, since the clients may not do as we think

_MAX_FEATURES = 1024
_ROUNDING = 3e-6  # of a message's length: what is shorter in it is no record's
_IN_THE_SPAN, _EXACT = 1e-3, 1e-9  # squared distances
_RULED_OUT = -20.0
_FOUND_IN_A_SHADOW = 0.5
_SURE, _WHOLE = 0.9, 0.02  # so many of a shadow's records must be so near to one whole part of it
_BY_ACCIDENT = 1e-4  # the least chance that another record lies in the span


class RowSpan:
    """A message of fewer records than units has rows that span those records, and hardly others."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known, self._layer = known, known.client.dense[0]
        self._reference = known.sample(_REFERENCE_RECORDS).inputs
        self._view: RoundView | None = None
        units, features = known.client.matrix(known.network.weights, self._layer).shape
        self._signs_tell = self._sizes_tell = False
        self.tells = known.records <= units and features <= _MAX_FEATURES
        if self.tells:  # unless a defense or an optimizer bends the rows
            message, members = known.shadow_sum(0, range(len(known.own)))
            self._take(message[None])
            found = _distances(members[0].inputs, self._projections[0]) < _IN_THE_SPAN
            # Noise makes a span that holds everyone, and then how near one lies says nothing.
            by_chance = self._others_inside()[0] if known.noised else 0.0
            self.tells = bool(found.float().mean() - by_chance >= _FOUND_IN_A_SHADOW)
            parts = (
                self._parts(members[0], torch.zeros_like(members[0].labels))[found] * known.records
            )
            self._signs_tell = bool((parts > 0).float().mean() >= _SURE)
            self._sizes_tell = bool(((parts - 1).abs() < _WHOLE).float().mean() >= _SURE)

    def follow(self, view: RoundView) -> bool:
        """Take the next round, and say whether it tells anything."""
        if self.tells and not view.is_same(self._view):
            self._view = view
            self._take(view.messages)
            by_chance = self._others_inside().clamp(min=_BY_ACCIDENT)
            # No more rows than records shows that the clients do as we think.
            spanned = (1 - self._projections.diagonal(dim1=1, dim2=2)).sum(dim=1)
            self._certain, self._for = spanned < self._known.records + 1, -by_chance.log()
        return self.tells

    def odds(self, records: Records, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the evidence that each record, with its label, is behind that row's message.

        It also marks those that are settled, so that no other test can add anything.
        """
        distances, certain = records.inputs.new_zeros(len(rows)), self._certain[rows]
        for row, own in _by_message(rows):
            distances[own] = _distances(records.inputs[own], self._projections[row]).float()
        inside = distances < _IN_THE_SPAN
        if self._signs_tell and len(places := np.flatnonzero(inside.cpu())):
            parts = self._parts(records.subset(places), rows[places]) * self._known.batch_size
            whole = (parts - parts.round().clamp(1, 2)).abs() < _WHOLE
            inside[places] = whole if self._sizes_tell else parts > 0
        # Someone who differs a little in one number is near the span, and not quite in it.
        nearness = (_IN_THE_SPAN / distances.clamp(min=_EXACT)).log() / 2
        against = torch.where(certain, _RULED_OUT, _AT_WORST)
        odds = (self._for[rows] + nearness).where(inside, against)
        return odds, certain & (~inside | self._sizes_tell)

    def completed(self, inputs: Tensor, rows: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Move the `free` features to put each record in its span, and mark where that works."""
        moved, found = inputs.clone(), torch.zeros_like(rows, dtype=torch.bool)
        for row, own in _by_message(rows):
            outside = self._projections[row]
            block = outside[free][:, free] + _IN_THE_SPAN**2 * torch.eye(len(free)).to(outside)
            moves = torch.linalg.solve(block, outside[free] @ _with_ones(inputs[own]).T).T
            moved[own] = inputs[own].index_add(1, free, moves.to(inputs), alpha=-1)
            found[own] = _distances(moved[own], outside) < _IN_THE_SPAN
        return moved, found

    def _others_inside(self) -> Tensor:
        """Return, for each message, the share of the attacker's own records in its span."""
        return (_distances(self._reference, self._projections) < _IN_THE_SPAN).float().mean(dim=1)

    def _take(self, messages: Tensor) -> None:
        """Keep, for each message, the projection on what its rows do not span, and its inverse."""
        rows = self._known.client.matrix(messages, self._layer).double().nan_to_num(0, 0, 0)
        floors = _ROUNDING * rows.norm(dim=(1, 2), keepdim=True).clamp(min=1e-100)
        rows = rows / floors
        moments = rows.mT @ rows + torch.eye(rows.shape[2]).to(rows)
        self._roots, self._rows = torch.linalg.cholesky(moments), rows / floors
        self._projections = torch.cholesky_inverse(self._roots)

    def _parts(self, records: Records, rows: Tensor) -> Tensor:
        """Return how much of each record's gradient a message holds, if its inputs are in the span.

        The message is the sum of errors times inputs, so that its inverse picks out one term.
        """
        errors = zeros.first_errors(self._known, records, self._known.network).double()
        for row, own in _by_message(rows):
            duals = torch.cholesky_solve(_with_ones(records.inputs[own]).T, self._roots[row])
            errors[own] *= (self._rows[row] @ duals).T
        return errors.sum(dim=1).reciprocal()


def _by_message(rows: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each message's row, and the places of the records that are held against it."""
    ordered, order = rows.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return zip(distinct.tolist(), order.split(counts.tolist()), strict=True)


def _with_ones(inputs: Tensor) -> Tensor:
    return torch.nn.functional.pad(inputs.double(), (0, 1), value=1.0)


def _distances(inputs: Tensor, outside: Tensor) -> Tensor:
    points = _with_ones(inputs)
    return ((points @ outside) * points).sum(dim=-1)


class SilentUnits:
    """A record with a rare value moves that value's weights on every unit that it switches on."""

    tells = False

    def __init__(self, known: MessageKnowledge) -> None:
        self._values = known.once(RareValues)
        self._reference = self._values.reference[:_REFERENCE_RECORDS]
        self._view: RoundView | None = None

    def follow(self, view: RoundView) -> bool:
        """Take the next round, and say whether it tells anything."""
        if view.is_same(self._view):
            return self.tells
        self._view, values = view, self._values
        columns, holders = values.columns(view), values.holders(view)
        self._rare = holders <= zeros.MAX_HOLDERS
        self.tells = columns is not None and bool(self._rare.any())
        if columns is not None and self.tells:
            self._moved = (columns[:, self._rare] != 0).float()
            self._others = (-(-holders[self._rare]).expm1()).log()  # that someone else has it
            self._layers, self._blurs = values.layer(view)
            self._usual: dict[int, Tensor] = {}
        return self.tells

    def odds(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """Return the evidence that each of these records is behind that row's message."""
        held, odds = self._values.held_by(inputs)[:, self._rare], inputs.new_zeros(len(inputs))
        holders = held.any(dim=1).nonzero()[:, 0]
        for row, own in _by_message(rows[holders]):
            if row not in self._usual:
                # Some record did fit, so one perfect fit is counted among the attacker's own.
                fits = torch.nn.functional.pad(self._fits(self._reference, row), (0, 0, 0, 1))
                self._usual[row] = fits.logsumexp(dim=0) - math.log(len(fits)) + self._others
            by_value = self._fits(inputs[holders[own]], row) - self._usual[row]
            odds[holders[own]] = (by_value.clamp(min=_AT_WORST) * held[holders[own]]).sum(dim=1)
        return odds

    def _fits(self, inputs: Tensor, row: int) -> Tensor:
        """Return [record, value]: the log-chance of a column's zeros, if the record is in it.

        Units that moved though the record does not switch them on need another holder.
        """
        layer, moved = self._layers[row], self._moved[row]
        on = torch.special.ndtr((inputs @ layer[:, :-1].T + layer[:, -1]) / self._blurs[row])
        silent = (1 - on * (1 - self._values.silent)).log() @ (1 - moved).T
        alone = (zeros.SLIP + on * (1 - zeros.SLIP)).log() @ moved.T
        fits: Tensor = silent + alone.logaddexp(self._others)
        return fits
