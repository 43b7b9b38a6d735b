"""The one verdict: a leak, none shown, or a test that had no power to show one."""

from typing import Literal, TypeVar, cast

from fedlpl.results.base import Interval
from fedlpl.results.benchmark import Score
from fedlpl.results.simulation import Leakage

LABELS_DECIDE = 0.95  # an AUC from the labels alone that leaves a test no room
CONTROL_AUC = 0.8  # that a positive control must reach
GOOD_AGREEMENT = 0.8  # the cosine between real updates and an imitation that can be trusted

L = TypeVar("L", bound=Leakage)
Tested = TypeVar("Tested", bound=Leakage | Score)
Verdict = Literal["leaks", "not shown"]


def verdict(*excesses: Interval | None, rounding: float = 0.0) -> Verdict:
    """Say whether any interval of an excess over the baseline lies above zero.

    >>> verdict((-0.1, 0.2), (0.1, 0.3)), verdict((0.0, 0.2)), verdict(None)
    ('leaks', 'not shown', 'not shown')
    """
    return "leaks" if any(each and each[0] > rounding for each in excesses) else "not shown"


def inconclusive(leak: Tested, reason: str, overriding: bool = False) -> Tested:
    """Mark a test that had no power. A leak stays a leak, and the first reason stands.

    An `overriding` reason is one that more trials would not cure.
    """
    if (leak.verdict if overriding else leak.shown()) != "not shown":
        return leak
    marked = leak.model_copy(update={"conclusive": False, "inconclusive_reason": reason})
    return cast(Tested, marked)
