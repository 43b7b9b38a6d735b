"""Says of each risk whether it leaks, is bounded, or neither; and what follows from that."""

import math
from collections.abc import Sequence

from fedlpl.metrics.gate import gate
from fedlpl.results.assessment import Risk, RiskName, Status
from fedlpl.results.benchmark import Entry, Score
from fedlpl.results.simulation import Leakage, Run, Unscored

_MIN_TRIALS = 3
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
    return max(filter(None, bounds)) if bounds and all(bounds) else None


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
    doubts = (x.inconclusive_reason or (x.score is None and x.cause) for x in entries)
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
    reason = risk.reason
    if not reason and min((x.trials for x in risk.scores), default=0) < _MIN_TRIALS:
        reason = "too few trials finished to tell; use more data or more rounds"
    status = _status(bound, limit, leaks, reason)
    reason = reason if status == "inconclusive" or not risk.scores else None
    return risk.model_copy(update={"status": status, "bound": bound, "reason": reason})


def beats_guessing(run: Run, held_out_rows: int) -> bool:
    """Say whether it does by more than the held-out rows' chance would."""
    guessing = run.merit_of_guessing()
    spread = math.sqrt(guessing * (1 - guessing)) if 0 < guessing < 1 else 0.5
    return run.merit() > guessing + _STANDARD_ERRORS * spread / math.sqrt(held_out_rows)


def recommendation(
    useful: Sequence[Run], risks: Sequence[Risk], limit: float
) -> tuple[str | None, bool]:
    """Return the best defense that is proved, or else one that measured well, and which it is.

    The labels do not count against one: leaks are measured beyond them.
    """

    def passes(run: Run, allowed: set[Status]) -> bool:
        asked = {
            "membership",
            "reconstruction",
            *["make-up"] * any([run.whole_run, run.whole_run_unscored, run.leakage, run.unscored]),
        }
        own = (x.status for x in risks if x.defense == run.defense and x.risk in asked)
        return set(own) <= allowed and gate([run], None if run.whole_run else limit, limit).passed

    ranked = sorted(useful, key=lambda run: -run.merit())
    if proved := next((run for run in ranked if passes(run, {"bounded"})), None):
        return proved.defense, True
    return next(
        (run.defense for run in ranked if passes(run, {"bounded", "not shown"})), None
    ), False


def _status(bound: float | None, limit: float, leaks: bool, doubt: str | None) -> Status:
    if bound is not None and bound <= limit:
        return "bounded"
    return "leaks" if leaks else "inconclusive" if doubt else "not shown"
