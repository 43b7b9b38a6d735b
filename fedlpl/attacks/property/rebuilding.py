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
from fedlpl.sharing.view import RoundView

NAME = "count in rebuilt records"

_MESSAGES = 64
_STOPS = 16  # rounds, spread over the run
_OWN_RECORDS = 4000
_READABLE = 0.99  # how often the inputs must tell a record's property
_ENOUGH_EXACT = 0.9


class RebuiltCounts(Stateful):
    """The count of each property in sampled messages, less what the population would have."""

    STATE = ("_margins", "_works", "_taken")

    def __init__(self, knowledge: PropertyKnowledge, known: MessageKnowledge) -> None:
        self._known, self._prevalence = known, knowledge.population.prevalence
        self._stride, auxiliary = knowledge.rounds / _STOPS, knowledge.auxiliary
        self._trees = {}
        for index, holds in enumerate(auxiliary.holds):
            fitting, checking = (fold[:_OWN_RECORDS] for fold in auxiliary.folds)
            tree = DecisionTreeClassifier(max_depth=8, random_state=0)
            tree.fit(auxiliary.records.inputs[fitting], holds[fitting])
            if tree.score(auxiliary.records.inputs[checking], holds[checking]) >= _READABLE:
                self._trees[index] = tree
        self._margins: list[dict[str, float]] = [{} for _ in auxiliary.holds]
        self._works, self._taken = bool(self._trees), 0

    def margin(self, index: int, client: int, number: int) -> float | None:
        """Return the count of a client's message in a round, if it was sampled."""
        return self._margins[index].get(f"{client} {number}")

    def observe(self, view: RoundView, asked: Sequence[int]) -> None:
        """Rebuild the messages of as many of the `asked` clients as are due."""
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
        if not self._works:
            return
        for client in np.roll(asked, -self._taken)[:due]:
            seen = Intercept(view.messages[view.clients.index(client)], generator)
            rows = TabLeakPlus().guess(seen, known).values.cpu()
            for index, tree in self._trees.items():
                usual = math.floor(self._prevalence[index] * len(rows)) + 0.5
                margin = float(tree.predict(rows).sum() - usual)
                self._margins[index][f"{client} {view.number}"] = margin
            self._taken += 1
