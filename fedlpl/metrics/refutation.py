"""Holds measurements against their proved bounds. One that is clearly above is an error."""

from collections.abc import Callable, Iterable

from scipy.stats import beta

from fedlpl.errors import RefutedError
from fedlpl.results.base import Interval
from fedlpl.results.benchmark import WHOLE_RECORDS, Score
from fedlpl.results.simulation import Leakage

# An error that stops a run must never be chance, so "clearly" is far stricter than a verdict.
_MARGINS = 2  # of the 95% interval
_CHANCE = 1e-4


def check_gains(leaks: Iterable[Leakage]) -> None:
    """Raise RefutedError if a gain is clearly above its bound."""
    for leak in leaks:
        for bits, interval in leak.gains():
            if leak.gain_bound_bits is not None and _lowest(bits, interval) > leak.gain_bound_bits:
                raise _refuted(
                    f"gained {bits:.2f} bits on {leak.property}", f"{leak.gain_bound_bits:.2f}"
                )


def check_rebuilt(scores: Iterable[Score], bound: Callable[[float], float | None]) -> None:
    """Raise RefutedError if clearly more records were rebuilt than the proof allows.

    `bound` gives the most that a guess can succeed, from how often it does blind.
    """
    for score in scores:
        if score.metric.startswith(WHOLE_RECORDS) and score.score and score.interval:
            most = bound(max(score.baseline or 0.0, 0.01))
            if most is not None and _lowest(score.score, score.interval) > most:
                raise _refuted(f"rebuilt {score.score:.1%} of the records", f"{most:.1%}")


def check_membership(
    found: float,
    members: int,
    false_positives: float,
    outsiders: int,
    bound: Callable[[float], float | None],
) -> None:
    """Raise RefutedError if clearly more members were found than the proof allows.

    `found` is the share of so many independent `members`, and `bound` goes by false positives.
    The threshold was set on so many `outsiders`, so its true rate of those may be higher.
    """
    accused, caught = false_positives * outsiders, found * members
    most = bound(float(beta.isf(_CHANCE, accused + 1, outsiders - accused)))
    if most is not None and caught and beta.ppf(_CHANCE, caught, members - caught + 1) > most:
        raise _refuted(f"found {found:.1%} of those who took part", f"{bound(false_positives):.1%}")


def _lowest(value: float, interval: Interval) -> float:
    return value - _MARGINS * (value - interval[0])


def _refuted(measured: str, bound: str) -> RefutedError:
    return RefutedError(
        f"our attack {measured}, where the proof allows at most {bound}. The proof or the code is "
        "wrong, so trust neither. If a person has several rows, name their column with --group; "
        "otherwise report this command as a fault"
    )
