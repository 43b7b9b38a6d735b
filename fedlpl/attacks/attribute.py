"""Attribute inference: one record's secret, from its own activation or gradient and its label.

Classifiers are fitted on shadow messages, and weighted on the attacker's own validation rows.
`best_rule` looks among those rows for the readable rule that the messages give away most.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.features import pooled_magnitudes
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.data.split import deal
from fedlpl.defenses.turn import State, Step
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng
from fedlpl.sharing.view import RecordView, RoundView
from fedlpl.training.step import Protocol, Trainer

_MAX_DIRECTIONS = 256
_SHRINKAGE = 0.01  # of the mean variance, so that rounding errors are not blown up
_VALIDATION_SHARE = 0.25
_LEAST_WEIGHT = 0.05
_PRICE_OF_LEARNING = 3.0  # nats of validation likelihood, below which the labels alone are kept

# With fewer rows a direction, the small ones are mostly sampling noise, which whitening blows up.
_ENOUGH_TO_WHITEN = 4
_PASSES, _TREES = 12, 50  # at the usual effort
_MAX_EFFORT = 16.0  # which bounds its memory
_ENOUGH_UNDER_NOISE, _MAX_FOR_FEW = 4000, 4  # shadow messages; and copies of a record to reach them
_MAX_SHADOW_VALUES = 2**27
_UNWHITENED = "logistic regression without whitening"


_MAX_VALUES_AT_ONCE = 2**24
_MAX_LAYERS_DIVIDED_OUT = 3

_MAX_PAIRED = 24
_SCREEN_RIDGE = 30.0
_PRICE_OF_A_SECOND_CONDITION = 0.02  # bits; the shorter rule is easier to read


class Whitening:
    """A projection onto the shadows' main directions, each with about unit variance."""

    def __init__(self, parts: Sequence[Floats], seed: int) -> None:
        rows = np.vstack(parts)
        self._mean = rows.mean(axis=0)
        rows -= self._mean
        spread = np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(rows))
        scale = 1 / (spread + 0.1 * np.median(spread) + 1e-3 * spread.mean() + 1e-20)
        rows *= scale
        count = min(_MAX_DIRECTIONS, *rows.shape)
        _, sizes, directions = randomized_svd(rows, count, n_iter=1, random_state=seed)
        variances = sizes**2 / len(rows)
        floor = _SHRINKAGE * variances.mean() + 1e-20
        self._matrix = scale[:, None] * directions.T / np.sqrt(variances + floor)
        self.spreads: Floats = np.sqrt((variances + floor) / (variances.mean() + floor))

    def __call__(self, parts: Sequence[Floats]) -> Floats:
        return np.vstack([np.clip((part - self._mean) @ self._matrix, -10, 10) for part in parts])


@dataclass(frozen=True)
class Examples:
    """The attacker's features and labels, the victims', and which of its rows it validates on.

    `spreads` are the features' relative sizes before whitening. Each of the attacker's records
    gives so many `copies` in a row, under different noise.
    """

    features: Floats
    labels: Ints
    victim_features: Floats
    victim_labels: Ints
    classes: int
    fitting: Ints
    validating: Ints
    spreads: Floats | None = None
    copies: int = 1

    @classmethod
    def of(
        cls,
        features: Floats,
        labels: Ints,
        units: Ints,
        victim_features: Floats,
        victim_labels: Ints,
        classes: int,
        rng: np.random.Generator,
    ) -> "Examples":
        """Return examples whose validation rows are a random share of whole `units`."""
        held = round(_VALIDATION_SHARE * len(units))
        fitting, validating = deal(units, [len(units) - held, held], rng)
        return cls(features, labels, victim_features, victim_labels, classes, fitting, validating)

    def without_labels(self) -> "Examples":
        """Return a copy in which every record has the same label."""
        labels, victim_labels = np.zeros_like(self.labels), np.zeros_like(self.victim_labels)
        return replace(self, labels=labels, victim_labels=victim_labels, classes=1)

    def design(self, features: Floats, labels: Ints) -> Floats:
        """Return the design matrix: the features, and then the one-hot label."""
        # Scaled up so that the penalty, which is for the message, leaves the label alone.
        return np.hstack([features, 3 * np.eye(self.classes, dtype=np.float32)[labels]])


