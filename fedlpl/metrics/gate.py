"""Holds runs to a limit on the gain."""

from collections.abc import Iterator, Sequence

from fedlpl.results.simulation import Gate, Run


def gate(runs: Sequence[Run], limit: float) -> Gate:
    checks = [check for run in runs for check in _checks(run, limit)]
    return Gate(
        max_gain_bits=limit,
        passed=all(passed for passed, _ in checks),
        reasons=[reason for _, reason in checks],
    )


def _checks(run: Run, limit: float) -> Iterator[tuple[bool, str]]:
    """Whatever needs saying, and whether it still passes."""
    for entry in run.unscored:
        yield False, f"under {run.defense}, {entry.property} has no score to hold to the limit"
    for leak in run.leakage:
        about, upper = f"under {run.defense}, {leak.property}", leak.gain_interval[1]
        if leak.gain_ceiling_bits <= limit:
            yield (
                leak.verdict == "not shown",
                f"{about} has a ceiling of {leak.gain_ceiling_bits:.2f} bits, so even a perfect "
                f"attack would pass; it needs the verdict 'not shown', and has '{leak.verdict}'",
            )
        elif upper > limit:
            yield False, f"{about} may gain up to {upper:.3f} bits"
