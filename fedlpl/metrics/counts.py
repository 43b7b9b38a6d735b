"""Exact intervals for counts, which can tell a single success from chance."""

from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import beta

from fedlpl.metrics.gain import CONFIDENCE
from fedlpl.results.base import Interval

_STRICT = 0.98  # since a count is a second test, beside that of its mean


class Control(NamedTuple):
    """The same guesses, held against `outsiders` in place of a message's `records`."""

    records: int
    outsiders: int
    hits: int


def share_interval(hits: float, trials: float, confidence: float = CONFIDENCE) -> Interval:
    """Return Clopper and Pearson's interval.

    >>> [round(end, 3) for end in share_interval(1, 10)], share_interval(0, 0)
    ([0.003, 0.445], (0.0, 1.0))
    """
    tail = (1 - confidence) / 2
    low = beta.ppf(tail, hits, trials - hits + 1) if hits > 0 else 0.0
    high = beta.isf(tail, hits + 1, trials - hits) if hits < trials else 1.0
    return float(low), float(high)


def beyond_chance(hits: int, controls: Sequence[Control]) -> tuple[float, Interval]:
    """Return how many of the hits chance would give, and an interval for the rest.

    If guesses say nothing of who is behind a message, each hit is as likely to fall on any
    outsider as on any of its records.

    >>> beyond_chance(1, [Control(32, 10_000, 0)])[1][0] > 0
    True
    >>> beyond_chance(1, [Control(32, 10_000, 5)])[1][0] > 0
    False
    """
    odds = [each.records / max(each.outsiders, 1) for each in controls]
    by_chance = sum(own * each.hits for own, each in zip(odds, controls, strict=True))
    elsewhere = sum(each.hits for each in controls)
    usual = max(sum(odds) / len(odds), by_chance / max(elsewhere, 1))
    if not (share := share_interval(hits, hits + elsewhere, _STRICT)[0]):
        return by_chance, (-by_chance, 0.0)
    return by_chance, (hits * (1 - usual * (1 - share) / share), float(hits))
