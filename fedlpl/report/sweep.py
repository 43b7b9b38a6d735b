"""The runs of a result that differ only in the epsilon of one message, in words and a figure."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedlpl.report.blocks import Chart, Heading, ReportBlock
from fedlpl.report.charts import bits_against_epsilon, color
from fedlpl.report.words import amount, joined
from fedlpl.results.simulation import Leakage, Result, Run

_MAX_COLUMNS = 5
_BOUND, _GAIN, _UTILITY = "black", color(0), color(1)
_BEYOND = "more than a perfect attack gains"


@dataclass(frozen=True)
class SweepPoint:
    """One run of a sweep."""

    epsilon: float
    run: Run

    @property
    def worst(self) -> Leakage:
        """The secret with the largest gain."""
        return max(self.run.leakage, key=lambda leak: leak.gain_bits)

    @property
    def bound_bits(self) -> float:
        """The proved bound that holds for all of the run's secrets."""
        return max(leak.gain_bound_bits or 0.0 for leak in self.run.leakage)


@dataclass(frozen=True)
class EpsilonSweep:
    """One mechanism's runs, in order of epsilon."""

    mechanism: str
    points: list[SweepPoint]


def sweeps(result: Result) -> list[EpsilonSweep]:
    """Find each mechanism with a proved bound that was attacked at two epsilons or more."""
    by_mechanism: dict[str, list[SweepPoint]] = defaultdict(list)
    for run in result.runs:
        epsilons = [proved.epsilon for proved in run.guarantees if proved.scope == "message"]
        if "links" in run.settings:  # a chain is no one mechanism
            continue
        if epsilons and run.leakage and all(x.gain_bound_bits is not None for x in run.leakage):
            by_mechanism[_without_epsilon(run.defense)].append(SweepPoint(epsilons[0], run))
    return [
        EpsilonSweep(mechanism, sorted(points, key=lambda point: point.epsilon))
        for mechanism, points in by_mechanism.items()
        if len({point.epsilon for point in points}) > 1
    ]


def _without_epsilon(spec: str) -> str:
    """Return the name of a defense's mechanism.

    >>> _without_epsilon("ldp:epsilon=2"), _without_epsilon("ldp:delta=1e-6, epsilon=2,clip=1")
    ('ldp', 'ldp:clip=1,delta=1e-6')
    """
    name, _, arguments = spec.replace(" ", "").partition(":")
    others = sorted(item for item in arguments.split(",") if not item.startswith("epsilon="))
    return f"{name}:{','.join(others)}".rstrip(":")


def runs_outside(result: Result) -> list[Run]:
    """Return the runs that are part of no sweep."""
    swept = {point.run.defense for sweep in sweeps(result) for point in sweep.points}
    return [run for run in result.runs if run.defense not in swept]


def with_one_run_of_each(result: Result) -> Result:
    """Return the result with each sweep's last run for them all, so that a figure can be read."""
    runs = [*runs_outside(result), *(sweep.points[-1].run for sweep in sweeps(result))]
    return result.model_copy(update={"runs": runs})


def sentences(result: Result) -> list[str]:
    """Return a paragraph on each sweep, and one on their proofs."""
    if not (swept := sweeps(result)):
        return []
    return [*(" ".join(_in_words(sweep)) for sweep in swept), " ".join(_proofs(swept))]


def _in_words(sweep: EpsilonSweep) -> Iterator[str]:
    points = sweep.points
    epsilons = joined([amount(point.epsilon) for point in points])
    accuracies = joined([f"{point.run.accuracy:.1%}" for point in points])
    bounds = joined([f"{point.bound_bits:.2f}" for point in points])
    yield f"Under {sweep.mechanism} at ε={epsilons}, accuracy is {accuracies},"
    yield f"and the proved bound {bounds} bits."
    leaks = [
        f"ε={amount(point.epsilon)} ({joined(rules)})"
        for point in points
        if (rules := [leak.property for leak in point.run.leakage if leak.verdict == "leaks"])
    ]
    yield (
        f"One message leaks at {joined(leaks)}." if leaks else "No leak of one message was shown."
    )
    if whole := [p for p in points if any(leak.verdict == "leaks" for leak in p.run.whole_run)]:
        yield f"The whole run leaks at ε={joined([amount(p.epsilon) for p in whole])}."
    if useless := [p for p in points if p.run.only_guesses()]:
        yield f"At ε={joined([amount(p.epsilon) for p in useless])} it is no better than guessing."


def _proofs(swept: Sequence[EpsilonSweep]) -> Iterator[str]:
    by_cover: dict[str | None, list[str]] = {}
    for sweep in swept:
        by_cover.setdefault(sweep.points[0].run.bound_covers, []).append(sweep.mechanism)
    for covers, mechanisms in by_cover.items():
        yield f"For {joined(mechanisms)} the bound covers {covers}."
    totals = [
        guarantee.epsilon
        for sweep in swept
        for point in sweep.points
        for guarantee in point.run.guarantees
        if guarantee.scope == "run" and guarantee.epsilon > point.epsilon
    ]
    if totals:
        yield (
            f"Each ε is in nats, for one message; over the run they add up to between "
            f"{amount(min(totals))} and {amount(max(totals))}."
        )


def section(result: Result) -> Iterator[ReportBlock]:
    """Show the figure, if the result holds a sweep."""
    if sweeps(result):
        yield Heading("What each ε proves, leaks and costs", only="page")
        yield Chart(
            "sweep",
            partial(sweep_figure, result),
            "The proved bound, the measured gain and the utility of each mechanism against "
            "epsilon, as in the tables below",
            "The best possible attack on one message gains no more than the proved bound, and at "
            "least what ours does. A bound in the gray band says nothing about these secrets. Of "
            "several secrets, the one with the largest gain is drawn. The other figures show each "
            "mechanism at its largest ε only; the tables have every run.",
        )


def sweep_figure(result: Result) -> Figure:
    """Draw the bound, the gain and the utility against epsilon, with a panel for each sweep."""
    swept = sweeps(result)
    plain = next((run for run in result.runs if run.defense == "none" and run.leakage), None)
    columns = min(len(swept), _MAX_COLUMNS)
    rows = math.ceil(len(swept) / columns)
    figure = Figure(figsize=(9.0, 1.4 + 4.4 * rows))
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for unused in grid.flat[len(swept) :]:
        unused.remove()
    for axes, sweep in zip(grid.flat, swept, strict=False):
        _draw(axes, sweep, plain)
    bits_against_epsilon(figure, {point.epsilon for sweep in swept for point in sweep.points})
    for axes, sweep in zip(figure.axes, swept, strict=True):
        ceiling = max(leak.gain_ceiling_bits for p in sweep.points for leak in p.run.leakage)
        axes.axhspan(ceiling, axes.get_ylim()[1], color="0.93", zorder=0, label=_BEYOND)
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
