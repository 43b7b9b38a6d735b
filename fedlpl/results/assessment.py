"""What `fedlpl assess` found. `result.json` is this, and every later release must still open it."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, ClassVar, Literal, Self

from pydantic import PrivateAttr

from fedlpl.results.base import Interval, Part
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


class Usefulness(Part):
    """How good one configuration's model is on the held-out rows, over several trainings.

    The `interval` allows for the luck of both. A score is None where its rows do not define it.
    """

    defense: str
    score: float
    interval: Interval
    by_seed: list[float]
    by_site: list[float | None]
    by_group: dict[str, float | None]


class SiteAlone(Part):
    """The best model that a site trains by itself: on all held-out rows, and on its own kind."""

    site: int
    model: str
    score: float
    own_score: float | None


class Search(Part):
    """What the search did, in so many `trainings`. `changes` are each finalist's own settings.

    `freed` are the user's settings that a better system would change, which would gain
    `freed_gain` on the tuning rows.
    """

    trainings: int
    exhausted: bool
    changes: dict[str, dict[str, Any]]
    freed: dict[str, Any] = {}
    freed_gain: float | None = None


@dataclass(frozen=True)
class _Unstored:
    """What a result holds only in memory. It still equals its stored copy."""

    study_file: str | None = field(default=None, compare=False, repr=False)


class Assessment(Result):
    """The result of `fedlpl assess`. Its `study_file()` is the text of `recommended.toml`.

    Attributes:
        recommended, proved: The defense to use or null, and whether it is proved within the limits.
            Only an earlier release recommended without a proof.
        useful: The defenses whose model clearly beats guessing.
        digests: Of the `data` and of the `software`.
        offered: What would be recommended if the make-up were accepted too.
        terms: For each defense with a proof, the settings that it rests on.
    """

    MARK: ClassVar[str] = "risks"

    risks: list[Risk]
    recommended: str | None
    proved: bool
    useful: list[str]
    sites: list[str]
    digests: dict[str, str]
    date: str | None = None
    offered: str | None = None
    usefulness: list[Usefulness] = []
    alone: list[SiteAlone] = []
    search: Search | None = None
    terms: dict[str, dict[str, Any]] = {}

    _unstored: _Unstored = PrivateAttr(_Unstored())

    def accepted(self) -> list[RiskName]:
        """Return the risks that the user takes knowingly."""
        return [name for name in RISKS if name in self.study.get("accept", ())]

    def merit(self, defense: str) -> float:
        """Return that model's score: the mean of its trainings, if it had several."""
        scores = {run.defense: run.merit() for run in self.runs}
        return (scores | {each.defense: each.score for each in self.usefulness})[defense]

    def median_alone(self) -> float | None:
        """Return the score of the median site that trains by itself, if any did."""
        return median(site.score for site in self.alone) if self.alone else None

    def study_file(self) -> str | None:
        """Return the text of `recommended.toml`. It names columns' values, so no page has it."""
        return self._unstored.study_file

    def holding(self, study_file: str) -> Self:
        """Return a copy that has this `study_file`."""
        copy = self.model_copy()
        copy._unstored = _Unstored(study_file)
        return copy
