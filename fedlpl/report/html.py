"""The self-contained page: no script, no font, nothing fetched."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlpl.report import charts, tables
from fedlpl.report.figure import data_uri, styled
from fedlpl.report.findings import findings
from fedlpl.result import Result


def page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("fedlpl.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(tables=tables, **values)


def render(result: Result) -> str:
    with styled():
        figures = {"learning": data_uri(charts.learning_curves(result))}
        if any(run.leakage for run in result.runs):
            figures["gains"] = data_uri(charts.gains(result))
            figures["roc"] = data_uri(charts.roc_curves(result))
    return page("simulate.html", result=result, findings=findings(result), figures=figures)
