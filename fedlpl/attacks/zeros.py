"""What a first dense layer's update shows of a table's rare values, by where it is exactly zero.

An input's column of that update is the sum, over the records, of the input times the record's
errors. So it is zero but on the units that a holder of that value switched on. The zeros outlast
local steps, Adam, signs, clipping and sums. Only noise removes them.
"""

import math

import torch
from torch import Tensor

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.modalities.spaces import Table
from fedlpl.models.network import Network, Records
from fedlpl.sharing.view import RoundView

NEEDS = ("gradients", "table", "dense input")
MAX_HOLDERS = 3.0  # that a message is expected to have, of a value worth a look
SLIP = 0.002  # the chance that a unit is not as a record would have it

_ULP = 6e-8  # of a float of 32 bits, relative to its size
_ROUNDINGS = 8  # by which a weight can be off after one step
_CANCELLED, _CANCELLED_BY_ADAM = 1e-5, 3e-3  # of the bias's gradient, left where sums should cancel
_SAME = 1e-4
_RAREST = 5  # values, whose weights show any decay
_STRAY_UNITS, _STRAY_COLUMNS = (
    0.1,
    0.15,
)  # a column so sparse is no record's, and so many a defense's
_BY_ACCIDENT = 0.1  # of a column; under noise, fewer units than that pass for cancelled
_RECORDS_FOR_DROPOUT = 16
_WANDER = 0.5  # the variance about a way's middle over its squared length; a straight one has 1/12
_LEAST_BLUR = 0.04  # of the spread of a unit's input, since numbers are tried at a few values


