"""The tables that more than one report shows."""

import math
from collections.abc import Iterable, Mapping, Sequence

from fedlpl.report.blocks import Column, Legend, ReportTable, RowGroup, text_column
from fedlpl.report.words import METRIC_NAMES, by_attacker, privacy_spent, signed
from fedlpl.results.simulation import Data, Leakage, Result, Run, WholeRun

_Cells = Mapping[str, str | None]  # by column; None where there is nothing to say

_LEAKAGE_COLUMNS = (
    text_column("secret"),
    Column("model", numeric=False),
    Column("AUC"),
    Column("label\nAUC"),
    Column("funda-\nmental"),
    Column("gain"),
    Column("95% interval"),
    Column("proved\nbound"),
    Column("Δ_Adv"),
    Column("verdict", numeric=False),
)
_WHOLE_RUN_COLUMNS = (
    text_column("secret"),
    Column("AUC"),
    Column("computed\nAUC"),
    Column("gain"),
    Column("95% interval"),
    Column("proved\nbound"),
    Column("share\nerror"),
    Column("by labels\nalone"),
    Column("verdict", numeric=False),
)
READING_COLUMNS = (
    text_column("column"),
    Column("read as", numeric=False),
    Column("role", numeric=False),
    text_column("values"),
)
_GROWTH_POINTS = 4
_MAX_CLIENTS_LISTED = 30


def leakage(result: Result) -> ReportTable:
    """Tabulate what real clients' messages leak, by defense."""
    runs = by_attacker(result).runs
    groups = [(x.defense, _leakage_note(x), [_cells(result, y) for y in x.leakage]) for x in runs]
    return _by_defense(_LEAKAGE_COLUMNS, groups)


def whole_run(result: Result) -> ReportTable:
    """Tabulate what all of a probe client's messages leak, by defense."""
    runs = by_attacker(result).runs
    groups = [(run.defense, "", [_cells(result, leak) for leak in run.whole_run]) for run in runs]
    return _by_defense(_WHOLE_RUN_COLUMNS, groups)


def leakage_legend(result: Result) -> Legend:
    """Explain the columns of `leakage`."""
    terms = {
        "AUC": "how well the attacker ranks yes above no (chance is 0.5); label AUC uses labels "
        "only",
        "fundamental": "bits that the labels alone give away, which no defense can remove",
        "gain": "bits that the message adds to the labels; 1 bit doubles the chance of a right "
        "guess",
        "utility": "the same measure for the task; Δ_Adv is gain minus utility",
        "leaks": "the gain or the excess in AUC is above 0, at 95% over one defense's tests",
    }
    if not result.attack and any(run.leakage for run in result.runs):
        terms["model"] = "whether the attribute is one of the model's inputs, or withheld from it"
    return Legend(list(terms.items()))


def whole_run_legend(result: Result) -> Legend:
    """Explain the columns that `whole_run` has for this result."""
    columns = {column.title for column in whole_run(result).columns}
    terms = {}
    if not result.attack:
        terms["whole run"] = (
            "by all its messages, does half of a client's data have the property, or none?"
        )
    if "computed\nAUC" in columns:
        terms["computed AUC"] = (
            "what the best linear attacker would reach, worked out where Gaussian noise dominates"
        )
    terms["gain"] = "here 1 bit is a right guess every time, so a bound of 1.00 says nothing"
    if "share\nerror" in columns:
        terms["share error"] = (
            "points by which the attacker misses a real client's share of the property"
        )
    terms["inconclusive"] = "no leak was shown, but the test had no power to show one"
    return Legend(list(terms.items()))


def _by_defense(
    columns: Sequence[Column], groups: Sequence[tuple[str, str, list[_Cells]]]
) -> ReportTable:
    """Make a table of titles, notes and rows, less the columns in which no row has a cell."""
    every_row = [row for _, _, rows in groups for row in rows]
    kept = [column for column in columns if any(row.get(column.title) for row in every_row)]
    return ReportTable(
        kept,
        [
            RowGroup([[row.get(x.title) or "-" for x in kept] for row in rows], title, note)
            for title, note, rows in groups
            if rows
        ],
    )


def _cells(result: Result, leak: Leakage) -> _Cells:
    cells = {
        "secret": leak.about if leak.values == 2 else f"{leak.about} ({leak.values} values)",
        "AUC": f"{leak.auc:.3f}",
        "label\nAUC": f"{leak.label_only_auc:.3f}",
        "funda-\nmental": f"{leak.fundamental_bits:.2f}",
        "gain": signed(leak.gain_bits),
        "95% interval": " to ".join(map(signed, leak.gain_interval)),
        "Δ_Adv": signed(leak.delta_adv_bits),
        "verdict": leak.verdict,
    }
    if not result.attack:  # an app's inputs are its own affair, and nothing is proved of it
        bound = leak.gain_bound_bits
        cells["model"] = "input" if leak.model_input else "withheld"
        cells["proved\nbound"] = "-" if bound is None else f"{bound:.2f}"
    if isinstance(leak, WholeRun) and leak.computed_auc is not None:
        cells["computed\nAUC"] = f"{leak.computed_auc:.3f}"
    if isinstance(leak, WholeRun) and leak.share_error is not None:
        error, blind_error = leak.errors()
        cells["share\nerror"] = f"{100 * error:.1f}"
        cells["by labels\nalone"] = f"{100 * blind_error:.1f}"
    return cells


