"""An assessment in the terminal and as a page."""

from fedlpl.report import assessment, charts
from fedlpl.report.figure import data_uri, styled
from fedlpl.report.html import page
from fedlpl.report.terminal import console, show_heading, show_legend, show_paragraphs, table
from fedlpl.results.assessment import Assessment


def render(result: Assessment) -> str:
    with styled():
        probed = any(run.whole_run for run in result.runs)
        growth = data_uri(charts.growth(result)) if probed else None
    return page("assess.html", result=result, text=assessment, growth=growth)


def show(result: Assessment) -> None:
    out, first = console(), result.runs[0]
    show_heading(out, result)
    out.print(table(*assessment.grid(result)), "")
    show_legend(out, assessment.LEGEND)
    failed = (f"{each.defense} failed: {each.cause}." for each in result.failures)
    found = (
        f"With {assessment.name_of(first.defense)}: {' '.join(assessment.answers(result, first))}"
    )
    show_paragraphs(out, [found, " ".join(assessment.advice(result)), *failed])
