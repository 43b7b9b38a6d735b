"""The self-contained page: no script, no font, nothing fetched."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from fedlpl.report import charts, proofs, screens, tables
from fedlpl.report.figure import data_uris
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
    return environment.get_template(template).render(tables=tables, proofs=proofs, **values)


def _spelled_out(value: object) -> object:
    """Spell out control characters. What a macro made is a subclass of str, and is done."""
    return printable_lines(value) if type(value) is str else value


def figures(result: Result) -> dict[str, Figure]:
    swept = sweeps(result)
    # A line for every run of a sweep could not be told from the rest, so its last stands for it.
    runs = [*outside(result, swept), *(sweep.points[-1].run for sweep in swept)]
    trained = result.model_copy(update={"runs": runs})
    attacked, drawn = tables.by_attacker(trained), {"learning": charts.learning_curves(trained)}
    if any(run.whole_run for run in runs):
        drawn["growth"] = charts.growth(attacked)
    if any(run.leakage for run in runs):
        drawn |= {"gains": charts.gains(attacked), "roc": charts.roc_curves(attacked)}
    if any(run.timelines for run in runs):
        drawn["timelines"] = charts.timelines(trained)
    if any(run.rankings for run in runs):
        drawn["rankings"] = charts.rankings(trained)
    return drawn | ({"sweep": sweep_figure(result)} if swept else {})


def render(result: Result) -> str:
    return page(
        "simulate.html",
        result=result,
        screen=screens.of_simulation(result),
        findings=findings(result),
        figures=data_uris(figures, result),
    )
