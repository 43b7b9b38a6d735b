"""Features of messages: the contract of what extracts them, and their sums over a trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.knowledge import AttackRound
from fedlpl.attacks.property.shares import Measured, Reading
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection
from fedlpl.training.virtual import Answers

_MAX_UNPOOLED = 5000

# An owner of messages, and the periods whose messages count.
Trial = tuple[int, Sequence[int]]


class ShadowTrials(NamedTuple):
    """The trials that a learner is fitted on, each with its fold and its true share.

    They reuse the attacker's records, so they may be `worth` fewer independent ones.
    """

    trials: list[Trial]
    folds: Ints
    shares: Floats
    worth: float


class Learner(NamedTuple):
    """One score for each shadow trial and each victim's. If `trusted`, it needs no shadows."""

    name: str
    shadows: Floats
    victims: Floats
    trusted: bool = False
    is_variant: bool = False  # of the first learner, so that it reads much the same


class Unmixed(NamedTuple):
    """Real clients' shares less what their labels suggest: the best guess, and before shrinking."""

    name: str
    victims: Floats
    measured: Measured


@dataclass(frozen=True)
class TrialFeatures:
    """The features of some trials, each as [trial, value].

    `first` gives the `means` of a trial's first period alone. A trial's `means` are over so many
    `messages`.
    """

    label_counts: Floats
    sums: Floats
    means: Floats
    first: Callable[[], Floats]
    messages: Floats


class Extractor(Stateful, ABC):
    """An extractor of features from messages, and of learners' scores from trials' features.

    It learns on each fold of the attacker's records apart. Where a method takes a `teacher`, that
    is the fold by which each shadow is to be read; a victim has none, and is read by both.

    Attributes:
        detailed: Whether it has `averaged` features for the round that was begun.
        min_shadow_clients: The fewest shadow clients that it can learn from.
    """

    detailed = True
    min_shadow_clients = 0

    def begin(self, round: AttackRound) -> None:
        """Turn to a round, whether or not it learns in it."""

    @abstractmethod
    def learn(self, round: AttackRound) -> None:
        """Learn at this round's weights."""

    def projection(self, family: int) -> Projection | None:
        """Return the projection that keeps all it reads of this round's messages, if any does."""
        return None

    def summed(
        self, family: int, answers: Answers, teacher: Ints | None, together: bool = False
    ) -> Floats:
        """Return [message, feature]: those that are added up over all of a trial's messages."""
        return np.zeros((len(answers.who), 0))

    @abstractmethod
    def averaged(self, family: int, answers: Answers, teacher: Ints | None) -> Floats:
        """Return [message, feature]: those that are averaged over a trial's detailed rounds."""

    def of_residuals(self, family: int, residuals: Floats) -> Floats:
        """Return the `averaged` features less the shadows' center, and any made of those."""
        return residuals

    @abstractmethod
    def learners(
        self,
        family: int,
        index: int,
        shadows: ShadowTrials,
        known: TrialFeatures,
        asked: TrialFeatures,
    ) -> list[Learner]:
        """Score the shadows' `known` features and the victims' `asked`, for one property.

        The first learner is believed unless another is `trusted`.
        """

    def counted(self, family: int, answers: Answers, teacher: Ints | None) -> Floats | None:
        """Return [message, feature]: those that tell real clients' shares finely, if it has any."""
        return None

    def reading(self, index: int, known: Floats, asked: Floats) -> Reading | None:
        """Return one property's shares, from the shadows' and the victims' summed `counted`."""
        return None

    def unmixed(self, family: int, index: int, trials: Sequence[Trial]) -> Unmixed | None:
        """Return what it makes of real clients, if sums can be undone."""
        return None


def pooled_magnitudes(tensors: Sequence[Tensor]) -> Tensor:
    """Return the features of Melis et al. (2019): pooled magnitudes of messages' weights.

    They are [message, feature], of unit length. Each tensor is [message, *a parameter's shape].
    """
    features = []
    for tensor in tensors:
        if tensor.dim() < 3:  # a bias
            continue
        large = tensor.shape[1] * tensor.shape[2] > _MAX_UNPOOLED
        if tensor.dim() == 3:
            features.append(tensor.abs().amax(dim=1) if large else tensor.abs().flatten(1))
        elif not large:
            features.append(tensor.abs().flatten(3).amax(dim=3).flatten(1))
    if not features:  # a model that trains only its biases, say
        features = [tensor.abs().flatten(1)[:, :_MAX_UNPOOLED] for tensor in tensors]
    return torch.nn.functional.normalize(torch.cat(features, dim=1), dim=1)


