"""A progress bar on standard error, or a line for each stage where that is no terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fedlpl.report.text import printable


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, float], None]]:
    """Yields a function of what is being done and how much of `total` is over."""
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
        task = bar.add_task("", total=total)

        def show(doing: str, done: float) -> None:
            doing = printable(doing)
            if not console.is_terminal and doing != bar.tasks[0].description:
                console.print(f"{done / total:4.0%} {doing}", markup=False, highlight=False)
            bar.update(task, description=doing, completed=done)

        yield show
