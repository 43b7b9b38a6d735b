"""The one verdict."""

from typing import Literal

from fedlpl.results.base import Interval

Verdict = Literal["leaks", "not shown"]


def verdict(*excesses: Interval | None, rounding: float = 0.0) -> Verdict:
    """Say whether any interval of an excess over the baseline lies above zero.

    >>> verdict((-0.1, 0.2), (0.1, 0.3)), verdict((0.0, 0.2)), verdict(None)
    ('leaks', 'not shown', 'not shown')
    """
    return "leaks" if any(each and each[0] > rounding for each in excesses) else "not shown"
