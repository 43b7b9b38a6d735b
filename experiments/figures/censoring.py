"""Draw a comparison's frontier twice: for the hidden attribute, and for the worst of the others.

python experiments/figures/censoring.py runs/compare sex docs/figures/adult-activations.svg
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedlpl import InputError, Result
from fedlpl.metrics.pooling import frontier
from fedlpl.report.charts import color, styled
from fedlpl.results.simulation import Compared, Comparison

_KINDS = ("no adversary, no proof", "censoring", "local DP")


def _kind(run: Compared) -> int:
    return 2 if run.proved else int("hide=" in run.defense)


def _on(run: Compared, attributes: set[str]) -> Compared:
    """Return the run as if only these attributes had been scanned."""
    worst = max((x for x in run.leakage if x.attribute in attributes), key=lambda x: x.gain_bits)
    return run.model_copy(
        update={"worst_gain_bits": worst.gain_bits, "worst_gain_interval": worst.gain_interval}
    )


def _panel(axes: Axes, runs: list[Compared], title: str) -> None:
    points = {run.defense: (run.worst_gain_bits or 0.0, run.accuracy) for run in runs}
    for number, run in enumerate(runs, start=1):
        (x, y), shade = points[run.defense], color(_kind(run))
        axes.plot(run.worst_gain_interval or (x, x), [y, y], color=shade, alpha=0.4)
        marker, label = "oDs"[_kind(run)], f"{number} {run.defense}"
        axes.plot(x, y, marker, color=shade, markersize=9, label=label)
        axes.text(x, y, str(number), color="white", size=6, weight="bold", ha="center", va="center")
    across, up = zip(*(points[spec] for spec in frontier(runs)), strict=True)
    axes.step(across, up, where="post", color="0.2", linewidth=1, zorder=1, label="frontier")
    axes.set(title=title, xlabel="gain beyond the labels (bits)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="a comparison's result.json, or its folder")
    parser.add_argument("hidden", help="the attribute that censoring hides")
    parser.add_argument("image", type=Path, help="a .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        result = Result.load(arguments.result)
    except InputError as error:
        parser.error(str(error))
    scanned = {leak.attribute for leak in result.runs[0].leakage}
    if not isinstance(result, Comparison) or not scanned > {arguments.hidden}:
        parser.error(f"name a comparison that scans {arguments.hidden} and another attribute")
    others = scanned - {arguments.hidden}
    with styled():
        figure = Figure(figsize=(9, 6.4))
        left, right = figure.subplots(1, 2, sharey=True)
        _panel(left, [_on(x, {arguments.hidden}) for x in result.runs], arguments.hidden)
        _panel(
            right, [_on(x, others) for x in result.runs], f"worst of {', '.join(sorted(others))}"
        )
        left.set_ylabel("accuracy")
        for kind, name in enumerate(_KINDS):
            left.plot([], [], "oDs"[kind], color=color(kind), fillstyle="none", label=name)
        handles, labels = left.get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize=8)
        figure.savefig(arguments.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
