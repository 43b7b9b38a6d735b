"""Looks, on the attacker's own rows, for the readable rule that the messages give away most."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import Ridge

from fedlpl.attacks.attribute.classifiers import Examples
from fedlpl.common.arrays import Bools, Floats

_MAX_PAIRED = 24
_RIDGE = 30.0
_PRICE_OF_A_SECOND_CONDITION = 0.02  # bits; the shorter rule is easier to read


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
    """Ranks candidate rules quickly, by ridge regression on the messages' features."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        design = examples.design(examples.features, examples.labels).astype(np.float64)
        self._known, self._asked = design[examples.fitting], design[examples.validating]

    def score(self, candidates: list[Bools]) -> tuple[Floats, Floats]:
        """For each: the gain in bits on the validation rows, and the share of variance left."""
        examples = self._examples
        holds = np.array(candidates).T
        truth, labels = holds[examples.validating], examples.labels[examples.validating]
        ridge = Ridge(_RIDGE, fit_intercept=False).fit(self._known, holds[examples.fitting])
        predicted = ridge.predict(self._asked).reshape(truth.shape)
        by_label = sum(
            np.maximum(truth[labels == label].sum(axis=0), (~truth[labels == label]).sum(axis=0))
            for label in np.unique(labels)
        )
        right = ((predicted > 0.5) == truth).sum(axis=0)
        left = np.square(predicted - truth).mean(axis=0) / (truth.var(axis=0) + 1e-9)
        return np.log2((right + 0.5) / (by_label + 0.5)), left
