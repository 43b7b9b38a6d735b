"""A reproduction in the terminal, and as files."""

import textwrap
from collections import Counter
from pathlib import Path

from fedlpl.report import html, terminal
from fedlpl.report.figure import data_uri, image, styled
from fedlpl.report.tables import Column
from fedlpl.report.text import printable
from fedlpl.results.base import RESULT
from fedlpl.results.reproduction import Reproduction
from fedlpl.storage import output
from fedlpl.workflows.reproduce.request import experiment_called

_COLUMNS = (
    Column("claim", numeric=False, wraps=True),
    Column("measured, with 95% intervals", numeric=False, wraps=True),
    Column("agrees", numeric=False),
)
_VERDICTS = {True: "yes", False: "NO", None: "cannot tell"}
_LETTERS_AN_INCH = 15


def heading(record: Reproduction) -> str:
    return f"{record.experiment} ({experiment_called(record.experiment).source})"


def rows(record: Reproduction) -> list[tuple[str, str, str]]:
    return [
        ("Our own check: " * each.ours + each.claim, each.measured, _VERDICTS[each.agrees])
        for each in record.findings
    ]


def notes(record: Reproduction) -> list[str]:
    failed = [each for each in record.measurements if each.failure]
    causes = {each.arm: each.failure for each in reversed(failed)}
    counts = Counter(each.arm for each in failed)
    return [
        *record.notes,
        *(f"Runs of {arm} that failed: {n}. The first: {causes[arm]}" for arm, n in counts.items()),
    ]


def show(record: Reproduction) -> None:
    out = terminal.console()
    out.print(printable(heading(record)), style="bold")
    out.print(printable(f"Size: {record.size}."), end="\n\n")
    grid = terminal.table(_COLUMNS, rows(record))
    grid.leading = 1
    out.print(grid, "")
    terminal.show_paragraphs(out, notes(record))


def save(record: Reproduction, folder: Path, force: bool) -> Path:
    with styled():
        figures = experiment_called(record.experiment).figures(record)
        for figure in figures.values():
            width = round(_LETTERS_AN_INCH * figure.get_figwidth())
            figure.suptitle(textwrap.fill(f"{heading(record)}: {record.size}", width), size=9)
        pictures = {
            f"{name}.png": image(figure, "png", dpi=110, metadata={"Software": None})
            for name, figure in figures.items()
        }
        drawings = [data_uri(figure) for figure in figures.values()]
    page = html.page(
        "reproduce.html",
        heading=heading(record),
        result=record,
        columns=_COLUMNS,
        rows=rows(record),
        notes=notes(record),
        figures=drawings,
        datasets=[],
    )
    files = {RESULT: record.to_json(), output.REPORT: page}
    return output.save(folder, force, {**files, **pictures})
