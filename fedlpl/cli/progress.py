"""A progress bar on standard error, or a line now and then where that is no terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fedlpl.report.text import printable

_SECONDS_APART = 30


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
