"""The proved bound, the measured gain and the utility against epsilon, on one scale of bits."""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedlpl.report.figure import color
from fedlpl.report.sweep import EpsilonSweep, sweeps
from fedlpl.report.tables import amount
from fedlpl.results.simulation import Result, Run

_MAX_COLUMNS = 5
_LINEAR_BITS = 0.25  # gains and utilities lie near zero, while bounds reach many bits
_BOUND, _GAIN, _UTILITY = "black", color(0), color(1)
_BEYOND = "more than a perfect attack gains"


def sweep_figure(result: Result) -> Figure:
    """A panel for each mechanism. The result must hold a sweep."""
    found = sweeps(result)
    plain = next((run for run in result.runs if run.defense == "none" and run.leakage), None)
    columns = min(len(found), _MAX_COLUMNS)
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(9.0, 1.4 + 4.4 * rows))
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for unused in grid.flat[len(found) :]:
        unused.remove()
    for axes, sweep in zip(grid.flat, found, strict=False):
        _draw(axes, sweep, plain)
    _set_scales(figure, found)
    for axes, sweep in zip(figure.axes, found, strict=True):
        ceiling = max(leak.gain_ceiling_bits for p in sweep.points for leak in p.run.leakage)
        axes.axhspan(ceiling, axes.get_ylim()[1], color="0.93", zorder=0, label=_BEYOND)
    figure.supylabel(f"bits (logarithmic beyond ±{_LINEAR_BITS:g})", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _draw(axes: Axes, sweep: EpsilonSweep, plain: Run | None) -> None:
    points = sweep.points
    epsilons = [point.epsilon for point in points]
    lows, highs = zip(*(point.worst.gain_interval for point in points), strict=True)
    axes.axhline(0, color="0.8", linewidth=0.8)
    axes.plot(epsilons, [p.bound_bits for p in points], "v-", color=_BOUND, label="proved bound")
    gains = [point.worst.gain_bits for point in points]
    axes.vlines(epsilons, lows, highs, color=_GAIN, linewidth=5, alpha=0.35)
    axes.plot(epsilons, gains, "o-", color=_GAIN, label="measured gain, with 95% interval")
    if plain:
        undefended = max(leak.gain_bits for leak in plain.leakage)
        axes.axhline(undefended, color=_GAIN, linestyle=":", label="gain with no defense")
    utilities = [point.run.utility_bits for point in points]
    axes.plot(epsilons, utilities, "s-", color=_UTILITY, markersize=4.5, label="utility")
    if plain:
        axes.axhline(
            plain.utility_bits, color=_UTILITY, linestyle=":", label="utility with no defense"
        )
    covers = textwrap.fill(f"bound on {points[0].run.bound_covers}", 26)
    axes.set_title(textwrap.fill(sweep.mechanism, 18), fontweight="bold", fontsize=11, pad=28)
    axes.text(0.5, 1.01, covers, transform=axes.transAxes, ha="center", va="bottom", fontsize=8)
    axes.set_xlabel("ε a message (nats)")


def _set_scales(figure: Figure, found: list[EpsilonSweep]) -> None:
    axes = figure.axes[0]  # the others share its scales
    epsilons = sorted({point.epsilon for sweep in found for point in sweep.points})
    axes.set_xscale("log")
    axes.set_xticks(epsilons, [amount(epsilon) for epsilon in epsilons])
    axes.set_xlim(epsilons[0] / 1.6, epsilons[-1] * 1.6)
    low = min(-0.02, *(1.2 * panel.dataLim.ymin for panel in figure.axes))
    high = max(1.2, *(1.4 * panel.dataLim.ymax for panel in figure.axes))
    axes.set_yscale("symlog", linthresh=_LINEAR_BITS, linscale=1.1)
    powers = [2.0**power for power in range(0, 12, 2)]
    ticks = [*(-power for power in powers), -0.25, -0.1, 0, 0.1, 0.25, *powers]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    axes.set_ylim(low, high)
    axes.minorticks_off()
