"""Any result's report: in the terminal, in its folder, in a notebook, or as figures."""

from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from fedlpl.config.attack import AttackSettings
from fedlpl.config.parts import OutputSettings
from fedlpl.report import app, assessment, benchmark, comparison, export, html, simulation, terminal
from fedlpl.report.blocks import Chart, FirstScreen, ReportBlock
from fedlpl.report.figure import image, styled
from fedlpl.report.omissions import without_old_claims, without_paths
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import RESULT
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage import output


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


def show(result: Result | Benchmark) -> None:
    """Print the report. Paths stay as typed, since the terminal is not passed around."""
    terminal.show(blocks(result))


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
    return {RESULT: result.to_json(), output.REPORT: page(result)}
