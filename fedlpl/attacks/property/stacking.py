"""The stacker, which chooses and weighs learners on shadow trials.

A learner that is worth little in one round is worth √T times as much over T, and shadows may be too
few to show it. So the first, which is the filter, is believed without them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit

from fedlpl.attacks.property.label_only import CERTAIN
from fedlpl.common.arrays import Bools, Floats

_WORTH_ADDING = 9.0  # the square of a t statistic
_PEER, _GOOD = 0.85, 0.7  # of the best correlation with the shares, and the least that counts
_FARTHEST = 5.0  # standard deviations of the shadows'; a real client may be unlike any of them
_WORTH_BELIEVING = 2.0  # the square of a t statistic among independent trials, as Akaike has it
_LEAST_BELIEF = 1e-5  # which still ranks the trials that the labels cannot tell apart
_LABEL_RANGE = 8.0  # log odds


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
) -> Stacked:
    """Regress shares on the columns: the label-only share, the filter, and the other learners.

    If `relative`, only the victims' differences count, so an error common to them all is harmless.
    Any `trusted` columns are believed in the filter's place, without shadows. The shadows are
    `worth` so many independent trials.
    """
    center, spread = shadows.mean(axis=0), shadows.std(axis=0)
    spread = np.where(spread > 1e-9 * (abs(center) + 1e-9), spread, np.inf)
    known, asked = ((each - center) / spread for each in (shadows, victims))
    asked[:, 2:] -= relative * asked[:, 2:].mean(axis=0)
    asked[:, 2:] = _FARTHEST * np.tanh(asked[:, 2:] / _FARTHEST)
    target = shares - shares.mean()

    def fit(chosen: list[int]) -> tuple[float, Floats]:
        # The labels may count either way, since the other learners read them off the messages too.
        weights, miss = nnls(np.column_stack([-known[:, 0], known[:, chosen]]), target)
        return miss**2, np.append(weights[1] - weights[0], weights[2:])

    chosen = [0, *(trusted or [1])]
    error, weights = fit(chosen)
    while fits := {x: fit([*chosen, x]) for x in range(known.shape[1]) if x not in chosen}:
        new = min(fits, key=lambda learner: fits[learner][0])
        count = min((len(target) - len(chosen) - 2) / _WORTH_ADDING, worth / _WORTH_BELIEVING)
        if trusted and new > 1:  # shadows of texts share many records, so luck looks like skill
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
        chosen = [*chosen, *(int(x) for x in peers if x not in chosen)]
        weights = full[chosen]
    if not weights[1:].any():  # few shadows can miss what many victims would show
        weights[1] = 0.1 * shares.std() + 1e-6
    used = [learner for learner, weight in zip(chosen[1:], weights[1:], strict=True) if weight > 0]
    ours, own = (shares.mean() + each[:, chosen] @ weights for each in (asked, known))
    return Stacked(ours, own, used)


@dataclass(frozen=True)
class LikelihoodRatio:
    """What an estimated share says of a yes-or-no secret, beyond the labels.

    Given the labels, the estimate is taken to be Gaussian on each side of the secret. `middle`
    weighs the labels' columns to give the point halfway between the two sides.
    """

    middle: Floats
    slope: float

    def log_odds(self, estimates: Floats, label_shares: Floats, label_odds: Floats) -> Floats:
        beyond = estimates - _label_columns(label_shares, label_odds) @ self.middle
        odds: Floats = label_odds + CERTAIN * np.tanh(self.slope * beyond / CERTAIN)
        return odds


def fit_likelihood_ratio(
    estimates: Floats, label_shares: Floats, label_odds: Floats, secrets: Bools, worth: float
) -> LikelihoodRatio:
    """Fit it on shadows that are `worth` so many independent trials.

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
