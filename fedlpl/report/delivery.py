"""Any result, in the terminal or in its folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedlpl.report import app, assessment_views, bench_views, comparison_views, html, terminal
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import RESULT
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage import output


def save(result: Result | Benchmark, folder: Path, force: bool) -> Path:
    """Write the result and its page, and return the folder that was used."""
    return output.save(
        folder, force, {RESULT: result.to_json(), output.REPORT: _views(result)[0](result)}
    )


def show(result: Result | Benchmark) -> None:
    _views(result)[1](result)


def _views(result: Result | Benchmark) -> tuple[Callable[[Any], str], Callable[[Any], None]]:
    if isinstance(result, Benchmark):
        return bench_views.render, bench_views.show
    if isinstance(result, Assessment):
        return assessment_views.render, assessment_views.show
    if isinstance(result, Comparison):
        return comparison_views.render, comparison_views.show
    return (app.render, app.show) if result.attack else (html.render, terminal.show)
