"""A comparison in the terminal and as a page."""

from fedlpl.report import charts, comparison, comparison_charts, tables
from fedlpl.report.figure import data_uri, styled
from fedlpl.report.html import page
from fedlpl.report.terminal import (
    console,
    show_heading,
    show_legend,
    show_paragraphs,
    show_whole_run,
    table,
)
from fedlpl.results.simulation import Comparison


def render(result: Comparison) -> str:
    with styled():
        figures = {}
        if any(run.leakage for run in result.runs):
            figures["frontier"] = data_uri(comparison_charts.frontier(result))
        if any(run.whole_run for run in result.runs):
            figures["growth"] = data_uri(charts.growth(result))
        if any(run.embedding for run in result.runs):
            figures["representations"] = data_uri(comparison_charts.representations(result))
    return page("compare.html", result=result, comparison=comparison, figures=figures)


def show(result: Comparison) -> None:
    out = console()
    show_heading(out, result)
    show_whole_run(out, result)
    shown = [(comparison.columns(result), comparison.rows(result)), comparison.whack_a_mole(result)]
    for columns, rows in filter(None, shown):
        out.print(table(columns, rows), "")
    show_legend(out, [*comparison.LEGEND, *tables.WHOLE_RUN_LEGEND])
    show_paragraphs(out, comparison.findings(result))
    out.print(f"{result.cells_computed} runs were computed, and {result.cells_reused} reused.")
