"""The result of attacking a user's Flower app: in words, in the terminal and as a page."""

from collections.abc import Iterator

from rich.text import Text

from fedlpl.report import charts, tables, terminal
from fedlpl.report.figure import data_uri, styled
from fedlpl.report.html import page
from fedlpl.report.tables import Column
from fedlpl.report.text import printable
from fedlpl.results.simulation import AppAttack, Leakage, Result, Sought

GOOD_AGREEMENT = 0.8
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
    Column("true share"),
)


def heading(result: Result) -> str:
    study, attack = result.study, _attack(result)
    return (
        f"Flower run {attack.run}: {attack.updates:,} updates from {study['clients']:,} clients "
        f"in {study['rounds']:,} rounds"
    )


def leakage_rows(result: Result) -> list[list[str]]:
    return [[tables.leakage_row(leak)[n] for n in _KEPT] for leak in result.runs[0].leakage]


def guess_rows(sought: Sought) -> list[list[str]]:
    return [
        [
            guess.client,
            f"{guess.updates:,}",
            tables.signed(guess.score),
            "unknown" if guess.share is None else f"{guess.share:.0%}",
        ]
        for guess in sought.guesses
    ]


def findings(result: Result) -> list[str]:
    attack, run = _attack(result), result.runs[0]
    leaks = {leak.property: leak for leak in run.leakage}
    reasons = {entry.property: entry.reason for entry in run.unscored}
    paragraphs = []
    for sought in attack.properties:
        if leak := leaks.get(sought.property):
            said = _verdict(leak, attack)
        else:
            said = f"{sought.property} was not scored: {reasons[sought.property]}."
        paragraphs.append(f"{said} {_control(sought, leak)}")
    if not attack.with_truth:
        paragraphs.append(
            "Without the truth, this shows what the server would guess, and by the control "
            "whether clients that train like these can give a property away. It cannot show that "
            "a guess is right, that it rests on more than the clients' labels, or that nothing "
            "leaks. Some client comes first even if all are alike."
        )
    return [*paragraphs, " ".join(_fit(result))]


def show(result: Result) -> None:
    out = terminal.console()
    out.print(printable(heading(result)), style="bold", end="\n\n")
    if rows := leakage_rows(result):
        terminal.show_rows(LEAKAGE_COLUMNS, rows)
        terminal.show_legend(out, tables.LEGEND)
    for sought in _attack(result).properties:
        rows = guess_rows(sought)
        if len(rows) > 2 * _SHOWN_AT_EACH_END + 1:
            rows[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [["..."]]
        out.print(Text(printable(f"Who holds the most of {sought.property}, by the attacker")))
        terminal.show_rows(GUESS_COLUMNS, rows)
    terminal.show_paragraphs(out, findings(result))


def render(result: Result) -> str:
    figures = {}
    with styled():
        if result.runs[0].rankings:
            figures["shares"] = data_uri(charts.rankings(result))
        if result.runs[0].leakage:
            figures["roc"] = data_uri(charts.roc_curves(result))
    return page(
        "app.html",
        result=result,
        heading=heading(result),
        findings=findings(result),
        figures=figures,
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
        return f"The server learns more than the labels tell about {leak.property}: {figures}."
    if not leak.conclusive:
        return (
            f"The test of {leak.property} is INCONCLUSIVE ({figures}): {leak.inconclusive_reason}."
        )
    return (
        f'No leak of {leak.property} beyond the labels was shown: {figures}. That is not "safe": '
        "a run with more clients, or a better attack, may show one."
    )


def _control(sought: Sought, leak: Leakage | None) -> str:
    figures = (
        f"AUC {sought.control_auc:.2f} on {sought.control_updates} made-up updates with "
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
    yield (
        f"On the rows of --data the last model that was sent out is right in {run.accuracy:.1%}; "
        f"guessing gives {run.majority_accuracy:.1%}."
    )
    if attack.agreement < GOOD_AGREEMENT:
        yield (
            "That agreement is POOR, so the attack may be much weaker than a real server's, "
            "whatever the control says. Unless the clients add noise, check that --data is "
            "encoded as in the app, and pass the app's training with --train."
        )
