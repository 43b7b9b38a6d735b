"""Klein and Nabi: target accuracy against an attacker's accuracy on identity."""

from collections import Counter
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from fedlpl.report.figure import COLORS, color
from fedlpl.results.reproduction import Finding, Reproduction, Size
from fedlpl.workflows.reproduce.drawing import spreads
from fedlpl.workflows.reproduce.evidence import Estimate, Pooled, by_arm, mean, number, proportion
from fedlpl.workflows.reproduce.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)

_STUDY = read_study("focal_entropy.toml")
_SPECS = _STUDY.defense or ()
_TOLERATED_LOSS = 0.05  # of accuracy


def _name(spec: str) -> str:
    return spec.replace(":hide=identity,weight=", " ")


_MAIN = tuple(map(_name, _SPECS[:3]))  # no defense, maximum entropy and focal entropy


def _trials(size: Size) -> list[PlannedRun]:
    """Plan each defense as a comparison of one seed, since that comes with the embedding."""
    specs = _SPECS[: len(_MAIN)] if size.quick else _SPECS
    return [x for s in specs for x in repeated(_STUDY, size, _name(s), defense=s, seeds=1)]


def _attack(found: Pooled) -> Estimate:
    return mean(proportion(x.attack_accuracy, x.trials) for x in found.scores["identity"])


def _labels_alone(found: Pooled) -> float:
    return fmean(score.label_only_accuracy for score in found.scores["identity"])


def _findings(record: Reproduction) -> list[Finding]:
    found = by_arm(record.measurements)
    claims = (
        f"Focal entropy keeps the target's accuracy (we ask for within {_TOLERATED_LOSS}).",
        "It lowers the attacker's accuracy on identity.",
        "It leaves the attacker less than maximum entropy does.",
    )
    if failed := [arm for arm in _MAIN if arm not in found]:
        return [Finding(claim=x, measured=f"{failed[0]} failed.", agrees=None) for x in claims]
    plain, maxent, focal = (found[arm] for arm in _MAIN)
    answers = (
        (
            f"{focal.accuracy}, against {plain.accuracy} with no defense.",
            (focal.accuracy - plain.accuracy).above(-_TOLERATED_LOSS),
        ),
        (
            f"{_attack(focal)}, against {_attack(plain)} with no defense and "
            f"{number(_labels_alone(plain))} from the label alone.",
            (_attack(plain) - _attack(focal)).above(),
        ),
        (
            f"{_attack(focal)}, against {_attack(maxent)} under {_MAIN[1]}, whose target accuracy "
            f"is {maxent.accuracy}.",
            (_attack(maxent) - _attack(focal)).above(),
        ),
    )
    return [
        Finding(claim=claim, measured=measured, agrees=agrees)
        for claim, (measured, agrees) in zip(claims, answers, strict=True)
    ]


def _trade_off(found: dict[str, Pooled]) -> Figure:
    figure = Figure(figsize=(8, 4.6))
    axes = figure.subplots()
    for index, (arm, each) in enumerate(found.items()):
        x, y = _attack(each), each.accuracy
        axes.errorbar(x.value, y.value, spreads([y]), spreads([x]), "o", c=color(index), label=arm)
    first = next(iter(found.values()))
    axes.axvline(_labels_alone(first), color="0.4", linestyle=":", label="the label alone")
    axes.set(xlabel="attacker's accuracy on identity", ylabel="target accuracy")
    figure.legend(loc="outside right center", title="defense and weight")
    return figure


def _embeddings(found: dict[str, Pooled]) -> Figure:
    pictures = {arm: x for arm in _MAIN if arm in found and (x := found[arm].runs[0].embedding)}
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
    found = by_arm(record.measurements)
    return {"figure": _trade_off(found), "embedding": _embeddings(found)}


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
    ),
)