def as_taught(by_fold: Floats, teacher: Ints | None) -> Floats:
    """Flatten [fold, message, ...]. A shadow is read by its teacher, and a victim by both folds."""
    values = by_fold.reshape(*by_fold.shape[:2], -1)
    chosen: Floats = (
        values.mean(axis=0) if teacher is None else values[teacher, np.arange(len(teacher))]
    )
    return chosen


class FeatureSums(Stateful):
    """Each owner's features, added up period by period, so that no message has to be kept."""

    STATE = ("_summed", "_averaged")

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._summed = _Sums()  # a row starts with the label counts
        self._averaged = _Sums()  # a row starts with the number of messages

    def add(self, owners: Ints, period: int, label_counts: Floats | Ints, rows: Floats) -> None:
        """Add messages' label counts and summed features to their owners'."""
        self._summed.add(owners, period, np.hstack([label_counts, rows], dtype=float))

    def add_averaged(self, owners: Ints, period: int, rows: Floats) -> None:
        """Add messages' averaged features to their owners'."""
        self._averaged.add(owners, period, np.hstack([np.ones((len(rows), 1), np.float32), rows]))

    def label_counts(self, trials: Sequence[Trial]) -> Floats:
        """Return [trial, label]: how many records each trial's messages were about."""
        return self._summed.totals(trials, self._classes)[:, : self._classes]

    def totals(self, trials: Sequence[Trial], like: "FeatureSums") -> TrialFeatures:
        """Return these trials' features. If none was heard, they are zeros as wide as `like`'s."""

        def means(of: Sequence[Trial]) -> Floats:
            totals = self._averaged.totals(of, max(like._averaged.width, 1))
            averages: Floats = totals[:, 1:] / totals[:, :1].clip(min=1)
            return averages

        def first() -> Floats:
            return means([self._averaged.first_period(trial) for trial in trials])

        summed = self._summed.totals(trials, max(like._summed.width, self._classes))
        counts, sums = np.split(summed, [self._classes], axis=1)
        return TrialFeatures(counts, sums, means(trials), first, self._averaged.counts(trials))


class _Sums(Stateful):
    """One row for each owner and period."""

    STATE = ("_owners", "_periods", "_rows")

    def __init__(self) -> None:
        self._owners: list[int] = []
        self._periods: list[int] = []
        self._rows: list[Floats] = []
        self._places: dict[tuple[int, int], int] = {}

    @property
    def width(self) -> int:
        return len(self._rows[0]) if self._rows else 0

    def add(self, owners: Ints, period: int, rows: Floats) -> None:
        places = self._index()
        for owner, row in zip(map(int, owners), rows, strict=True):
            if (place := places.setdefault((owner, period), len(self._rows))) < len(self._rows):
                self._rows[place] += row
            else:
                self._owners.append(owner)
                self._periods.append(period)
                self._rows.append(row.copy())

    def first_period(self, trial: Trial) -> Trial:
        owner, periods = trial
        return owner, [period for period in periods if (owner, period) in self._index()][:1]

    def counts(self, trials: Sequence[Trial]) -> Floats:
        """Return the totals of the first column alone."""
        places = self._index()
        found = ([places[x, at] for at in periods if (x, at) in places] for x, periods in trials)
        return np.array([sum(self._rows[place][0] for place in own) for own in found], dtype=float)

    def totals(self, trials: Sequence[Trial], width_if_empty: int) -> Floats:
        places = self._index()
        totals = np.zeros((len(trials), self.width or width_if_empty))
        for total, (owner, periods) in zip(totals, trials, strict=True):
            for period in periods:
                if (owner, period) in places:
                    total += self._rows[places[owner, period]]
        return totals

    def _index(self) -> dict[tuple[int, int], int]:
        if len(self._places) < len(self._rows):  # they were restored
            keys = zip(self._owners, self._periods, strict=True)
            self._places = {key: place for place, key in enumerate(keys)}
        return self._places
