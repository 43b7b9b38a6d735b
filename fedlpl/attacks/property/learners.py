"""Learners of a trial's share from its features, and the stacker that chooses and weighs them.

Each learner returns the shadows' scores, by a fit that never saw them, and then the victims'.

A learner that is worth little in one round is worth √T times as much over T, and shadows may be too
few to show it. So the first, which is the filter, is believed without them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit
from sklearn.linear_model import Ridge, RidgeCV
from torch import Tensor

from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.priors import CERTAIN
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.models.network import Network

_RIDGES = (0.03, 0.3, 3.0)  # of a trial's mean squared length
_SMALL_RIDGES = (3e-4, 3e-3)

_FLOOR = 1e-6  # of the largest variance
_MAX_UNITS = 128  # whose covariance some hundreds of shadows can teach

_WORTH_ADDING = 9.0  # the square of a t statistic
_PEER, _GOOD = 0.85, 0.7  # of the best correlation with the shares, and the least that counts
_FARTHEST = 5.0  # standard deviations of the shadows'; a real client may be unlike any of them
_WORTH_BELIEVING = 2.0  # the square of a t statistic among independent trials, as Akaike has it
_LEAST_BELIEF = 1e-5  # which still ranks the trials that the labels cannot tell apart
_LABEL_RANGE = 8.0  # log odds


def ridge_by_trials(shadows: Floats, targets: Floats, victims: Floats) -> tuple[Floats, Floats]:
    """Score by ridge regression on a few shadows that share no records, leaving out each."""
    known, asked, length = _scaled(shadows, victims)
    ridges = length * np.array(_RIDGES)
    model = RidgeCV(ridges, scoring="neg_mean_squared_error", store_cv_results=True)
    model.fit(known, targets)
    return model.cv_results_[:, abs(ridges - model.alpha_).argmin()], model.predict(asked)


def ridge_by_folds(
    shadows: Floats, targets: Floats, victims: Floats, folds: Ints
) -> tuple[Floats, Floats]:
    """Score by ridge regression on shadows that share records with the others of their fold.

    Hundreds can teach even the directions in which they hardly differ, so it tries small ridges.
    """
    known, asked, length = _scaled(shadows, victims)
    ridges, wanted = length * np.array(_SMALL_RIDGES + _RIDGES), targets - targets.mean()
    left_out = np.zeros((len(targets), len(ridges)))
    for in_fold in (folds == fold for fold in np.unique(folds)):
        for_each_ridge = np.tile(wanted[~in_fold, None], len(ridges))
        model = Ridge(ridges, fit_intercept=False).fit(known[~in_fold], for_each_ridge)
        left_out[in_fold] = model.predict(known[in_fold])
        left_out[in_fold] += wanted[in_fold].mean() - left_out[in_fold].mean(axis=0)
    best = int((wanted @ left_out / (np.linalg.norm(left_out, axis=0) + 1e-30)).argmax())
    model = Ridge(ridges[best], fit_intercept=False).fit(known, wanted)
    return targets.mean() + left_out[:, best], targets.mean() + model.predict(asked)


def cross_fitted(
    regressor: Callable[[], Any], shadows: Floats, targets: Floats, victims: Floats, folds: Ints
) -> tuple[Floats, Floats]:
    """Score by any regressor, fitted on each fold. Victims get the mean of the folds' scores."""
    left_out, votes = np.zeros(len(shadows)), []
    for in_fold in (folds == fold for fold in np.unique(folds)):
        model = regressor().fit(shadows[in_fold], targets[in_fold])
        left_out[~in_fold] = model.predict(shadows[~in_fold])
        votes.append(model.predict(victims))
    return left_out, np.mean(votes, axis=0)


def _scaled(shadows: Floats, victims: Floats) -> tuple[Floats, Floats, float]:
    """Return both, standardized as the shadows are, and a shadow's mean squared length."""
    center, spread = shadows.mean(axis=0), shadows.std(axis=0)
    scale = spread + np.median(spread) + 1e-12
    known = (shadows - center) / scale
    return known, (victims - center) / scale, float(np.square(known).sum(axis=1).mean()) + 1e-12


