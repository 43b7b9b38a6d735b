"""Any result: in the terminal, in its folder, in a notebook, or as figures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fedlpl.config.attack import AttackSettings
from fedlpl.config.parts import OutputSettings
from fedlpl.report import (
    app,
    assessment,
    assessment_views,
    bench_views,
    comparison_views,
    export,
    html,
    screens,
    terminal,
)
from fedlpl.report.earlier import without_old_claims
from fedlpl.report.figure import image, styled
from fedlpl.report.paths import without_paths
from fedlpl.report.screen import Screen
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import RESULT
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage import output


class _Views(NamedTuple):
    render: Callable[[Any], str]
    show: Callable[[Any], None]
    figures: Callable[[Any], dict[str, Figure]]
    screen: Callable[[Any], Screen] = screens.of_simulation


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


def show(result: Result | Benchmark) -> None:
    _views(result).show(result)


def figures(result: Result | Benchmark) -> dict[str, Figure]:
    with styled():
        drawn = _views(result).figures(result)
    for figure in drawn.values():  # without pyplot, a notebook does not know how to show one
        vars(figure)["_repr_png_"] = partial(image, figure, "png")
    return drawn


def in_a_notebook(result: Result | Benchmark) -> str:
    return html.page("notebook.html", screen=_views(result).screen(_drawn(result)))


def _drawn(result: Result | Benchmark) -> Result | Benchmark:
    return without_paths(without_old_claims(result))


def _files(result: Result | Benchmark) -> dict[str, str]:
    return {RESULT: result.to_json(), output.REPORT: _views(result).render(_drawn(result))}


def _views(result: Result | Benchmark) -> _Views:
    if isinstance(result, Benchmark):
        return _Views(
            bench_views.render, bench_views.show, bench_views.figures, screens.of_benchmark
        )
    if isinstance(result, Assessment):
        views = assessment_views
        return _Views(views.render, views.show, views.figures, assessment.screen)
    if isinstance(result, Comparison):
        return _Views(comparison_views.render, comparison_views.show, comparison_views.figures)
    if result.attack:
        return _Views(app.render, app.show, app.figures)
    return _Views(html.render, terminal.show, html.figures)
