"""The report of `fedlpl assess`: one page in plain words, for whoever must sign."""

from collections.abc import Iterator
from functools import partial
from itertools import starmap, zip_longest

from fedlpl.metrics.risks import lasting
from fedlpl.report import charts, claims, screen, sections, signing
from fedlpl.report.advice import advice, next_steps
from fedlpl.report.blocks import (
    Bullets,
    Chart,
    Column,
    FirstScreen,
    Folded,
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
    QUESTIONS,
    failures,
    joined,
    name_of,
    points,
    share_within,
)
from fedlpl.results.assessment import RISKS, Assessment, Risk, RiskName
from fedlpl.results.benchmark import WHOLE_RECORDS
from fedlpl.results.simulation import AppAttack, Run, WholeRun

_MAX_SITES = 30
_AUC_MARGIN = 1.13  # over the root of the trials, it is the 95% margin of an AUC at chance
_PARTS = {"label_rate": "its label rates", "absent_values": "the values that it lacks"}


def blocks(result: Assessment) -> list[ReportBlock]:
    """Return the report. The terminal shows only its first screen, and what failed."""
    who = ATTACKERS[result.attacker()]
    opening: list[ReportBlock] = [Heading(f"What {who} can learn", 1), *signing.system(result)]
    if any(risk.example for risk in result.risks):
        warning = "This page shows real records. Leave out --examples before you pass it on."
        opening.append(Paragraph(warning, "warning"))
    digests = (f"Digest of the {name}: {digest}" for name, digest in result.digests.items())
    return [
        *on_the_page(opening),
        *sections.terminal_heading(result),
        _first_screen(result),
        *in_the_terminal(map(Paragraph, failures(result))),
        *next_steps(result),
        *on_the_page([*claims.section(result), *signing.decision(result), *_details(result, who)]),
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
    yield from signing.usefulness(result)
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
            "estimates stay near what the labels suggest. Pass this table on only to those who may "
            "know the sites' make-up."
        )
    yield from people_table([(x.defense, score) for x in result.risks for score in x.scores])
    yield from _examples(result, who)
    yield from sections.threat_model(result)
    if result.search and result.search.changes:
        yield note(
            "That is the system as it was described. The search's finalists train as it chose."
        )
    yield note(
        "A client is a site, and a batch the records behind one step of its training. Probe "
        "clients are made-up test sites. Secure aggregation lets the server see only the sum of a "
        "round's messages. The attacker is told the labels only when it looks for a site's make-up."
    )
    yield Heading("What was not tested")
    yield Bullets(list(_untested(result)))
    yield Folded("For specialists: each guarantee's ε", [*sections.guarantees(result)])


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
        "A server that breaks the protocol, an attack by sites that collude, and anything outside "
        "the messages."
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
        "The app's own code. A recording can refute a guarantee, and cannot prove one."
        if result.attack
        else "Your own code. This is a simulation, whose noise and secure sums are ideal."
    )
    yield from dict.fromkeys(
        f"{QUESTIONS[x.risk]}, with {name_of(x.defense)}: {x.reason}."
        for x in result.risks
        if x.status == "inconclusive" and "--" in str(x.reason)
    )
    doubts = result.attack.doubts if result.attack else ()
    yield from (f"What a real server may learn beyond this, since {doubt}." for doubt in doubts)
    yield from (f"{failure.defense}, which failed: {failure.cause}." for failure in result.failures)
