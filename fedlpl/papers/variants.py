"""Stadler et al., Figures 6 to 10 and local DP: another defense, message, layer or model."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from fedlpl.config.study import Study
from fedlpl.papers import faces
from fedlpl.papers.evidence import Pooled, by_arm, by_level, by_task, every, mean, number, some
from fedlpl.papers.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)
from fedlpl.papers.report import curve, gains_by_arm
from fedlpl.report.charts import bits_against_epsilon, color
from fedlpl.results.reproduction import PaperClaim, Reproduction, Size

Changes = Mapping[str, Mapping[str, Any]]  # to the study, for each arm

_LAST, _FIRST, _SECOND = "last hidden layer", "first convolution", "second convolution"
_GRADIENT, _ACTIVATION = "gradient", "activation"
_ARMS = "plain", "MaxEnt", "narrow code alone", "MaxEnt, narrow code"
_ADULT_ONE_PASS = 122
_ADULT_NOTE = "Age is split at its median; the other secrets keep all their values."

_LDP_STUDY = read_study("ldp_implies_lpp.toml")
_UNDEFENDED = "none"
_QUICK_DEFENSES = 5


def _compared(
    study: Study, arms: Changes, findings: Callable[[Reproduction], list[PaperClaim]], **rest: Any
) -> Experiment:
    """Make an experiment of the arms. One that changes nothing reuses the runs of Figure 4."""

    def trials(size: Size) -> list[PlannedRun]:
        return [
            trial
            for arm, changes in arms.items()
            for trial in repeated(study, size, arm, **changes)
        ]

    def figures(record: Reproduction) -> dict[str, Figure]:
        pooled = {arm: by_task(record.measurements, arm) for arm in arms}
        return {"figure": gains_by_arm(pooled, record.size)}

    return Experiment(trials=trials, findings=findings, figures=figures, **rest)


_on_faces = partial(_compared, faces.STUDY, full=faces.FULL, min_rounds=faces.ONE_PASS)


def _leaks(record: Reproduction, arm: str, claim: str) -> PaperClaim:
    tasks = by_task(record.measurements, arm)
    shown = {
        task: some(gain.above() for gain in pooled.gains.values()) for task, pooled in tasks.items()
    }
    measured = "No run finished."
    if tasks:
        largest = mean(pooled.worst_gain for pooled in tasks.values())
        measured = (
            f"A gain is shown for {list(shown.values()).count(True)} of {len(record.size.tasks)} "
            f"tasks; a task's largest is {largest} bits."
        )
    agrees = every(shown.get(task) for task in record.size.tasks)
    return PaperClaim(claim=claim, measured=measured, agrees=agrees)


def _leaks_more(record: Reproduction, arm: str, than: str, claim: str) -> PaperClaim:
    ours, theirs = by_task(record.measurements, arm), by_task(record.measurements, than)
    excesses = [
        gain - theirs[task].gains[secret]
        for task in ours.keys() & theirs.keys()
        for secret, gain in ours[task].gains.items()
        if secret in theirs[task].gains
    ]
    if not excesses:
        return PaperClaim(claim=claim, measured="No pair of runs finished.", agrees=None)
    excess = mean(excesses)
    larger = sum(pair.value > 0 for pair in excesses)
    return PaperClaim(
        claim=claim,
        measured=f"Its gain is larger for {larger} of {len(excesses)} "
        f"pairs of task and secret, and differs by {excess} bits on average.",
        agrees=excess.above(),
    )


def _message_findings(record: Reproduction) -> list[PaperClaim]:
    return [
        _leaks(record, _GRADIENT, "One record's gradient leaks beyond the label."),
        _leaks(record, _ACTIVATION, "One record's activation leaks beyond the label."),
        _leaks_more(record, _ACTIVATION, _GRADIENT, "The activation leaks more than the gradient."),
    ]


def _layer_findings(record: Reproduction) -> list[PaperClaim]:
    return [
        _leaks_more(record, arm, _LAST, f"The {arm} leaks more than the {_LAST}.")
        for arm in (_FIRST, _SECOND)
    ]


def _pattern(model: str, full: Size, record: Reproduction) -> list[PaperClaim]:
    tasks = by_task(record.measurements, model)
    return [
        _leaks(record, model, f"{model}'s representation leaks beyond the label."),
        faces.every_task_exceeded(tasks, record.size, full, f"With {model}"),
    ]


def _two_of_four(pooled: Pooled | None) -> PaperClaim:
    claim = "Exactly two of the four attributes have."
    if not pooled:
        return PaperClaim(claim=claim, measured="The run failed.", agrees=None)
    answers = [delta.above() for delta in pooled.deltas.values()]
    shown, ruled_out = answers.count(True), answers.count(False)
    agrees = every([shown <= 2, ruled_out <= 2, None not in answers or None])
    return PaperClaim(
        claim=claim,
        measured=f"It is above 0 for {sum(delta.value > 0 for delta in pooled.deltas.values())} of "
        f"{len(answers)}, and shown to be for {shown}.",
        agrees=agrees if pooled.learned and len(answers) >= 4 else None,
    )


def _maxent_findings(record: Reproduction) -> list[PaperClaim]:
    plain, whole, narrow, best = (by_task(record.measurements, arm).get("income") for arm in _ARMS)
    return [
        _still_exceeded(whole, "MaxEnt"),
        _two_of_four(whole),
        _raises_another(plain, whole, "On the whole layer"),
        _still_exceeded(best, "MaxEnt with a narrow code").model_copy(update={"ours": True}),
        _raises_another(narrow, best, "On a narrow code"),
    ]


def _still_exceeded(pooled: Pooled | None, defense: str) -> PaperClaim:
    deltas = "; ".join(f"{name} {delta}" for name, delta in pooled.deltas.items()) if pooled else ""
    return PaperClaim(
        claim=f"Under {defense}, some attribute still has Δ_Adv > 0.",
        measured=f"Δ_Adv is: {deltas}." if pooled else "The run is missing.",
        agrees=pooled.exceeded if pooled else None,
    )


def _raises_another(before: Pooled | None, after: Pooled | None, where: str) -> PaperClaim:
    claim = f"{where}, hiding sex raises the gain on another attribute."
    if not (before and after):
        return PaperClaim(claim=claim, measured="A run is missing.", agrees=None, ours=True)
    changes = {name: gain - before.gains[name] for name, gain in after.gains.items()}
    listed = "; ".join(f"{name} {change}" for name, change in changes.items())
    return PaperClaim(
        claim=claim,
        measured=f"The gains change by: {listed}.",
        agrees=some(change.above() for name, change in changes.items() if name != "sex"),
        ours=True,
    )


GRADIENTS_VS_ACTIVATIONS = _on_faces(
    {_ACTIVATION: {}, _GRADIENT: {"share": "gradients", "game": "record", "witness": "skip"}},
    _message_findings,
    source="Stadler et al., Figure 7",
    quick=faces.QUICK,
    notes=(
        *faces.NOTES,
        "From a gradient, our forest gets its pooled magnitudes and each dense layer's input, "
        "which a division recovers. That includes the activation, so it may beat the paper's.",
    ),
)
LAYERS = _on_faces(
    {
        _LAST: {},
        _SECOND: {"layer": "conv2", "witness": "skip"},
        _FIRST: {"layer": "conv1", "witness": "skip"},
    },
    _layer_findings,
    source="Stadler et al., Figure 8",
    quick=faces.QUICK,
    notes=faces.NOTES,
)
RESNET = _on_faces(
    {
        "CNN256": {},
        "ResNet-18": {
            "model": "resnet18",
            "learning_rate": 0.01,
            "witness": "skip",
            "reuse_model": False,  # no other figure needs it, and it takes 45 MB
        },
    },
    partial(_pattern, "ResNet-18", faces.FULL),
    source="Stadler et al., Figure 9",
    quick=faces.QUICK,
    notes=faces.NOTES,
)

_MAXENT = read_study("maxent_adult.toml")
MAXENT_ADULT = _compared(
    _MAXENT,
    {arm: {"defense": spec} for arm, spec in zip(_ARMS, _MAXENT.defense or (), strict=True)},
    _maxent_findings,
    source="Stadler et al., Figure 6",
    full=full_size(_MAXENT),
    quick=smaller(full_size(_MAXENT)),
    min_rounds=_ADULT_ONE_PASS,
    notes=(
        "Our perceptron of 100 and 100 units stands in for the paper's network, which we could "
        "not recover. That MaxEnt censors sex, and its weight, are our choices.",
        _ADULT_NOTE,
    ),
)

_TABNET = read_study("tabnet.toml")
_TABNET_FULL = full_size(_TABNET, ("income", "age", "sex"))
TABNET = _compared(
    _TABNET,
    {"TabNet": {}},
    partial(_pattern, "TabNet", _TABNET_FULL),
    source="Stadler et al., Figure 10",
    full=_TABNET_FULL,
    quick=smaller(_TABNET_FULL, rounds=250),
    min_rounds=_ADULT_ONE_PASS,
    notes=(
        "This runs on Adult, with tasks of our choice. The paper's Texas hospital discharges "
        "cannot be distributed, and we have not run on them.",
        _ADULT_NOTE,
    ),
)


def _ldp_trials(size: Size) -> list[PlannedRun]:
    trials: list[PlannedRun] = []
    for spec in (_LDP_STUDY.defense or ())[: _QUICK_DEFENSES if size.quick else None]:
        name, _, epsilon = spec.partition(":epsilon=")
        trials += repeated(
            _LDP_STUDY, size, name, float(epsilon) if epsilon else None, defense=spec
        )
    return trials


def _sweeps(record: Reproduction) -> dict[str, dict[float, Pooled]]:
    arms = dict.fromkeys(measurement.arm for measurement in record.measurements)
    return {arm: sweep for arm in arms if (sweep := by_level(record.measurements, arm))}


def _bound(pooled: Pooled) -> float:
    bound = pooled.runs[0].scores[0].gain_bound_bits
    return math.inf if bound is None else bound


def _ldp_findings(record: Reproduction) -> list[PaperClaim]:
    points = [point for sweep in _sweeps(record).values() for point in sweep.items()]
    plain = by_arm(record.measurements).get(_UNDEFENDED)
    if not points or not plain:
        claim = "Local DP bounds every gain."
        return [PaperClaim(claim=claim, measured="Too few runs finished.", agrees=None)]
    bounds = [_bound(pooled) for _, pooled in points]
    ratio = max(_bound(pooled) * math.log(2) / epsilon for epsilon, pooled in points)
    findings = [
        PaperClaim(
            claim="A mechanism's maximal leakage is at most its ε, both in bits.",
            measured=f"It is at most {number(ratio)} of ε, in {len(points)} settings.",
            agrees=ratio <= 1 + 1e-4,
        )
    ]
    for what, undefended, measured in (
        ("gain", plain.worst_gain, [pooled.worst_gain for _, pooled in points]),
        ("utility", plain.utility, [pooled.utility for _, pooled in points]),
    ):
        rooms = list(zip(measured, bounds, strict=True))
        telling = [(bits, bound) for bits, bound in rooms if bound < undefended.low]
        closest, bound = max(rooms, key=lambda room: room[0].value - room[1])
        broken = any(bits.low > limit for bits, limit in rooms)
        findings.append(
            PaperClaim(
                claim=f"The {what} is at most that leakage.",
                measured=f"It comes closest at {closest} bits, under a bound of {number(bound)}. "
                f"The bound is below the undefended {number(undefended.value)} in {len(telling)} "
                f"of {len(points)} settings, and only those can bear the claim out.",
                agrees=False if broken else every(x.high <= limit or None for x, limit in telling),
            )
        )
    return findings


def _ldp_figures(record: Reproduction) -> dict[str, Figure]:
    sweeps, plain = _sweeps(record), by_arm(record.measurements).get(_UNDEFENDED)
    figure = Figure(figsize=(9, 4.8))
    grid = figure.subplots(1, max(len(sweeps), 1), sharex=True, sharey=True, squeeze=False)
    for (name, sweep), axes in zip(sweeps.items(), grid.flat, strict=False):
        axes.plot(list(sweep), list(map(_bound, sweep.values())), "kv-", label="proved bound")
        gains = {at: pooled.worst_gain for at, pooled in sweep.items()}
        curve(axes, gains, color(0), "measured gain")
        curve(axes, {at: pooled.utility for at, pooled in sweep.items()}, color(1), "utility")
        if plain:
            gain, utility = plain.worst_gain.value, plain.utility.value
            axes.axhline(gain, color=color(0), linestyle=":", label="gain with no defense")
            axes.axhline(utility, color=color(1), linestyle=":", label="utility with no defense")
        axes.set(title=name, xlabel="ε for an activation (nats)")
    if sweeps:
        bits_against_epsilon(figure, {epsilon for sweep in sweeps.values() for epsilon in sweep})
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return {"figure": figure}


LDP_IMPLIES_LPP = Experiment(
    source="Stadler et al., local DP implies least privilege",
    full=full_size(_LDP_STUDY),
    quick=smaller(full_size(_LDP_STUDY)),
    trials=_ldp_trials,
    findings=_ldp_findings,
    figures=_ldp_figures,
    min_rounds=122,  # one pass over Adult's training rows
    notes=(
        "The paper proves this and has no figure of it. We apply pure mechanisms to each of "
        "Adult's activations, and attack them with our own attacker.",
    ),
)
