"""Rebuilds the record of the only holder of a rare value, from the units that it switched on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks import zeros
from fedlpl.attacks.base import Follower, Guess, Origin, RunAttack, Suspects
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.row_sampler import Evidence, RowSampler
from fedlpl.attacks.zeros import RareValues
from fedlpl.sharing.view import RoundView

_PEOPLE = 600  # that are rebuilt, at the usual effort
_OF_ONE_RECORD = (0.02, 0.8)  # quantiles of how many units a single record switches on
_MIN_UNITS = 6
_EQUAL, _EQUAL_UNITS = 1e-4, 3  # errors so alike, on so many units, are one record's
_SAME_PERSON = 0.12  # the share of its units on which two sightings of a record differ at most
_MAX_SIGHTINGS = 8  # of one record
_MAX_WEIGHTS_KEPT = 2**27
_AT_ONCE = 24  # sightings
_A_MISS, _RULED_OUT = 2.0, 15.0  # nats
_WORST_FIT = 0.08  # nats for each unit; no one record explains more
_SURE_ENOUGH = 0.15  # the share of the samples that agree with a guess in every cell
_MAX_LABELS = 32

_TOO_WIDE = "the table has too many columns and categories for this attack"


class RareHolder(RunAttack):
    """The attack on people who stand out: each is the only one in a message to have some value.

    That value's weights move on just the units that the record switches on, and each unit is one
    inequality in the record's cells. It follows a whole run, and works inside sums.

    It rebuilds at most 600 people, times `--effort`, so its count is a floor. It finds nothing
    where noise, `topk` or Adam's weight decay has changed the zeros, and little where an app
    standardizes its one-hot inputs.
    """

    finds = "records of the run"
    needs: ClassVar[tuple[str, ...]] = zeros.NEEDS

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        return _HolderCollector(known)


class _Sighting(NamedTuple):
    """One record's `errors` in one message, with the first `layer` and its `blur` at that time.

    `costs` is what each rare value costs the record in nats, and is negative for those that it has.
    """

    errors: Tensor
    costs: Tensor
    layer: Tensor
    blur: Tensor


@dataclass
class _Person:
    """The sightings that seem to be of one record. The first was at these `weights`."""

    origin: Origin
    weights: Tensor
    sightings: list[_Sighting]


class _HolderCollector(Follower):
    """A follower that gathers sightings as the rounds go by, and rebuilds their records after."""

    def __init__(self, known: MessageKnowledge) -> None:
        self._known, self._values = known, known.once(RareValues)
        self._people: list[_Person] = []
        self._by_value: dict[int, list[_Person]] = {}
        self._rounds_kept = self._rounds_since_full = 0

    def observe(self, view: RoundView) -> None:
        known, values = self._known, self._values
        has_room = self._rounds_kept * len(view.weights) < _MAX_WEIGHTS_KEPT
        room = known.affordable(_PEOPLE) * has_room - len(self._people)
        self._rounds_since_full += room <= 0
        if self._rounds_since_full >= _MAX_SIGHTINGS or (columns := values.columns(view)) is None:
            return
        layers, blurs = values.layer(view)
        weights, before = view.weights.clone(), len(self._people)
        inputs = values.reference @ layers[0, :, :-1].T + layers[0, :, -1]
        counts = (inputs > 0).sum(dim=1) * (1 - values.dropped)
        fewest, most = counts.quantile(counts.new_tensor(_OF_ONE_RECORD)).tolist()
        sizes = range(max(int(0.8 * fewest), _MIN_UNITS), int(most) + 1)
        holders = values.holders(view)
        for row, own in enumerate(columns):
            clients = view.senders(row)
            for value, errors, costs in _sole_holders(own, holders, sizes):
                sighting = _Sighting(errors, costs, layers[row], blurs[row])
                if person := self._seen_before(value, errors, clients):
                    person.sightings += [sighting][: _MAX_SIGHTINGS - len(person.sightings)]
                elif len(self._people) - before < room:
                    self._people.append(_Person(Origin(view.number, clients), weights, [sighting]))
                    self._by_value.setdefault(value, []).append(self._people[-1])
        self._rounds_kept += len(self._people) > before

    def guess(self) -> Guess:
        known, space = self._known, self._known.space
        nobody = Guess(known.sample(0).inputs, origins=[])
        if not self._people:
            return nobody
        sampler = RowSampler(self._values.space, known.sample(space.blind_records).inputs)
        if not sampler.fits:
            return Guess(nobody.values, origins=[], doubt=_TOO_WIDE)
        generator, named, rows = known.generator("rare holders"), [], []
        for people in _alike(self._people):
            evidence = self._evidence(people, sampler)
            samples, costs = sampler.sample(evidence, generator)
            votes = space.centers(samples)
            for person, vote, own, cost in zip(people, votes, samples, costs, strict=True):
                fits = cost.min() <= _WORST_FIT * evidence.caps.shape[1]
                if fits and space.same(vote[None], own).float().mean() >= _SURE_ENOUGH:
                    named.append(person)
                    rows.append(vote)
        if not named:
            return nobody
        labels = [self._label(*pair) for pair in zip(named, rows, strict=True)]
        return Guess(torch.stack(rows), origins=[x.origin for x in named], labels=np.array(labels))

    def _seen_before(self, value: int, errors: Tensor, clients: Sequence[int]) -> _Person | None:
        for person in self._by_value.get(value, ()):
            # Where a message is about all of a client's records, its only holder stays the same.
            if self._known.sends_all and person.origin.clients == clients:
                return person
            if not {*person.origin.clients}.isdisjoint(clients):
                earlier, now = person.sightings[-1].errors != 0, errors != 0
                if (earlier != now).sum() <= _SAME_PERSON * (earlier.sum() + now.sum()):
                    return person
        return None

    def _evidence(self, people: Sequence[_Person], sampler: RowSampler) -> Evidence:
        """These people have equally many sightings."""
        errors, costs, layers, blurs = (
            torch.stack([torch.stack(part) for part in parts])
            for parts in zip(*(zip(*x.sightings, strict=True) for x in people), strict=True)
        )
        on = errors != 0
        margins = layers * ((2.0 * on - 1) / blurs)[..., None]
        caps = torch.where(on, -math.log(zeros.SLIP), -math.log(self._values.silent))
        sets = sampler.covers[:, self._values.features]
        has = (self._values.held_by(sampler.values) & sets).to(costs)
        return Evidence(margins.flatten(1, 2), caps.flatten(1), costs.mean(dim=1) @ has.T)

    def _label(self, person: _Person, row: Tensor) -> int:
        """Return the label under which the record's errors are most like those that were seen."""
        known = self._known
        tried = known.own.take(known.one_of_each_label[:_MAX_LABELS], known.device)
        tried.inputs[:] = row
        known.network.load(person.weights)
        errors = zeros.first_errors(known, tried, known.network)
        alike = torch.cosine_similarity(errors, person.sightings[0].errors[None])
        return int(tried.labels[alike.argmax()])


