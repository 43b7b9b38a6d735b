"""The report's figures."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from fedlpl.report.bench_text import setting
from fedlpl.report.figure import color
from fedlpl.report.text import printable, printable_lines
from fedlpl.results.benchmark import Entry
from fedlpl.results.simulation import Result

_WIDTH = 9.0
_ROC_COLUMNS = 4
_MARKERS = "os^Dv"


def _short(text: str) -> str:
    return textwrap.fill(printable(text), 28, max_lines=2, placeholder="…", break_on_hyphens=False)


def _across(result: Result) -> int:
    """Return how many of the runs' names a legend has room for, side by side."""
    longest = max(min(len(run.defense), 28) for run in result.runs)
    return min(len(result.runs) + 1, 4 if longest < 20 else 3)


def _rules(result: Result) -> list[str]:
    return list(dict.fromkeys(leak.property for run in result.runs for leak in run.leakage))


def gains(result: Result) -> Figure:
    """Each gain with its interval, beside its ceiling and any proved bound."""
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
    """Each secret's whole-run AUC against the rounds that the attacker has seen."""
    rules = list(dict.fromkeys(leak.property for run in result.runs for leak in run.whole_run))
    columns = min(len(rules), _ROC_COLUMNS)
    rows, legend_rows = (
        math.ceil(len(rules) / columns),
        math.ceil((len(result.runs) + 1) / _across(result)),
    )
    figure = Figure(figsize=(_WIDTH, 0.5 + 0.35 * legend_rows + 2.3 * rows))
    panels = {rule: figure.add_subplot(rows, columns, i + 1) for i, rule in enumerate(rules)}
    for rule, axes in panels.items():
        axes.axhline(0.5, color="0.4", linestyle=":", linewidth=1)
        axes.set(xscale="log", ylim=(0.3, 1.02), xlabel="rounds seen")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_title(_short(rule), fontsize=10)
    first = panels[rules[0]]
    first.set_ylabel("AUC")
    for index, run in enumerate(result.runs):
        style: dict[str, Any] = {
            "color": color(index),
            "marker": _MARKERS[index % len(_MARKERS)],
            "markersize": 4,
        }
        first.plot([], [], label=_short(run.defense), **style)
        for leak in run.whole_run:
            panels[leak.property].plot(
                *zip(*((x.round, x.auc) for x in leak.by_round), strict=True), **style
            )
    first.plot([], [], color="0.4", linestyle=":", label="labels only")
    figure.legend(loc="outside lower center", ncols=_across(result))
    return figure


def roc_curves(result: Result) -> Figure:
    rules = _rules(result)
    columns = min(len(rules), _ROC_COLUMNS)
    rows = math.ceil(len(rules) / columns)
    figure = Figure(figsize=(_WIDTH, 0.8 + 2.3 * rows))
    panels = {rule: figure.add_subplot(rows, columns, i + 1) for i, rule in enumerate(rules)}
    for rule, axes in panels.items():
        axes.plot([0, 1], [0, 1], color="0.85", linewidth=0.8)
        axes.set(aspect="equal", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel="false positives")
        axes.set_title(_short(rule), fontsize=10)
    first = panels[rules[0]]
    first.set_ylabel("true positives")
    for index, run in enumerate(result.runs):
        first.plot([], [], color=color(index), label=_short(run.defense))
        for leak in run.leakage:
            axes, ours, theirs = panels[leak.property], leak.roc, leak.label_only_roc
            axes.plot(ours.false_positive_rate, ours.true_positive_rate, color=color(index), lw=2)
            axes.plot(theirs.false_positive_rate, theirs.true_positive_rate, "k:", lw=1, zorder=3)
    first.plot([], [], "k:", lw=1, label="labels only")
    figure.legend(loc="outside lower center", ncols=_across(result))
    return figure


def learning_curves(result: Result) -> Figure:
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
    found = [(run, timeline) for run in result.runs for timeline in run.timelines]
    figure = Figure(figsize=(_WIDTH, 0.8 + 2.0 * len(found)))
    panels = figure.subplots(len(found), sharex=True, squeeze=False)[:, 0]
    for axes, (run, timeline) in zip(panels, found, strict=True):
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
    found = [(run, ranking) for run in result.runs for ranking in run.rankings]
    columns = min(len(found), _ROC_COLUMNS)
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(_WIDTH, 0.8 + 2.6 * rows))
    for position, (run, ranking) in enumerate(found):
        axes = figure.add_subplot(rows, columns, position + 1)
        axes.axvline(ranking.population_share, color="0.85")
        axes.axhline(0, color="0.85")
        shares = [client.share for client in ranking.clients]
        axes.plot(shares, [c.score for c in ranking.clients], "o", color=color(0), label="attacker")
        by_label = [client.label_only_score for client in ranking.clients]
        axes.plot(shares, by_label, "x", color=color(1), label="labels only")
        axes.set_title(f"{_short(ranking.property)}\n{_short(run.defense)}", fontsize=10)
        axes.set_xlabel("client's true share")
    figure.axes[0].set_ylabel("score")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def scores(entries: Sequence[Entry]) -> Figure:
    """A benchmark's scores in one metric, each with its interval and its blind guess."""
    figure = Figure(figsize=(_WIDTH, 1.0 + 0.4 * len(entries)))
    axes, rows = figure.subplots(), range(len(entries))
    ours, blind = np.array([(x.score, x.baseline) for x in entries], dtype=float).T
    axes.plot(ours, rows, "o", color=color(0), label="attack")
    axes.plot(blind, rows, "x", color=color(1), label="blind guess")
    for row, entry in enumerate(entries):
        axes.plot(entry.interval or (), [row, row] * bool(entry.interval), color=color(0))
    names = (f"{x.attack}, {x.defense} {x.about or ''}\n{setting(x)}" for x in entries)
    axes.set_yticks(rows, list(map(printable_lines, names)), fontsize=8)
    axes.set(xlabel=entries[0].metric, ylim=(len(entries) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