def _leakage_note(run: Run) -> str:
    notes = []
    if run.naive:
        notes.append(f"naive gains: {', '.join(signed(score.gain_bits) for score in run.naive)}")
    if run.bound_covers:
        notes.append(f"the bound holds for {run.bound_covers}")
    return f"({'; '.join(notes)})" if notes else ""


def growth(result: Result) -> ReportTable:
    """Tabulate the AUC of each run's worst secret as the rounds go by, at a few of them."""
    rows = []
    for run in by_attacker(result).runs:
        if run.whole_run:
            worst = max(
                run.whole_run, key=lambda leak: (leak.auc, sum(at.auc for at in leak.by_round))
            )
            step = math.ceil(len(worst.by_round) / _GROWTH_POINTS)
            points = reversed(worst.by_round[::-step])
            rows.append(
                [run.defense, worst.about, "  ".join(f"{x.round:,}: {x.auc:.2f}" for x in points)]
            )
    return ReportTable.of([*map(text_column, ("defense", "secret", "after round"))], rows)


def near_guesses(result: Result) -> ReportTable:
    """Tabulate accuracy on the exact value, and on those that `focal` treats as similar to it."""
    rows = []
    for run in result.runs:
        for leak in run.leakage:
            if not leak.groups:
                continue
            scores = [("exactly", leak.attack_accuracy, leak.label_only_accuracy)]
            scores += [(x.group, x.attack_accuracy, x.label_only_accuracy) for x in leak.groups]
            for guessed, ours, blind in scores:
                rows.append([run.defense, leak.about, guessed, f"{ours:.3f}", f"{blind:.3f}"])
    names = map(text_column, ("defense", "secret", "guessed"))
    return ReportTable.of([*names, Column("attacker"), Column("labels only")], rows)


def training(result: Result) -> ReportTable:
    """Tabulate what each defense costs, and what it proves."""
    columns = [
        text_column("defense"),
        Column("accuracy"),
        Column("utility"),
        text_column("privacy spent (ε in nats)"),
    ]
    rows = []
    for run in result.runs:
        spent = "\n".join(privacy_spent(run, result.attacker()))
        merits = [f"{run.accuracy:.3f}", f"{run.utility_bits:.2f}"]
        if result.attack and not result.attack.whole_model:
            merits = ["-", "-"]
        rows.append([run.defense, *merits, spent])
    return ReportTable.of(columns, rows)


def metrics(result: Result) -> ReportTable:
    """Tabulate every metric, and the range of the chosen one over the clients."""
    first = result.runs[0]
    columns = [text_column("defense")]
    columns += [Column(METRIC_NAMES[name].replace(" ", "\n")) for name in first.metrics]
    columns.append(Column(f"{METRIC_NAMES[first.metric]}\nby client"))

    def row(
        name: str, scores: Mapping[str, float], clients: Iterable[Mapping[str, float]]
    ) -> list[str]:
        chosen = [client[first.metric] for client in clients if first.metric in client]
        spread = f"{min(chosen):z.3f} to {max(chosen):z.3f}" if chosen else "-"
        return [name, *(_score(scores, metric) for metric in first.metrics), spread]

    rows = [row(run.defense, run.metrics, run.client_metrics) for run in result.runs]
    return ReportTable.of(columns, [*rows, row("(guessing)", first.guessing_metrics, ())])


def client_metrics(result: Result) -> ReportTable | None:
    """Tabulate the chosen metric for each client, unless they are too many to read."""
    runs, sizes = [run for run in result.runs if run.client_metrics], result.data.client_rows
    if not runs or len(sizes) > _MAX_CLIENTS_LISTED:
        return None
    columns = [text_column("site"), Column("records")]
    columns += [Column(run.defense, wraps=True) for run in runs]
    rows = []
    for client, size in enumerate(sizes):
        scores = (_score(run.client_metrics[client], run.metric) for run in runs)
        rows.append([result.data.site(client), f"{size:,}", *scores])
    return ReportTable.of(columns, rows)


def _score(scores: Mapping[str, float], metric: str) -> str:
    return f"{scores[metric]:z.3f}" if metric in scores else "-"


def reading(data: Data) -> ReportTable:
    """Tabulate how each column of the user's own file was read."""
    rows = ([column.name, column.kind, column.role, column.detail] for column in data.columns)
    return ReportTable.of(READING_COLUMNS, rows)
