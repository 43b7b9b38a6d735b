"""What an assessment tells its reader to do: in plain words, and then in flags."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fedlpl.config.fields import flag
from fedlpl.metrics.risks import is_proved, shortfall
from fedlpl.report import claims
from fedlpl.report.blocks import Bullets, Heading, ReportBlock
from fedlpl.report.screen import answer
from fedlpl.report.words import (
    ATTACKERS,
    METRIC_NAMES,
    QUESTIONS,
    SERVER_NOT_BOUND,
    few_clients,
    in_metric,
    joined,
    name_of,
    spares_the_server,
    title_of,
    uncapitalized,
)
from fedlpl.results.assessment import Assessment
from fedlpl.results.simulation import Run
from fedlpl.storage.output import RECOMMENDED

_CHEAPER = (
    "Noise that hides a whole site costs less with more sites in a round (a hundred or more), "
    "fewer rounds, or a looser limit, which lets more leak."
)


def advice(result: Assessment) -> Iterator[str]:
    """Say what to do, and what it costs, to someone who types no flags."""
    who = ATTACKERS[result.attacker()]
    if claim := claims.claim_of(result):
        yield from claims.advice(result, claim)
        return
    if result.attack:
        yield from _app_advice(result)
        if not result.search:
            return
    if (chosen := _run(result, result.recommended if result.proved else None)) is None:
        yield f"Against {who}, we cannot recommend any of these within all your limits."
        yield from _obstacles(result)
    else:
        yield f"Against {who}, use {_described(result, chosen)}."
        yield from _what_it_leaves(result, chosen)
        yield _cost(result, chosen)
    if offered := _run(result, result.offered):
        yield (
            f"If the sites accept that {who} may learn their make-up, "
            f"{_described(result, offered)} is proved to protect each person within your limits."
        )
        yield _cost(result, offered)
    yield from _sites_alone(result, chosen or offered)
    if chosen or offered:
        yield "The proof assumes that all follow the protocol, and that the app is built right."
    if result.search and (chosen or offered):
        yield "It does not cover this assessment, which used the sites' records together."
    if result.search and result.search.freed:
        yield "A setting that was held fixed is in the way of a better model; see the next steps."


def next_steps(result: Assessment) -> list[ReportBlock]:
    """Return the same for whoever types the commands."""
    steps = [*_steps(result)]
    return [Heading("Next steps", 3), Bullets(steps)] if steps else []


def as_flags(settings: Mapping[str, Any]) -> str:
    """Return settings as they are typed, without those that are left out."""
    typed = ((flag(name), str(value)) for name, value in settings.items() if value is not None)
    return shlex.join(word for pair in typed for word in pair)


def _steps(result: Assessment) -> Iterator[str]:
    search, first = result.search, result.runs[0]
    if first.claim:
        yield from claims.steps(result, first.claim)
        return
    if result.attack:
        yield "If the app adds noise already, name its defense in --defense to have that tested."
    if result.recommended and result.date:
        own = search.changes.get(result.recommended, {}) if search else {}
        flags = as_flags({"defense": result.recommended} | own)
        yield f"Build the app from {RECOMMENDED}. In flags, that system is: {flags}"
    if result.offered:
        yield "To take that risk knowingly, and get the system's file, add --accept make-up."
    if search and search.freed and search.freed_gain:
        yield (
            f"If you can, change {joined(map(flag, search.freed))}. A search that was free to did "
            f"better by {in_metric(first, search.freed_gain)} in {METRIC_NAMES[first.metric]} on "
            f"the tuning rows, with {as_flags(search.freed) or 'the defaults'}."
        )
    if search and search.exhausted and not result.recommended and not result.offered:
        yield "The search ran out of its budget. A higher --effort lets it go on."
    if result.recommended or result.attack or search:
        return
    units = {guarantee.unit for run in result.runs for guarantee in run.guarantees}
    by_person = any(first.unit == "person" for run in result.runs for first in run.guarantees[:1])
    if "person" in units and not by_person:
        yield "People have several records here, so try --defense dp-sgd:epsilon=1,unit=person."
    if result.study["share"] != "activations":
        yield "Leave out --defense, and fedlpl searches for a system that is within your limits."


def _run(result: Assessment, defense: str | None) -> Run | None:
    return next((run for run in result.runs if run.defense == defense), None)


def _described(result: Assessment, run: Run) -> str:
    name = title_of(result, run.defense)
    if not (result.search and (changes := result.search.changes.get(run.defense))):
        return name
    model = " with a linear model" * (changes.get("model") == "linear")
    return f"{name}{model} over {result.terms[run.defense]['rounds']:,} rounds"


def _what_it_leaves(result: Assessment, chosen: Run) -> Iterator[str]:
    open_risks = [
        x.risk for x in result.risks if x.defense == chosen.defense and x.status != "bounded"
    ]
    said = "It is the most useful one that we found to be proved within your limits"
    if accepted := [QUESTIONS[x].lower() for x in open_risks if x in result.accepted()]:
        said += f", except for {joined(accepted)}, which it does not hide and you accept"
    yield f"{said}."
    for risk in (x for x in result.risks if x.defense == chosen.defense and x.status == "leaks"):
        if risk.risk in result.accepted():
            said = answer(chosen, risk, ATTACKERS[result.attacker()])
            yield f"Under it, {uncapitalized(said)}"
    if spares_the_server(chosen):
        yield SERVER_NOT_BOUND
    if rest := [QUESTIONS[x].lower() for x in open_risks if x not in result.accepted()]:
        yield f"It is not proved to hide {joined(rest)}."


def _cost(result: Assessment, run: Run) -> str:
    first = result.runs[0]
    others = [] if run is first else [f"{_score(result, first)} with {name_of(first.defense)}"]
    if (alone := result.median_alone()) is not None:
        others.append(f"{in_metric(run, alone)} for the median site alone")
    against = f", against {joined(others)}" if others else ""
    return f"The model's {METRIC_NAMES[run.metric]} is then {_score(result, run)}{against}."


def _score(result: Assessment, run: Run) -> str:
    return in_metric(run, result.merit(run.defense))


def _sites_alone(result: Assessment, run: Run | None) -> Iterator[str]:
    if run is None:
        return
    by_site = next((x.by_site for x in result.usefulness if x.defense == run.defense), None)
    overall = sum(site.score >= result.merit(run.defense) for site in result.alone)
    pairs = ((x.own_score, by_site[x.site]) for x in result.alone if by_site)
    on_own = sum(alone >= ours for alone, ours in pairs if alone is not None and ours is not None)
    if overall or on_own:
        yield (
            f"Of {len(result.alone):,} sites that we trained alone, {overall:,} did as well that "
            f"way for everyone, and {on_own:,} for people like their own, where luck counts more."
        )


def _app_advice(result: Assessment) -> Iterator[str]:
    yield "Nothing is proved of the app against the server, so we cannot recommend it as recorded."
    if result.search:
        yield "We simulated defenses on its own model and its clients' records."
        return
    yield (
        "A recording cannot show what a defense would change. To compare some, give fedlpl the "
        "clients' records, describe the system by its flags, or record the app again with one."
    )


def _obstacles(result: Assessment) -> Iterator[str]:
    proved = [run for run in result.runs if is_proved(run, result.risks, result.accepted())]
    for run in proved:
        name = title_of(result, run.defense)
        rest = "all that you do not accept" if result.accepted() else "all"
        yield f"Under {name} {rest} is within your limits, but {_short(result, run)}."
    if not proved:
        yield "None is proved to be within your limits."
    if any(risk.status == "not shown" for risk in result.risks) and not result.offered:
        yield "An attack that failed is no reason to recommend one."
    for run in result.runs:
        for_people = run not in proved and is_proved(run, result.risks, ["make-up"])
        if for_people and shortfall(result, run.defense):
            name = title_of(result, run.defense)
            yield (
                f"Under {name} each person is protected, but not a site's make-up, and "
                f"{_short(result, run)}."
            )
    if any(guarantee.unit == "site" for run in result.runs for guarantee in run.guarantees):
        yield "A site is several clients here, and noise that hides one client does not hide it."
    if result.offered:
        return
    short = {shortfall(result, run.defense) for run in result.runs if run.guarantees}
    if short - {"guessing"} == {"alone"}:
        yield "Within these limits, most sites do as well by training alone and sending nothing."
    if few_clients(result):
        yield _CHEAPER


def _short(result: Assessment, run: Run) -> str:
    """Say what its model falls short of."""
    score = f"the model's {METRIC_NAMES[run.metric]} of {_score(result, run)}"
    match shortfall(result, run.defense):
        case "alone":
            alone = in_metric(run, result.median_alone() or 0.0)
            return f"{score} is no better than the median site's alone ({alone})"
        case "least":
            return (
                f"{score} is under the {in_metric(run, result.study['min_metric'])} that you need"
            )
    return "the model is not clearly better than guessing"
