"""Says of each risk whether it leaks, is bounded, or neither; and what follows from that."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from fedlpl.metrics.means import MIN_TRIALS, TOO_FEW_TRIALS
from fedlpl.results.assessment import Risk, RiskName, Status
from fedlpl.results.benchmark import Entry, Score
from fedlpl.results.simulation import Leakage, Run, Unscored

_STANDARD_ERRORS = 2


def lasting(run: Run) -> list[Leakage]:
    """Return its scores about all that a client sends: of probes, and of real clients."""
    return [*run.whole_run, *(leak for leak in run.leakage if leak.game == "holders")]


def make_up(run: Run, limit: float) -> Risk:
    """A site's make-up is as exposed as its worst secret. Real sites add only their leaks."""
    real = [x for x in lasting(run)[len(run.whole_run) :] if x.verdict == "leaks"]
    probed: list[Leakage | Unscored] = [*run.whole_run, *run.whole_run_unscored]
    return of_secrets(
        run.defense, [*probed, *real] if probed else [*run.leakage, *run.unscored], limit
    )


def weakest(bounds: Sequence[float | None]) -> float | None:
    """Return the bound that holds for them all, if each has one."""
    proved = [bound for bound in bounds if bound is not None]
    return max(proved) if proved and len(proved) == len(bounds) else None


def of_secrets(defense: str, secrets: Sequence[Leakage | Unscored], limit: float) -> Risk:
    bound = weakest([each.gain_bound_bits for each in secrets])
    doubts = (x.reason if isinstance(x, Unscored) else x.inconclusive_reason for x in secrets)
    reason = next(filter(None, doubts), None if secrets else "no secret was named in --sensitive")
    leaks = any(isinstance(each, Leakage) and each.verdict == "leaks" for each in secrets)
    status = _status(bound, limit, leaks, reason)
    return Risk(
        defense=defense,
        risk="make-up",
        status=status,
        bound=bound,
        attack="property",
        reason=reason if status == "inconclusive" else None,
    )


def of_entries(name: RiskName, entries: Sequence[Entry]) -> Risk:
    """Return a benchmark's rows as the evidence on one risk, still to be judged."""
    doubts = (x.inconclusive_reason or (x.score is None and x.cause) for x in entries if x.headline)
    return Risk(
        defense=entries[0].defense,
        risk=name,
        status="inconclusive",
        attack=entries[0].attack.partition(":")[0],
        scores=[
            Score(**{field: getattr(x, field) for field in Score.model_fields}) for x in entries
        ],
        reason=next(filter(None, doubts), None),
    )


def judged(risk: Risk, bound: float | None, limit: float) -> Risk:
    """Return the risk with its status. Any of its scores can show a leak."""
    leaks = risk.status == "leaks" or any(x.verdict == "leaks" for x in risk.scores)
    reason = risk.reason or next((x.inconclusive_reason for x in risk.scores), None)
    if not reason and min((x.trials for x in risk.scores), default=0) < MIN_TRIALS:
        reason = TOO_FEW_TRIALS
    status = _status(bound, limit, leaks, reason)
    reason = reason if status == "inconclusive" or not risk.scores else None
    return risk.model_copy(update={"status": status, "bound": bound, "reason": reason})


def beats_guessing(run: Run, held_out_rows: int) -> bool:
    """Say whether it does by more than luck would: that of the held-out rows, or of its noise."""
    guessing = run.merit_of_guessing()
    spread = math.sqrt(guessing * (1 - guessing)) if 0 < guessing < 1 else 0.5
    deviation = max(spread / math.sqrt(held_out_rows), run.chance_deviation or 0.0)
    if run.lead() <= _STANDARD_ERRORS * deviation:
        return False
    leads = [run.lead(), *run.other_leads]
    return len(leads) == 1 or fmean(leads) > _STANDARD_ERRORS * stdev(leads)


def is_proved(run: Run, risks: Sequence[Risk]) -> bool:
    """Say whether every risk that was asked about is bounded.

    The labels do not count against it: leaks are measured beyond them.
    """
    asked = {"membership", "reconstruction"}
    if run.whole_run or run.whole_run_unscored or run.leakage or run.unscored:
        asked.add("make-up")
    return all(x.status == "bounded" for x in risks if x.defense == run.defense and x.risk in asked)


def recommendation(useful: Sequence[Run], risks: Sequence[Risk]) -> str | None:
    """Return the best defense that is proved. An attack that failed acquits none of the others."""
    proved = [run for run in useful if is_proved(run, risks)]
    return max(proved, key=Run.merit).defense if proved else None


def _status(bound: float | None, limit: float, leaks: bool, doubt: str | None) -> Status:
    if bound is not None and bound <= limit:
        return "bounded"
    return "leaks" if leaks else "inconclusive" if doubt else "not shown"
