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

_AT_ONCE, _FIRST_LINE, _LEAST_APART, _MOST_APART = 0.5, 5.0, 10.0, 300.0  # seconds
_LEAST_GAINED, _PAST_START_UP = 0.002, 0.05  # of the work
_START_UP = 30.0  # seconds, in which starting workers would pass for a slow pace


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
    """Show progress. Yields a function of what is being done and how much of `total` is over.

    A log gets a line now and then, and less often as the work goes on.
    """
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        label,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bar:
        task, began = bar.add_task("", total=1), time.monotonic()
        share, at_once, due = 0.0, 0.0, _FIRST_LINE

        def show(doing: str, done: float) -> None:
            nonlocal share, at_once, due
            share, spent = max(share, done / total), time.monotonic() - began
            if spent < _AT_ONCE:  # what a cache or a checkpoint held says nothing of the pace
                at_once = share
            words = printable(doing) + _time_left(spent, share - at_once, 1 - share)
            bar.update(task, description=words, completed=share)
            if spent >= due and not console.is_terminal:
                due = spent + min(max(spent / 4, _LEAST_APART), _MOST_APART)
                console.print(f"{share:4.0%} {words}", markup=False, highlight=False)

        yield show


def _time_left(seconds: float, gained: float, left: float) -> str:
    """Say how long the rest takes at the pace so far, once there is a pace.

    >>> _time_left(10, 0.25, 0.75), _time_left(60, 0.1, 0.9), _time_left(5, 0.01, 0.99)
    (', about 30 s left', ', about 9 min left', '')
    """
    least = _LEAST_GAINED if seconds > _START_UP else _PAST_START_UP
    if seconds < _FIRST_LINE / 2 or gained < least or left <= 0:
        return ""
    rest = seconds * left / gained
    if rest <= 90:
        return f", about {5 * max(round(rest / 5), 1)} s left"
    return (
        f", about {rest / 60:.0f} min left" if rest < 5400 else f", about {rest / 3600:.1f} h left"
    )
