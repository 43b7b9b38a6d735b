"""Stadler et al.: local differential privacy implies least privilege."""

import math

from matplotlib.figure import Figure

from fedlpl.report.figure import color
from fedlpl.results.reproduction import PaperClaim, Reproduction, Size
from fedlpl.workflows.reproduce.drawing import curve
from fedlpl.workflows.reproduce.evidence import Pooled, by_arm, by_level, every, number
from fedlpl.workflows.reproduce.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)

_STUDY = read_study("ldp_implies_lpp.toml")
_PLAIN = "none"
_QUICK_DEFENSES = 5


def _trials(size: Size) -> list[PlannedRun]:
    trials: list[PlannedRun] = []
    for spec in (_STUDY.defense or ())[: _QUICK_DEFENSES if size.quick else None]:
        name, _, epsilon = spec.partition(":epsilon=")
        trials += repeated(_STUDY, size, name, float(epsilon) if epsilon else None, defense=spec)
    return trials


def _sweeps(record: Reproduction) -> dict[str, dict[float, Pooled]]:
    arms = dict.fromkeys(each.arm for each in record.measurements)
    return {arm: found for arm in arms if (found := by_level(record.measurements, arm))}


def _bound(found: Pooled) -> float:
    bound = found.runs[0].scores[0].gain_bound_bits
    return math.inf if bound is None else bound


def _findings(record: Reproduction) -> list[PaperClaim]:
    points = [point for sweep in _sweeps(record).values() for point in sweep.items()]
    plain = by_arm(record.measurements).get(_PLAIN)
    if not points or not plain:
        claim = "Local DP bounds every gain."
        return [PaperClaim(claim=claim, measured="Too few runs finished.", agrees=None)]
    ratio = max(_bound(found) * math.log(2) / epsilon for epsilon, found in points)
    findings = [
        PaperClaim(
            claim="A mechanism's maximal leakage is at most its ε, both in bits.",
            measured=f"It is at most {number(ratio)} of ε, in {len(points)} settings.",
            agrees=ratio <= 1 + 1e-4,
        )
    ]
    for what, undefended, measured in (
        ("gain", plain.gains[plain.worst], [x.gains[x.worst] for _, x in points]),
        ("utility", plain.utility, [x.utility for _, x in points]),
    ):
        rooms = [(x, _bound(found)) for x, (_, found) in zip(measured, points, strict=True)]
        telling = [(x, bound) for x, bound in rooms if bound < undefended.low]
        closest, bound = max(rooms, key=lambda room: room[0].value - room[1])
        broken = any(x.low > limit for x, limit in rooms)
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


def _figures(record: Reproduction) -> dict[str, Figure]:
    sweeps, plain = _sweeps(record), by_arm(record.measurements).get(_PLAIN)
    figure = Figure(figsize=(9, 4.8))
    grid = figure.subplots(1, max(len(sweeps), 1), sharey=True, squeeze=False)
    for (name, found), axes in zip(sweeps.items(), grid.flat, strict=False):
        axes.plot(list(found), [_bound(x) for x in found.values()], "kv-", label="proved bound")
        curve(axes, {at: x.gains[x.worst] for at, x in found.items()}, color(0), "measured gain")
        curve(axes, {at: x.utility for at, x in found.items()}, color(1), "utility")
        if plain:
            gain, utility = plain.gains[plain.worst].value, plain.utility.value
            axes.axhline(gain, color=color(0), linestyle=":", label="gain with no defense")
            axes.axhline(utility, color=color(1), linestyle=":", label="utility with no defense")
        axes.set(title=name, xscale="log", xlabel="ε for an activation (nats)")
        axes.set_yscale("symlog", linthresh=0.25)
        axes.set_xticks(list(found), [f"{at:g}" for at in found])
        axes.minorticks_off()
    low = min(axes.dataLim.ymin for axes in grid.flat) - 0.03
    high = 1.5 * max(1, *(axes.dataLim.ymax for axes in grid.flat))
    grid[0, 0].set_ylim(low, high)
    ticks = [tick for tick in (0, 0.1, 0.25, 0.5, 1, 4, 16, 64) if low <= tick <= high]
    grid[0, 0].set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    grid[0, 0].set_ylabel("bits (logarithmic above 0.25)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return {"figure": figure}


LDP_IMPLIES_LPP = Experiment(
    source="Stadler et al., local DP implies least privilege",
    full=full_size(_STUDY),
    quick=smaller(full_size(_STUDY)),
    trials=_trials,
    findings=_findings,
    figures=_figures,
    min_rounds=122,  # one pass over Adult's training rows
    notes=(
        "The paper proves this and has no figure of it. We apply pure mechanisms to each of "
        "Adult's activations, and attack them with our own attacker.",
    ),
)