def log_frequencies(labels: Ints, secrets: Ints, classes: int, values: int) -> Floats:
    """Return [label, value]: log P(secret | label). A hair of the overall rates breaks ties."""
    counts = np.bincount(labels * values + secrets, minlength=classes * values)
    smoothing = 0.5 * (np.bincount(secrets, minlength=values) + 1) / (len(secrets) + values)
    table = counts.reshape(classes, values) + smoothing
    result: Floats = np.log(table / table.sum(axis=1, keepdims=True))
    return result


def probabilities(model: Any, design: Floats, values: int) -> Floats:
    """Return a classifier's predictions, with a column even for values that it never saw."""
    chances = np.zeros((len(design), values))
    chances[:, model.classes_] = model.predict_proba(design)
    return chances


def _learners(seed: int, effort: float) -> dict[str, Any]:
    """Return the classifiers, unfitted, by name."""
    passes, trees = math.ceil(_PASSES * effort), math.ceil(_TREES * effort)
    perceptron = MLPClassifier(
        (128,), alpha=0.05, learning_rate_init=0.005, max_iter=passes, batch_size=128
    )
    return {
        "logistic regression": LogisticRegression(C=1.0, max_iter=100, tol=1e-3),
        "shrunk logistic regression": LogisticRegression(C=0.01, max_iter=50, tol=1e-3),
        "perceptron": perceptron.set_params(random_state=seed),
        "forest": ExtraTreesClassifier(trees, min_samples_leaf=3, random_state=seed),
        _UNWHITENED: LogisticRegression(C=0.3, max_iter=100, tol=1e-3),
    }


def evidence(
    examples: Examples, secrets: Ints, granted: Floats, seed: int, effort: float = 1.0
) -> tuple[Floats, list[str]]:
    """Fit the learners, and return the evidence that they find in the victims' messages.

    [victim, value]: what the message adds to log P(secret | label), and the learners used.

    They must beat the `granted` table. One that only beat the attacker's own, by smoothing its rare
    labels, would add that table's errors to the granted one.
    """
    values, learners = granted.shape[1], _learners(seed, effort)
    design, labels = examples.design(examples.features, examples.labels), examples.labels
    victims = examples.design(examples.victim_features, examples.victim_labels)
    nothing: tuple[Floats, list[str]] = np.zeros((len(victims), values)), []
    fitting, validating = examples.fitting, examples.validating
    if len(np.unique(secrets[fitting])) < 2:
        return nothing

    def added(name: str, rows: Ints, asked: Floats, asked_labels: Ints) -> Floats:
        known = design[rows]
        if name == _UNWHITENED and examples.spreads is not None:
            sizes = np.append(examples.spreads, np.ones(examples.classes))
            known, asked = known * sizes, asked * sizes
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # stopping early is meant
            model = clone(learners[name]).fit(known, secrets[rows])
        prior = log_frequencies(labels[rows], secrets[rows], examples.classes, values)[asked_labels]
        # A little of the prior is mixed in, so that one confident mistake cannot cost everything.
        log_ratios: Floats = np.log(
            0.995 * probabilities(model, asked, values) / np.exp(prior) + 0.005
        )
        return log_ratios

    few_rows = len(secrets) < _ENOUGH_TO_WHITEN * examples.features.shape[1]
    names = [name for name in learners if few_rows or name != _UNWHITENED]
    held_out = design[validating], labels[validating]
    tried = np.stack([added(name, fitting, *held_out) for name in names])
    weights = _weights(granted[labels[validating]], tried, secrets[validating])
    chosen = np.flatnonzero(weights >= _LEAST_WEIGHT)
    if not len(chosen):
        return nothing
    everything, asked = np.arange(len(secrets)), (victims, examples.victim_labels)
    refitted = [weights[at] * added(names[at], everything, *asked) for at in chosen]
    return np.sum(refitted, axis=0), [names[at] for at in chosen]


