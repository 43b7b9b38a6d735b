"""An assessment in the terminal and as a page."""

from matplotlib.figure import Figure

from fedlpl.report import assessment, charts
from fedlpl.report.figure import data_uris
from fedlpl.report.html import page
from fedlpl.report.terminal import console, show_heading, show_legend, show_paragraphs, table
from fedlpl.results.assessment import Assessment


def figures(result: Assessment) -> dict[str, Figure]:
    return {"growth": charts.growth(result)} if any(x.whole_run for x in result.runs) else {}


def render(result: Assessment) -> str:
    return page(
        "assess.html",
        result=result,
        screen=assessment.screen(result),
        text=assessment,
        figures=data_uris(figures, result),
    )


def show(result: Assessment) -> None:
    out, screen = console(), assessment.screen(result)
    show_heading(out, result)
    out.print(table(*screen.grid()), "")
    show_legend(out, screen.legend())
    failed = (f"{each.defense} failed: {each.cause}." for each in result.failures)
    show_paragraphs(out, [" ".join([screen.about(), *screen.answers]), screen.advice, *failed])
