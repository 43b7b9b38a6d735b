"""Klein and Nabi: target accuracy against the gain on identity, where the task is the group."""

from collections import Counter

import numpy as np
from matplotlib.figure import Figure

from fedlpl.papers.evidence import Estimate, Pooled, by_arm
from fedlpl.papers.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)
from fedlpl.papers.report import spreads
from fedlpl.report.charts import COLORS, color
from fedlpl.results.reproduction import PaperClaim, Reproduction, Size

_STUDY = read_study("focal_entropy.toml")
_PLAIN, _MAXENT, _FOCAL, _GRAD = _MAIN = ("no defense", "MaxEnt", "focal entropy", "GRAD")
_CONTROL, _INFORMED = "narrow code alone", "focal entropy, given the label"
_SPECS = dict(zip((*_MAIN, _CONTROL, _INFORMED), _STUDY.defense or (), strict=True))
_TOLERATED_LOSS = 0.05  # of accuracy


def _trials(size: Size) -> list[PlannedRun]:
    """Plan the runs that are pictured as comparisons of one seed, which come with an embedding."""
    trials = []
    for arm in (*_MAIN, _CONTROL) if size.quick else _SPECS:
        first, *rest = repeated(_STUDY, size, arm, defense=_SPECS[arm])
        if arm in _MAIN:
            first = next(repeated(_STUDY, size, arm, defense=_SPECS[arm], seeds=1))
        trials += [first, *rest]
    return trials


def _gain(pooled: Pooled) -> Estimate:
    return pooled.gains["identity"]


def _keeps_accuracy(arms: dict[str, Pooled]) -> PaperClaim:
    claim = f"Focal entropy keeps the target's accuracy (we ask for within {_TOLERATED_LOSS})."
    if not arms.keys() >= {_FOCAL, _PLAIN}:
        return PaperClaim(claim=claim, measured="A run is missing.", agrees=None)
    focal, plain = arms[_FOCAL].accuracy, arms[_PLAIN].accuracy
    return PaperClaim(
        claim=claim,
        measured=f"{focal}, against {plain} with no defense.",
        agrees=(focal - plain).above(-_TOLERATED_LOSS) if arms[_PLAIN].learned else None,
    )


def _leaks_less(arms: dict[str, Pooled], arm: str, than: str, ours: bool = False) -> PaperClaim:
    claim = f"The gain on identity is lower under {arm} than under {than}."
    if not arms.keys() >= {arm, than}:
        return PaperClaim(claim=claim, measured="A run is missing.", agrees=None, ours=ours)
    one, other = arms[arm], arms[than]
    learned = one.learned and other.learned
    return PaperClaim(
        claim=claim,
        measured=f"{_gain(one)} bits against {_gain(other)}, at target accuracies of "
        f"{one.accuracy.value:.2f} and {other.accuracy.value:.2f}.",
        # A model that learned nothing hides everything, which is no news.
        agrees=(_gain(other) - _gain(one)).above() if learned else None,
        ours=ours,
    )


def _findings(record: Reproduction) -> list[PaperClaim]:
    arms = by_arm(record.measurements)
    return [
        _keeps_accuracy(arms),
        *(_leaks_less(arms, _FOCAL, rival) for rival in (_PLAIN, _MAXENT, _GRAD)),
        _leaks_less(arms, _FOCAL, _CONTROL, ours=True),
        _leaks_less(arms, _INFORMED, _PLAIN, ours=True),
    ]


def _trade_off(arms: dict[str, Pooled]) -> Figure:
    figure = Figure(figsize=(8, 4.6))
    axes = figure.subplots()
    for index, (arm, pooled) in enumerate(arms.items()):
        gain, accuracy = _gain(pooled), pooled.accuracy
        bars = spreads([accuracy]), spreads([gain])
        axes.errorbar(gain.value, accuracy.value, *bars, "o", c=color(index), label=arm)
    axes.axvline(0, color="0.4", linestyle=":", label="the label alone")
    axes.set(xlabel="gain on identity, in bits", ylabel="target accuracy")
    figure.legend(loc="outside right center")
    return figure


def _embeddings(arms: dict[str, Pooled]) -> Figure:
    pictures = {
        arm: drawn for arm in _MAIN if arm in arms and (drawn := arms[arm].runs[0].embedding)
    }
    figure = Figure(figsize=(9, 6.2))
    grid = figure.subplots(2, max(len(pictures), 1), squeeze=False)
    for (arm, picture), (top, bottom) in zip(pictures.items(), grid.T, strict=False):
        commonest = Counter(picture.secrets).most_common(len(COLORS))
        people = {person: color(index) for index, (person, _) in enumerate(commonest)}
        across, up = np.transpose(picture.points)
        top.scatter(across, up, s=9, c=[color(label) for label in picture.labels], linewidths=0)
        bottom.scatter(across, up, 9, [people.get(x, "#ccc") for x in picture.secrets], lw=0)
        top.set_title(arm)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    grid[0, 0].set_ylabel("by the task's label")
    grid[1, 0].set_ylabel(f"by person (the {len(COLORS)} commonest)")
    return figure


def _figures(record: Reproduction) -> dict[str, Figure]:
    arms = by_arm(record.measurements)
    return {"figure": _trade_off(arms), "embedding": _embeddings(arms)}


FOCAL_ENTROPY = Experiment(
    source="Klein and Nabi, focal entropy",
    full=full_size(_STUDY),
    quick=smaller(full_size(_STUDY), rounds=200),
    trials=_trials,
    findings=_findings,
    figures=_figures,
    min_rounds=200,
    notes=(
        "The focal term is our reconstruction, and the data, network and weights are ours. So a "
        "disagreement is with that reconstruction, not with the paper's own results.",
        "Every defended arm releases a code of five numbers, where the paper releases a whole "
        "layer. The code alone is the control.",
    ),
)
