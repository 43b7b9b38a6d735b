"""Says of each risk whether it leaks, is bounded, or neither; and what follows from that."""

import math
from collections.abc import Callable, Collection, Sequence
from statistics import fmean, stdev
from typing import Literal

from fedlpl.metrics.judge import judge
from fedlpl.results.assessment import Assessment, Risk, RiskName
from fedlpl.results.benchmark import Entry, Score
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import Leakage, Run, Unscored

NO_SECRET = "no secret was named; pass --sensitive"
Shortfall = Literal["guessing", "alone", "least"]

_STANDARD_ERRORS = 2
_HEADLINE = ("metric", "about", "score", "interval", "baseline", "baseline_name", "trials")


def lasting(run: Run) -> list[Leakage]:
    """Return its scores about all that a client sends: of probes, and of real clients."""
    return [leak for leak in (*run.whole_run, *run.leakage) if leak.risk == "make-up"]


def make_up(
    run: Run, limit: float, others: Sequence[Score] = (), site_bound: float | None = None
) -> Risk:
    """A site's make-up is as exposed as its worst secret.

    Real sites add only their leaks, and so do the `others`: its label rates, and its gaps.
    """
    real = [x for x in lasting(run)[len(run.whole_run) :] if x.verdict == "leaks"]
    probed: list[Leakage | Unscored] = [*run.whole_run, *run.whole_run_unscored]
    secrets: list[Leakage | Unscored]
    secrets = [*probed, *real] if probed else [*run.leakage, *run.unscored]
    risk = of_secrets(run.defense, secrets, limit)
    if risk.verdict != "leaks" and any(score.verdict == "leaks" for score in others):
        risk = of_scores(run.defense, "make-up", others).model_copy(update={"bound": risk.bound})
    risk = risk.model_copy(update={"scores": list(others)})
    return with_bound(risk, risk.bound if secrets else site_bound, limit)


def weakest(bounds: Sequence[float | None]) -> float | None:
    """Return the bound that holds for them all, if each has one."""
    proved = [bound for bound in bounds if bound is not None]
    return max(proved) if proved and len(proved) == len(bounds) else None


def of_secrets(defense: str, secrets: Sequence[Leakage | Unscored], limit: float) -> Risk:
    """Return the risk that any of these secrets leaks."""
    doubts = [x.inconclusive_reason for x in secrets] or [NO_SECRET]
    worst = max(secrets, key=lambda x: (x.score or 0) - (x.baseline or 0), default=None)
    risk = _of_parts(defense, "make-up", "property", worst)
    bound = weakest([each.gain_bound_bits for each in secrets])
    return with_bound(judge(risk, *doubts, parts=secrets), bound, limit)


def of_scores(defense: str, name: RiskName, scores: Sequence[Score]) -> Risk:
    """Return what some attacks found. Any score can show a leak, and the first says if none is.

    Scores that differ from the first only in what they are about have the same say.
    """
    if not scores:
        return untested(defense, name, "none of its trials finished")
    first = next((score for score in scores if score.verdict == "leaks"), scores[0])
    risk = _of_parts(defense, name, first.attack, first).model_copy(update={"scores": [*scores]})
    alike = (x for x in scores if (x.attack, x.metric) == (first.attack, first.metric))
    return judge(risk, *(score.inconclusive_reason for score in alike), parts=scores)


def of_entries(name: RiskName, entries: Sequence[Entry]) -> Risk:
    """Return the same of a benchmark's rows, where every attack's headline has a say."""
    scores = [Score(**{field: getattr(x, field) for field in Score.model_fields}) for x in entries]
    risk = of_scores(entries[0].defense, name, scores)
    return judge(risk, *(entry.inconclusive_reason for entry in entries if entry.headline))


def untested(defense: str, name: RiskName, why: str) -> Risk:
    """Return a risk that no attack was played for."""
    return judge(Risk(defense=defense, risk=name), why)


def in_the_clear(defense: str, name: RiskName) -> Risk:
    """Return a risk that needs no attack, since the answer is sent as it is."""
    read = Finding(risk=name, excess_interval=(1.0, 1.0))
    risk = Risk(defense=defense, risk=name, reason=f"the {name} are sent as they are")
    return judge(risk, parts=[judge(read)])


def with_bound(risk: Risk, bound: float | None, limit: float) -> Risk:
    """Return the risk with its status: bounded if a proof is within the limit, else its verdict."""
    status = "bounded" if bound is not None and bound <= limit else risk.verdict
    reason = risk.inconclusive_reason if status == "inconclusive" else risk.reason
    return risk.model_copy(update={"status": status, "bound": bound, "reason": reason})


def _of_parts(defense: str, name: RiskName, attack: str | None, headline: Finding | None) -> Risk:
    figures = {field: getattr(headline, field) for field in _HEADLINE} if headline else {}
    return Risk(defense=defense, risk=name, attack=attack, **figures)


def beats_guessing(run: Run, held_out_rows: int) -> bool:
    """Say whether it does by more than luck would: that of the held-out rows, or of its noise."""
    guessing = run.merit_of_guessing()
    spread = math.sqrt(guessing * (1 - guessing)) if 0 < guessing < 1 else 0.5
    deviation = max(spread / math.sqrt(held_out_rows), run.chance_deviation or 0.0)
    if run.lead() <= _STANDARD_ERRORS * deviation:
        return False
    leads = [run.lead(), *run.other_leads]
    return len(leads) == 1 or fmean(leads) > _STANDARD_ERRORS * stdev(leads)


def is_proved(run: Run, risks: Sequence[Risk], accepted: Collection[str] = ()) -> bool:
    """Say whether every risk that was asked about is bounded, and no make-up leaks unasked.

    The `accepted` do not count against it, nor do the labels: leaks are measured beyond them.
    """
    asked = {"membership", "reconstruction"}
    if run.whole_run or run.whole_run_unscored or run.leakage or run.unscored:
        asked |= {"make-up", "attribute"}
    own = (x for x in risks if x.defense == run.defense and x.risk not in ("labels", *accepted))
    return all(x.status == "bounded" for x in own if x.risk in asked or x.status == "leaks")


def shortfall(result: Assessment, defense: str) -> Shortfall | None:
    """Say what that model fails to beat, if anything: guessing, a site alone, or `min_metric`."""
    score, alone, least = (
        result.merit(defense),
        result.median_alone(),
        result.study.get("min_metric"),
    )
    if defense not in result.useful:
        return "guessing"
    if alone is not None and score <= alone:
        return "alone"
    return "least" if least is not None and score < least else None


def best_proved(result: Assessment, accepted: Collection[str]) -> str | None:
    """Return the defense with the best model, of those that are proved and worth the training."""
    proved = (run.defense for run in result.runs if is_proved(run, result.risks, accepted))
    return max((x for x in proved if not shortfall(result, x)), key=result.merit, default=None)


def recommend(runs: Sequence[Run], is_acceptable: Callable[[Run], bool]) -> str | None:
    """Return the acceptable defense that has the best model, if any is acceptable.

    Runs are tried from the best model down and no further than needed, since a try may train.
    """
    best_first = sorted(runs, key=Run.merit, reverse=True)
    return next((run.defense for run in best_first if is_acceptable(run)), None)
