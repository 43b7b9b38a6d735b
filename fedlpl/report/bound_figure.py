"""Utility against γ: the feasible region, the best channels, and randomized response."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedlpl.report.bound import BoundReport
from fedlpl.report.figure import color, image, styled
from fedlpl.theory.frontier import Frontier


def frontier_image(report: BoundReport, curves: Frontier, image_format: str) -> bytes:
    """Return the figure as a file's bytes."""
    with styled():
        return image(frontier_figure(report, curves), image_format, dpi=150)


def frontier_figure(report: BoundReport, curves: Frontier) -> Figure:
    """Draw the most utility for each limit on leakage, and where the user's channel lies."""
    found, gammas = report.analysis, curves.gamma_bits
    own_utility = found.shannon_utility_bits if report.order == 1 else found.utility_bits
    figure = Figure(figsize=(7.2, 4.8))
    axes = figure.subplots()
    _draw_region(axes, curves, found.assumption_a)
    axes.plot(gammas, curves.best_bits, color=color(0), linewidth=2.5, label="best channel")
    for utilities, shade, dashes, subject in (
        (curves.guess_response_bits, color(1), "--", "best guess of Y"),
        (curves.input_response_bits, color(2), "-.", "input"),
    ):
        label = f"randomized response on the {subject}"
        axes.plot(gammas, utilities, color=shade, linestyle=dashes, label=label)
    label = "your channel" + (" (it also uses the label)" if found.depends_on_label else "")
    leakage = found.conditional_maximal_leakage_bits
    axes.plot(leakage, own_utility, "o", color="black", clip_on=False, zorder=5, label=label)
    top = 1.15 * max(curves.input_utility_bits, own_utility) or 1.0
    axes.set(
        xlim=(0, gammas[-1]),
        ylim=(-0.015 * top, top),  # a curve at 0 would hide behind the axis
        xlabel="γ, conditional maximal leakage (bits)",
        ylabel=f"utility of order {'1' if report.order == 1 else '∞'} (bits)",
        title="The most utility for each limit on leakage",
    )
    figure.legend(loc="outside lower center", ncols=2, fontsize=9)
    return figure


def _draw_region(axes: Axes, curves: Frontier, assumption_a: bool) -> None:
    ceiling, end = curves.input_utility_bits, curves.gamma_bits[-1]
    corners = np.array([0, min(ceiling, end), end])
    if assumption_a:
        heights, label = np.minimum(corners, ceiling), "feasible region: at most γ and X's utility"
        diagonal = "utility = γ"
    else:
        heights, label = np.full(3, ceiling), "feasible region: at most X's utility"
        diagonal = "utility = γ (no limit: Assumption A fails)"
    axes.fill_between(corners, heights, color="0.92", linewidth=0, label=label)
    axes.plot([0, end], [0, end], color="0.45", linestyle=":", linewidth=1, label=diagonal)
