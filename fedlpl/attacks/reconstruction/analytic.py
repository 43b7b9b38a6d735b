"""Records read straight from a first dense layer's gradient, and servers that arrange for it."""

import math
from collections import OrderedDict
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedlpl.attacks.base import (
    Follower,
    Guess,
    Intercept,
    MessageAttack,
    Origin,
    RunAttack,
    Suspects,
)
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.sharing.view import RoundView

_OWN_RECORDS = 4096
_SILENT = 1e-6  # of the largest bias gradient
_SAME = 1e-3  # root mean square between two readings of one record
_TRAP_DEVIATION = 0.5
_PEELED = 1e-4  # of the largest bias gradient, that rounding leaves once a unit's records are off
_IMPRINT_GAIN = 0.01  # keeps the model's input, and so its loss, much as they were
_FAR_BELOW = 10.0  # standard deviations

_ON_THE_GRID = 0.01  # in every feature
_SAME_FEATURE = 0.02


class Analytic(MessageAttack):
    """The attack of Phong et al. (2018), which reads records off a first dense layer.

    A unit's weight gradient over its bias gradient mixes the records that fire it, and is one
    record where only one does.
    """

    needs: ClassVar[tuple[str, ...]] = ("gradients", "dense input")

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        return Guess(_purest(self._mixtures(seen, known), known))

    def _mixtures(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        return known.client.matrix(seen.message, known.client.dense[0]).double()


class TrapWeights(Analytic):
    """A malicious server sends weights under which a unit fires on about one record.

    This is the attack of Boenisch et al. (2023). The bias moves the inputs' origin to their lowest
    values, since centered inputs defeat the trap. Each record that is read exactly is peeled off,
    which leaves further units to one record.
    """

    def _mixtures(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        layers = [left := super()._mixtures(seen, known)]
        floor, peeled = _PEELED * left[:, -1].abs().max(), left[:0, :-1]
        while len(peeled) < known.records and known.own.loss.predicts_labels:
            heard = (left[:, -1].abs() > floor).nonzero()[:, 0]
            valid, faults = _readings(left[heard], known)
            before, exact = len(peeled), faults < _SAME
            for unit, record in zip(heard[exact].tolist(), valid[exact], strict=True):
                if ((peeled - record.flatten()).abs().amax(dim=1) < _ON_THE_GRID).any():
                    continue
                parts = _parts(record, known)
                misses = (parts[:, unit, -1] / left[unit, -1] - 1).abs()
                if misses.min() < _ON_THE_GRID:
                    left = left - parts[misses.argmin()]
                    peeled = torch.cat([peeled, record.view(1, -1)])
            if len(peeled) == before:
                break
            layers.append(left[left[:, -1].abs() > floor])
        return torch.cat(layers)

    def tampered(self, model: nn.Sequential, known: MessageKnowledge) -> nn.Sequential:
        layer, generator = model.get_submodule(known.client.dense[0]), known.generator("trap")
        assert isinstance(layer, nn.Linear)
        units, width = layer.weight.shape
        halves = torch.randn(units, math.ceil(width / 2), generator=generator, device=known.device)
        order = torch.rand(units, width, generator=generator, device=known.device).argsort(dim=1)
        signed = (_TRAP_DEVIATION * torch.cat([-halves.abs(), halves.abs()], 1)).gather(1, order)
        up, down = signed.clamp(min=0), -signed.clamp(max=0)
        lowest = known.space.low.expand(known.space.shape).flatten()
        inputs = known.sample(_OWN_RECORDS).inputs.flatten(1) - lowest
        # A unit fires where its factor exceeds this ratio, so a quantile sets how often it does.
        ratios = (inputs @ down.T) / (inputs @ up.T).clamp(min=1e-3)
        weight = ratios.quantile(1 / known.records, dim=0)[:, None] * up - down
        layer.load_state_dict({"weight": weight, "bias": -weight @ lowest})
        return model


class Imprint(Analytic):
    """A malicious server puts a layer before the model that sorts the records into `bins`.

    This is the attack of Fowl et al. (2022).
    """

    needs = ("gradients", "numbers")

    bins: Annotated[int, Field(ge=2, le=4096)] = 256

    def tampered(self, model: nn.Sequential, known: MessageKnowledge) -> nn.Sequential:
        inputs = known.sample(_OWN_RECORDS).inputs.flatten(1)
        generator = known.generator("imprint")
        direction = torch.randn(inputs.shape[1], generator=generator, device=known.device)
        direction /= (inputs @ direction).std().clamp(min=1e-6)
        edges = (inputs @ direction).quantile(torch.arange(self.bins).to(inputs) / self.bins)
        edges[0] -= _FAR_BELOW
        layers = OrderedDict(model.named_children())
        first = next(iter(layers))
        layers[first] = nn.Sequential(_Bins(direction.cpu(), edges.cpu()), layers[first])
        return nn.Sequential(layers)

    def _mixtures(self, seen: Intercept, known: MessageKnowledge) -> Tensor:
        above = super()._mixtures(seen, known)
        return torch.cat([above[:-1] - above[1:], above[-1:]])


class _Bins(nn.Module):
    """The layer that `Imprint` puts before the model.

    Unit j fires on records beyond edge j. All pass on through one mean, so share one error.
    """

    def __init__(self, direction: Tensor, edges: Tensor) -> None:
        super().__init__()
        self.units = nn.Linear(len(direction), len(edges), device="meta")
        self.units.weight = nn.Parameter(direction.repeat(len(edges), 1))
        self.units.bias = nn.Parameter(-edges)

    def forward(self, records: Tensor) -> Tensor:
        shift: Tensor = self.units(records.flatten(1)).relu().mean(dim=1)
        return records + _IMPRINT_GAIN * shift.view(-1, *[1] * (records.dim() - 1))


def _parts(record: Tensor, known: MessageKnowledge) -> Tensor:
    """Return what it adds to the first layer's gradient under each label: [label, unit, input]."""
    targets = known.targets(torch.arange(known.classes, device=known.device))
    errors, inputs = known.client.factored(record.expand(1, known.classes, *record.shape), targets)[
        0
    ][0]
    return errors[0, :, :, None].detach().double() * inputs[0, 0].detach() / known.records


def _readings(mixtures: Tensor, known: MessageKnowledge) -> tuple[Tensor, Tensor]:
    """Return the valid record that is nearest to each unit's reading, and how far that is."""
    space = known.space
    readings = (mixtures[:, :-1] / mixtures[:, -1:]).float().unflatten(1, space.shape)
    valid = space.rounded(readings)  # a true record has whole values, which a mixture lacks
    apart = space.standardized(readings) - space.standardized(valid)
    return valid, apart.flatten(1).square().mean(dim=1).sqrt()


def _purest(mixtures: Tensor, known: MessageKnowledge) -> Tensor:
    """Return a distinct reading for each record, those nearest to a valid record first."""
    space, weights = known.space, mixtures[:, -1].abs()
    heard = weights > _SILENT * weights.max()
    valid, faults = _readings(mixtures[heard], known)
    # Among readings that are valid but for rounding, a loud unit's is the most precise.
    order = weights[heard].argsort(descending=True)
    valid = valid[order[faults[order].clamp(min=_SAME / 100).argsort(stable=True)]]
    flat = space.standardized(valid).flatten(1).double()
    repeats = (torch.cdist(flat, flat) < _SAME * math.sqrt(flat.shape[1])).tril(-1).any(dim=1)
    return torch.cat([valid[~repeats], known.other_records()])[: known.records]


class Sratta(RunAttack):
    """SRATTA (Marchand et al., 2023), which reads records from sums of updates over a whole run.

    A first-layer unit that one record alone switched on in a round gives that record away, however
    many clients and steps are summed. A reading is believed if it lies on the table's grid.
    """

    finds = "records of the run"
    needs: ClassVar[tuple[str, ...]] = ("gradients", "table", "dense input")

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        return _RecordCollector(known)


class _RecordCollector(Follower):
    """A follower that keeps each distinct reading that lies on the table's grid."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known = known
        self._records = torch.zeros(0, *known.space.shape, device=known.device)
        self._origins: list[Origin] = []

    def observe(self, view: RoundView) -> None:
        client = self._known.client
        units = client.matrix(view.messages, client.dense[0]).double()
        messages, heard = (units[..., -1] != 0).nonzero().T
        readings = (units[messages, heard, :-1] / units[messages, heard, -1:]).float()
        valid = self._known.space.rounded(readings)
        on_the_grid = (readings - valid).abs().amax(dim=1) < _ON_THE_GRID
        valid, messages = valid[on_the_grid], messages[on_the_grid]
        every = torch.cat([self._records, valid])
        same = torch.cdist(valid, every, p=float("inf")) < _SAME_FEATURE
        new = ~same.tril(len(self._records) - 1).any(dim=1)
        self._records = torch.cat([self._records, valid[new]])
        self._origins += [Origin(view.number, view.senders(x)) for x in messages[new].tolist()]

    def guess(self) -> Guess:
        return Guess(self._records, origins=self._origins)
