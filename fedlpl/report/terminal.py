"""Draws blocks in the terminal, within 100 columns, and shows progress there."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from fedlpl.common.words import printable, printable_lines
from fedlpl.report.blocks import (
    Bullets,
    FirstScreen,
    Heading,
    Legend,
    Paragraph,
    ReportBlock,
    ReportTable,
)

WIDTH = 100
_VERDICT_STYLES = {"leaks": "bold red", "inconclusive": "bold yellow"}

_SECONDS_APART = 30


def console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is, and replaces what its encoding lacks."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(width=WIDTH, markup=False, highlight=False, emoji=False, stderr=stderr)


def show(blocks: Iterable[ReportBlock], stderr: bool = False) -> None:
    """Print the blocks, but for those that need a page."""
    out = console(stderr)
    for block in blocks:
        if block.only != "page":
            _draw(out, block)


def _draw(out: Console, block: ReportBlock) -> None:
    match block:
        case Heading(level=1):
            out.print(printable(block.text), style="bold", end="\n\n")
        case Heading():
            out.print(printable(block.text), style="bold underline" if block.level == 2 else "bold")
        case Paragraph():
            out.print(printable(block.text), end="\n\n")
        case Bullets():
            out.print("\n".join(f"- {printable(item)}" for item in block.items), end="\n\n")
        case Legend():
            lines = (printable(f"{term}: {meaning}") for term, meaning in block.terms)
            out.print("\n".join(lines), style="dim", end="\n\n")
        case ReportTable():
            out.print(_table(block), "")
        case FirstScreen():
            _draw(out, block.grid)
            _draw(out, block.legend)
            _draw(out, Heading(block.about, 3))
            _draw(out, Bullets(block.answers))
            _draw(out, Paragraph(block.advice))


def _table(table: ReportTable) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    if table.spaced:
        drawn.leading = 1
    shown = {at: column for at, column in enumerate(table.columns) if not column.page_only}
    for column in shown.values():
        drawn.add_column(
            printable_lines(column.title),
            justify="right" if column.numeric else "left",
            overflow="fold",
            no_wrap=not column.wraps,
        )
    for group in table.groups:
        if group.title:
            drawn.add_row(Text(printable(group.title), style="bold"))
        indent = " " if group.title else ""
        for row in group.rows:
            first, *rest = (cell for at, cell in enumerate(row) if at in shown)
            drawn.add_row(_cell(indent + first), *map(_cell, rest))
    return drawn


def _cell(text: str) -> Text:
    return Text(printable_lines(text), style=_VERDICT_STYLES.get(text, ""))


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, float], None]]:
    """Show progress. Yields a function of what is being done and how much of `total` is over."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bar:
        task, printed = bar.add_task("", total=total), time.monotonic()

        def show(doing: str, done: float) -> None:
            doing = printable(doing)
            nonlocal printed
            news = doing != bar.tasks[0].description or time.monotonic() > printed + _SECONDS_APART
            if news and not console.is_terminal:
                printed = time.monotonic()
                console.print(f"{done / total:4.0%} {doing}", markup=False, highlight=False)
            bar.update(task, description=doing, completed=done)

        yield show