class Spread:
    """A learner from how widely a client's inputs spread along the way a property moves them.

    BatchNorm takes out a batch's mean, and so does a client that standardizes its own records. A
    mix of records with and without the property still has more variance along its shift, and the
    first layer's update is noisier in that direction.

    Takes rows that begin with two messages' `kept` coordinates, such as a mean and a drift.
    """

    name = "spread along the property's shift"

    def __init__(self, knowledge: PropertyKnowledge, network: Network, kept: Tensor) -> None:
        self._auxiliary, self._kept = knowledge.auxiliary, len(kept)
        inputs, first = self._auxiliary.records.inputs, network.parameters[0]
        width, places = inputs[0].numel(), kept.cpu().numpy()
        self._places = np.flatnonzero(places < min(len(first), _MAX_UNITS) * width)
        self._units, self._columns = np.divmod(places[self._places], width)
        dense = inputs.is_floating_point() and first.shape[1:] == (width,)
        self.applies = dense and len(self._places) > 0

    def read(
        self, index: int, shadows: Floats, folds: Ints, victims: Floats
    ) -> tuple[Floats, Floats]:
        """Return the shadows' scores and the victims'. A shadow's shift is the other fold's."""
        known, asked = np.zeros(len(shadows)), np.zeros(len(victims))
        for fold, rows in enumerate(reversed(self._auxiliary.folds)):
            shift = self._shift(index, rows)
            ours, theirs = (self._along(shift, means) for means in (shadows, victims))
            # The victims are whitened as the shadows are, which have all kinds of share.
            center = ours.mean(axis=0)
            values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(ours.T)))
            white = vectors / np.sqrt(values.clip(min=0) + _FLOOR * values.max() + 1e-300)
            distances = [np.square((rows - center) @ white).sum(axis=1) for rows in (ours, theirs)]
            known[folds == fold] = np.log1p(distances[0][folds == fold])
            asked += np.log1p(distances[1]) / len(self._auxiliary.folds)
        return known, asked

    def _shift(self, index: int, rows: Ints) -> Floats:
        """Compare holders with others of the same label."""
        records, holds = self._auxiliary.records.subset(rows), self._auxiliary.holds[index, rows]
        labels = records.labels.numpy()
        usual = np.bincount(labels, holds) / np.bincount(labels).clip(min=1)
        shift: Floats = (holds - usual[labels]) @ records.inputs.flatten(1).numpy() / len(rows)
        return shift

    def _along(self, shift: Floats, rows: Floats) -> Floats:
        onto = np.eye(self._units.max() + 1)[self._units] * shift[self._columns, None]
        return np.hstack([rows[:, at + self._places] @ onto for at in (0, self._kept)])


@dataclass(frozen=True)
class Stacked:
    """The estimated shares, of the victims and of the shadows, and the learners behind them."""

    victims: Floats
    shadows: Floats
    chosen: list[int]


