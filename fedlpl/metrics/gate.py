"""Holds runs to the limits on the gain: of one message, and of the whole run."""

from collections.abc import Iterator, Sequence

from fedlpl.results.simulation import Failure, Gate, Leakage, Run, Unscored, WholeRun

_Check = tuple[bool, str]  # something to say, and whether the run still passes


def gate(
    runs: Sequence[Run],
    limit: float | None,
    run_limit: float | None = None,
    failures: Sequence[Failure] = (),
) -> Gate:
    """Say whether every run keeps within the limits, in bits, and why not.

    `limit` is for one message and `run_limit` for the whole run. A failed run does not pass.
    """
    checks = [(False, f"the run under {failure.defense} failed") for failure in failures]
    for run in runs:
        if limit is not None:
            checks += _checks(f"under {run.defense},", run.leakage, run.unscored, limit)
        if run_limit is not None:
            under = f"over the whole run under {run.defense},"
            checks += _checks(under, run.whole_run, run.whole_run_unscored, run_limit)
        if custom := run.own_attack:  # what it fails to find takes nothing from what ours did
            under = f"to {custom.attacker}, under {run.defense},"
            for leaks, most, scope in (
                (custom.leakage, limit, ""),
                (custom.whole_run, run_limit, "over the whole run "),
            ):
                leaking = [leak for leak in leaks if leak.verdict == "leaks"]
                if leaking and most is not None:
                    checks += _checks(scope + under, leaking, [], most)
    reasons = [reason for _, reason in checks]
    if passed := all(passed for passed, _ in checks):
        reasons += [note for run in runs for note in _left_open(run, run_limit is None)]
    return Gate(max_gain_bits=limit, max_run_gain_bits=run_limit, passed=passed, reasons=reasons)


def is_proved(score: Leakage | Unscored, limit: float) -> bool:
    """Say whether a proof keeps this secret's gain within the limit."""
    return score.gain_bound_bits is not None and score.gain_bound_bits <= limit


def _checks(
    under: str, leaks: Sequence[Leakage], unscored: Sequence[Unscored], limit: float
) -> Iterator[_Check]:
    if not leaks and not unscored:
        yield False, f"{under} nothing was measured"
    for entry in unscored:
        if not is_proved(entry, limit):
            yield False, f"{under} {entry.property} has no score to hold to the limit"
    for leak in leaks:
        about, upper = f"{under} {leak.property}", leak.highest_gain()
        ceiling = (leak.even_odds or leak).gain_ceiling_bits
        if is_proved(leak, limit):
            continue
        if leak.verdict == "inconclusive":
            yield False, f"{about} is inconclusive: {leak.inconclusive_reason}"
        elif max(ceiling, leak.gain_ceiling_bits) <= limit:
            yield (
                leak.verdict == "not shown",
                f"{about} has a ceiling of {ceiling:.2f} bits, so even a perfect "
                f"attack would pass; it needs the verdict 'not shown', and has '{leak.verdict}'",
            )
        elif upper > limit:
            odds = " at even odds" if upper > leak.gain_interval[1] else ""
            yield False, f"{about} may gain up to {upper:.3f} bits{odds}"
        elif isinstance(leak, WholeRun) and (doubt := _unconfirmed(leak, limit)):
            yield False, f"{about} {doubt}"


def _unconfirmed(leak: WholeRun, limit: float) -> str | None:
    """Say why a low measurement of the whole run may only be a weak attacker's, if it may."""
    if leak.computed_auc is None or leak.computed_gain_bits is None:
        return (
            "has no proof within the limit, and its leak can be computed only where Gaussian noise "
            "dominates; an attack that found little acquits nothing, so try distributed-dp"
        )
    if leak.computed_gain_bits > limit:
        return (
            f"is computed to give away up to {leak.computed_gain_bits:.3f} bits, where a site has "
            "it in all its records or in none"
        )
    low, high = leak.excess_interval
    if not low <= leak.computed_auc - leak.baseline <= high:
        return (
            f"was measured at AUC {leak.auc:.2f} and computed at {leak.computed_auc:.2f}, which "
            "disagree, so neither is trusted"
        )
    return None


def _left_open(run: Run, one_message: bool) -> Iterator[str]:
    """Say what a pass must not be taken for."""
    if one_message:
        yield f"that is for one message, and over the whole run under {run.defense} {_whole(run)}"
    if run.only_guesses():
        yield f"under {run.defense} the model is no better than guessing"


def _whole(run: Run) -> str:
    if leaks := [leak for leak in run.whole_run if leak.verdict == "leaks"]:
        learned = (
            f"{leak.property} (AUC {leak.auc:.2f}, {leak.gain_bits:.2f} bits)" for leak in leaks
        )
        return f"the {leaks[0].observer.replace('aggregate', 'server')} learns {', '.join(learned)}"
    if not run.whole_run:
        return "nothing was measured"
    if run.whole_run_unscored or any(leak.verdict == "inconclusive" for leak in run.whole_run):
        return "the test was inconclusive"
    return "no leak was shown"
