"""An assessment in plain words, for the terminal and the page alike."""

from collections.abc import Iterator

from fedlpl.metrics.risks import is_proved, lasting
from fedlpl.report.answers import ATTACKERS, QUESTIONS, answer, name_of
from fedlpl.report.findings import few_clients
from fedlpl.report.proofs import spares_the_server
from fedlpl.report.screen import Screen, cost, lead, limits_in_words, terms
from fedlpl.report.tables import METRIC_NAMES, Column, in_metric
from fedlpl.results.assessment import RISKS, Assessment, Risk, RiskName
from fedlpl.results.simulation import AppAttack, Run

_MAX_SITES = 30
_LITTLE = 0.5
_CHEAPER = (
    "Noise that hides a whole site costs less with more sites in a round (a hundred or more), "
    "fewer rounds, or a looser limit, which lets more leak."
)


def screen(result: Assessment) -> Screen:
    first, study = result.runs[0], result.study
    statuses = {
        QUESTIONS[name]: [risk_of(result, run, name).status for run in result.runs]
        for name in RISKS
    }
    return Screen(
        lead=lead(result),
        defenses=[run.defense for run in result.runs],
        statuses=statuses,
        cost=cost(result, result.useful),
        answers=answers(result, first),
        advice=" ".join(advice(result)),
        limits=limits_in_words(study["max_run_gain"], study["max_membership"]),
        chosen=result.recommended,
        terms=terms(result.runs),
        attacker=result.attacker(),
    )


def risk_of(result: Assessment, run: Run, name: RiskName) -> Risk:
    return next(x for x in result.risks if (x.defense, x.risk) == (run.defense, name))


def answers(result: Assessment, run: Run) -> list[str]:
    """Return a sentence for each question."""
    said = {name: answer(run, risk_of(result, run, name), result.attacker()) for name in RISKS}
    if risk_of(result, run, "reconstruction").status == "leaks":
        said["reconstruction"] += " A rebuilt record also shows that its person took part."
    return list(said.values())


def advice(result: Assessment) -> Iterator[str]:
    """Say what to do, and what it costs."""
    first, who = result.runs[0], ATTACKERS[result.attacker()]
    if result.attack:
        yield from _app_advice()
        return
    chosen = next((x for x in result.runs if x.defense == result.recommended), None)
    if chosen is None or not result.proved:
        yield f"Against {who}, we cannot recommend any of these configurations."
        yield from _obstacles(result)
        return
    yield f"Against {who}, use {chosen.defense}."
    yield "It is the most useful configuration that is proved to be within your limits."
    if spares_the_server(chosen):
        yield "Nothing binds the server, which sees every message before the noise is added."
    if chosen is not first:
        yield (
            f"The model's {METRIC_NAMES[first.metric]} is then "
            f"{in_metric(chosen, chosen.merit())}, "
            f"against {in_metric(first, first.merit())} with {name_of(first.defense)}."
        )
        blind = first.merit_of_guessing()
        if 0 < (kept := chosen.merit() - blind) < _LITTLE * (first.merit() - blind):
            yield (
                f"That keeps only {kept / (first.merit() - blind):.0%} of its lead over guessing, "
                "so check that it is still of use."
            )
            yield from _for_people_only(result)
            yield from [_CHEAPER] * any(few_clients(result))
    if risk_of(result, chosen, "labels").status != "bounded":
        yield "It is not proved to hide the labels."


def _app_advice() -> Iterator[str]:
    yield "Nothing is proved of the app against the server, so we cannot recommend it as recorded."
    yield (
        "A recording cannot show what a defense would change. To compare some, describe the "
        "system to fedlpl assess by its flags, or record the app again with one."
    )


