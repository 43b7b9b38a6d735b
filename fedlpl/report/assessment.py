"""The report of `fedlpl assess`: one page in plain words, for whoever must sign."""

from collections.abc import Iterator
from functools import partial
from itertools import starmap, zip_longest

from fedlpl.metrics.risks import is_proved, lasting
from fedlpl.report import charts, screen, sections
from fedlpl.report.blocks import (
    Bullets,
    Chart,
    Column,
    FirstScreen,
    Heading,
    Paragraph,
    RebuiltRecords,
    ReportBlock,
    ReportTable,
    in_the_terminal,
    note,
    on_the_page,
)
from fedlpl.report.people import people_table
from fedlpl.report.words import (
    ATTACKERS,
    METRIC_NAMES,
    QUESTIONS,
    SERVER_NOT_BOUND,
    failures,
    few_clients,
    in_metric,
    joined,
    name_of,
    points,
    share_within,
    spares_the_server,
)
from fedlpl.results.assessment import RISKS, Assessment, Risk, RiskName
from fedlpl.results.benchmark import WHOLE_RECORDS
from fedlpl.results.simulation import AppAttack, Run, WholeRun

_MAX_SITES = 30
_LITTLE = 0.5
_AUC_MARGIN = 1.13  # over the root of the trials, it is the 95% margin of an AUC at chance
_PARTS = {"label_rate": "its label rates", "absent_values": "the values that it lacks"}
_CHEAPER = (
    "Noise that hides a whole site costs less with more sites in a round (a hundred or more), "
    "fewer rounds, or a looser limit, which lets more leak."
)


def blocks(result: Assessment) -> list[ReportBlock]:
    """Return the report. The terminal shows only its first screen, and what failed."""
    who = ATTACKERS[result.attacker()]
    opening: list[ReportBlock] = [Heading(f"What {who} can learn", 1)]
    if any(risk.example for risk in result.risks):
        warning = "This page shows real records. Leave out --examples before you pass it on."
        opening.append(Paragraph(warning, "warning"))
    digests = (f"Digest of the {name}: {digest}" for name, digest in result.digests.items())
    return [
        *on_the_page(opening),
        *sections.terminal_heading(result),
        _first_screen(result),
        *in_the_terminal(map(Paragraph, failures(result))),
        *on_the_page(_details(result, who)),
        *sections.provenance(result, *digests),
    ]


def _first_screen(result: Assessment) -> FirstScreen:
    runs, study = result.runs, result.study
    names = _asked(result)
    statuses = {QUESTIONS[x]: [_risk(result, run, x).status for run in runs] for x in names}
    limits = screen.limits_in_words(study["max_run_gain"], study["max_membership"])
    return screen.first_screen(result, statuses, _answers(result, runs[0]), advice(result), limits)


def _details(result: Assessment, who: str) -> Iterator[ReportBlock]:
    first, *others = result.runs
    if others:
        yield Heading("Under each defense")
    for run in others:
        yield Heading(name_of(run.defense), 3)
        yield Bullets(_answers(result, run))
    yield Heading("The evidence")
    if trials := [leak.trials for run in result.runs for leak in run.whole_run]:
        yield Chart(
            "growth",
            partial(charts.growth, result),
            f"For each secret and defense, how well {who} tells sites apart against the number of "
            "rounds",
            f"Shown one test site that has the property and one that has not, how often {who} "
            "picks rightly (the AUC): 0.5 is guessing, and 1 is always. It can grow as the rounds "
            f"add up. Chance alone moves a line by about {_AUC_MARGIN / trials[0] ** 0.5:.1f}.",
        )
    if sites := _site_table(result):
        yield Heading(
            f"What {who} takes each site's make-up to be, with {name_of(first.defense)}", 3
        )
        yield sites
        yield note(
            "In brackets is the attacker's own 95% interval. Where the messages say little, its "
            "estimates stay near what the labels suggest."
        )
    yield from people_table([(x.defense, score) for x in result.risks for score in x.scores])
    yield from _examples(result, who)
    yield from sections.threat_model(result)
    yield note(
        "A client is a site, and a batch the records behind one step of its training. Probe "
        "clients are made-up test sites. Secure aggregation lets the server see only the sum of a "
        "round's messages. The attacker is told the labels only when it looks for a site's make-up."
    )
    yield Heading("What was not tested")
    yield Bullets(list(_untested(result)))
    yield from sections.guarantees(result)


def _examples(result: Assessment, who: str) -> Iterator[ReportBlock]:
    examples = [(risk.defense, risk.example) for risk in result.risks if risk.example]
    if not examples:
        yield note(
            "This page shows no real record. One made with --examples would, beside what "
            f"{who} rebuilt."
        )
    for defense, pairs in examples:
        yield Heading(f"A record and what {who} rebuilt, with {name_of(defense)}", 3)
        yield RebuiltRecords(pairs, brief=True)


