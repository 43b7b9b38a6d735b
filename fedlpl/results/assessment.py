"""What `fedlpl assess` found. `result.json` is this, and every later release must still open it."""

from typing import ClassVar, Literal

from fedlpl.results.benchmark import Pairs, Score
from fedlpl.results.finding import Finding, RiskName
from fedlpl.results.simulation import Result

__all__ = ["RISKS", "Assessment", "Result", "Risk", "RiskName", "Status"]

Status = Literal["leaks", "bounded", "not shown", "inconclusive"]

RISKS: tuple[RiskName, ...] = ("make-up", "membership", "reconstruction", "labels", "attribute")


class Risk(Finding):
    """One question under one defense. The make-up has more evidence in the run's `whole_run`.

    Attributes:
        status: `bounded` if the bound is within the user's limit, and else the verdict.
        bound: A rate at 1% false positives for membership and reconstruction, and else in bits.
        reason: Why the status is inconclusive, or why no test was needed.
    """

    defense: str
    risk: RiskName
    status: Status = "inconclusive"
    attack: str | None = None
    scores: list[Score] = []
    reason: str | None = None
    example: Pairs | None = None


class Assessment(Result):
    """`recommended` is `proved` within the limits, unless an earlier release stored it."""

    MARK: ClassVar[str] = "risks"

    risks: list[Risk]
    recommended: str | None
    proved: bool
    useful: list[str]  # the defenses whose model clearly beats guessing
    sites: list[str]
    digests: dict[str, str]
