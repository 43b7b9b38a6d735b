"""The report of a reproduction, and the kinds of panel that several experiments draw."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from fedlpl.papers.evidence import Estimate, Pooled, number
from fedlpl.papers.experiment import experiment_called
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
from fedlpl.report.charts import color, image, styled
from fedlpl.results.base import RESULT
from fedlpl.results.reproduction import Reproduction, Size
from fedlpl.storage import output

_COLUMNS = (
    text_column("claim"),
    text_column("measured, with 95% intervals"),
    Column("agrees", numeric=False),
)
_AGREES = {True: "yes", False: "NO", None: "cannot tell"}
_LETTERS_AN_INCH = 15

Arms = Mapping[str, Mapping[str, Pooled]]  # by arm, then by task

_MAX_TASKS_AS_BARS = 3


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


def heat(
    axes: Axes, table: ArrayLike, rows: Sequence[str], columns: Sequence[str], limit: float
) -> None:
    """Draw a heat map with its values written in: red above 0, blue below, and NaN gray."""
    values = np.asarray(table, dtype=float)
    axes.set_facecolor("0.85")
    axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            shade = "white" if abs(value) > 0.6 * limit else "black"
            axes.text(column, row, number(value), ha="center", va="center", size=7, color=shade)
    axes.set_xticks(range(len(columns)), columns, rotation=40, ha="right", size=8)
    axes.set_yticks(range(len(rows)), rows, size=8)
    axes.spines[:].set_visible(False)


def spreads(estimates: Sequence[Estimate]) -> list[list[float]]:
    """Return the intervals as matplotlib's error bars take them."""
    return [
        [max(estimate.value - estimate.low, 0) for estimate in estimates],
        [max(estimate.high - estimate.value, 0) for estimate in estimates],
    ]


def curve(axes: Axes, points: Mapping[float, Estimate], shade: str, label: str) -> None:
    """Draw estimates with their intervals, joined by a line."""
    values, spread = [point.value for point in points.values()], spreads(list(points.values()))
    axes.errorbar(list(points), values, spread, fmt="o-", color=shade, capsize=3, label=label)


def gains_by_arm(
    arms: Arms, size: Size, boxed: Mapping[tuple[str, str], str] | None = None
) -> Figure:
    """Each arm's utility, gains and Δ_Adv. `boxed` marks one secret of an arm and a task."""
    if len(size.tasks) <= _MAX_TASKS_AS_BARS:
        return _bars(arms, size)
    tried = {
        arm: [task for task in size.tasks if task in by_task] or [*size.tasks]
        for arm, by_task in arms.items()
    }
    rows = [len(tasks) for tasks in tried.values()]
    figure = Figure(figsize=(13, 0.4 + 1.6 * len(arms) + 0.27 * sum(rows)))
    grid = figure.subplots(
        len(arms), 3, sharey="row", squeeze=False, width_ratios=(1, 4, 4), height_ratios=rows
    )
    for (arm, by_task), (bars, gains, deltas) in zip(arms.items(), grid, strict=True):
        nothing, tasks = Estimate(np.nan, np.nan, np.nan), tried[arm]
        useful = [by_task[task].utility if task in by_task else nothing for task in tasks]
        widths = [utility.value for utility in useful]
        bars.barh(range(len(useful)), widths, xerr=spreads(useful), color=color(1))
        bars.set(title="utility", xlabel="bits", ylabel="task")
        bars.sharex(grid[0, 0])
        # Any gain exceeds a utility of nothing, so such a row would be red for no reason.
        learned = {task: pooled for task, pooled in by_task.items() if pooled.learned}
        for axes, title, cells in (
            (gains, "gain", {task: pooled.gains for task, pooled in by_task.items()}),
            (deltas, "Δ_Adv", {task: pooled.deltas for task, pooled in learned.items()}),
        ):
            table = [
                [cells.get(task, {}).get(name, nothing).value for name in size.sensitive]
                for task in tasks
            ]
            heat(axes, table, tasks, size.sensitive, limit=0.8)
            axes.set_title(f"{arm}: {title}, in bits")
            for row, task in enumerate(tasks):
                if task not in cells:
                    why = "no better than guessing" if task in by_task else "no result"
                    axes.text(-0.3, row, why, va="center", size=8, color="0.3")
                elif secret := (boxed or {}).get((arm, task)):
                    corner = size.sensitive.index(secret) - 0.5, row - 0.5
                    axes.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=1.5))
    return figure


def _bars(arms: Arms, size: Size) -> Figure:
    figure = Figure(figsize=(9, 1.6 + 3 * len(size.tasks)))
    grid = figure.subplots(len(size.tasks), squeeze=False)
    width = 0.8 / len(arms)
    for task, axes in zip(size.tasks, grid.flat, strict=True):
        secrets = [name for name in size.sensitive if name != task]
        for index, (arm, by_task) in enumerate(arms.items()):
            if task not in by_task:
                continue
            gains, shade = by_task[task].gains, color(index)
            places = [secrets.index(name) + (index + 0.5) * width - 0.4 for name in gains]
            heights, spread = [gain.value for gain in gains.values()], spreads(list(gains.values()))
            axes.bar(places, heights, width, yerr=spread, color=shade, label=f"gain: {arm}")
            utility = by_task[task].utility.value
            axes.axhline(utility, color=shade, linestyle="--", label=f"utility: {arm}")
        crowded = {"rotation": 30, "ha": "right"} if len(secrets) > 5 else {}
        axes.set_xticks(range(len(secrets)), secrets, minor=False, **crowded)
        axes.axhline(0, color="0.5", linewidth=0.8)
        axes.set(title=f"Task {task}: a bar above its line has Δ_Adv > 0", ylabel="bits")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, fontsize=9)
    return figure
