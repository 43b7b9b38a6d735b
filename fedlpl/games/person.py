"""The games about one person's secret, given the rest of their record: an attribute, or the label.

People are chosen so that each value is equally common. The attack is scored beside a model that
imputes the secret, and beside what it adds to that model for people who did not train.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.base import RunAttack, Suspects, Withheld
from fedlpl.attacks.imputation import imputed, restating
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.core import Answer, Challenger, Source, Truth
from fedlpl.data.encoding import Encoding
from fedlpl.data.properties import Property
from fedlpl.defenses.plan import Plan
from fedlpl.games.over_rounds import FOLDS, Following, RunGame, victims
from fedlpl.games.people import owners_of, with_people
from fedlpl.metrics.counts import Control
from fedlpl.metrics.gain import placements
from fedlpl.metrics.judge import judge
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Tally, Trial, TrialLog
from fedlpl.modalities.spaces import Table
from fedlpl.results.benchmark import Score
from fedlpl.results.finding import Topic
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.training.observers import Observer

METRIC = "balanced_accuracy"

_MEMBERS, _OUTSIDERS = 400, 300
_MAX_VALUES = 10  # of a secret; the commonest are asked about
_MIN_OF_A_VALUE = 3  # people, among members and among outsiders
_IMPUTED, _NOT_TRAINED = "the rest of the record", "people who did not train"


class _Asked(NamedTuple):
    """The people who are asked about one secret: their `codes`, and the fold that each is in."""

    about: str | None
    rows: Ints
    members: Bools
    codes: Ints
    folds: Ints
    suspects: Suspects


_Questions = dict[str | None, _Asked | str]  # by secret; a text says why it cannot be asked


class PersonAttribute(RunGame):
    """Given the rest of a person's record and their label, does a secret hold of them?"""

    name, asks = "attribute of a person", "attributes of people"
    risk, metric = "attribute", METRIC

    def problems(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        if not self.secrets:
            yield "it needs a secret; name one in --sensitive"

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        asked: _Questions = {
            about.rule: _about_an_attribute(source, about) for about in self.secrets
        }
        return _PersonChallenger(source, attack, self.risk, asked)


class PersonLabel(RunGame):
    """Given a person's inputs, what is their label?"""

    name, asks = "label of a person", "labels of people"
    risk, metric = "labels", METRIC

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        asked = _people(source, None, source.truth.data.labels.codes, None)
        return _PersonChallenger(source, attack, self.risk, {None: asked})


def _about_an_attribute(source: Source, about: Property) -> _Asked | str:
    known, data = source.knowledge.following, source.truth.data
    own = about.codes[data.split.attacker][source.knowledge.order]
    if len(np.unique(own)) < 2:
        return "it never varies among the attacker's records; choose a commoner property"
    if not len(features := _features(known, data.encoding, about, own)):
        return (
            f"{about.attribute} is no input of the model, so the messages tell of it only through "
            "the rest of a record"
        )
    return _people(source, about.rule, about.codes, features)


def _features(known: MessageKnowledge, encoding: object, about: Property, own: Ints) -> Tensor:
    """Return the inputs that state a secret. An app's have no names, or other names."""
    assert isinstance(known.space, Table)
    assert isinstance(encoding, Encoding)
    columns = [at for at, column in enumerate(encoding.columns) if column.name in about.columns]
    if known.protocol.surrogate and not columns:
        columns = restating(known, own)
    column_of = known.space.column_of
    return torch.isin(column_of, column_of.new_tensor(columns)).nonzero()[:, 0]


def _people(source: Source, about: str | None, codes: Ints, hidden: Tensor | None) -> _Asked | str:
    """Draw members and outsiders at even odds, and take the secret out of their records."""
    data, known = source.truth.data, source.knowledge.following
    rng = numpy_rng(known.seed, f"people asked about {about or 'the label'}")
    (held, holders), unseen = victims(source), data.split.held_out
    pools = [_one_row_each(data.units, rows, rng) for rows in (held, unseen)]
    counts = np.array([np.bincount(codes[x], minlength=codes.max() + 1) for x in pools])
    values = np.argsort(-counts[0], kind="stable")[:_MAX_VALUES]
    if len(values := values[counts[:, values].min(axis=0) >= _MIN_OF_A_VALUE]) < 2:
        return "too few people have each value; choose a commoner secret, or bring more data"
    folds = min(FOLDS, counts[:, values].min())
    drawn = [
        [pool[codes[pool] == value][: most // len(values)] for value in values]
        for pool, most in zip(pools, (_MEMBERS, _OUTSIDERS), strict=True)
    ]
    members, outsiders = (np.concatenate(each) for each in drawn)
    client_of = np.zeros(len(codes), dtype=np.int64)
    client_of[held], client_of[outsiders] = holders, owners_of(data, known, outsiders, rng)
    fold_of = np.concatenate([np.arange(len(x)) % folds for each in drawn for x in each])
    order = rng.permutation(len(fold_of))
    rows = np.concatenate([members, outsiders])[order]
    records = data.records.subset(rows)
    if hidden is None:
        records = replace(known.own.subset(np.zeros_like(rows)), inputs=records.inputs)
    else:
        blanked = records.inputs.index_fill(1, hidden.cpu(), 0.0)
        records = replace(records, inputs=blanked, secrets=None)
    own = codes[data.split.attacker][source.knowledge.order]
    prior = imputed(known, own, records.take(np.arange(len(rows)), known.device), hidden)
    # The attacker is told which values are asked about.
    prior[:, np.setdiff1d(np.arange(prior.shape[1]), values)] = -torch.inf
    suspects = Suspects(records, client_of[rows], Withheld(hidden, own, prior))
    return _Asked(about, rows, order < len(members), codes[rows], fold_of[order], suspects)


def _one_row_each(units: Ints, rows: Ints, rng: np.random.Generator) -> Ints:
    """Return one row of each person, in a random order."""
    rows = rng.permutation(rows)
    return rows[np.sort(np.unique(units[rows], return_index=True)[1])]


class _PersonChallenger(Following):
    """Scores each secret that could be asked about, and says why the others could not."""

    def __init__(self, source: Source, attack: RunAttack, risk: Topic, asked: _Questions) -> None:
        self._risk, self._asked = risk, [x for x in asked.values() if isinstance(x, _Asked)]
        self._unasked = [
            judge(Score(risk=risk, metric=METRIC, about=about), why)
            for about, why in asked.items()
            if isinstance(why, str)
        ]
        super().__init__(source, attack, *(each.suspects for each in self._asked))

    def answer(self, against: References) -> Answer:
        guesses = [follower.guess().values.cpu().numpy() for follower in self._followers]
        scores = [x for pair in zip(self._asked, guesses, strict=True) for x in self._scores(*pair)]
        return Answer(sorted(scores + self._unasked, key=lambda x: x.metric != METRIC))

    def _scores(self, asked: _Asked, guess: Floats) -> Iterator[Score]:
        assert asked.suspects.withheld is not None
        prior, members = asked.suspects.withheld.prior.cpu().numpy(), asked.members
        trials = [_trial(asked, guess, prior, asked.folds == x) for x in np.unique(asked.folds)]
        values = len(np.unique(asked.codes))
        bits = self._source.bounds.of_person(values)
        bounds = {} if bits is None else {METRIC: min(1.0, 2**bits / values)}
        # Those whom the rest of their record does not give away.
        safe, right = prior.argmax(axis=1) != asked.codes, guess.argmax(axis=1) == asked.codes
        others = safe & ~members
        control = Control(int((safe & members).sum()), int(others.sum()), int(right[others].sum()))
        rows, hits = (asked.rows[x & members].tolist() for x in (safe, safe & right))
        for score in TrialLog(risk=self._risk, trials=trials, bounds=bounds).scores():
            tallies = [Tally(rows=rows, hits=hits, control=control)] * (score.metric == METRIC)
            yield with_people(score.model_copy(update={"about": asked.about}), tallies, self._data)


def _trial(asked: _Asked, guess: Floats, prior: Floats, fold: Bools) -> Trial:
    """A client's make-up tells of its outsiders as well, and is no leak about one person."""
    sides = fold & asked.members, fold & ~asked.members
    (ours, of_others), (blind, blind_of_others) = (
        [_measures(chances[side], asked.codes[side]) for side in sides]
        for chances in (guess, prior)
    )
    shifted = {x: min(1.0, blind[x] + of_others[x] - blind_of_others[x]) for x in blind}
    return Trial(scores=ours, blind={_IMPUTED: blind, _NOT_TRAINED: shifted})


def _measures(chances: Floats, codes: Ints) -> dict[str, float]:
    values: Sequence[int] = np.unique(codes).tolist()
    right = chances.argmax(axis=1) == codes
    measures = {METRIC: float(np.mean([right[codes == value].mean() for value in values]))}
    if len(values) == 2:
        holds, odds = codes == values[1], chances[:, values[1]] - chances[:, values[0]]
        measures["auc"] = float(placements(holds, odds)[holds].mean())
    return measures
