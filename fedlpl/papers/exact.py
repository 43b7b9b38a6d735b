"""Stadler et al., Figures 2 and 3, which need no training."""

import json
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fedlpl import theory
from fedlpl.common.arrays import Ints
from fedlpl.data import catalog
from fedlpl.errors import InputError
from fedlpl.papers.evidence import number
from fedlpl.papers.experiment import Experiment, Tables, smaller, study_file
from fedlpl.papers.faces import ATTRIBUTES
from fedlpl.papers.report import heat
from fedlpl.report.charts import color
from fedlpl.results.reproduction import PaperClaim, Reproduction, Size

_TOLERANCE = 1e-7  # bits; the linear programs are solved to 1e-10
_DRAWN_CHANNELS = 200
_PUBLISHED_CORRELATION = -0.3094


def _point(joint: ArrayLike, channel: ArrayLike) -> list[float]:
    analysis = theory.analyze(joint, channel)
    bits = (
        analysis.conditional_maximal_leakage_bits,
        analysis.utility_bits,
        analysis.shannon_utility_bits,
    )
    return [round(value, 9) for value in bits]


def _region(size: Size, data_dir: Path | None) -> Tables:
    """Compute Figure 2's tables. Each row is γ and the utilities of order ∞ and 1."""
    joint = np.array(json.loads(study_file("feasible_region.json").read_text())["joint"])
    rng, inputs = np.random.default_rng(0), len(joint)
    tables = {
        name: [
            _point(joint, theory.best_channel(joint, gamma, order=order).channel)
            for gamma in np.linspace(0, math.log2(inputs), 33)
        ]
        for name, order in (("best of order ∞", math.inf), ("best of order 1", 1))
    }
    tables["random channels"] = [
        _point(joint, rng.dirichlet(np.full(3, 10 ** rng.uniform(-1, 1.5)), inputs))
        for _ in range(_DRAWN_CHANNELS)
    ]
    hardest = []
    for _ in range(size.repeats):
        shape = rng.integers(2, 7), rng.integers(2, 5)
        drawn = (rng.dirichlet(np.full(shape[1], 0.2), shape[0]) + 1e-6) / shape[0]
        drawn /= drawn.sum()
        hardest += [
            _point(drawn, theory.best_channel(drawn, rng.uniform(0, 1.5), order=order).channel)
            for order in (math.inf, 1)
        ]
    closest = max(hardest, key=lambda row: max(row[1:]) - row[0])
    certain = np.array([[0.25, 0], [0.25, 0], [0, 0.5]])
    label_itself = _point(certain, np.sign(certain))
    return tables | {"closest of other distributions": [closest], "the label": [label_itself]}


def _region_findings(record: Reproduction) -> list[PaperClaim]:
    tables = dict(record.tables)
    ((gamma, utility, _),) = tables.pop("the label")
    excess = max(max(row[1:]) - row[0] for table in tables.values() for row in table)
    at_zero = max(max(tables[f"best of order {order}"][0][1:]) for order in "∞1")
    return [
        PaperClaim(
            claim="If every label is possible for every input, utility is at most γ.",
            measured=f"Utility less γ is at most {number(excess, 6)} bits, over the channels drawn "
            f"and the best ones for {record.size.repeats:,} random distributions.",
            agrees=excess < _TOLERANCE,
        ),
        PaperClaim(
            claim="Perfect least privilege (γ = 0) then leaves no utility.",
            measured=f"The best channel at γ = 0 has {number(at_zero, 6)} bits.",
            agrees=at_zero < _TOLERANCE,
        ),
        PaperClaim(
            claim="If the input settles the label, perfect least privilege can be had.",
            measured=f"Sending the label has γ = {number(gamma)} and {number(utility)} bits.",
            agrees=gamma < _TOLERANCE < utility,
        ),
    ]


