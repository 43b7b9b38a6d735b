"""Adds to the label-only score whichever learners prove useful on validation shadows.

The label-only score is the starting point and every departure from it must be earned, so that a
learner that drowns in noise does not drag the attacker below its own baseline.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from fedlpl.common.arrays import Bools, Floats

_PRIOR_DEVIATION = 5.0  # of a coefficient, in log odds for each deviation of a learner's score
_PRICE_OF_A_LEARNER = 1.0  # nats of likelihood, as in Akaike's criterion
_LEAST_WORTH = 10.0  # trials; or on a small table even a flawless learner could not pay it
_LABEL_RANGE = 8.0


@dataclass(frozen=True)
class Ensemble:
    chosen: list[int]
    coefficients: Floats
    center: Floats
    spread: Floats

    def log_odds(self, label_odds: Floats, scores: Floats) -> Floats:
        if not self.chosen:
            return label_odds
        design = _design(label_odds, (scores - self.center) / self.spread, self.chosen)
        odds: Floats = label_odds + design @ self.coefficients
        return odds


def fit_ensemble(label_odds: Floats, scores: Floats, secrets: Bools, worth: float) -> Ensemble:
    """`scores` is [trial, learner], higher for yes; the trials are `worth` independent ones."""
    center, spread = scores.mean(axis=0), scores.std(axis=0) + 1e-12
    standard = (scores - center) / spread
    weight = max(worth, _LEAST_WORTH) / len(secrets)

    def fit(chosen: list[int]) -> tuple[float, Floats]:
        return _penalized_fit(label_odds, _design(label_odds, standard, chosen), secrets, weight)

    chosen: list[int] = []
    best, coefficients = fit(chosen)
    while len(chosen) < scores.shape[1]:
        fits = {new: fit([*chosen, new]) for new in range(scores.shape[1]) if new not in chosen}
        new = min(fits, key=lambda learner: fits[learner][0])
        if best - fits[new][0] <= _PRICE_OF_A_LEARNER:
            break
        chosen.append(new)
        best, coefficients = fits[new]
    return Ensemble(chosen, coefficients, center, spread)


def _design(label_odds: Floats, standard: Floats, chosen: list[int]) -> Floats:
    # Learners read the labels off the message too; the second column takes that back out.
    labels = np.clip(label_odds, -_LABEL_RANGE, _LABEL_RANGE) / _PRIOR_DEVIATION
    return np.column_stack([np.ones(len(labels)), labels, standard[:, chosen]])


def _penalized_fit(
    offset: Floats, design: Floats, secrets: Bools, weight: float
) -> tuple[float, Floats]:
    def objective(coefficients: Floats) -> tuple[float, Floats]:
        odds = offset + design @ coefficients
        loss = weight * np.logaddexp(0, np.where(secrets, -odds, odds)).sum()
        gradient = weight * design.T @ (expit(odds) - secrets)
        pull = coefficients / _PRIOR_DEVIATION**2
        return loss + coefficients @ pull / 2, gradient + pull

    # No learner may count against its own verdict, nor may the labels end up reversed.
    lowest = [None, -_PRIOR_DEVIATION] + [0.0] * (design.shape[1] - 2)
    found = minimize(
        objective, np.zeros(design.shape[1]), jac=True, bounds=[(low, None) for low in lowest]
    )
    return float(found.fun), found.x
