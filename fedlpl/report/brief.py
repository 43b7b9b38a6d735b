"""A simulation on one screen of the terminal: what leaks under each defense, and at what cost."""

from collections.abc import Iterator, Sequence

from fedlpl.common.words import listed
from fedlpl.report import sections, simulation
from fedlpl.report.blocks import Column, Paragraph, ReportBlock, ReportTable, text_column
from fedlpl.report.words import (
    ATTACKERS,
    METRIC_NAMES,
    SERVER_NOT_BOUND,
    at_most,
    by_attacker,
    in_metric,
    leak_in_words,
    name_of,
    observer_of,
    spares_the_server,
    uncapitalized,
)
from fedlpl.results.simulation import Leakage, Result, Run

_MAX_NAMED = 4
_SAYS_NOTHING = 0.995  # as a bound on a chance, or in bits on a yes-or-no secret


def blocks(result: Result) -> list[ReportBlock]:
    """Return the table, the answer in sentences, and all that qualifies it."""
    said = [" ".join(_answer(result)), *_by_run(result), *simulation.qualifications(result)]
    more = "Every secret's figures are in the report, and --verbose prints them."
    return [
        *sections.terminal_heading(result),
        _table(result),
        *map(Paragraph, [*filter(None, said), more]),
    ]


def _table(result: Result) -> ReportTable:
    runs, first = by_attacker(result).runs, result.runs[0]
    single = all(leak.messages_per_trial == 1 for run in runs for leak in run.leakage)
    guessing = in_metric(first, first.merit_of_guessing())
    columns = {
        text_column("defense"): [run.defense for run in runs],
        text_column("over the whole run"): [_verdicts(run.whole_run) for run in runs],
        text_column("from one message" if single else "from real clients"): [
            _verdicts(run.leakage) for run in runs
        ],
        text_column("proved"): ["\n".join(_proved(run)) for run in runs],
        Column(f"{METRIC_NAMES[first.metric]}\n(guess: {guessing})"): [
            in_metric(run, run.merit()) for run in runs
        ],
    }
    telling = {title: cells for title, cells in columns.items() if any(cells)}
    return ReportTable.of([*telling], map(list, zip(*telling.values(), strict=True)))


def _verdicts(findings: Sequence[Leakage]) -> str:
    """Name the secrets under each verdict, and the highest AUC of those that leak."""
    lines = []
    for verdict in ("leaks", "inconclusive", "not shown"):
        if own := [finding for finding in findings if finding.verdict == verdict]:
            names = listed([finding.about for finding in own], _MAX_NAMED)
            lines.append(
                verdict
                if len(own) == len(findings) > 1 and verdict != "leaks"
                else f"{verdict}: {names}"
            )
    if aucs := [finding.auc for finding in findings if finding.verdict == "leaks"]:
        lines[0] += f" (AUC {'up to ' * (len(aucs) > 1)}{max(aucs):.2f})"
    return "\n".join(line for line in lines if len(lines) == 1 or not line.startswith("not shown"))


def _proved(run: Run) -> Iterator[str]:
    if run.membership_bound is not None and run.membership_bound < _SAYS_NOTHING:
        yield f"finds at most {at_most(run.membership_bound)} of members"
    for what, findings in (("a site", run.whole_run), ("a message", run.leakage)):
        bounds = [x.gain_bound_bits for x in findings if x.gain_bound_bits is not None]
        if bounds and max(bounds) < _SAYS_NOTHING:
            yield f"{what}: at most {max(bounds):.2f} bits"


def _answer(result: Result) -> Iterator[str]:
    runs, who = result.runs, ATTACKERS[result.attacker()]
    if not any(run.whole_run or run.leakage for run in runs):
        yield "No secret could be scored." if runs[0].unscored else "No attack was run."
        return
    leaking = [x for x in runs if any(y.verdict == "leaks" for y in (*x.whole_run, *x.leakage))]
    if not leaking:
        yield f"No leak to {who} was shown beyond what the labels tell."
        return
    where = f"with {listed([name_of(run.defense) for run in leaking], _MAX_NAMED)}"
    if len(leaking) == len(runs) > 1:
        where = "under every defense that was tried"
    yield f"Secrets leak to {who}, beyond what the labels tell, {where}."
    findings = [*leaking[0].whole_run, *leaking[0].leakage]
    said = leak_in_words(findings, observer_of(result, findings[0].observer))
    yield f"With {name_of(leaking[0].defense)}, {uncapitalized(said)}"
    if any((run.membership_bound or 1) < _SAYS_NOTHING for run in runs):
        yield "A bound on members is at 1% false alarms, for ordinary training, and hides no site."


def _by_run(result: Result) -> Iterator[str]:
    """Say what the table has no place for."""
    for run in result.runs:
        said = [*simulation.caveats(run), *simulation.witness(run)]
        if spares_the_server(run):
            said.append(SERVER_NOT_BOUND)
        if said:
            yield f"With {name_of(run.defense)}: {' '.join(said)}"
