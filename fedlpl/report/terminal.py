"""A result in 100 columns."""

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
    return [Text(printable_lines(cell), style="bold red" * (cell == "leaks")) for cell in row]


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


def show(result: Result) -> None:
    out = console()
    show_heading(out, result)
    out.print(table(tables.TRAINING_COLUMNS, tables.training_rows(result)), "")
    if any(run.leakage for run in result.runs):
        leakage = table(tables.LEAKAGE_COLUMNS)
        for run in result.runs:
            leakage.add_row(Text(printable(run.defense), style="bold"))
            for leak in run.leakage:
                secret, *rest = tables.leakage_row(leak)
                leakage.add_row(*cells([f" {secret}", *rest]))
        out.print(leakage, "")
        show_legend(out, tables.LEGEND)
    if rows := tables.group_rows(result):
        out.print("How often a guess is right, or near", table(tables.GROUP_COLUMNS, rows), "")
    show_paragraphs(out, findings(result))
