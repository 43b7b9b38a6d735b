"""The report of a reproduction: in the terminal, and as files."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedlpl.report import html, sections, terminal
from fedlpl.report.blocks import (
    Chart,
    Column,
    Heading,
    Paragraph,
    ReportBlock,
    ReportTable,
    RowGroup,
    note,
    text_column,
)
from fedlpl.report.figure import image, styled
from fedlpl.results.base import RESULT
from fedlpl.results.reproduction import Reproduction
from fedlpl.storage import output
from fedlpl.workflows.reproduce.request import experiment_called

_COLUMNS = (
    text_column("claim"),
    text_column("measured, with 95% intervals"),
    Column("agrees", numeric=False),
)
_AGREES = {True: "yes", False: "NO", None: "cannot tell"}
_LETTERS_AN_INCH = 15


def show(record: Reproduction) -> None:
    """Print the report."""
    terminal.show(_blocks(record, charts=()))


def save(record: Reproduction, folder: Path, force: bool) -> Path:
    """Write the result, its page and its figures, and return the folder that was used."""
    with styled():
        figures = experiment_called(record.experiment).figures(record)
        for figure in figures.values():
            width = round(_LETTERS_AN_INCH * figure.get_figwidth())
            figure.suptitle(textwrap.fill(f"{_title(record)}: {record.size}", width), size=9)
        pictures = {
            f"{name}.png": image(figure, "png", dpi=110, metadata={"Software": None})
            for name, figure in figures.items()
        }
    charts = [
        Chart(name, partial(figures.__getitem__, name), f"Figure {number} of {_title(record)}")
        for number, name in enumerate(figures, start=1)
    ]
    files = {RESULT: record.to_json(), output.REPORT: html.page(_blocks(record, charts))}
    return output.save(folder, force, {**files, **pictures})


def _title(record: Reproduction) -> str:
    return f"{record.experiment} ({experiment_called(record.experiment).source})"


def _blocks(record: Reproduction, charts: Sequence[Chart]) -> list[ReportBlock]:
    rows = [
        [f"Our own check: {x.claim}" if x.ours else x.claim, x.measured, _AGREES[x.agrees]]
        for x in record.findings
    ]
    return [
        Heading(_title(record), 1),
        Paragraph(f"Size: {record.size}.", "note"),
        ReportTable(_COLUMNS, [RowGroup(rows)], spaced=True),
        *(Paragraph(text, "note") for text in (*record.notes, *_failures(record))),
        *charts,
        *sections.repeat_it(record.command),
        note(f"fedlpl {record.version}. result.json has the command of each single run."),
    ]


def _failures(record: Reproduction) -> list[str]:
    failed = [measurement for measurement in record.measurements if measurement.failure]
    causes = {measurement.arm: measurement.failure for measurement in reversed(failed)}
    counts = Counter(measurement.arm for measurement in failed)
    return [
        f"Runs of {arm} that failed: {n}. The first: {causes[arm]}" for arm, n in counts.items()
    ]
