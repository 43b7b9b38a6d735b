"""Regressions from the features of trials to their shares, fitted on shadows.

Each returns the shadows' scores, by a fit that never saw them, and then the victims'.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge, RidgeCV

from fedlpl.common.arrays import Floats, Ints

_RIDGES = (0.03, 0.3, 3.0)  # of a trial's mean squared length
_SMALL_RIDGES = (3e-4, 3e-3)


def ridge_by_trials(shadows: Floats, targets: Floats, victims: Floats) -> tuple[Floats, Floats]:
    """Ridge regression for a few shadows that share no records. One is left out at a time."""
    known, asked, length = _scaled(shadows, victims)
    ridges = length * np.array(_RIDGES)
    model = RidgeCV(ridges, scoring="neg_mean_squared_error", store_cv_results=True)
    model.fit(known, targets)
    return model.cv_results_[:, abs(ridges - model.alpha_).argmin()], model.predict(asked)


def ridge_by_folds(
    shadows: Floats, targets: Floats, victims: Floats, folds: Ints
) -> tuple[Floats, Floats]:
    """Ridge regression for shadows that share records with the others of their fold.

    Hundreds can teach even the directions in which they hardly differ, so it tries small ridges.
    """
    known, asked, length = _scaled(shadows, victims)
    ridges, wanted = length * np.array(_SMALL_RIDGES + _RIDGES), targets - targets.mean()
    left_out = np.zeros((len(targets), len(ridges)))
    for own in (folds == fold for fold in np.unique(folds)):
        for_each_ridge = np.tile(wanted[~own, None], len(ridges))
        model = Ridge(ridges, fit_intercept=False).fit(known[~own], for_each_ridge)
        left_out[own] = model.predict(known[own])
        left_out[own] += wanted[own].mean() - left_out[own].mean(axis=0)
    best = int((wanted @ left_out / (np.linalg.norm(left_out, axis=0) + 1e-30)).argmax())
    model = Ridge(ridges[best], fit_intercept=False).fit(known, wanted)
    return targets.mean() + left_out[:, best], targets.mean() + model.predict(asked)


def cross_fitted(
    regressor: Callable[[], Any], shadows: Floats, targets: Floats, victims: Floats, folds: Ints
) -> tuple[Floats, Floats]:
    """Any scikit-learn regressor. It is fitted on each fold, and victims get the mean of those."""
    left_out, votes = np.zeros(len(shadows)), []
    for own in (folds == fold for fold in np.unique(folds)):
        model = regressor().fit(shadows[own], targets[own])
        left_out[~own] = model.predict(shadows[~own])
        votes.append(model.predict(victims))
    return left_out, np.mean(votes, axis=0)


def _scaled(shadows: Floats, victims: Floats) -> tuple[Floats, Floats, float]:
    """Return both, standardized as the shadows are, and a shadow's mean squared length."""
    center, spread = shadows.mean(axis=0), shadows.std(axis=0)
    scale = spread + np.median(spread) + 1e-12
    known = (shadows - center) / scale
    return known, (victims - center) / scale, float(np.square(known).sum(axis=1).mean()) + 1e-12