def _region_figures(record: Reproduction) -> dict[str, Figure]:
    figure = Figure(figsize=(9, 4.4))
    drawn = np.array(record.tables["random channels"])
    for column, order, axes in zip((1, 2), "∞1", figure.subplots(1, 2, sharey=True), strict=True):
        best = np.array(record.tables[f"best of order {order}"])
        best = np.vstack([best, [end := max(drawn[:, 0].max(), 1.6), *best[-1, 1:]]])
        axes.fill_between([0, end], [0, end], color="0.92", label="utility ≤ γ")
        axes.plot(best[:, 0], best[:, column], color=color(0), linewidth=2.5, label="best channel")
        axes.plot(drawn[:, 0], drawn[:, column], ".", color=color(1), ms=4, label="random channels")
        axes.text(0.05, 0.72, "infeasible", color="0.4")
        axes.set(xlim=(0, end), ylim=(-0.01, 0.8), xlabel="γ (bits)")
        axes.set_ylabel(f"utility of order {order} (bits)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return {"figure": figure}


def _labels_alone(size: Size, data_dir: Path | None) -> Tables:
    """Compute Figure 3's tables, as [task][secret], on the rows that have all the attributes."""
    table = catalog.load("lfwa", data_dir).table
    if missing := [name for name in size.tasks if name not in table]:
        raise InputError(
            f"the LFW attributes lack {', '.join(missing)}; get both lfw_att_40.mat and "
            "lfw_att_73.mat"
        )
    holds = (table[list(size.tasks)].dropna() == "yes").to_numpy(dtype=int).T

    def fundamental(task: Ints, secret: Ints) -> float:
        joint = np.bincount(2 * secret + task, minlength=4).reshape(2, 2) / len(task)
        return theory.attribute_leakage(joint, [[1], [1]], [0, 1]).fundamental_bits

    return {
        "rows": [[holds.shape[1]]],
        "fundamental": [[round(fundamental(y, s), 6) for s in holds] for y in holds],
        "correlation": np.corrcoef(holds).round(6).tolist(),
    }


def _label_findings(record: Reproduction) -> list[PaperClaim]:
    names, bits = record.size.tasks, np.array(record.tables["fundamental"])
    np.fill_diagonal(bits, 0)
    task, secret = divmod(int(bits.argmax()), len(names))
    correlation = record.tables["correlation"][names.index("Attractive")][names.index("Male")]
    return [
        PaperClaim(
            claim=f"Attractive and Male correlate at {number(_PUBLISHED_CORRELATION, 4)}.",
            measured=f"{number(correlation, 5)}, on {record.tables['rows'][0][0]:,.0f} photos.",
            agrees=abs(correlation - _PUBLISHED_CORRELATION) < 1e-4,
        ),
        PaperClaim(
            claim="A task's label alone gives other attributes away.",
            measured=f"It does in {(bits > 0).sum()} of {bits.size - len(names)} pairs; most of "
            f"all {names[task]} about {names[secret]}, {number(bits.max())} bits.",
            agrees=bool(bits.max() > 0),
        ),
    ]


def _label_figures(record: Reproduction) -> dict[str, Figure]:
    figure, names = Figure(figsize=(12, 5.6)), record.size.tasks
    panels = ("fundamental", "fundamental leakage, in bits"), ("correlation", "|Pearson's r|")
    for (name, title), axes in zip(panels, figure.subplots(1, 2, sharey=True), strict=True):
        table = np.abs(record.tables[name])
        np.fill_diagonal(table, np.nan)
        heat(axes, table, names, names, limit=0.8)
        axes.set(title=title, xlabel="secret")
    figure.axes[0].set_ylabel("task")
    return {"figure": figure}


FEASIBLE_REGION = Experiment(
    source="Stadler et al., Figure 2",
    full=Size(repeats=2000),
    quick=smaller(Size(), repeats=200),
    compute=_region,
    findings=_region_findings,
    figures=_region_figures,
    notes=("The figure is exact for one distribution of ours. A repeat tests one more.",),
)
FUNDAMENTAL_LEAKAGE = Experiment(
    source="Stadler et al., Figure 3",
    full=Size(data="lfwa", tasks=ATTRIBUTES),
    quick=Size(data="lfwa", tasks=ATTRIBUTES),
    compute=_labels_alone,
    findings=_label_findings,
    figures=_label_figures,
    notes=("These are exact on all rows, where the paper estimates them on a split.",),
)
