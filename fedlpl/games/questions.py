"""Puts each message's question to the attacker, and keeps the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.games.staging import NaturalSchedule
from fedlpl.metrics.dependence import Drawn
from fedlpl.sharing.view import Question


@dataclass
class Episode:
    """Messages of one client that share one secret: their places among the questions, and rows."""

    client: int
    secret: bool
    first: int  # round
    questions: list[int] = field(default_factory=list)
    rows: list[Ints] = field(default_factory=list)


class QuestionLog:
    def __init__(self, schedule: NaturalSchedule, labels: Ints, units: Ints) -> None:
        self._schedule = schedule
        self._labels = labels
        self._classes = int(labels.max()) + 1
        self._units = units
        self._asked = [0 for _ in schedule.holds]
        self._episodes: list[dict[tuple[int, int], Episode]] = [{} for _ in schedule.holds]

    def questions(self, number: int, clients: Sequence[int]) -> list[Question]:
        """Guesses must come back in the order that their questions were put."""
        questions = []
        for client in clients:
            draw = self._schedule.draw(client, number)
            rows, key = draw.rows, (client, self._schedule.episode(number))
            counts = np.bincount(self._labels[rows], minlength=self._classes)
            for index, secret in draw.secrets.items():
                episode = self._episodes[index].setdefault(key, Episode(client, secret, number))
                episode.questions.append(self._asked[index])
                episode.rows.append(rows)
                self._asked[index] += 1
                questions.append(Question(client, index, counts))
        return questions

    def episodes(self, index: int) -> list[Episode]:
        return list(self._episodes[index].values())

    def drawn(self, index: int, episode: Episode) -> Drawn:
        rows = np.concatenate(episode.rows)
        return Drawn(self._units[rows], self._schedule.holds[index, rows])
