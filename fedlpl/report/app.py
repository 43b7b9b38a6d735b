"""The result of attacking a user's app: in words, in the terminal and as a page."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from rich.text import Text

from fedlpl.report import charts, screens, tables, terminal
from fedlpl.report.figure import data_uris
from fedlpl.report.findings import own_attack_in_words
from fedlpl.report.html import page
from fedlpl.report.tables import Column
from fedlpl.report.text import printable
from fedlpl.results.simulation import AppAttack, Leakage, Result, Sought, WholeRun

_SHOWN_AT_EACH_END = 3

# An app's inputs are its own affair, and nothing is proved of it.
_KEPT = [
    n for n, c in enumerate(tables.LEAKAGE_COLUMNS) if c.title not in ("model", "proved\nbound")
]
LEAKAGE_COLUMNS = [tables.LEAKAGE_COLUMNS[position] for position in _KEPT]
GUESS_COLUMNS = (
    Column("client", numeric=False),
    Column("updates"),
    Column("score"),
    Column("estimated share"),
    Column("true share"),
)


def heading(result: Result) -> str:
    study, attack = result.study, _attack(result)
    return (
        f"Run {attack.run}: {attack.updates:,} updates from {study['clients']:,} clients "
        f"in {study['rounds']:,} rounds"
    )


def leakage_rows(result: Result) -> list[list[str]]:
    """Return a row for the real clients, and one for the probes."""
    rows = []
    for own, run in enumerate(tables.by_attacker(result).runs):
        for leak in (*run.leakage, *run.whole_run):
            rows.append([tables.leakage_row(leak)[n] for n in _KEPT])
            rows[-1][0] += "\n(probes)" * isinstance(leak, WholeRun) + "\n(your attacker)" * own
    return rows


def guess_rows(sought: Sought) -> list[list[str]]:
    return [
        [
            guess.client,
            f"{guess.updates:,}",
            tables.signed(guess.score),
            "" if guess.estimated_share is None else f"{guess.estimated_share:.0%}",
            "unknown" if guess.share is None else f"{guess.share:.0%}",
        ]
        for guess in sought.guesses
    ]


def findings(result: Result) -> list[str]:
    attack, run = _attack(result), result.runs[0]
    leaks = {leak.property: leak for leak in run.leakage}
    probed = {leak.property: leak for leak in run.whole_run}
    reasons = {entry.property: entry.reason for entry in run.unscored}
    paragraphs = attack.assumptions[:1] if attack.view != "server" else []
    for sought in attack.properties:
        if leak := leaks.get(sought.property):
            said = [_verdict(leak, attack)]
        else:
            said = [
                f"On the real clients {sought.property} was not scored: {reasons[sought.property]}."
            ]
        if probes := probed.get(sought.property):
            said.append(_on_probes(probes, attack, leak))
        paragraphs.append(" ".join([*said, _control(sought, leak or probes)]))
    if not attack.with_truth:
        paragraphs.append(
            "Without the truth, this shows what the attacker would guess, and by the control "
            "whether clients that train like these can give a property away. It cannot show that "
            "a guess is right, that it rests on more than the clients' labels, or that nothing "
            "leaks. Some client comes first even if all are alike, and the estimates assume "
            "that the clients together have the same share as --data."
        )
    paragraphs += filter(None, [" ".join(own_attack_in_words(run))])
    return [*paragraphs, " ".join(_fit(result))]


def show(result: Result) -> None:
    out = terminal.console()
    out.print(printable(heading(result)), style="bold", end="\n\n")
    if rows := leakage_rows(result):
        terminal.show_rows(LEAKAGE_COLUMNS, rows)
        terminal.show_legend(out, tables.LEGEND)
    for sought in _attack(result).properties:
        if not (rows := guess_rows(sought)):
            continue
        if len(rows) > 2 * _SHOWN_AT_EACH_END + 1:
            rows[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [["..."]]
        out.print(Text(printable(f"Who holds the most of {sought.property}, by the attacker")))
        terminal.show_rows(GUESS_COLUMNS, rows)
    terminal.show_paragraphs(out, findings(result))


def figures(result: Result) -> dict[str, Figure]:
    drawn = {"shares": charts.rankings(result)} if result.runs[0].rankings else {}
    if result.runs[0].leakage:
        drawn["roc"] = charts.roc_curves(tables.by_attacker(result))
    return drawn


def render(result: Result) -> str:
    return page(
        "app.html",
        result=result,
        screen=screens.of_simulation(result),
        heading=heading(result),
        who=_who(_attack(result)),
        findings=findings(result),
        figures=data_uris(figures, result),
        leakage=(LEAKAGE_COLUMNS, leakage_rows(result)),
        guess_columns=GUESS_COLUMNS,
        guess_rows=guess_rows,
    )


def _attack(result: Result) -> AppAttack:
    assert result.attack is not None
    return result.attack


def _verdict(leak: Leakage, attack: AppAttack) -> str:
    figures = (
        f"over {leak.trials:,} {'updates' if attack.by_round else 'clients'} its AUC is "
        f"{leak.auc:.2f}, against {leak.label_only_auc:.2f} from the labels alone"
    )
    if leak.verdict == "leaks":
        return f"{_who(attack)} learns more than the labels tell about {leak.property}: {figures}."
    if leak.verdict == "inconclusive":
        return (
            f"The test of {leak.property} is INCONCLUSIVE ({figures}): {leak.inconclusive_reason}."
        )
    return (
        f'No leak of {leak.property} beyond the labels was shown: {figures}. That is not "safe": '
        "a run with more clients, or a better attack, may show one."
    )


def _who(attack: AppAttack) -> str:
    return "Whoever sees the unmasked updates" if attack.view == "before masking" else "The server"


def _on_probes(leak: WholeRun, attack: AppAttack, real: Leakage | None) -> str:
    figures = f"AUC {leak.auc:.2f} on {leak.trials:,} probes of {leak.probe_records:,} records"
    rests = "That rests on the imitation: probes train as the shadow clients do."
    if leak.verdict == "leaks":
        learns = f"{_who(attack)} learns more than the labels tell about probe clients"
        return f"{learns} ({figures}). {rests}"
    if leak.verdict != "inconclusive":
        return f'No leak was shown on probe clients ({figures}), which is not "safe". {rests}'
    said = real and real.inconclusive_reason == leak.inconclusive_reason
    why = " too" if said else f": {leak.inconclusive_reason}"
    return f"The test on probe clients ({figures}) is INCONCLUSIVE{why}. {rests}"


def _control(sought: Sought, leak: Leakage | None) -> str:
    figures = (
        f"AUC {sought.control_auc:.2f} on {sought.control_updates} made-up clients with "
        "matched labels, half of them with the property planted"
    )
    if sought.control_passed:
        return f"The positive control passed ({figures})."
    if leak and leak.verdict == "leaks":
        return f"The positive control failed ({figures}), so the true leak may be larger."
    return (
        f"The positive control FAILED ({figures}). The inputs may not show the property, or such "
        "training may hide it, or this attacker may be too weak here; draw no comfort from it."
    )


def _fit(result: Result) -> Iterator[str]:
    attack, run = _attack(result), result.runs[0]
    yield f"Shadow clients train by {attack.imitation}."
    yield f"Their first update agrees with the real ones to a cosine of {attack.agreement:.2f}."
    if attack.whole_model:
        yield (
            f"On the rows of --data the last model that was sent out has {run.metric} "
            f"{run.merit():.3f}; guessing gives {run.merit_of_guessing():.3f}."
        )
    yield from attack.assumptions[1:]
    said = {leak.inconclusive_reason for leak in (*run.leakage, *run.whole_run)}
    for doubt in attack.doubts:
        if doubt not in said:
            yield f"{_who(attack)} may learn more than our attacker, since {doubt}."
