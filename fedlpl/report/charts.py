"""The figures of the reports, and the look that they share."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from fedlpl.common.words import printable, printable_lines
from fedlpl.report.bound import BoundReport
from fedlpl.report.words import METRIC_NAMES, amount
from fedlpl.results.benchmark import Entry
from fedlpl.results.simulation import Compared, Comparison, Result
from fedlpl.theory.channels import Frontier

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "fedlpl",  # the same figure gives the same bytes
    "text.parse_math": False,  # a `$` in a column's name is just a dollar
}
# Without a date, the same figure gives the same bytes.
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}

_WIDTH = 9.0
_LINEAR_BITS = 0.25  # gains and utilities lie near zero, while bounds reach many bits
_PANELS_ACROSS = 4
_MARKERS = "os^Dv"
_PROOF_MARKERS = {
    "a proved bound on the gain": "s",
    "an ε, but no bound on the gain": "D",
    "no proof": "o",
}


def color(index: int) -> str:
    """Return the color of the line or mark with this number."""
    return COLORS[index % len(COLORS)]


def styled() -> AbstractContextManager[None]:
    """Apply our style to what is drawn and saved inside, and leave the user's settings alone."""
    return matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


def data_uri(figure: Figure) -> str:
    """Return the figure as an `<img>` source, so that a page needs no other file."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drawing = image(figure, "svg")
        if any("Glyph" in str(warning.message) for warning in caught):
            # Matplotlib's font lacks some of the user's letters, so leave them to the browser's.
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                drawing = image(figure, "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()


def image(figure: Figure, image_format: str, **options: Any) -> bytes:
    """Return the figure as a file's bytes. `options` are those of `savefig`."""
    buffer = io.BytesIO()
    options.setdefault("metadata", _UNDATED.get(image_format))
    figure.savefig(buffer, format=image_format, **options)
    return buffer.getvalue()


def bits_against_epsilon(figure: Figure, tried: set[float]) -> None:
    """Set the scales of panels that draw bounds and gains against the epsilons `tried`."""
    axes = figure.axes[0]  # the others share its scales
    epsilons = sorted(tried)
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
    figure.supylabel(f"bits (logarithmic beyond ±{_LINEAR_BITS:g})", fontsize=10)


def _short(text: str) -> str:
    return textwrap.fill(printable(text), 28, max_lines=2, placeholder="…", break_on_hyphens=False)


def _across(result: Result) -> int:
    """Return how many of the runs' names a legend has room for, side by side."""
    longest = max(min(len(run.defense), 28) for run in result.runs)
    return min(len(result.runs) + 1, 4 if longest < 20 else 3)


