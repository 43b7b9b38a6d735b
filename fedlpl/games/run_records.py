"""The game of rebuilding whole records at any time in a training, and their labels with them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Origin, RunAttack
from fedlpl.attacks.imputation import imputed
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.core import Answer, Challenger, Source
from fedlpl.games.over_rounds import Following, RunGame, folds_of, victims
from fedlpl.games.people import with_people
from fedlpl.metrics.counts import Control
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Tally, Trial, TrialLog, means
from fedlpl.modalities.base import Paired
from fedlpl.results.benchmark import Pairs, Score
from fedlpl.results.finding import Topic

_MAX_OUTSIDERS = 20_000
_OUTSIDERS, _OWN_ROWS = "people who did not train", "the attacker's own rows"


class RunReconstruction(RunGame):
    """A trial is one client: the share of its records that the attacker rebuilds whole.

    A guess counts only for a record that was behind the message which it came from.
    """

    name, asks = "reconstruction of the run", "records of the run"
    risk, metric = "reconstruction", "rebuilt_rows"

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _RunReconstructionChallenger(source, attack, None)


class _Checked(NamedTuple):
    """The guesses from one message, held against its records and against outsiders.

    Attributes:
        places: Those of the guesses among all.
        same: [guess, row]: where a guess is that record.
        blind: The rows that as many of the attacker's own records are.
        outsiders: [guess, outsider], likewise.
    """

    places: list[int]
    rows: Ints
    same: Bools
    blind: Ints
    outsiders: Bools

    @property
    def tally(self) -> Tally:
        elsewhere = int(self.outsiders.any(axis=0).sum())
        control = Control(len(self.rows), self.outsiders.shape[1], elsewhere)
        return Tally(rows=[], hits=self.rows[self.same.any(axis=0)].tolist(), control=control)


class _RunReconstructionChallenger(Following):
    """Counts the clients' records among those that an attack names after the whole run."""

    def answer(self, against: References) -> Answer:
        data, guess = self._data, self._followers[0].guess()
        checked, named = list(self._checked(guess)), len(guess.values)
        true, by_chance = np.full(named, -1), np.zeros(named)
        for each in checked:
            found = each.rows[each.same.argmax(axis=1)]
            true[each.places] = np.where(each.same.any(axis=1), found, -1)
            by_chance[each.places] = 1 - (1 - each.outsiders.mean(axis=1)) ** len(each.rows)
        log = TrialLog(
            risk="reconstruction",
            trials=list(self._by_client(checked)),
            doubt=guess.doubt,
            noiseless=not self._known.noised,
        )
        everyone = Tally(rows=victims(self._source)[0].tolist(), hits=[])
        tallies = [everyone, *(each.tally for each in checked)]
        scores = [with_people(score, tallies, data) for score in log.scores()]
        scores += _in_folds("right_guesses", true >= 0, _OUTSIDERS, by_chance, "reconstruction")
        scores += self._labels(guess, true)
        notice = (
            f"over the run under {self._source.defense}, the attacker named {named:,} "
            f"records, and {(true >= 0).sum():,} of them are the clients'"
        )
        return Answer(scores, list(self._example(guess, true)), [notice], log)

    def _checked(self, guess: Guess) -> Iterator[_Checked]:
        data, known, schedule = self._data, self._known, self._source.truth.schedule
        if not len(guess.values):
            return
        outsiders = self._inputs(data.split.held_out[:_MAX_OUTSIDERS])
        elsewhere = torch.cat([known.space.same(x, outsiders) for x in guess.values.split(256)])
        own = known.own.take(np.arange(len(guess.values)) % len(known.own), known.device).inputs
        by_origin = defaultdict[Origin, list[int]](list)
        for place, origin in enumerate(guess.origins):
            by_origin[origin].append(place)
        for (number, clients), places in by_origin.items():
            rows = np.unique(np.concatenate([schedule.draw(x, number).rows for x in clients]))
            if len(rows):
                both = torch.cat([guess.values[places], own[places]])
                ours, blind = known.space.same(both, self._inputs(rows)).cpu().chunk(2)
                hit = rows[blind.any(dim=0).numpy()]
                yield _Checked(places, rows, ours.numpy(), hit, elsewhere[places].cpu().numpy())

    def _by_client(self, checked: Sequence[_Checked]) -> Iterator[Trial]:
        rebuilt, blind, missed = (np.full(len(self._data.units), x) for x in (0.0, 0.0, 1.0))
        for each in checked:
            rebuilt[each.rows[each.same.any(axis=0)]], blind[each.blind] = 1.0, 1.0
            missed[each.rows] *= 1 - each.outsiders.any(axis=0).mean()
        for client, rows in enumerate(self._data.partitions):
            if len(rows) and client != self._source.truth.schedule.attacker:
                ours, *theirs = (
                    {RunReconstruction.metric: x[rows].mean()} for x in (rebuilt, blind, 1 - missed)
                )
                yield Trial(scores=ours, blind={_OWN_ROWS: theirs[0], _OUTSIDERS: theirs[1]})

    def _labels(self, guess: Guess, true: Ints) -> list[Score]:
        """Score the labels of the rebuilt records, beside what those records alone give away."""
        if guess.labels is None or not (right := true >= 0).any():
            return []
        known, records = self._known, self._data.records.subset(true[right])
        own, labels = known.own.labels.numpy(), records.labels.numpy()
        usual = np.log(np.bincount(own, minlength=known.classes) + 0.5)
        blind = (imputed(known, own, records, None).cpu().numpy() + usual).argmax(axis=1)
        hits = guess.labels[right] == labels
        return _in_folds("rebuilt_labels", hits, "the record alone", blind == labels, "labels")

    def _example(self, guess: Guess, true: Ints) -> Iterator[Pairs]:
        data = self._data
        if data.shows_records and len(right := np.flatnonzero(true >= 0)):
            pairs = Paired(self._inputs(true[right]), guess.values[right], None)
            yield data.modality.example(self._known.space, data.encoding, pairs)

    def _inputs(self, rows: Ints) -> Tensor:
        return self._data.records.take(rows, self._known.device).inputs


def _in_folds(
    metric: str, hits: Bools, name: str, blind: Floats | Bools, risk: Topic
) -> list[Score]:
    trials = [
        Trial(scores={metric: hits[fold].mean()}, blind={name: {metric: blind[fold].mean()}})
        for fold in folds_of(np.arange(len(hits)))
        if fold.any()
    ]
    return means(trials, risk)
