"""The learners of the record game, weighted on the attacker's own validation rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.utils.extmath import randomized_svd

from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.split import deal

_MAX_DIRECTIONS = 256
_SHRINKAGE = 0.01  # of the mean variance, so that rounding errors are not blown up
_VALIDATION_SHARE = 0.25
_LEAST_WEIGHT = 0.05
_PRICE_OF_LEARNING = 3.0  # nats of validation likelihood, below which the labels alone are kept

# With fewer rows a direction, the small ones are mostly sampling noise, which whitening blows up.
_ENOUGH_TO_WHITEN = 4
_UNWHITENED = "logistic regression without whitening"

_LEARNERS: dict[str, Callable[[int], Any]] = {
    "logistic regression": lambda seed: LogisticRegression(C=1.0, max_iter=100, tol=1e-3),
    "shrunk logistic regression": lambda seed: LogisticRegression(C=0.01, max_iter=50, tol=1e-3),
    "perceptron": lambda seed: MLPClassifier(
        (128,), alpha=0.05, learning_rate_init=0.005, max_iter=12, batch_size=128, random_state=seed
    ),
    "forest": lambda seed: ExtraTreesClassifier(50, min_samples_leaf=3, random_state=seed),
    _UNWHITENED: lambda seed: LogisticRegression(C=0.3, max_iter=100, tol=1e-3),
}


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

    `spreads` are the features' relative sizes before whitening.
    """

    features: Floats
    labels: Ints
    victim_features: Floats
    victim_labels: Ints
    classes: int
    fitting: Ints
    validating: Ints
    spreads: Floats | None = None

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
        return replace(
            self, labels=0 * self.labels, victim_labels=0 * self.victim_labels, classes=1
        )

    def design(self, features: Floats, labels: Ints) -> Floats:
        """Return the design matrix: the features, and then the one-hot label."""
        # Scaled up so that the penalty, which is for the message, leaves the label alone.
        return np.hstack([features, 3 * np.eye(self.classes, dtype=np.float32)[labels]])


def log_frequencies(labels: Ints, secrets: Ints, classes: int, values: int) -> Floats:
    """[label, value]: log P(secret | label). A hair of the overall rates breaks ties."""
    counts = np.bincount(labels * values + secrets, minlength=classes * values)
    table = counts.reshape(classes, values) + 0.5 * (np.bincount(secrets, minlength=values) + 1) / (
        len(secrets) + values
    )
    result: Floats = np.log(table / table.sum(axis=1, keepdims=True))
    return result


def probabilities(model: Any, design: Floats, values: int) -> Floats:
    """Return a classifier's predictions, with a column even for values that it never saw."""
    chances = np.zeros((len(design), values))
    chances[:, model.classes_] = model.predict_proba(design)
    return chances


def evidence(
    examples: Examples, secrets: Ints, granted: Floats, seed: int
) -> tuple[Floats, list[str]]:
    """Fit the learners, and return the evidence that they find in the victims' messages.

    [victim, value]: what the message adds to log P(secret | label), and the learners used.

    They must beat the `granted` table. One that only beat the attacker's own, by smoothing its rare
    labels, would add that table's errors to the granted one.
    """
    values = granted.shape[1]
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
            model = _LEARNERS[name](seed).fit(known, secrets[rows])
        prior = log_frequencies(labels[rows], secrets[rows], examples.classes, values)[asked_labels]
        # A little of the prior is mixed in, so that one confident mistake cannot cost everything.
        log_ratios: Floats = np.log(
            0.995 * probabilities(model, asked, values) / np.exp(prior) + 0.005
        )
        return log_ratios

    few_rows = len(secrets) < _ENOUGH_TO_WHITEN * examples.features.shape[1]
    names = [name for name in _LEARNERS if few_rows or name != _UNWHITENED]
    tried = np.stack([added(n, fitting, design[validating], labels[validating]) for n in names])
    weights = _weights(granted[labels[validating]], tried, secrets[validating])
    chosen = {name: w for name, w in zip(names, weights, strict=True) if w >= _LEAST_WEIGHT}
    if not chosen:
        return nothing
    everything = np.arange(len(secrets))
    refitted = [
        w * added(n, everything, victims, examples.victim_labels) for n, w in chosen.items()
    ]
    return np.sum(refitted, axis=0), list(chosen)


def _weights(prior: Floats, tried: Floats, secrets: Ints) -> Floats:
    """The non-negative weights that make the validation secrets likeliest."""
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