def _weights(prior: Floats, tried: Floats, secrets: Ints) -> Floats:
    """Return the non-negative weights that make the validation secrets likeliest."""
    trials = np.arange(len(secrets))

    def objective(weights: Floats) -> tuple[float, Floats]:
        scores = log_softmax(prior + np.tensordot(weights, tried, 1), axis=1)
        miss = np.exp(scores)
        miss[trials, secrets] -= 1
        loss = -scores[trials, secrets].sum() + weights @ weights
        return loss, np.tensordot(tried, miss) + 2 * weights

    none = np.zeros(len(tried))
    optimum = minimize(objective, none, jac=True, bounds=[(0, None)] * len(tried))
    return optimum.x if objective(none)[0] - optimum.fun > _PRICE_OF_LEARNING else none


@dataclass(frozen=True)
class AttributeKnowledge:
    """What an attribute attacker is given besides the messages.

    Attributes:
        records: The attacker's own, of which each view that it is shown gets an equal share.
        units: Whose each of them is.
        views: How many views it will be shown.
        effort: What its budget is multiplied by. Under a defense it buys more shadow messages of
            each record, and otherwise more trees and more passes of the perceptron.
    """

    protocol: Protocol
    records: Records
    units: Ints
    classes: int
    views: int
    batch_size: int
    seed: int
    device: torch.device
    effort: float = 1.0


@dataclass(frozen=True)
class AttributeGuesses:
    """An attribute attacker's scores for each value of a secret.

    [trial, value]: log probabilities, up to a constant for each trial.

    If they are `on_top_of_labels`, the attacker holds the labels' own guess too.
    """

    scores: Floats
    learners: list[str]
    on_top_of_labels: bool = False


