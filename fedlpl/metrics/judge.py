"""The one judge: a leak, none shown, or a test that had no power to show one."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from fedlpl.results.base import Interval
from fedlpl.results.finding import Finding

MIN_TRIALS = 3
BASELINE_DECIDES = 0.95  # of a perfect score, which leaves a test no room
CONTROL_AUC = 0.8  # that a positive control must reach
GOOD_AGREEMENT = 0.8  # the cosine between real updates and an imitation that can be trusted

_ROUNDING = 1e-9

F = TypeVar("F", bound=Finding)


def judge(finding: F, *doubts: str | None, parts: Sequence[Finding] = ()) -> F:
    """Return the finding with its verdict.

    It leaks if one of its tests lies above the baseline, or one of its `parts` leaks, and no doubt
    undoes that. Otherwise any doubt makes it inconclusive: these first, then one that it had.
    """
    verdicts = [finding.verdict, *(part.verdict for part in parts)]
    if is_above_zero(finding.excesses()) or "leaks" in verdicts:
        return finding.model_copy(update={"verdict": "leaks", "inconclusive_reason": None})
    reason = next(filter(None, (*doubts, finding.inconclusive_reason)), None)
    verdict = "not shown" if reason is None else "inconclusive"
    return finding.model_copy(update={"verdict": verdict, "inconclusive_reason": reason})


def as_one(findings: Sequence[F]) -> list[F]:
    """Return several scores of one attack with one verdict: a leak if any is, else the first's."""
    whole = judge(findings[0], parts=findings)
    verdict = {"verdict": whole.verdict, "inconclusive_reason": whole.inconclusive_reason}
    return [finding.model_copy(update=verdict) for finding in findings]


def lack_of_power(
    finding: Finding,
    best_score: float,
    perfect: Iterable[Interval | None],
    more_trials: str,
    more_room: str | None = None,
) -> str | None:
    """Say why its test could not have shown a leak, if it could not, with the remedy.

    `perfect` are the excesses of an attacker that reaches the `best_score` on the same trials.
    """
    if finding.trials < MIN_TRIALS or finding.baseline is None:
        return f"too few trials finished to tell; {more_trials}"
    if finding.baseline >= BASELINE_DECIDES * best_score:
        return (
            f"without the message the attacker already scores {finding.baseline:.2f}, which leaves "
            "it next to nothing to add" + (f"; {more_room}" if more_room else "")
        )
    if not is_above_zero(perfect):
        return (
            f"even a perfect attacker would not be called a leak on these {finding.trials:,} "
            f"trials; {more_trials}"
        )
    return None


def is_above_zero(intervals: Iterable[Interval | None]) -> bool:
    """Say whether any of these intervals lies wholly above zero.

    >>> is_above_zero([(-0.1, 0.2), (0.1, 0.3)]), is_above_zero([(0.0, 0.2), None])
    (True, False)
    """
    return any(interval is not None and interval[0] > _ROUNDING for interval in intervals)
