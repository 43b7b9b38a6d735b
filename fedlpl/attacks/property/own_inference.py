"""Plays a user's own attacker on our shadows, so that it has our baseline and calibration."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedlpl.attacks.property.client_ensemble import fit_clients
from fedlpl.attacks.property.client_inference import (
    Estimates,
    Family,
    Shadows,
    Stretch,
    in_the_real_sum,
)
from fedlpl.attacks.property.ensemble import fit_ensemble
from fedlpl.attacks.property.features import FOLDS, FeatureExtractors, Features
from fedlpl.attacks.property.inference import Guesses, PropertyInference
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.own_reader import OwnReader
from fedlpl.attacks.property.shadows import Sample
from fedlpl.attacks.property.sums import Sums
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import Question, RoundView
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers

_SHADOWS = 64  # at least; a learner has nothing else to go on


class _Extractors(FeatureExtractors):
    STATE = ("_reader",)  # type: ignore[assignment]

    def __init__(self, reader: OwnReader, properties: range) -> None:
        self._reader, self._properties, self.number = reader, properties, 0

    def learn(self, samples: Sequence[Sample]) -> None:
        self._reader.turn_to(self.number, samples[0].weights)

    def read(self, messages: Tensor, label_counts: Ints | Floats, other_clients: int) -> Features:
        found = [self._reader.features(x, messages, label_counts) for x in self._properties]
        return Features(np.zeros((len(messages), 0)), np.stack(found).transpose(2, 0, 1, 3))


class OwnInference(PropertyInference):
    """For secrets of one message."""

    def __init__(self, knowledge: PropertyKnowledge, reader: OwnReader) -> None:
        super().__init__(replace(knowledge, rebuilding=None))
        self._reader = reader
        self._extractors = self._own = _Extractors(reader, self._properties)

    def observe(self, view: RoundView, questions: Sequence[Question]) -> None:
        self._own.number = view.number
        super().observe(view, questions)

    def guess(self, index: int) -> Guesses:
        shadows, victims = self._shadows[index], self._victims[index]
        known, asked = self._reader.scores(
            np.vstack([np.stack(own.scores)[:, 1 - fold] for fold, own in enumerate(shadows)]),
            np.concatenate([own.shares for own in shadows]),
            np.repeat(range(FOLDS), [len(own.shares) for own in shadows]),
            np.stack(victims.scores).mean(axis=1),
        )
        odds, secrets = (
            np.concatenate([getattr(own, name) for own in shadows])
            for name in ("label_odds", "secrets")
        )
        ensemble = fit_ensemble(odds, known[:, None].astype(float), secrets, self._worth(index))
        label_odds = np.array(victims.label_odds)
        return Guesses(
            log_odds=ensemble.log_odds(label_odds, asked[:, None]),
            label_only_log_odds=label_odds,
            learners=[self._reader.name] * len(ensemble.chosen),
            negatives=ensemble.log_odds(odds, known[:, None])[~secrets],
            label_only_negatives=odds[~secrets],
        )


class OwnClientInference(Stateful):
    """For secrets that last, as `ClientInference`. A client's features are its messages' mean."""

    STATE = ("_reader", "_shadows", "_known", "_asked", "_centers")

    def __init__(
        self, knowledge: PropertyKnowledge, families: Sequence[Family], reader: OwnReader
    ) -> None:
        self._knowledge, self._reader = knowledge, reader
        trainer = Trainer(knowledge.protocol, knowledge.device)
        self._shadows = [
            Shadows(knowledge, trainer, replace(x, shadows=max(x.shadows, _SHADOWS)), place)
            for place, x in enumerate(families)
        ]
        self._known, self._asked = [Sums() for _ in families], [Sums() for _ in families]
        self._centers = [np.zeros(0, np.float32) for _ in families]
        self._usual, self._rates = knowledge.population.pooled()
        self._properties = [list(x.prior.properties or range(len(self._rates))) for x in families]

    def begin(
        self,
        view: RoundView,
        period: int,
        detailed: bool,
        attend: Callable[[int], Bools],
        resting: Container[int] = (),
    ) -> None:
        self._period, rng = period, numpy_rng(self._knowledge.seed, "own shadows", view.number)
        self._reader.turn_to(view.number, view.weights)
        for family, shadows in enumerate(self._shadows):
            present = attend(len(shadows.folds))
            if family in resting or (len(self._centers[family]) and not present.any()):
                continue
            some = shadows.for_a_mean()
            who = np.flatnonzero(present | some)
            seen = (
                in_the_real_sum(self._knowledge, view, answers, rng)
                for answers in shadows.clients.answers(view, who, rng)
            )
            rows = np.vstack([self._rows(family, x, shadows.folds[x.who]) for x in seen])
            self._centers[family] = center = rows[some[who]].mean(axis=0)
            center[: 1 + len(self._usual)] = 0
            self._known[family].add(who[present[who]], period, (rows - center)[present[who]])

    def lens(self, family: int) -> None:
        """The user's code may read anything, so it needs whole messages."""

    def observe(self, family: int, answers: Answers, together: bool = False) -> None:
        rows = self._rows(family, answers, None) - self._centers[family]
        self._asked[family].add(answers.who, self._period, rows)

    def estimate(
        self,
        family: int,
        index: int,
        episodes: Sequence[Stretch],
        lasting: Sequence[Sequence[int]],
        relative: bool = False,
    ) -> Estimates:
        shadows = self._shadows[family]
        made, owners = shadows.episodes(lasting)
        shares = shadows.shares[owners, index]
        labels, known = self._means(self._known[family], family, made, index)
        label_only, asked = self._means(self._asked[family], family, episodes, index)
        known, asked = self._reader.scores(known, shares, shadows.folds[owners], asked)
        fitted = fit_clients(
            np.column_stack([labels * shadows.labels_differ, known]),
            shares,
            np.column_stack([label_only, asked]),
            relative,
        )
        return Estimates(fitted.victims, label_only, fitted.shadows, shares, [self._reader.name])

    def _rows(self, family: int, answers: Answers, folds: Ints | None) -> Floats:
        """Return [message, value]: one, the label counts, and each property's features."""
        counts = answers.label_counts
        if not self._knowledge.told_labels:
            counts = np.outer(counts.sum(axis=1), self._usual)
        read = np.concatenate(
            [self._reader.features(x, answers.messages, counts) for x in self._properties[family]],
            axis=2,
        )
        own = read.mean(axis=0) if folds is None else read[1 - folds, np.arange(len(folds))]
        return np.column_stack([np.ones(len(own)), counts, own])

    def _means(
        self, sums: Sums, family: int, episodes: Sequence[Stretch], index: int
    ) -> tuple[Floats, Floats]:
        """Return each episode's share by its labels alone, and its mean features."""
        totals = sums.totals(episodes)
        if not totals.shape[1]:  # no one was heard
            totals = np.zeros((len(episodes), max(len(self._centers[family]), 1)))
        end, properties = 1 + len(self._usual), self._properties[family]
        counts = totals[:, 1:end] + self._usual
        features = totals[:, end:].reshape(len(totals), len(properties), -1)
        means = features[:, properties.index(index)] / totals[:, :1].clip(min=1)
        return counts @ self._rates[index] / counts.sum(axis=1), means
