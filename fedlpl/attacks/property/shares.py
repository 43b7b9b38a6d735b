"""Real clients' shares of a property, each with an interval.

Shadows have all kinds of share, so a regression on them expects real clients to differ as widely.
Here they only say how far off a reading is. How far the real clients differ is inferred from their
own readings, so that the estimates follow those where they are exact, and the labels where not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from fedlpl.common.arrays import Floats

_TAIL = 0.025  # on each side of an interval
_BENDS = np.linspace(-0.8, 0.8, 9)  # a reader may weigh holders more than others, or less
_MIN_SHADOWS = 8
_CALIBRATING = 4  # numbers that are fitted on them: a level, a bend and two slopes
_LUCKY = 4.0  # standard errors of a slope; the best of many learners reaches that on a coin
_LEAST_ERROR, _NO_IDEA = 1e-3, 1e3  # in shares
_ALIKE = 0.25  # how two readings' errors are taken to correlate; they read the same records
_UNEVEN = 0.1  # of a sample's variance: no reader weighs a client's records quite evenly
_SLOPE_ERROR = 0.15  # real clients are not shadows, so even an exact reading may be stretched
# The prior: how far clients differ beyond their labels, as a part of the most that they can.
_SPREADS = np.geomspace(0.005, 1, 24)
_WIDE = 0.2  # the median of their half-Cauchy law
# By what factor the errors are misjudged, in steps of a standard deviation.
_STEPS, _MISJUDGED = np.arange(-2, 3), 1.5
_HALVINGS = 16


class Reading(NamedTuple):
    """One reader's shares for the shadows and the victims, NaN where it has none.

    A victim's error is `scale` times a shadow's, and at least what its batches' `luck` gives. So
    many weights were `fitted` on these shadows.
    """

    shadows: Floats
    victims: Floats
    scale: float = 1.0
    luck: Floats | float = 0.0
    fitted: int = 0


class Measured(NamedTuple):
    """Victims' shares less what their labels suggest, not shrunk, and their standard errors.

    Only the differences between the `values` count.
    """

    values: Floats
    errors: Floats


class Shares(NamedTuple):
    """Each client's estimated share, and the ends of its interval."""

    estimates: Floats
    lows: Floats
    highs: Floats


def calibrated(
    reading: Reading, shares: Floats, shadows_by_labels: Floats, by_labels: Floats
) -> Measured:
    """Undo what a reader makes of the shadows' `shares` and labels, and apply that to victims."""
    heard = np.isfinite(reading.shadows)
    best = Measured(np.zeros(len(by_labels)), np.full(len(by_labels), _NO_IDEA))
    if heard.sum() < _MIN_SHADOWS:
        return best
    usual, least = shadows_by_labels[heard].mean(), _NO_IDEA
    columns = np.column_stack([shares - shadows_by_labels, shadows_by_labels])[heard]
    columns -= columns.mean(axis=0)
    beyond_labels, among_labels = np.linalg.norm(columns, axis=0)
    free = max(len(columns) - _CALIBRATING - reading.fitted, 2)
    for bend in _BENDS:
        ours, theirs = _bent(reading.shadows[heard], bend), _bent(reading.victims, bend)
        slope, of_labels = weights = np.linalg.lstsq(columns, ours - ours.mean(), rcond=1e-3)[0]
        miss = np.sqrt(np.square(ours - ours.mean() - columns @ weights).sum() / free)
        # A slope may be luck, and a weak one that is taken at its word makes noise into shares.
        by_luck = _LUCKY * miss / (beyond_labels + 1e-12)
        sure = slope - by_luck**2 / max(slope, 1e-9)
        if sure > 1e-9 and (error := miss / sure) < least:
            values = (theirs - ours.mean() - of_labels * (by_labels - usual)) / sure
            errors = np.maximum(error * reading.scale, reading.luck / sure)
            # The part that the labels explain is taken off again, but may have been stretched.
            stretch = _SLOPE_ERROR + error / (among_labels + _SLOPE_ERROR)
            errors = np.hypot(errors, stretch * (by_labels - usual))
            errors = np.where(np.isfinite(values), errors, _NO_IDEA)
            best, least = Measured(np.nan_to_num(values), errors), error
    return best


def _bent(shares: Floats, bend: float) -> Floats:
    within = shares.clip(0, 1)
    bent: Floats = shares + bend * within * (1 - within)
    return bent


def combined(measures: Sequence[Measured]) -> Measured:
    """Return the best mean of one or two. As they err alike, a far worse one gets no weight."""
    values, errors = (np.stack(each) for each in zip(*measures, strict=True))
    errors = errors.clip(_LEAST_ERROR, _NO_IDEA)
    precisions = errors**-2
    values = values - np.average(values, axis=1, weights=precisions)[:, None]
    weights = (precisions - _ALIKE / errors * ((1 / errors).sum(axis=0) - 1 / errors)).clip(min=0)
    weights /= weights.sum(axis=0)
    parts = weights * errors
    variances = _ALIKE * parts.sum(axis=0) ** 2 + (1 - _ALIKE) * np.square(parts).sum(axis=0)
    return Measured((weights * values).sum(axis=0), np.sqrt(variances))


def posterior(
    measured: Measured, by_labels: Floats, sizes: Floats, together: float, doubt: float = 0.0
) -> Shares:
    """Return the median and the interval of each share, given all clients' measurements.

    Args:
        measured: What the messages say.
        by_labels: The shares that each client's labels suggest.
        sizes: How many records each has.
        together: The share in all their records, which takes out any error common to them all.
        doubt: The standard error of that.
    """
    most = max(together * (1 - together), _LEAST_ERROR)
    spreads, steps = (grid.reshape(-1, 1) for grid in np.meshgrid(_SPREADS, _STEPS))
    # Each of these is [hypothesis, client].
    prior = most * (spreads**2 + 1 / sizes)
    noise = np.square(_MISJUDGED**steps * measured.errors.clip(_LEAST_ERROR, _NO_IDEA))
    noise += _UNEVEN * most / sizes
    precision = 1 / (prior + noise)
    total = precision.sum(axis=1, keepdims=True)
    values = np.where(measured.errors < _NO_IDEA, measured.values, 0)
    apart = values - (precision * values).sum(axis=1, keepdims=True) / total
    fit = (np.log(precision) - precision * apart**2).sum(axis=1, keepdims=True) - np.log(total)
    chances = softmax((fit - steps**2) / 2 + np.log(spreads / (spreads**2 + _WIDE**2)))
    added = prior * precision * apart
    means = by_labels + added
    means += together - np.average(means, axis=1, weights=sizes)[:, None]
    deviations = np.sqrt(prior * precision * noise + np.square(_SLOPE_ERROR * added) + doubt**2)

    def quantile(level: float) -> Floats:
        shares = np.full(len(sizes), 0.5)
        for halving in range(2, 2 + _HALVINGS):
            below = (chances * ndtr((shares - means) / deviations)).sum(axis=0)
            shares += np.where(below < level, 1, -1) / 2**halving
        return shares.round(4)

    return Shares(quantile(0.5), quantile(_TAIL), quantile(1 - _TAIL))