def stack(
    shadows: Floats,
    shares: Floats,
    victims: Floats,
    relative: bool = False,
    trusted: Sequence[int] = (),
    worth: float = math.inf,
    variants: Sequence[int] = (),
) -> Stacked:
    """Regress shares on the columns: the label-only share, the filter, and the other learners.

    If `relative`, only the victims' differences count, so an error common to them all is harmless.
    Any `trusted` columns are believed in the filter's place, without shadows. The shadows are
    `worth` so many independent trials. The filter's `variants` cost little if they are taken
    wrongly, so they need less evidence than the other learners.
    """
    center, spread = shadows.mean(axis=0), shadows.std(axis=0)
    spread = np.where(spread > 1e-9 * (abs(center) + 1e-9), spread, np.inf)
    known, asked = (shadows - center) / spread, (victims - center) / spread
    if relative:
        asked[:, 2:] -= asked[:, 2:].mean(axis=0)
    asked[:, 2:] = _FARTHEST * np.tanh(asked[:, 2:] / _FARTHEST)
    target = shares - shares.mean()

    def fit(chosen: list[int]) -> tuple[float, Floats]:
        # The labels may count either way, since the other learners read them off the messages too.
        weights, miss = nnls(np.column_stack([-known[:, 0], known[:, chosen]]), target)
        return miss**2, np.append(weights[1] - weights[0], weights[2:])

    chosen = [0, *(trusted or [1])]
    error, weights = fit(chosen)
    for variant in () if trusted else variants:
        less, others = fit([*chosen, variant])
        if (error - less) * min(len(target), worth) / _WORTH_BELIEVING > less + 1e-10:
            chosen, error, weights = [*chosen, variant], less, others
    while unused := [learner for learner in range(known.shape[1]) if learner not in chosen]:
        fits = {learner: fit([*chosen, learner]) for learner in unused}
        new = min(fits, key=lambda learner: fits[learner][0])
        count = min((len(target) - len(chosen) - 2) / _WORTH_ADDING, worth / _WORTH_BELIEVING)
        if trusted:  # shadows of texts share many records, so luck looks like skill
            count /= 2
        if (error - fits[new][0]) * count <= fits[new][0] + 1e-10:
            break
        chosen, (error, weights) = [*chosen, new], fits[new]
    # Real clients differ from shadows in ways that trip one learner and not another. So those that
    # do nearly as well as the best get half of the say, in equal parts.
    alone = (target @ known).clip(min=0)
    least = max(_PEER * alone[1:].max(), _GOOD * len(target) * shares.std())
    peers = np.flatnonzero(alone[1:] > least) + 1
    if len(peers) > 1:
        vote, full = known[:, peers].sum(axis=1), np.zeros(known.shape[1])
        full[chosen] = weights / 2
        full[peers] += vote @ target / (vote @ vote) / 2
        chosen = [*chosen, *(int(peer) for peer in peers if peer not in chosen)]
        weights = full[chosen]
    if not weights[1:].any():  # few shadows can miss what many victims would show
        weights[1] = 0.1 * shares.std() + 1e-6
    used = [learner for learner, weight in zip(chosen[1:], weights[1:], strict=True) if weight > 0]
    of_victims, of_shadows = (shares.mean() + rows[:, chosen] @ weights for rows in (asked, known))
    return Stacked(of_victims, of_shadows, used)


@dataclass(frozen=True)
class LikelihoodRatio:
    """What an estimated share says of a yes-or-no secret, beyond the labels.

    Given the labels, the estimate is taken to be Gaussian on each side of the secret. `middle`
    weighs the labels' columns to give the point halfway between the two sides.
    """

    middle: Floats
    slope: float

    def log_odds(self, estimates: Floats, label_shares: Floats, label_odds: Floats) -> Floats:
        """Return each secret's log odds: the labels' own, plus what the estimate adds."""
        beyond = estimates - _label_columns(label_shares, label_odds) @ self.middle
        odds: Floats = label_odds + CERTAIN * np.tanh(self.slope * beyond / CERTAIN)
        return odds


def fit_likelihood_ratio(
    estimates: Floats, label_shares: Floats, label_odds: Floats, secrets: Bools, worth: float
) -> LikelihoodRatio:
    """Fit the likelihood ratio on shadows that are `worth` so many independent trials.

    It is believed only as far as it is more than chance, so that an estimate that drowns in noise
    does not drag the attacker below the labels alone.
    """
    labels, both = _label_columns(label_shares, label_odds), np.column_stack([estimates, secrets])
    by_labels = np.linalg.lstsq(labels, both, rcond=1e-8)[0]
    estimate, secret = (both - labels @ by_labels).T
    gap = max(float(estimate @ secret / (secret @ secret + 1e-9)), 0.0)
    variance = float((estimate - gap * secret).var()) + 1e-12
    t_squared = worth * gap**2 * float(secret.var()) / variance
    belief = 1 - _WORTH_BELIEVING / max(t_squared, _WORTH_BELIEVING)
    middle = by_labels[:, 0] - gap * by_labels[:, 1]
    middle[0] += gap / 2
    return LikelihoodRatio(middle, max(belief * gap / variance, _LEAST_BELIEF / variance**0.5))


def _label_columns(shares: Floats, odds: Floats) -> Floats:
    """Learners read the labels off the message too, and these take that back out."""
    clipped = odds.clip(-_LABEL_RANGE, _LABEL_RANGE)
    return np.column_stack([np.ones(len(odds)), shares, clipped, expit(odds)])
