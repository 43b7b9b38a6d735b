"""The self-contained page: no script, no font, nothing fetched."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlpl.report import charts, tables
from fedlpl.report.figure import data_uri, styled
from fedlpl.report.findings import findings
from fedlpl.report.sweep import outside, sweeps
from fedlpl.report.sweep_figure import sweep_figure
from fedlpl.report.text import printable_lines
from fedlpl.results.simulation import Result


def page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("fedlpl.report"),
        autoescape=True,
        finalize=_spelled_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(tables=tables, **values)


def _spelled_out(value: object) -> object:
    """Spell out control characters. What a macro made is a subclass of str, and is done."""
    return printable_lines(value) if type(value) is str else value


def render(result: Result) -> str:
    swept = sweeps(result)
    # A line for every run of a sweep could not be told from the rest, so its last stands for it.
    runs = [*outside(result, swept), *(sweep.points[-1].run for sweep in swept)]
    drawn = result.model_copy(update={"runs": runs})
    with styled():
        figures = {"learning": data_uri(charts.learning_curves(drawn))}
        if any(run.whole_run for run in runs):
            figures["growth"] = data_uri(charts.growth(drawn))
        if any(run.leakage for run in runs):
            figures["gains"] = data_uri(charts.gains(drawn))
            figures["roc"] = data_uri(charts.roc_curves(drawn))
        if any(run.timelines for run in runs):
            figures["timelines"] = data_uri(charts.timelines(drawn))
        if any(run.rankings for run in runs):
            figures["rankings"] = data_uri(charts.rankings(drawn))
        if swept:
            figures["sweep"] = data_uri(sweep_figure(result))
    return page("simulate.html", result=result, findings=findings(result), figures=figures)
