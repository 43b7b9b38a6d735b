"""A comparison in the terminal and as a page."""

from matplotlib.figure import Figure

from fedlpl.report import charts, comparison, comparison_charts, screens, tables
from fedlpl.report.figure import data_uris
from fedlpl.report.html import page
from fedlpl.report.terminal import (
    console,
    show_heading,
    show_leakage,
    show_legend,
    show_paragraphs,
    show_whole_run,
    table,
)
from fedlpl.results.simulation import Comparison


def figures(result: Comparison) -> dict[str, Figure]:
    drawn, attacked = dict[str, Figure](), tables.by_attacker(result)
    if any(run.leakage for run in result.runs):
        drawn |= {"frontier": comparison_charts.frontier(result), "gains": charts.gains(attacked)}
    if any(run.whole_run for run in result.runs):
        drawn["growth"] = charts.growth(attacked)
    if any(run.embedding for run in result.runs):
        drawn["representations"] = comparison_charts.representations(result)
    return drawn


def render(result: Comparison) -> str:
    return page(
        "compare.html",
        result=result,
        screen=screens.of_simulation(result),
        comparison=comparison,
        figures=data_uris(figures, result),
    )


def show(result: Comparison) -> None:
    out = console()
    show_heading(out, result)
    show_whole_run(out, result)
    if any(run.own_attack and run.leakage for run in result.runs):
        show_leakage(out, result)
    shown = [(comparison.columns(result), comparison.rows(result)), comparison.whack_a_mole(result)]
    for columns, rows in filter(None, shown):
        out.print(table(columns, rows), "")
    show_legend(out, [*comparison.LEGEND, *tables.WHOLE_RUN_LEGEND])
    show_paragraphs(out, comparison.findings(result))
    out.print(f"{result.cells_computed} runs were computed, and {result.cells_reused} reused.")
