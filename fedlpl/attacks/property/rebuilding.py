"""Counts a property in records that were rebuilt exactly. That is slow, so it takes a sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from fedlpl.attacks.base import Intercept
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.common.state import Stateful
from fedlpl.models.network import with_weights
from fedlpl.sharing.view import Question, RoundView

NAME = "count in rebuilt records"

_MESSAGES = 64
_STOPS = 16  # rounds, spread over the run
_OWN_RECORDS = 4000
_READABLE = 0.99  # how often the inputs must tell a record's property
_ENOUGH_EXACT = 0.9


class RebuiltCounts(Stateful):
    """`margins` has, for each property and sampled question, the count less the population's."""

    STATE = ("margins", "_works", "_taken")

    def __init__(self, knowledge: PropertyKnowledge, known: MessageKnowledge) -> None:
        self._known, self._prevalence = known, knowledge.population.prevalence
        self._stride, own = knowledge.rounds / _STOPS, knowledge.auxiliary
        self._trees = {}
        for index, holds in enumerate(own.holds):
            fitting, checking = (fold[:_OWN_RECORDS] for fold in own.folds)
            tree = DecisionTreeClassifier(max_depth=8, random_state=0)
            tree.fit(own.records.inputs[fitting], holds[fitting])
            if tree.score(own.records.inputs[checking], holds[checking]) >= _READABLE:
                self._trees[index] = tree
        self.margins: list[dict[str, float]] = [{} for _ in own.holds]
        self._works, self._taken = bool(self._trees), 0

    def observe(
        self, view: RoundView, questions: Sequence[Question], places: Sequence[int]
    ) -> None:
        """`places` are those of the questions among all about their property."""
        due = math.ceil(view.number / self._stride) * _MESSAGES // _STOPS - self._taken
        if not self._works or due <= 0:
            return
        model = with_weights(self._known.protocol.model, view.weights, view.statistics)
        known = replace(self._known, protocol=replace(self._known.protocol, model=model))
        generator = known.generator(f"rebuilding in round {view.number}")
        if not self._taken:  # it tries the method on a message of its own first
            message, records = known.shadow(0)
            rebuilt = TabLeakPlus().guess(Intercept(message, generator), known).values
            exact = known.space.costs(records.inputs, rebuilt).amin(dim=1) == 0
            self._works = bool(exact.float().mean() >= _ENOUGH_EXACT)
        asked = list(dict.fromkeys(question.client for question in questions))
        for client in np.roll(asked, -self._taken)[: due * self._works]:
            seen = Intercept(view.messages[view.clients.index(client)], generator)
            rows = TabLeakPlus().guess(seen, known).values.cpu()
            for question, place in zip(questions, places, strict=True):
                if question.client == client and (index := question.property) in self._trees:
                    count = self._trees[index].predict(rows).sum()
                    usual = math.floor(self._prevalence[index] * len(rows)) + 0.5
                    self.margins[index][str(place)] = float(count - usual)
            self._taken += 1