class RareValues:
    """The values that few records have: any category, and a number other than its usual one.

    Attributes:
        features: The input of each.
        shares: How many of the attacker's records have each.
        dropped: The share of a record's units that the clients' random layers switch off.
        silent: The chance that a unit which a record switches on does not move for it.
    """

    def __init__(self, known: MessageKnowledge) -> None:
        assert isinstance(known.space, Table)
        self._known, self._layer, self.space = known, known.client.dense[0], known.space
        self.reference = known.sample(known.space.reference_records).inputs
        inputs = known.sample(known.space.blind_records).inputs
        usual = inputs.cpu().mode(dim=0).values.to(inputs).where(known.space.numeric, 0.0)
        shares = (((inputs - usual).abs() > _SAME).sum(dim=0) + 0.5) / (len(inputs) + 1)
        self.features = (~known.space.numeric | (shares < 0.5)).nonzero()[:, 0]
        self.shares, self._usual = shares[self.features], usual[self.features]
        self.dropped = _dropped_share(known)
        self.silent = max(self.dropped, SLIP)
        self._last: tuple[RoundView | None, Tensor | None] = None, None

    def held_by(self, inputs: Tensor) -> Tensor:
        """Return [..., value]: which of them these records have."""
        return (inputs[..., self.features] - self._usual).abs() > _SAME

    def columns(self, view: RoundView) -> Tensor | None:
        """Return [message, value, unit]: the sum of the errors of each value's holders.

        It is None where there are no zeros, or where they are a defense's and not the records'.
        """
        if len(self.features) and not view.is_same(self._last[0]):
            columns = self._columns(view)
            counts = (columns != 0).sum(dim=2)
            strays = (counts > 0) & (counts < _STRAY_UNITS * counts.max())
            has_zeros = counts.min() <= (1 - _BY_ACCIDENT) * columns.shape[2]
            tell = has_zeros and strays.sum() <= _STRAY_COLUMNS * (counts > 0).sum()
            self._last = view, columns if tell and counts.any() else None
        return self._last[1]

    def holders(self, view: RoundView) -> Tensor:
        """Return how many holders of each value a message is expected to have."""
        known = self._known
        records = min(known.batch_size * known.steps, known.client_records)
        return self.shares * records * len(view.senders(0))

    def layer(self, view: RoundView) -> tuple[Tensor, Tensor]:
        """Return each message's first layer while it was made, and how far that may be off.

        They are [message, unit, input and bias], and [message, unit] for the units' inputs.
        """
        known, ones = self._known, self.reference.new_ones(len(self.reference), 1)
        weights = known.client.matrix(view.weights, self._layer)
        moved = known.client.matrix(view.messages, self._layer) / len(view.senders(0))
        moved = moved * known.protocol.step_size * (1 - 1 / known.local_steps)
        # A rare value's weights mostly move after its holder's step, and because of it.
        others = self.holders(view) / len(view.senders(0))
        moved[..., self.features] *= torch.where(self._usual == 0, others / (1 + others), 1.0)
        inputs = torch.cat([self.reference, ones], dim=1)
        moments = inputs.T @ inputs / len(inputs)
        least = _LEAST_BLUR**2 * (inputs @ weights.T).var(dim=0).mean()
        drift = ((moved @ moments) * moved).sum(dim=2) * _WANDER
        return weights - moved / 2, (least + drift).sqrt()

    def _columns(self, view: RoundView) -> Tensor:
        known, protocol = self._known, self._known.protocol
        moved, weights = (
            known.client.matrix(each, self._layer) for each in (view.messages, view.weights)
        )
        rounding = torch.zeros_like(weights)
        if protocol.scale != 1:  # a message is then a difference of weights
            steps = known.local_steps * len(view.senders(0))
            rounding = weights.abs() * (_ULP * _ROUNDINGS * math.sqrt(steps) / protocol.scale)
        decay = self._decay(moved, weights)
        moved = moved - decay[:, None, None] * weights
        bias, usual = moved[..., -1:], self._usual
        largest, inexact = bias.abs().amax(dim=1, keepdim=True), (decay != 0)[:, None, None]
        candidates = []
        # Adam and signs move a standardized flag's weights as far as the bias, whatever its size.
        for factors, cancelled in ((usual, _CANCELLED), (usual.sign(), _CANCELLED_BY_ADAM)):
            columns = moved[..., self.features] - bias * factors
            slack = (
                rounding[:, self.features]
                + (cancelled * largest + rounding[:, -1:]) * factors.abs()
            )
            candidates.append(columns.where(columns.abs() > slack * (inexact | (usual != 0)), 0.0))
            if not usual.any():
                break
        return min(candidates, key=lambda each: int(each.count_nonzero())).mT

    def _decay(self, moved: Tensor, weights: Tensor) -> Tensor:
        """Return the share by which each message shrinks the weights that no record moved."""
        rarest = self.features[(self.shares + (self._usual != 0)).argsort()[:_RAREST]]
        ratios = (moved[..., rarest] / weights[:, rarest]).flatten(1).nan_to_num(0, 0, 0)
        middle = ratios.median(dim=1, keepdim=True).values
        alike = ((ratios - middle).abs() <= 0.01 * middle.abs()).float().mean(dim=1)
        return middle[:, 0] * (alike > 1 / 3)


def first_errors(known: MessageKnowledge, records: Records, network: Network) -> Tensor:
    """Return [record, unit]: each one's gradient of the first layer's bias."""
    outputs: list[Tensor] = []
    layer = network.module.get_submodule(known.client.dense[0])

    def kept(module: object, inputs: object, output: Tensor) -> Tensor:
        outputs.append(output)
        return output.clone()  # a ReLU may work in place

    with layer.register_forward_hook(kept):
        loss = network.loss(records)
    return torch.autograd.grad(loss, outputs[0])[0]


def _dropped_share(known: MessageKnowledge) -> float:
    """Return the share of a record's units that the clients' random layers switch off."""
    network, records = known.protocol.network(known.device), known.sample(_RECORDS_FOR_DROPOUT)
    network.draw_from(known.generator("dropout"))
    plain, drawn = (first_errors(known, records, each) != 0 for each in (known.network, network))
    return max(0.0, 1 - float(drawn.sum() / plain.sum().clamp(min=1)))
