"""Any result's report: in the terminal, in its folder, in a notebook, or as figures."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedlpl.common.paths import outside_folders, replaced
from fedlpl.config.attack import AttackSettings
from fedlpl.config.parts import OutputSettings
from fedlpl.report import (
    app,
    assessment,
    benchmark,
    brief,
    comparison,
    export,
    html,
    simulation,
    terminal,
)
from fedlpl.report.blocks import Chart, FirstScreen, ReportBlock
from fedlpl.report.charts import image, styled
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import RESULT
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage import output

_AGAIN = "an earlier release proved its bound for one record or one client only; run it again"


def blocks(result: Result | Benchmark) -> list[ReportBlock]:
    """Return the result's report, as blocks that the terminal and the page both draw."""
    result = without_old_claims(result)
    if isinstance(result, Benchmark):
        return benchmark.blocks(result)
    if isinstance(result, Assessment):
        return assessment.blocks(result)
    if isinstance(result, Comparison):
        return comparison.blocks(result)
    return app.blocks(result) if result.attack else simulation.blocks(result)


def show(result: Result | Benchmark, in_brief: bool = False) -> None:
    """Print the report. Paths stay as typed, since the terminal is not passed around."""
    terminal.show(
        brief.blocks(result) if in_brief and isinstance(result, Result) else blocks(result)
    )


def page(result: Result | Benchmark) -> str:
    """Return the report as a self-contained page."""
    return html.page(blocks(without_paths(result)))


def in_a_notebook(result: Result | Benchmark) -> str:
    """Return the report's first screen as HTML."""
    report = blocks(without_paths(result))
    return html.fragment([block for block in report if isinstance(block, FirstScreen)])


def figures(result: Result | Benchmark) -> dict[str, Figure]:
    """Draw the report's figures, by name."""
    result = without_paths(result)
    with styled():
        if isinstance(result, Benchmark):
            drawn = benchmark.figures(result)
        else:
            drawn = {x.name: x.draw() for x in blocks(result) if isinstance(x, Chart)}
    for figure in drawn.values():  # without pyplot, a notebook does not know how to show one
        vars(figure)["_repr_png_"] = partial(image, figure, "png")
    return drawn


def save(result: Result | Benchmark, folder: Path, force: bool) -> Path:
    """Write the result and its page, and return the folder that was used."""
    traced = bool(result.study.get("keep_trace"))
    return output.save(folder, force, _files(result), export.has_examples(result), traced)


def save_as_asked(result: Result | Benchmark, settings: OutputSettings | AttackSettings) -> Path:
    """Save it where the settings say, or in a new folder. A trace that was attacked stays."""
    folder = settings.out or output.new_folder_name()
    if isinstance(settings, OutputSettings):
        return save(result, folder, settings.force)
    private, reading = settings.examples or export.has_examples(result), settings.folder
    return output.save(folder, settings.force, _files(result), private, reading=reading)


def _files(result: Result | Benchmark) -> dict[str, str]:
    files = {RESULT: result.to_json(), output.REPORT: page(result)}
    study_file = result.study_file() if isinstance(result, Assessment) else None
    return files | ({output.RECOMMENDED: study_file} if study_file else {})


def without_paths(result: Result | Benchmark) -> Result | Benchmark:
    """Return the result with no path outside the working folder, since a page is passed around.

    That includes the paths of code, which a result keeps in the names of its plug-ins.
    """
    named = [*result.study.values(), *shlex.split(result.command)]
    if isinstance(result, Benchmark):  # a suite's file may name more
        named += [[entry.attack, entry.defense, entry.model] for entry in result.results]
    return replaced(result, outside_folders(named))


def without_old_claims(result: Result | Benchmark) -> Result | Benchmark:
    """Return the result with no bound on a person or a site, if an earlier release stored it."""
    if "examples" in result.study and not _has_old_guarantee(result):
        return result
    changes: dict[str, Any]
    if isinstance(result, Benchmark):
        changes = {"results": [x.model_copy(update={"bound": None}) for x in result.results]}
        return result.model_copy(update=changes)
    unbounded = {"membership_bound": None, "reconstruction_bound": None}
    changes = {"runs": [run.model_copy(update=unbounded) for run in result.runs]}
    if isinstance(result, Assessment):
        unproved = {"status": "inconclusive", "reason": _AGAIN}
        risks = (
            x.model_copy(update=unproved) if x.status == "bounded" else x for x in result.risks
        )
        changes |= {"risks": list(risks), "recommended": None, "proved": False}
    return result.model_copy(update=changes)


def _has_old_guarantee(result: Result | Benchmark) -> bool:
    runs = () if isinstance(result, Benchmark) else result.runs
    return any(not guarantee.public for run in runs for guarantee in run.guarantees)