def _asked(result: Assessment) -> list[RiskName]:
    """An earlier release asked fewer."""
    return [name for name in RISKS if any(risk.risk == name for risk in result.risks)]


def _risk(result: Assessment, run: Run, name: RiskName) -> Risk:
    return next(risk for risk in result.risks if (risk.defense, risk.risk) == (run.defense, name))


def _answers(result: Assessment, run: Run) -> list[str]:
    """Return a sentence for each question."""
    who = ATTACKERS[result.attacker()]
    said = {name: screen.answer(run, _risk(result, run, name), who) for name in _asked(result)}
    rebuilt = _risk(result, run, "reconstruction")
    whole = (score for score in rebuilt.scores if score.metric.startswith(WHOLE_RECORDS))
    if rebuilt.status == "leaks" and any(score.verdict == "leaks" for score in whole):
        said["reconstruction"] += " A rebuilt record also shows that its person took part."
    return list(said.values())


def advice(result: Assessment) -> Iterator[str]:
    """Say what to do, and what it costs."""
    first, who = result.runs[0], ATTACKERS[result.attacker()]
    if result.attack:
        yield from _app_advice()
        return
    chosen = next((run for run in result.runs if run.defense == result.recommended), None)
    if chosen is None or not result.proved:
        yield f"Against {who}, we cannot recommend any of these configurations."
        yield from _obstacles(result)
        return
    yield f"Against {who}, use {chosen.defense}."
    yield "It is the most useful configuration that is proved to be within your limits."
    if spares_the_server(chosen):
        yield SERVER_NOT_BOUND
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
            if few_clients(result):
                yield _CHEAPER
    if _risk(result, chosen, "labels").status != "bounded":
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
    by_person = any(first.unit == "person" for run in result.runs for first in run.guarantees[:1])
    if "person" in units and not by_person:
        yield "People have several records here, so try --defense dp-sgd:epsilon=1,unit=person."
    if "site" in units:
        yield "A site is several clients here, and noise that hides one client does not hide it."
    if few_clients(result):
        yield _CHEAPER
    elif not proved and "client" not in units:
        yield "Try --defense distributed-dp, with gradients or updates of equal weight."


def _for_people_only(result: Assessment) -> Iterator[str]:
    for run in result.runs:
        hides_people = _risk(result, run, "membership").status == "bounded"
        if hides_people and not is_proved(run, result.risks) and run.defense in result.useful:
            labels_leak = _risk(result, run, "labels").status == "leaks"
            labels = ", nor their labels" if labels_leak else ""
            yield (
                f"{run.defense} hides each person from {ATTACKERS[result.attacker()]}, but not a "
                f"site's make-up{labels}."
            )


def _site_table(result: Assessment) -> ReportTable | None:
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
        *(Column(leak.property) for leak in leaks),
    ]
    inside = [at for at in range(len(result.sites)) if at not in result.runs[0].stayed_out]
    sites = [result.sites[at] for at in inside]
    sizes = [f"{result.data.client_rows[at]:,}" for at in inside]
    titles = ["off on average by", "without the messages, off by", "intervals that hold the truth"]
    by_column = [*sites, *titles], [*sizes, *[""] * len(titles)], *map(_site_cells, leaks)
    # An older result has no intervals, and so lacks the last row.
    return ReportTable.of(columns, map(list, zip(*by_column, strict=False)))


def _site_cells(leak: WholeRun) -> list[str]:
    """Return each site's estimate, and then how good those are."""
    sites = starmap(share_within, zip_longest(leak.shares, leak.share_intervals or ()))
    covered = [] if leak.share_coverage is None else [f"{leak.share_coverage:.0%}"]
    return [*sites, *map(points, leak.errors()), *covered]


def _app_sites(attack: AppAttack) -> ReportTable:
    cells: dict[str, list[str]] = {}
    for sought in attack.properties:
        for guess in sought.guesses:
            true = "" if guess.share is None else f" (truly {guess.share:.0%})"
            estimate = share_within(guess.estimated_share or 0, guess.interval)
            cells.setdefault(guess.client, []).append(estimate + true)
    columns = [Column("site", numeric=False), *(Column(x.property) for x in attack.properties)]
    return ReportTable.of(columns, ([site, *shares] for site, shares in cells.items()))


def _untested(result: Assessment) -> Iterator[str]:
    asked = list(dict.fromkeys(leak.property for run in result.runs for leak in lasting(run)))
    asked += dict.fromkeys(
        _PARTS[x.metric] for risk in result.risks for x in risk.scores if x.metric in _PARTS
    )
    yield f"Any part of a site's make-up but {joined(asked)}." if asked else "A site's make-up."
    yield (
        "A server that breaks the protocol, sites that collude, and anything outside the messages."
    )
    yield (
        "Most people. The search for all of a message's records takes about 8 messages, and the "
        "tests of who took part and of one person's secret take some hundreds of people."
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
    yield from (f"{failure.defense}, which failed: {failure.cause}." for failure in result.failures)
