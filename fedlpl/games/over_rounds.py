"""The base of the games about real clients over a whole training, whose attacker follows it."""

from typing import ClassVar

import numpy as np

from fedlpl.attacks.base import RunAttack, Suspects
from fedlpl.common.arrays import Bools, Ints
from fedlpl.core import Challenger, Game, Source
from fedlpl.sharing.view import RoundView, View

FOLDS = 10  # of the people who are asked about; each is a trial


class RunGame(Game):
    """A game on an ordinary training, with nothing staged. `metric` is its headline."""

    follows_training = True
    metric: ClassVar[str]

    def headline(self, data: object) -> str:
        return self.metric


class Following(Challenger):
    """Shows each of its attackers every round, as their observer sees it."""

    def __init__(self, source: Source, attack: RunAttack, *suspects: Suspects | None) -> None:
        self._source, self._knowledge, self._data = source, source.knowledge, source.truth.data
        self._known = source.knowledge.following
        self._followers = [attack.prepare(self._known, each) for each in suspects]
        self._heard: set[int] = set()

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView) and self._followers:
            seen = self._knowledge.observer.see(view, self._knowledge.protocol)
            self._heard.update(seen.clients)
            for follower in self._followers if seen.clients else ():
                follower.observe(seen)


def folds_of(units: Ints) -> list[Bools]:
    """Return the marks of each fold. A person's records, and a record's questions, stay in one."""
    folds = np.unique(units, return_inverse=True)[1] % FOLDS
    return [folds == fold for fold in range(FOLDS)]


def victims(source: Source) -> tuple[Ints, Ints]:
    """Return the rows of all the clients but the attacker's own, and whose each is."""
    partitions = source.truth.data.partitions
    clients = np.repeat(np.arange(len(partitions)), [*map(len, partitions)])
    honest = clients != source.truth.schedule.attacker
    return np.concatenate(partitions)[honest], clients[honest]