class AttributeInference(Stateful):
    """An attribute attacker. Call `observe` for every view, then `guess` for each secret."""

    STATE = ("_state", "_shadows", "_victims", "_labels")

    def __init__(self, knowledge: AttributeKnowledge) -> None:
        self.knowledge = knowledge
        self._trainer = Trainer(knowledge.protocol, knowledge.device)
        self._state: State = {}
        self._shadows: list[Floats] = []
        self._victims: list[Floats] = []
        self._labels: list[Ints] = []

    def train_heads(self, view: RoundView) -> None:
        """Take a client's turn, so that its own state keeps up with the clients'."""
        knowledge = self.knowledge
        rng = numpy_rng(knowledge.seed, "shadow heads", view.number)
        rows = rng.permutation(len(knowledge.records))[: knowledge.batch_size]
        generator = torch_rng(knowledge.seed, "shadow heads", view.number, device=knowledge.device)
        step = Step(len(rows), 1.0, generator, self._state)
        self._trainer.replies(view.weights, view.statistics, knowledge.records, [[rows]], [step])

    def observe(self, view: RecordView) -> None:
        """Keep the features of a view's messages, and of as many shadow messages.

        The encoder may still be changing, so shadows are made at each view's own weights.
        """
        knowledge, trainer = self.knowledge, self._trainer
        self._victims.append(self._features(view.messages))
        self._labels.append(view.labels.cpu().numpy())
        trainer.network.load(view.weights, view.statistics)
        generator = torch_rng(knowledge.seed, "shadow noise", view.number, device=knowledge.device)
        step = Step(1, 1.0, generator, self._state)
        shares = np.array_split(np.arange(len(knowledge.records)), knowledge.views)
        rows = shares[len(self._victims) - 1].repeat(self._copies)
        at_once = min(max(1, _MAX_VALUES_AT_ONCE // view.messages.shape[1]), 256)
        for start in range(0, len(rows), at_once):
            batch = knowledge.records.take(rows[start : start + at_once], knowledge.device)
            if knowledge.protocol.sharing.split:
                sent = trainer.forward(view.weights, batch, step)
            else:
                sent = trainer.release(view.weights, batch, step, view.eraser)
            self._shadows.append(self._features(sent.flatten(1)))

    @cached_property
    def examples(self) -> Examples:
        """The whitened features of all the shadows and victims so far."""
        whitening = Whitening(self._shadows, integer_seed(self.knowledge.seed, "whitening"))
        examples = Examples.of(
            whitening(self._shadows),
            self.knowledge.records.labels.numpy().repeat(self._copies),
            self.knowledge.units.repeat(self._copies),
            whitening(self._victims),
            np.concatenate(self._labels),
            self.knowledge.classes,
            numpy_rng(self.knowledge.seed, "validation"),
        )
        return replace(examples, spreads=whitening.spreads, copies=self._copies)

    def victims(self, count: int) -> Floats:
        """Return the features of the first messages that it saw."""
        return np.array(list(itertools.islice(itertools.chain(*self._victims), count)))

    def guess(self, own_secrets: Ints, by_label: Floats) -> AttributeGuesses:
        """Score each victim's secret, having learned from the attacker's `own_secrets`.

        `by_label` is the granted log P(secret | label), which learners can only add to.
        """
        seed = integer_seed(self.knowledge.seed, "learners")
        secrets = own_secrets.repeat(self._copies)
        added, learners = evidence(self.examples, secrets, by_label, seed, self._effort)
        return AttributeGuesses(by_label[self.examples.victim_labels] + added, learners, True)

    def label_chances(self) -> Floats:
        """Return the task's predictions by a server that refits its head to defended messages."""
        examples = self.examples.without_labels()
        labels, classes, fitting = self.examples.labels, self.knowledge.classes, examples.fitting
        prior = log_frequencies(examples.labels[fitting], labels[fitting], 1, classes)
        seed = integer_seed(self.knowledge.seed, "head")
        added, _ = evidence(examples, labels, prior, seed, self._effort)
        chances: Floats = softmax(np.log(np.bincount(labels, minlength=classes) + 0.5) + added, 1)
        return chances

    @property
    def _is_noised(self) -> bool:
        defense, sharing = self.knowledge.protocol.defense, self.knowledge.protocol.sharing
        return bool(defense.on_message or (defense.on_gradient and not sharing.activations))

    @property
    def _budget(self) -> float:
        """The effort, and more where its records are too few to see through the noise."""
        more = _ENOUGH_UNDER_NOISE // len(self.knowledge.records) if self._is_noised else 1
        return min(self.knowledge.effort * min(max(more, 1), _MAX_FOR_FEW), _MAX_EFFORT)

    @property
    def _copies(self) -> int:
        """How many shadow messages it makes of each record. Only noise makes them differ."""
        if not self._is_noised:
            return 1
        room = _MAX_SHADOW_VALUES // (len(self.knowledge.records) * self._victims[0].shape[1])
        return max(1, int(min(self._budget, room)))

    @property
    def _effort(self) -> float:
        """What is left for the learners, once the copies are paid for."""
        return self._budget / self._copies

    def _features(self, messages: Tensor) -> Floats:
        if self.knowledge.protocol.sharing.activations:
            return messages.cpu().numpy()
        # One record's weight gradient is its bias gradient times the layer's input, so that
        # dividing the one by the other gives the input itself.
        network = self._trainer.network
        parameters = network.unflatten(messages)
        features = [pooled_magnitudes(parameters)]
        for layer in network.dense_layers()[:_MAX_LAYERS_DIVIDED_OUT]:
            weight, bias = parameters[layer.position], parameters[layer.position + 1].double()
            inverse = bias / bias.square().sum(dim=1, keepdim=True).clamp(min=1e-60)
            features.append((inverse.to(weight)[:, None] @ weight)[:, 0])
        return torch.cat(features, dim=1).nan_to_num(0, 0, 0).cpu().numpy()


class _Forest(AttributeInference):
    """The attacker of `ForestAttack`."""

    def guess(self, own_secrets: Ints, by_label: Floats) -> AttributeGuesses:
        forest = RandomForestClassifier(50, random_state=integer_seed(self.knowledge.seed, "trees"))
        labels = self.knowledge.records.labels.numpy().repeat(self._copies)
        forest.fit(_beside(self._shadows, [labels]), own_secrets.repeat(self._copies))
        chances = probabilities(forest, _beside(self._victims, self._labels), by_label.shape[1])
        return AttributeGuesses(np.log(chances + 1e-6), ["forest of 50 trees"])


class AttributeAttack(Attack):
    """The attack on one record's secret by our ensemble of learners.

    It whitens the message, and fits two logistic regressions, a perceptron and a forest on it and
    the label. With few rows whitening mostly enlarges noise, so a third regression does without.
    From one record's gradient it first recovers each dense layer's input.
    """

    finds = "attribute"
    in_bench = False

    def prepare(self, knowledge: AttributeKnowledge) -> AttributeInference:
        """Return a fresh attacker that has observed nothing."""
        return AttributeInference(knowledge)


class ForestAttack(AttributeAttack):
    """The attacker of Stadler et al.: a forest of 50 trees on the message and the label."""

    def prepare(self, knowledge: AttributeKnowledge) -> AttributeInference:
        return _Forest(knowledge)


def _beside(features: Sequence[Floats], labels: Sequence[Ints]) -> Floats:
    return np.column_stack([np.vstack(features), np.concatenate(labels).astype(np.float32)])


@dataclass(frozen=True)
class Clause:
    """A condition on one column, and the attacker's rows for which it holds."""

    column: str
    rule: str
    holds: Bools


def best_rule(examples: Examples, conditions: Sequence[Clause]) -> str | None:
    """Return the rule that the messages give away most, or None without `conditions`.

    One condition, or two on different columns joined by & or |. One linear solve scores all.
    """
    if not conditions:
        return None
    screen = _Screen(examples)
    gains, errors = screen.score([condition.holds for condition in conditions])
    # A rare condition gains little however well it is read, but two can make an even split.
    half = _MAX_PAIRED // 2
    promising = dict.fromkeys([*np.argsort(-gains)[:half], *np.argsort(errors)[:half]])
    pairs = {
        f"{first.rule} {sign} {second.rule}": join(first.holds, second.holds)
        for first, second in itertools.combinations([conditions[i] for i in promising], 2)
        for sign, join in (("&", np.logical_and), ("|", np.logical_or))
        if first.column != second.column
    }
    rules = [*(condition.rule for condition in conditions), *pairs]
    if pairs:
        paired = screen.score(list(pairs.values()))[0] - _PRICE_OF_A_SECOND_CONDITION
        gains = np.concatenate([gains, paired])
    return rules[int(gains.argmax())]


class _Screen:
    """A quick ranking of candidate rules, by ridge regression on the messages' features."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        design = examples.design(examples.features, examples.labels).astype(np.float64)
        self._known, self._asked = design[examples.fitting], design[examples.validating]

    def score(self, candidates: list[Bools]) -> tuple[Floats, Floats]:
        """Return each one's gain in bits on the validation rows, and the share of variance left."""
        examples = self._examples
        holds = np.array(candidates).T.repeat(examples.copies, axis=0)
        truth, labels = holds[examples.validating], examples.labels[examples.validating]
        ridge = Ridge(_SCREEN_RIDGE, fit_intercept=False).fit(self._known, holds[examples.fitting])
        predicted = ridge.predict(self._asked).reshape(truth.shape)
        by_label = sum(
            np.maximum(truth[labels == label].sum(axis=0), (~truth[labels == label]).sum(axis=0))
            for label in np.unique(labels)
        )
        right = ((predicted > 0.5) == truth).sum(axis=0)
        left = np.square(predicted - truth).mean(axis=0) / (truth.var(axis=0) + 1e-9)
        return np.log2((right + 0.5) / (by_label + 0.5)), left
