"""The one kind of record that every list of a result holds."""

from typing import Any, Literal

from pydantic import model_validator

from fedlpl.results.base import Interval, Part
from fedlpl.results.format_1 import finding_of_format_1

Verdict = Literal["leaks", "not shown", "inconclusive"]
RiskName = Literal["make-up", "membership", "reconstruction", "labels", "attribute"]
# `secret` is one that lies in a single message or record, and not in all that a site sends.
Topic = RiskName | Literal["secret"]


class Finding(Part):
    """One attack's score against its baseline. Every list of scores holds these.

    Attributes:
        risk: `make-up`, `membership`, `reconstruction`, `labels` or `attribute`; or `secret`, for a
            secret in one message or record.
        about: The secret or the column, if it is about one.
        score, interval: The score by its metric. It is null if the attack failed, or could not be
            played.
        baseline: The score without the message.
        excess_interval: The interval of the score less the baseline.
        bound: What is proved of any attack's score.
        verdict: `leaks`, `not shown` or `inconclusive`. Only `metrics.judge` sets it.
    """

    risk: Topic = "secret"
    metric: str | None = None
    about: str | None = None
    score: float | None = None
    interval: Interval | None = None
    baseline: float | None = None
    baseline_name: str | None = None
    excess_interval: Interval | None = None
    trials: int = 0
    bound: float | None = None
    verdict: Verdict = "inconclusive"
    inconclusive_reason: str | None = None

    def excesses(self) -> list[Interval | None]:
        """Return the interval of each test that can show a leak, by lying above zero."""
        return [self.excess_interval]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        return finding_of_format_1(fields) if isinstance(fields, dict) else fields