def _panels(titles: Sequence[str], margin: float, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel of this `height` for each title, in inches like its `margin`."""
    columns = min(len(titles), _PANELS_ACROSS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(_WIDTH, margin + height * rows))
    for place, title in enumerate(titles, start=1):
        figure.add_subplot(rows, columns, place).set_title(title, fontsize=10)
    return figure, figure.axes


def _rules(result: Result) -> list[str]:
    return list(dict.fromkeys(leak.property for run in result.runs for leak in run.leakage))


def gains(result: Result) -> Figure:
    """Draw each gain with its interval, beside its ceiling and any proved bound."""
    rules, runs = _rules(result), result.runs
    figure = Figure(figsize=(_WIDTH, 1.3 + len(rules) * (0.2 + 0.2 * len(runs))))
    axes = figure.subplots()
    axes.axvline(0, color="0.3", linewidth=0.8)
    for index, run in enumerate(runs):
        axes.plot([], [], "o-", color=color(index), label=_short(run.defense))
        for leak in run.leakage:
            row = rules.index(leak.property) + 0.8 * ((index + 0.5) / len(runs) - 0.5)
            axes.plot(leak.gain_interval, [row, row], color=color(index), linewidth=2)
            axes.plot(leak.gain_bits, row, "o", color=color(index))
            axes.plot(leak.gain_ceiling_bits, row, "|", color="0.5", markersize=10)
            if leak.gain_bound_bits is not None and leak.gain_bound_bits <= _on_scale(result):
                axes.plot(leak.gain_bound_bits, row, "<", color=color(index), fillstyle="none")
    axes.plot([], [], "|", color="0.5", markersize=10, label="ceiling: a perfect attack")
    if any(leak.gain_bound_bits is not None for run in runs for leak in run.leakage):
        axes.plot([], [], "<", color="0.3", fillstyle="none", label="proved bound, if on the scale")
    for row in range(1, len(rules)):
        axes.axhline(row - 0.5, color="0.9", linewidth=0.8)
    axes.set_yticks(range(len(rules)), [_short(rule) for rule in rules])
    axes.set(xlabel="gain beyond the labels (bits)", ylim=(len(rules) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure


def _on_scale(result: Result) -> float:
    return max(1.0, *(leak.gain_ceiling_bits for run in result.runs for leak in run.leakage))


def growth(result: Result) -> Figure:
    """Draw each secret's whole-run AUC against the rounds that the attacker has seen."""
    rules = list(dict.fromkeys(leak.property for run in result.runs for leak in run.whole_run))
    legend_rows = math.ceil((len(result.runs) + 1) / _across(result))
    figure, panels = _panels([*map(_short, rules)], 0.5 + 0.35 * legend_rows, 2.3)
    for axes in panels:
        axes.axhline(0.5, color="0.4", linestyle=":", linewidth=1)
        axes.set(xscale="log", ylim=(0.3, 1.02), xlabel="rounds seen")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    first = panels[0]
    first.set_ylabel("AUC")
    for index, run in enumerate(result.runs):
        style: dict[str, Any] = {
            "color": color(index),
            "marker": _MARKERS[index % len(_MARKERS)],
            "markersize": 4,
        }
        first.plot([], [], label=_short(run.defense), **style)
        for leak in run.whole_run:
            panels[rules.index(leak.property)].plot(
                *zip(*((point.round, point.auc) for point in leak.by_round), strict=True), **style
            )
    first.plot([], [], color="0.4", linestyle=":", label="labels only")
    figure.legend(loc="outside lower center", ncols=_across(result))
    return figure


def roc_curves(result: Result) -> Figure:
    """Draw each secret's ROC curve beside that of the labels alone."""
    rules = _rules(result)
    figure, panels = _panels([*map(_short, rules)], 0.8, 2.3)
    for axes in panels:
        axes.plot([0, 1], [0, 1], color="0.85", linewidth=0.8)
        axes.set(aspect="equal", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel="false positives")
    first = panels[0]
    first.set_ylabel("true positives")
    for index, run in enumerate(result.runs):
        first.plot([], [], color=color(index), label=_short(run.defense))
        for leak in run.leakage:
            axes, ours, theirs = panels[rules.index(leak.property)], leak.roc, leak.label_only_roc
            axes.plot(ours.false_positive_rate, ours.true_positive_rate, color=color(index), lw=2)
            axes.plot(theirs.false_positive_rate, theirs.true_positive_rate, "k:", lw=1, zorder=3)
    first.plot([], [], "k:", lw=1, label="labels only")
    figure.legend(loc="outside lower center", ncols=_across(result))
    return figure


def learning_curves(result: Result) -> Figure:
    """Draw each run's held-out accuracy by round."""
    figure = Figure(figsize=(_WIDTH, 3.0))
    axes = figure.subplots()
    for index, run in enumerate(result.runs):
        points = [(point.round, point.accuracy) for point in run.learning_curve]
        axes.plot(*zip(*points, strict=True), ".-", color=color(index), label=_short(run.defense))
    axes.axhline(result.runs[0].majority_accuracy, color="0.4", linestyle=":", label="guessing")
    # An untrained model can score anything, which would squash the part that matters.
    trained = [point.accuracy for run in result.runs for point in run.learning_curve[1:]]
    axes.set_ylim(bottom=min(*trained, result.runs[0].majority_accuracy) - 0.02)
    axes.set(xlabel="round", ylabel="held-out accuracy")
    figure.legend(loc="outside right upper")
    return figure


def timelines(result: Result) -> Figure:
    """Draw the attacker's score by round, over the rounds in which a property was present."""
    drawn = [(run, timeline) for run in result.runs for timeline in run.timelines]
    figure = Figure(figsize=(_WIDTH, 0.8 + 2.0 * len(drawn)))
    panels = figure.subplots(len(drawn), sharex=True, squeeze=False)[:, 0]
    for axes, (run, timeline) in zip(panels, drawn, strict=True):
        axes.axvspan(*timeline.window, color="0.92", label="property present")
        attackers = {"attacker": timeline.attack, "labels only": timeline.label_only}
        for index, (name, detection) in enumerate(attackers.items()):
            rounds = np.arange(len(detection.scores)) + timeline.smoothing
            axes.plot(rounds, detection.scores, color=color(index), label=name)
            axes.axhline(detection.threshold, color=color(index), linestyle=":", label="its alarm")
        axes.set_title(printable(f"{timeline.property}, {run.defense}"), fontsize=10, loc="left")
        axes.set_ylabel("log odds")
    panels[-1].set_xlabel("round")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def rankings(result: Result) -> Figure:
    """Draw each client's score against its true share of a property."""
    ranked = [(run, ranking) for run in result.runs for ranking in run.rankings]
    titles = [f"{_short(ranking.property)}\n{_short(run.defense)}" for run, ranking in ranked]
    figure, panels = _panels(titles, 0.8, 2.6)
    for axes, (_, ranking) in zip(panels, ranked, strict=True):
        axes.axvline(ranking.population_share, color="0.85")
        axes.axhline(0, color="0.85")
        shares = [client.share for client in ranking.clients]
        axes.plot(shares, [c.score for c in ranking.clients], "o", color=color(0), label="attacker")
        by_label = [client.label_only_score for client in ranking.clients]
        axes.plot(shares, by_label, "x", color=color(1), label="labels only")
        axes.set_xlabel("client's true share")
    figure.axes[0].set_ylabel("score")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _kind_of_proof(run: Compared) -> str:
    bounded, only_an_epsilon, none = _PROOF_MARKERS
    if run.proved:
        return bounded
    return only_an_epsilon if run.guarantees else none


def frontier(result: Comparison) -> Figure:
    """Draw each configuration's metric against its worst gain."""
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
        axes.plot(
            x, y, _PROOF_MARKERS[_kind_of_proof(run)], color=shade, markersize=12, label=label
        )
        axes.text(x, y, str(number), color="white", size=7, weight="bold", ha="center", va="center")
    if unmeasured := [(max(x.gain_bits.values()), x.merit) for x in result.unmeasured()]:
        axes.plot(*np.transpose(unmeasured), "x", color="0.5", label="forecast only")
    best = np.reshape([points[spec] for spec in result.frontier], (-1, 2))
    axes.step(*best.T, where="post", color="0.2", linewidth=1, zorder=1, label="frontier")
    axes.axhline(result.runs[0].merit_of_guessing(), color="0.5", linestyle=":", label="guessing")
    if (limit := result.study["max_gain"]) is not None:
        axes.axvline(limit, color="0.5", linestyle="--", label="your limit")
    for kind in dict.fromkeys(map(_kind_of_proof, result.runs)):
        axes.plot(
            [], [], _PROOF_MARKERS[kind], color="0.3", fillstyle="none", markersize=12, label=kind
        )
    axes.set(
        xlabel="worst gain beyond the labels (bits)", ylabel=METRIC_NAMES[result.runs[0].metric]
    )
    figure.legend(loc="outside right upper", fontsize=8, markerscale=0.55)
    return figure


def representations(result: Comparison) -> Figure:
    """Draw each configuration's representation in two dimensions, colored by a secret."""
    pictures = [(run.defense, run.embedding) for run in result.runs if run.embedding]
    titles = [textwrap.fill(printable(spec).replace(",", ", "), 30) for spec, _ in pictures]
    figure, panels = _panels(titles, 0.5, 2.1)
    for axes, (_, picture) in zip(panels, pictures, strict=True):
        shades = [color(1 - code if code < 2 else code) for code in picture.secrets]
        across, up = np.transpose(picture.points)
        axes.scatter(across, up, s=6, c=shades, linewidths=0, rasterized=True)
        axes.title.set_fontsize(9)
        axes.set_axis_off()
    rule = printable(pictures[0][1].property)
    binary = max(max(picture.secrets) for _, picture in pictures) < 2
    figure.supxlabel(
        f"{rule}: orange is yes, blue is no" if binary else f"colored by {rule}", size=10
    )
    return figure


def scores(labeled: Sequence[tuple[str, Entry]]) -> Figure:
    """Draw a benchmark's scores in one metric, each with its interval and its blind guess."""
    names, entries = zip(*labeled, strict=True)
    figure = Figure(figsize=(_WIDTH, 1.0 + 0.4 * len(entries)))
    axes, rows = figure.subplots(), range(len(entries))
    ours, blind = np.array([(entry.score, entry.baseline) for entry in entries], dtype=float).T
    axes.plot(ours, rows, "o", color=color(0), label="attack")
    axes.plot(blind, rows, "x", color=color(1), label="blind guess")
    for row, entry in enumerate(entries):
        if entry.interval:
            axes.plot(entry.interval, [row, row], color=color(0))
    axes.set_yticks(rows, list(map(printable_lines, names)), fontsize=8)
    axes.set(xlabel=entries[0].metric, ylim=(len(entries) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def frontier_image(report: BoundReport, curves: Frontier, image_format: str) -> bytes:
    """Return the figure as a file's bytes."""
    with styled():
        return image(frontier_figure(report, curves), image_format, dpi=150)


def frontier_figure(report: BoundReport, curves: Frontier) -> Figure:
    """Draw the most utility for each limit on leakage, and where the user's channel lies."""
    analysis, gammas = report.analysis, curves.gamma_bits
    own_utility = analysis.shannon_utility_bits if report.order == 1 else analysis.utility_bits
    figure = Figure(figsize=(7.2, 4.8))
    axes = figure.subplots()
    _draw_region(axes, curves, analysis.assumption_a)
    axes.plot(gammas, curves.best_bits, color=color(0), linewidth=2.5, label="best channel")
    for utilities, shade, dashes, subject in (
        (curves.guess_response_bits, color(1), "--", "best guess of Y"),
        (curves.input_response_bits, color(2), "-.", "input"),
    ):
        label = f"randomized response on the {subject}"
        axes.plot(gammas, utilities, color=shade, linestyle=dashes, label=label)
    label = "your channel" + (" (it also uses the label)" if analysis.depends_on_label else "")
    leakage = analysis.conditional_maximal_leakage_bits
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
