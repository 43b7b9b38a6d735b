"""A result in 100 columns."""

import math
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedlpl.report import tables
from fedlpl.report.findings import findings
from fedlpl.report.text import printable, printable_lines
from fedlpl.results.simulation import Result

WIDTH = 100
_GROWTH_POINTS = 4
_STYLES = {"leaks": "bold red", "inconclusive": "bold yellow"}


def console(stderr: bool = False) -> Console:
    """Prints text as it is, and replaces what the terminal's encoding lacks."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(width=WIDTH, markup=False, highlight=False, emoji=False, stderr=stderr)


def table(columns: Sequence[tables.Column], rows: Iterable[Sequence[str]] = ()) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        grid.add_column(
            printable_lines(column.title),
            justify="right" if column.numeric else "left",
            overflow="fold",
            no_wrap=not column.wraps,
        )
    for row in rows:
        grid.add_row(*cells(row))
    return grid


def cells(row: Sequence[str]) -> list[Text]:
    return [Text(printable_lines(cell), style=_STYLES.get(cell, "")) for cell in row]


def show_rows(
    columns: Sequence[tables.Column], rows: Sequence[Sequence[str]], stderr: bool = False
) -> None:
    console(stderr).print(table(columns, rows), "")


def show_legend(out: Console, legend: Iterable[tuple[str, str]]) -> None:
    for term, meaning in legend:
        out.print(f"{term}: {meaning}", style="dim")
    out.print()


def show_paragraphs(out: Console, paragraphs: Iterable[str]) -> None:
    for paragraph in paragraphs:
        out.print(printable(paragraph), end="\n\n")


def show_heading(out: Console, result: Result) -> None:
    out.print(printable(tables.heading(result)), style="bold")
    for line in tables.bin_lines(result.data):
        out.print(printable(line))
    out.print()


def show_whole_run(out: Console, result: Result) -> None:
    result = tables.by_attacker(result)
    if any(run.whole_run for run in result.runs):
        rows = [(run.defense, map(tables.whole_run_row, run.whole_run)) for run in result.runs]
        out.print("What the whole run leaks", style="bold underline")
        out.print(_by_defense(tables.WHOLE_RUN_COLUMNS, rows), "")
        out.print("AUC as the rounds go by", _growth(result), "")


def show_leakage(out: Console, result: Result) -> None:
    runs = tables.by_attacker(result).runs
    out.print(tables.leakage_title(result), style="bold underline")
    rows = [(run.defense, map(tables.leakage_row, run.leakage)) for run in runs]
    out.print(_by_defense(tables.LEAKAGE_COLUMNS, rows), "")


def show(result: Result) -> None:
    out = console()
    show_heading(out, result)
    show_whole_run(out, result)
    legend = [*tables.WHOLE_RUN_LEGEND] * any(run.whole_run for run in result.runs)
    if any(run.leakage for run in result.runs):
        show_leakage(out, result)
    out.print(table(tables.TRAINING_COLUMNS, tables.training_rows(result)), "")
    if result.runs[0].metrics and (
        result.study.get("metric") or result.runs[0].metric != "accuracy"
    ):
        out.print(table(*tables.metric_table(result)), "")
    if any(run.leakage or run.whole_run for run in result.runs):
        show_legend(out, [*tables.LEGEND, *legend])
    if near := tables.group_rows(result):
        out.print("How often a guess is right, or near", table(tables.GROUP_COLUMNS, near), "")
    show_paragraphs(out, findings(result))


def _by_defense(
    columns: Sequence[tables.Column], runs: Iterable[tuple[str, Iterable[list[str]]]]
) -> Table:
    grid = table(columns)
    for defense, rows in runs:
        grid.add_row(Text(printable(defense), style="bold"))
        for secret, *rest in rows:
            grid.add_row(*cells([f" {secret}", *rest]))
    return grid


def _growth(result: Result) -> Table:
    """Tabulate each run's worst secret. Runs may have been read in different rounds."""
    rows = []
    for run in (run for run in result.runs if run.whole_run):
        worst = max(run.whole_run, key=lambda leak: (leak.auc, sum(x.auc for x in leak.by_round)))
        points = worst.by_round[::-1][:: math.ceil(len(worst.by_round) / _GROWTH_POINTS)][::-1]
        rows.append(
            [run.defense, worst.property, "  ".join(f"{x.round:,}: {x.auc:.2f}" for x in points)]
        )
    titles = "defense", "secret", "after round"
    return table([tables.Column(title, numeric=False, wraps=True) for title in titles], rows)