def _sole_holders(
    columns: Tensor, holders: Tensor, sizes: range
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield a value that one record has, its errors, and what each value then costs that record.

    `columns` is [value, unit]. A record that is found is peeled off the columns of its other
    values, which may leave those to one holder too.
    """
    left, looked = columns.clone(), holders > zeros.MAX_HOLDERS
    found = torch.zeros_like(holders)
    while True:
        counts = (left != 0).sum(dim=1)
        single = ~looked & (counts >= sizes.start) & (counts < sizes.stop)
        if not single.any():
            return
        value = int(holders.where(single, math.inf).argmin())
        errors = left[value].clone()
        on = errors != 0
        misses = (columns[:, on] == 0).sum(dim=1)
        # Signs, and Adam's first steps, make all errors alike, so that equal ones mean nothing.
        telling = on & ((errors[:, None].abs() / errors.abs() - 1).abs().lt(_EQUAL).sum(dim=1) == 1)
        equal = on & ((left - errors).abs() <= _EQUAL * errors.abs())
        has = ((equal & telling).sum(dim=1) >= _EQUAL_UNITS) & (misses <= 1)
        has[value] = True
        yield value, errors, (_A_MISS * misses).clamp(max=_RULED_OUT).where(~has, -_RULED_OUT)
        left[has] = (left - errors).where(~equal, 0.0)[has]
        found += has
        # A column that is the same but for its scale is a number of the same record.
        same = ((left != 0) == on).all(dim=1)
        looked = looked.where(~has, holders - found > zeros.MAX_HOLDERS) | same


def _alike(people: Sequence[_Person]) -> Iterator[list[_Person]]:
    """Yield them a few at a time, each few with equally many sightings."""

    def count(person: _Person) -> int:
        return len(person.sightings)

    for sightings, group in groupby(sorted(people, key=count), count):
        every, step = list(group), _AT_ONCE // sightings
        yield from (every[at : at + step] for at in range(0, len(every), step))