def _obstacles(result: Assessment) -> Iterator[str]:
    proved = [run.defense for run in result.runs if is_proved(run, result.risks)]
    if proved:
        yield (
            f"Only {' and '.join(proved)} can be proved to be within your limits, and there the "
            "model is not clearly better than guessing."
        )
    if any(risk.status == "not shown" for risk in result.risks):
        yield "An attack that failed is no reason to recommend one."
    yield from _for_people_only(result)
    units = {guarantee.unit for run in result.runs for guarantee in run.guarantees}
    by_person = any(x.unit == "person" for run in result.runs for x in run.guarantees[:1])
    if "person" in units and not by_person:
        yield "People have several records here, so try --defense dp-sgd:epsilon=1,unit=person."
    if "site" in units:
        yield "A site is several clients here, and noise that hides one client does not hide it."
    if any(few_clients(result)):
        yield _CHEAPER
    elif not proved and "client" not in units:
        yield "Try --defense distributed-dp, with gradients or updates of equal weight."


def _for_people_only(result: Assessment) -> Iterator[str]:
    for run in result.runs:
        hides_people = risk_of(result, run, "membership").status == "bounded"
        if hides_people and not is_proved(run, result.risks) and run.defense in result.useful:
            labels = ", nor how many have each label" * (
                risk_of(result, run, "labels").status == "leaks"
            )
            yield (
                f"{run.defense} hides each person from {ATTACKERS[result.attacker()]}, but not a "
                f"site's make-up{labels}."
            )


def site_table(result: Assessment) -> tuple[list[Column], list[list[str]]] | None:
    """Tabulate what the attacker takes each site's make-up to be, in the system as it is."""
    if len(result.sites) > _MAX_SITES:
        return None
    if result.attack:
        return _app_sites(result.attack)
    if not (leaks := [leak for leak in result.runs[0].whole_run if leak.shares]):
        return None
    columns = [
        Column("site", numeric=False),
        Column("records"),
        *(Column(x.property) for x in leaks),
    ]
    rows = [
        [site, f"{size:,}", *(f"{leak.shares[at]:.0%}" for leak in leaks)]
        for at, (site, size) in enumerate(zip(result.sites, result.data.client_rows, strict=True))
    ]
    blind = [f"{100 * leak.errors()[1]:.1f} points" for leak in leaks]
    errors = [f"{100 * leak.errors()[0]:.1f} points" for leak in leaks]
    return columns, [
        *rows,
        ["off on average by", "", *errors],
        ["without the messages, off by", "", *blind],
    ]


def _app_sites(attack: AppAttack) -> tuple[list[Column], list[list[str]]]:
    cells: dict[str, list[str]] = {}
    for sought in attack.properties:
        for guess in sought.guesses:
            true = "" if guess.share is None else f" (truly {guess.share:.0%})"
            cells.setdefault(guess.client, []).append(f"{guess.estimated_share or 0:.0%}{true}")
    columns = [Column("site", numeric=False), *(Column(x.property) for x in attack.properties)]
    return columns, [[site, *own] for site, own in cells.items()]


def untested(result: Assessment) -> Iterator[str]:
    asked = list(dict.fromkeys(leak.property for run in result.runs for leak in lasting(run)))
    yield f"Any part of a site's make-up but {', '.join(asked)}." if asked else "A site's make-up."
    yield (
        "A server that breaks the protocol, sites that collude, and anything outside the messages."
    )
    yield (
        "Most single messages. Unless an attack follows the whole run, it rebuilds records from "
        "about 8 of them, and counts the labels in about 30."
    )
    if result.attacker() != "server":
        yield "What the server learns."
    yield (
        "People with several rows that no column ties together. A proof about a person covers all "
        "their rows only if --group can tell whose they are."
    )
    yield (
        "Any guarantee of the app's own. If it adds noise, its proof is not checked here."
        if result.attack
        else "Your own code. This is a simulation, whose noise and secure sums are ideal."
    )
    doubts = result.attack.doubts if result.attack else ()
    yield from (f"What a real server may learn beyond this, since {doubt}." for doubt in doubts)
    yield from (f"{x.defense}, which failed: {x.cause}." for x in result.failures)
