"""Property inference after Melis et al., by an attacker that knows the defense."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property import rebuilding
from fedlpl.attacks.property.client_inference import ClientInference, Family
from fedlpl.attacks.property.ensemble import fit_ensemble
from fedlpl.attacks.property.features import FOLDS, FeatureExtractors, Features
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.label_only import LabelOnly
from fedlpl.attacks.property.learners import Predictor, learners_for
from fedlpl.attacks.property.pool import Pool, ShadowBatch
from fedlpl.attacks.property.rebuilding import RebuiltCounts
from fedlpl.attacks.property.shadows import Sample, ShadowClient
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng
from fedlpl.sharing.view import Question, RoundView

_PREDICTED_AT_ONCE = 1024


@dataclass(frozen=True)
class Guesses:
    """Log odds that each trial's secret is yes, in the order that the questions were put.

    The negatives are the log odds of validation shadows whose secret was no, in order of time.
    """

    log_odds: Floats
    label_only_log_odds: Floats
    learners: list[str]
    negatives: Floats
    label_only_negatives: Floats
    rebuilt: dict[int, float] = field(default_factory=dict)  # surer scores for a few questions

    def by_rebuilding(self) -> "Guesses":
        odds = np.zeros(len(self.log_odds))
        odds[list(self.rebuilt)] = list(self.rebuilt.values())
        return replace(self, log_odds=odds, learners=[rebuilding.NAME])


@dataclass
class _Trials(Stateful):
    """What is kept of the messages about one property."""

    STATE = ("label_odds", "magnitudes", "scores", "secrets", "shares")

    label_odds: list[float] = field(default_factory=list)
    magnitudes: list[Floats] = field(default_factory=list)
    scores: list[Floats] = field(default_factory=list)
    secrets: list[bool] = field(default_factory=list)  # of shadows only
    shares: list[float] = field(default_factory=list)

    def add(self, label_odds: float, readings: Features, message: int, index: int) -> None:
        self.label_odds.append(label_odds)
        self.magnitudes.append(readings.magnitudes[message])
        self.scores.append(readings.scores[message, index])

    def candidates(self, fold: int, predictors: Sequence[Predictor]) -> Floats:
        """[trial, learner]: the scores of all that learned from this fold."""
        predictions = [
            np.column_stack([predict(np.stack(chunk)) for predict in predictors])
            for start in range(0, len(self.magnitudes), _PREDICTED_AT_ONCE)
            for chunk in [self.magnitudes[start : start + _PREDICTED_AT_ONCE]]
        ]
        return np.hstack([np.stack(self.scores)[:, fold], np.vstack(predictions)]).astype(float)


class PropertyInference(Stateful):
    """Call `observe` for every round, then `guess` for each property."""

    STATE = ("_client", "_extractors", "_victims", "_shadows", "_rebuilt", "_last_shadow_round")

    def __init__(self, knowledge: PropertyKnowledge) -> None:
        self._knowledge = knowledge
        self._label_only = LabelOnly(knowledge.prior, knowledge.batching, knowledge.population)
        self._client = ShadowClient(knowledge)
        self._extractors = FeatureExtractors(knowledge, self._client.network)
        self._properties = range(len(knowledge.auxiliary.holds))
        self._victims = [_Trials() for _ in self._properties]
        self._shadows = [[_Trials() for _ in range(FOLDS)] for _ in self._properties]
        self._effort = knowledge.effort
        known = knowledge.rebuilding
        self._rebuilt = RebuiltCounts(knowledge, known) if known else None
        self._last_shadow_round = 0

    def observe(self, view: RoundView, questions: Sequence[Question]) -> None:
        if (
            not self._last_shadow_round
            or view.number - self._last_shadow_round >= self._effort.stride
        ):
            self._shadow_round(view)
            self._last_shadow_round = view.number
        if self._rebuilt:
            counts = Counter(
                {index: len(own.label_odds) for index, own in enumerate(self._victims)}
            )
            places = []
            for question in questions:
                places.append(counts[question.property])
                counts[question.property] += 1
            self._rebuilt.observe(view, questions, places)
        self._read_victims(view, questions)
        if self._knowledge.protocol.state_shapes_messages:
            self._train_heads(view)

    def guess(self, index: int) -> Guesses:
        """Learners fitted on one fold are judged on the other, and both folds vote."""
        shadows, victims = self._shadows[index], self._victims[index]
        seed = integer_seed(self._knowledge.seed, "learners", index)
        learners = learners_for(self._extractors.noise_share)
        predictors = [
            [fit(np.stack(own.magnitudes), np.array(own.shares), seed) for fit in learners.values()]
            for own in shadows
        ]
        shadow_odds = np.concatenate([own.label_odds for own in shadows])
        scores = np.vstack(
            [own.candidates(1 - fold, predictors[1 - fold]) for fold, own in enumerate(shadows)]
        )
        secrets = np.concatenate([own.secrets for own in shadows])
        ensemble = fit_ensemble(shadow_odds, scores, secrets, self._worth(index))
        label_odds = np.array(victims.label_odds)
        votes = [
            ensemble.log_odds(label_odds, victims.candidates(fold, predictors[fold]))
            for fold in range(FOLDS)
        ]
        margins = self._rebuilt.margins[index] if self._rebuilt else {}
        names = [*self._extractors.names, *learners]
        return Guesses(
            log_odds=np.mean(votes, axis=0),
            label_only_log_odds=label_odds,
            learners=[names[position] for position in ensemble.chosen],
            negatives=ensemble.log_odds(shadow_odds, scores)[~secrets],
            label_only_negatives=shadow_odds[~secrets],
            rebuilt={int(place): margin for place, margin in margins.items()},
        )

    def _train_heads(self, view: RoundView) -> None:
        """On a batch like the clients', which the game stages unless they take turns in a sum."""
        knowledge = self._knowledge
        rng = numpy_rng(knowledge.seed, "shadow heads", view.number)
        pool = Pool(
            knowledge, np.concatenate(knowledge.auxiliary.folds), self._effort.pool_size, rng
        )
        index = int(rng.integers(len(self._properties)))
        if rng.integers(knowledge.other_clients + 1):
            batch = pool.ordinary()
        else:
            batch = pool.draw(
                index, rng.choice(knowledge.population.players[index]), knowledge.prior
            )
        generator = torch_rng(knowledge.seed, "shadow heads", view.number, device=knowledge.device)
        self._client.train_heads(view.weights, pool, batch, generator)

    def _shadow_round(self, view: RoundView) -> None:
        knowledge = self._knowledge
        rng = numpy_rng(knowledge.seed, "shadow batches", view.number)
        samples = [
            self._client.sample(view.weights, Pool(knowledge, rows, self._effort.pool_size, rng))
            for rows in knowledge.auxiliary.folds
        ]
        # Where victims meet extractors of some rounds ago, shadows must not meet fresher ones.
        fresh = self._effort.stride == 1 or not self._last_shadow_round
        if fresh:
            self._extractors.learn(samples)
        for fold, sample in enumerate(samples):
            self._read_shadows(view, fold, sample, rng)
        if not fresh:
            self._extractors.learn(samples)

    def _read_victims(self, view: RoundView, questions: Sequence[Question]) -> None:
        if not questions:
            return
        counts = {question.client: question.label_counts for question in questions}
        position = {client: row for row, client in enumerate(counts)}
        sent_by = {client: row for row, client in enumerate(view.clients)}
        messages = view.messages
        if len(counts) < len(messages):
            messages = messages[[sent_by[client] for client in counts]]
        readings = self._extractors.read(
            messages, self._told(list(counts.values())), self._other_clients(view)
        )
        for question in questions:
            stratum = self._knowledge.population.stratum_of_client[question.client]
            index = question.property
            odds = self._label_odds(stratum, index, question.label_counts)
            self._victims[index].add(odds, readings, position[question.client], index)

    def _read_shadows(
        self, view: RoundView, fold: int, sample: Sample, rng: np.random.Generator
    ) -> None:
        knowledge, number, other_clients = self._knowledge, view.number, self._other_clients(view)
        batches: list[ShadowBatch] = [
            sample.pool.draw(index, stratum, knowledge.prior)
            for index in self._properties
            for stratum in rng.choice(knowledge.population.players[index], self._effort.shadows)
        ]
        generator = torch_rng(knowledge.seed, "shadow noise", number, fold, device=knowledge.device)
        at_once, others = (
            self._client.at_once,
            self._client.other_clients(sample, other_clients, generator),
        )
        for start in range(0, len(batches), at_once):
            chunk = batches[start : start + at_once]
            sent = self._client.messages(sample, chunk, generator)
            messages = self._client.as_seen(sent, others, generator)
            readings = self._extractors.read(
                messages, self._told([b.label_counts for b in chunk]), other_clients
            )
            for row, batch in enumerate(chunk):
                trials = self._shadows[batch.index][fold]
                odds = self._label_odds(batch.stratum, batch.index, batch.label_counts)
                trials.add(odds, readings, row, batch.index)
                trials.secrets.append(batch.secret)
                trials.shares.append(batch.share)

    def _other_clients(self, view: RoundView) -> int:
        """How many messages are summed with a victim's, which drop-outs change every round."""
        return max(len(view.clients) - 1, 0) if self._knowledge.observer.sees_sums else 0

    def _told(self, label_counts: list[Ints]) -> Ints | Floats:
        """[message, label]: the counts, or what is to be expected of so many records."""
        counts = np.stack(label_counts)
        if self._knowledge.told_labels:
            return counts
        usual = self._knowledge.population.frequencies[:, 0].sum(axis=1).mean(axis=0)
        return np.outer(counts.sum(axis=1), usual)

    def _label_odds(self, stratum: int, index: int, label_counts: Ints) -> float:
        told = self._knowledge.told_labels and not self._knowledge.labels_matched
        return self._label_only.log_odds(stratum, index, label_counts) if told else 0.0

    def _worth(self, index: int) -> float:
        """Shadows reuse the attacker's records, so they are worth fewer independent trials."""
        auxiliary, batching = self._knowledge.auxiliary, self._knowledge.batching
        holds = auxiliary.holds[index]
        holders, others = (len(np.unique(auxiliary.units[side])) for side in (holds, ~holds))
        by_records = self._knowledge.prior.worth(holders, others, batching.size * batching.steps)
        shadows = sum(len(own.secrets) for own in self._shadows[index])
        return 1 / (1 / shadows + 1 / by_records)


class PropertyAttack(Attack):
    """The attacker of `fedlpl simulate`, which follows the rounds."""

    finds = "property"

    def prepare(self, knowledge: PropertyKnowledge) -> PropertyInference:
        return PropertyInference(knowledge)

    def prepare_for_clients(
        self, knowledge: PropertyKnowledge, families: Sequence[Family]
    ) -> ClientInference:
        """Return the attacker for games in which many messages share one secret."""
        return ClientInference(knowledge, families)
