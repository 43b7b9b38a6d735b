"""A comparison's figures."""

import math
import textwrap

import numpy as np
from matplotlib.figure import Figure

from fedlpl.report.figure import color
from fedlpl.report.tables import METRIC_NAMES
from fedlpl.report.text import printable
from fedlpl.results.simulation import Compared, Comparison

_WIDTH = 9.0
_COLUMNS = 4
_MARKERS = {
    "a proved bound on the gain": "s",
    "an ε, but no bound on the gain": "D",
    "no proof": "o",
}


def _kind(run: Compared) -> str:
    return list(_MARKERS)[0 if run.proved else 1 if run.guarantees else 2]


def frontier(result: Comparison) -> Figure:
    figure = Figure(figsize=(_WIDTH, max(4.6, 1.4 + 0.24 * len(result.runs))))
    axes = figure.subplots()
    families = list(dict.fromkeys(run.defense.partition(":")[0] for run in result.runs))
    points = {}
    for number, run in enumerate(result.runs, start=1):
        if run.worst_gain_bits is None or run.worst_gain_interval is None:
            continue
        x, y = points[run.defense] = run.worst_gain_bits, run.merit()
        shade = color(families.index(run.defense.partition(":")[0]))
        axes.plot(run.worst_gain_interval, [y, y], color=shade, alpha=0.4)
        axes.plot([x, x], run.metric_interval or run.accuracy_interval, color=shade, alpha=0.4)
        label = textwrap.shorten(f"{number} {printable(run.defense)}", 60, placeholder="…")
        axes.plot(x, y, _MARKERS[_kind(run)], color=shade, markersize=12, label=label)
        axes.text(x, y, str(number), color="white", size=7, weight="bold", ha="center", va="center")
    best = np.reshape([points[spec] for spec in result.frontier], (-1, 2))
    axes.step(*best.T, where="post", color="0.2", linewidth=1, zorder=1, label="frontier")
    axes.axhline(result.runs[0].merit_of_guessing(), color="0.5", linestyle=":", label="guessing")
    if (limit := result.study["max_gain"]) is not None:
        axes.axvline(limit, color="0.5", linestyle="--", label="your limit")
    for kind in dict.fromkeys(map(_kind, result.runs)):
        axes.plot([], [], _MARKERS[kind], color="0.3", fillstyle="none", markersize=12, label=kind)
    axes.set(
        xlabel="worst gain beyond the labels (bits)", ylabel=METRIC_NAMES[result.runs[0].metric]
    )
    figure.legend(loc="outside right upper", fontsize=8, markerscale=0.55)
    return figure


def representations(result: Comparison) -> Figure:
    pictures = [(run.defense, run.embedding) for run in result.runs if run.embedding]
    columns = min(len(pictures), _COLUMNS)
    rows = math.ceil(len(pictures) / columns)
    figure = Figure(figsize=(_WIDTH, 0.5 + 2.1 * rows))
    for position, (spec, picture) in enumerate(pictures):
        axes = figure.add_subplot(rows, columns, position + 1)
        shades = [color(1 - code if code < 2 else code) for code in picture.secrets]
        across, up = np.transpose(picture.points)
        axes.scatter(across, up, s=6, c=shades, linewidths=0, rasterized=True)
        axes.set_title(textwrap.fill(printable(spec).replace(",", ", "), 30), fontsize=9)
        axes.set_axis_off()
    rule = printable(pictures[0][1].property)
    binary = max(max(picture.secrets) for _, picture in pictures) < 2
    figure.supxlabel(
        f"{rule}: orange is yes, blue is no" if binary else f"colored by {rule}", size=10
    )
    return figure
