"""Chooses and weighs learners on whole shadow clients, never on single messages.

A learner that is worth little in one round is worth √T times as much over T, so only sums can say
which is any good. The first is the filter, which needs no shadows to be trusted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from fedlpl.common.arrays import Floats, Ints

_WORTH_ADDING = 9.0  # the square of a t statistic
_PEER, _GOOD = 0.85, 0.7  # of the best correlation with the shares, and the least that counts
_FARTHEST = 5.0  # standard deviations of the shadows'; a real client may be unlike any of them
_RIDGES = (0.03, 0.3, 3.0)  # of a kernel's mean diagonal
_SMALL_RIDGES = (3e-4, 3e-3)


@dataclass(frozen=True)
class Fitted:
    """The estimated shares, of the victims and of the shadows, and the learners behind them."""

    victims: Floats
    shadows: Floats
    chosen: list[int]


def fit_clients(
    shadows: Floats,
    shares: Floats,
    victims: Floats,
    relative: bool = False,
    trusted: Sequence[int] = (),
) -> Fitted:
    """Regress shares on the columns: the label-only share, the filter, and the other learners.

    If `relative`, only the victims' differences count, so an error common to them all is harmless.
    Any `trusted` columns are believed in the filter's place, without shadows.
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
        # Shadows of texts share many records, which makes a weak learner look good by luck.
        price = _WORTH_ADDING * (2 if trusted and new > 1 else 1)
        if (error - fits[new][0]) * (len(target) - len(chosen) - 2) <= price * fits[new][0] + 1e-9:
            break
        chosen, (error, weights) = [*chosen, new], fits[new]
    # Real clients differ from shadows in ways that trip one learner and not another. So those that
    # do nearly as well as the best get half of the say, in equal parts.
    alone = (target @ known).clip(min=0)
    if (
        len(
            peers := np.flatnonzero(
                alone[1:] > max(_PEER * alone[1:].max(), _GOOD * len(target) * shares.std())
            )
            + 1
        )
        > 1
    ):
        vote, full = known[:, peers].sum(axis=1), np.zeros(known.shape[1])
        full[chosen] = weights / 2
        full[peers] += vote @ target / (vote @ vote) / 2
        chosen = [*chosen, *(int(x) for x in peers if x not in chosen)]
        weights = full[chosen]
    if not weights[1:].any():  # few shadows can miss what many victims would show
        weights[1] = 0.1 * shares.std() + 1e-6
    used = [learner for learner, weight in zip(chosen[1:], weights[1:], strict=True) if weight > 0]
    ours, own = (shares.mean() + each[:, chosen] @ weights for each in (asked, known))
    return Fitted(ours, own, used)


def ridge(shadows: Floats, shares: Floats, owners: Ints, victims: Floats) -> tuple[Floats, Floats]:
    """Predict the shadows' shares, each without its owner's rows, and then the victims'."""
    known, asked = _scaled(shadows, victims)
    kernel = known @ known.T
    size = kernel.diagonal().mean() + 1e-12
    kernel += size  # an intercept, refitted as each owner is left out
    tries = []
    for share in _RIDGES:
        inverse = np.linalg.inv(kernel + share * size * np.eye(len(kernel)))
        weights, left_out = inverse @ (shares - shares.mean()), shares.copy()
        for own in (np.flatnonzero(owners == owner) for owner in np.unique(owners)):
            left_out[own] -= np.linalg.solve(inverse[np.ix_(own, own)], weights[own])
        tries.append((left_out, shares.mean() + (asked @ known.T + size) @ weights))
    return min(tries, key=lambda each: float(np.square(each[0] - shares).sum()))


def ridge_by_folds(
    shadows: Floats, targets: Floats, folds: Ints, victims: Floats
) -> tuple[Floats, Floats]:
    """Do as `ridge` for hundreds of shadows, which share records with all the others of their fold.

    So many can teach even the directions in which they hardly differ.
    """
    known, asked = _scaled(shadows, victims)
    kernel, wanted = known @ known.T, targets - targets.mean()
    ridges = np.array(_SMALL_RIDGES + _RIDGES) * (kernel.diagonal().mean() + 1e-12)
    left_out = np.zeros((len(targets), len(ridges)))
    for own in (folds == fold for fold in np.unique(folds)):
        values, vectors = np.linalg.eigh(kernel[np.ix_(~own, ~own)])
        weights = vectors @ ((wanted[~own] @ vectors)[:, None] / (values[:, None] + ridges))
        left_out[own] = kernel[np.ix_(own, ~own)] @ weights
        left_out[own] += wanted[own].mean() - left_out[own].mean(axis=0)
    best = int((wanted @ left_out / (np.linalg.norm(left_out, axis=0) + 1e-30)).argmax())
    weights = np.linalg.solve(kernel + ridges[best] * np.eye(len(kernel)), wanted)
    return targets.mean() + left_out[:, best], targets.mean() + asked @ (known.T @ weights)


def _scaled(shadows: Floats, victims: Floats) -> tuple[Floats, Floats]:
    center, spread = shadows.mean(axis=0), shadows.std(axis=0)
    scale = spread + np.median(spread) + 1e-12
    return (shadows - center) / scale, (victims - center) / scale
