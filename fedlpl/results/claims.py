"""What an app claims to do, and whether its recording bears that out."""

from typing import Literal

from fedlpl.results.base import Interval, Part


class Claim(Part):
    """The test of a declared defense. Only one that `agrees` gives bounds.

    Attributes:
        reasons: What contradicts it, or else why the test settles nothing.
        noise: How much of the declared deviation the messages have, with its `interval`.
        terms: What it was accounted for, in words.
        assumptions: What the bounds rest on, and no recording can show.
    """

    defense: str
    verdict: Literal["agrees", "contradicted", "inconclusive"]
    reasons: list[str] = []
    noise: float | None = None
    interval: Interval | None = None
    terms: str
    assumptions: list[str] = []
