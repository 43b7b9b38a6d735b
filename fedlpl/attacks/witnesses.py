"""Two exact tests of whether a row of a table lies behind an update of a first dense layer.

Each gives a log-likelihood ratio for one message, and says whether it `tells` anything this round.
"""

import math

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
_IN_THE_SPAN = 1e-3  # a squared distance
_FOUND_IN_A_SHADOW = 0.5
_SURE, _WHOLE = 0.9, 0.02  # so many of a shadow's records must be so near to one whole part of it
_NEAR = 0.02  # the chance that another record in the span is so near
_RULED_OUT = -50.0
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
            self.tells = bool(found.float().mean() >= _FOUND_IN_A_SHADOW)
            parts = self._parts(members[0], 0)[found] * known.records
            self._signs_tell = bool((parts > 0).float().mean() >= _SURE)
            self._sizes_tell = bool(((parts - 1).abs() < _WHOLE).float().mean() >= _SURE)

    def follow(self, view: RoundView) -> None:
        """Take the next round."""
        if self.tells and not view.is_same(self._view):
            self._view = view
            self._take(view.messages)
            inside = _distances(self._reference, self._projections) < _IN_THE_SPAN
            self._by_chance = inside.float().mean(dim=1) * (_NEAR if self._sizes_tell else 1)
            # No more rows than records shows that the clients do as we think.
            spanned = (1 - self._projections.diagonal(dim1=1, dim2=2)).sum(dim=1)
            self._against = torch.where(spanned < self._known.records + 1, _RULED_OUT, _AT_WORST)

    def odds(self, records: Records, row: int) -> Tensor:
        """Return the evidence that each of these records is behind one message, with its label."""
        inside = _distances(records.inputs, self._projections[row]) < _IN_THE_SPAN
        if self._signs_tell and len(places := inside.nonzero()[:, 0]):
            parts = self._parts(records.subset(places.cpu().numpy()), row) * self._known.batch_size
            whole = (parts - parts.round().clamp(min=1)).abs() < _WHOLE
            inside[places] = whole if self._sizes_tell else parts > 0
        for_it = -self._by_chance[row].clamp(min=_BY_ACCIDENT).log()
        return torch.where(inside, for_it, self._against[row])

    def completed(self, inputs: Tensor, row: int, free: Tensor) -> tuple[Tensor, Tensor]:
        """Move the `free` features to put each record in the span, and mark where that works."""
        outside = self._projections[row]
        block = outside[free][:, free] + _IN_THE_SPAN**2 * torch.eye(len(free)).to(outside)
        moves = torch.linalg.solve(block, outside[free] @ _with_ones(inputs).T).T
        moved = inputs.index_add(1, free, moves.to(inputs), alpha=-1)
        return moved, _distances(moved, outside) < _IN_THE_SPAN

    def _take(self, messages: Tensor) -> None:
        """Keep, for each message, the projection on what its rows do not span, and its inverse."""
        rows = self._known.client.matrix(messages, self._layer).double().nan_to_num(0, 0, 0)
        floors = _ROUNDING * rows.norm(dim=(1, 2), keepdim=True).clamp(min=1e-100)
        rows = rows / floors
        moments = rows.mT @ rows + torch.eye(rows.shape[2]).to(rows)
        self._roots, self._rows = torch.linalg.cholesky(moments), rows / floors
        self._projections = torch.cholesky_inverse(self._roots)

    def _parts(self, records: Records, row: int) -> Tensor:
        """Return how much of each record's gradient a message holds, if its inputs are in the span.

        The message is the sum of errors times inputs, so that its inverse picks out one term.
        """
        errors = zeros.first_errors(self._known, records, self._known.network).double()
        duals = torch.cholesky_solve(_with_ones(records.inputs).T, self._roots[row])
        return 1 / ((self._rows[row] @ duals).T * errors).sum(dim=1)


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

    def follow(self, view: RoundView) -> None:
        """Take the next round."""
        if view.is_same(self._view):
            return
        self._view, values = view, self._values
        columns, holders = values.columns(view), values.holders(view)
        self._rare = holders <= zeros.MAX_HOLDERS
        self.tells = columns is not None and bool(self._rare.any())
        if columns is not None and self.tells:
            self._moved = (columns[:, self._rare] != 0).float()
            self._others = (-(-holders[self._rare]).expm1()).log()  # that someone else has it
            self._layers, self._blurs = values.layer(view)
            self._usual: dict[int, Tensor] = {}

    def odds(self, records: Records, row: int) -> Tensor:
        """Return the evidence that each of these records is behind one message."""
        inputs = records.inputs
        if row not in self._usual:
            # Some record did fit, so one perfect fit is counted among the attacker's own.
            fits = torch.nn.functional.pad(self._fits(self._reference, row), (0, 0, 0, 1))
            self._usual[row] = fits.logsumexp(dim=0) - math.log(len(fits)) + self._others
        odds = (self._fits(inputs, row) - self._usual[row]).clamp(min=_AT_WORST)
        return (odds * self._values.held_by(inputs)[:, self._rare]).sum(dim=1)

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
