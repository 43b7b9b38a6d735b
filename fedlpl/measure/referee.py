"""Puts each trial's question to the attacker, keeps the answers, and scores the guesses."""

import numpy as np

from fedlpl.arrays import Ints
from fedlpl.measure.dependence import BatchTrials, Drawn
from fedlpl.trace.truth import Schedule
from fedlpl.trace.view import Question, RoundView


class Referee:
    def __init__(self, schedule: Schedule, labels: Ints, units: Ints) -> None:
        self._schedule = schedule
        self._labels = labels
        self._classes = int(labels.max()) + 1
        self._units = units
        self._secrets: list[list[bool]] = [[] for _ in schedule.holds]
        self._drawn: list[list[Drawn]] = [[] for _ in schedule.holds]

    def questions(self, view: RoundView) -> list[Question]:
        """Guesses must come back in the order that their questions were put."""
        questions = []
        for client in view.clients:
            draw = self._schedule.draw(client, view.number)
            rows = draw.rows
            units = self._units[rows]
            counts = np.bincount(self._labels[rows], minlength=self._classes)
            for index, secret in draw.secrets.items():
                self._secrets[index].append(secret)
                self._drawn[index].append(Drawn(units, self._schedule.holds[index, rows]))
                questions.append(Question(client, index, counts))
        return questions

    def answers(self, index: int) -> tuple[Ints, BatchTrials]:
        secrets = np.array(self._secrets[index], dtype=np.int64)
        return secrets, BatchTrials(secrets, self._drawn[index])
