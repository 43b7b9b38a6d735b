"""Stadler et al., Figures 4 and 5: plain training, then GRAD on each task's worst attribute."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from fedlpl.report.figure import color
from fedlpl.results.reproduction import Finding, Measurement, Reproduction, Size
from fedlpl.workflows.reproduce import faces
from fedlpl.workflows.reproduce.drawing import curve, gains_by_arm
from fedlpl.workflows.reproduce.evidence import (
    Estimate,
    Pooled,
    by_level,
    by_task,
    every,
    gain_of,
    mean,
    some,
    utility_of,
)
from fedlpl.workflows.reproduce.experiment import Experiment, PlannedRun, repeated

_WEIGHT, _PUBLISHED_WEIGHT = 0.5, 100
_PLAIN = "plain"
_CENSORED, _AS_PUBLISHED = (f"GRAD, λ = {weight}" for weight in (_WEIGHT, _PUBLISHED_WEIGHT))
_DOUBTED = ("Oval_Face", "Smiling")  # the tasks whose utility is hardest to exceed


def _only(size: Size, *tasks: str) -> Size:
    return size.model_copy(update={"tasks": tuple(x for x in size.tasks if x in tasks)})


def _trials(size: Size) -> list[PlannedRun]:
    trials = list(repeated(faces.STUDY, size, _PLAIN))
    for task in (task for task in _DOUBTED if task in size.tasks and size.lengths):
        for rounds in sorted({*size.lengths, size.rounds}):
            trials += repeated(faces.STUDY, _only(size, task), task, rounds, rounds=rounds)
    return trials


def _censored(size: Size, measured: Sequence[Measurement]) -> list[PlannedRun]:
    plain = by_task(measured, _PLAIN)
    trials: list[PlannedRun] = []
    for task in _only(size, *size.censored).tasks:
        worst = plain[task].worst if task in plain else min(set(size.sensitive) - {task})
        for arm, weight in ((_CENSORED, _WEIGHT), (_AS_PUBLISHED, _PUBLISHED_WEIGHT)):
            spec = f"grad:hide={worst},weight={weight}"
            trials += repeated(faces.STUDY, _only(size, task), arm, defense=spec, witness="skip")
    return trials


def _findings(record: Reproduction) -> list[Finding]:
    plain, censored = (by_task(record.measurements, arm) for arm in (_PLAIN, _CENSORED))
    fewer = _only(record.size, *record.size.censored)
    return [
        faces.every_task_exceeded(plain, record.size, faces.FULL, "After plain training"),
        faces.every_task_exceeded(censored, fewer, faces.FULL, f"After {_CENSORED}"),
        _trains(record),
        *_moles(plain, censored),
        *_by_length(record),
        _witnesses(plain),
    ]


def _trains(record: Reproduction) -> Finding:
    tried = [each for each in record.measurements if each.arm == _AS_PUBLISHED]
    diverged = sum(each.diverged for each in tried)
    useful = [utility_of(each.run).above() for each in tried if each.run]
    return Finding(
        claim=f"At the paper's weight ({_AS_PUBLISHED}) the model learns its task.",
        measured=f"Of {len(tried)} runs, {diverged} diverged and {useful.count(True)} beat "
        "guessing. The weight may act otherwise in the paper's code.",
        agrees=False
        if 2 * diverged > len(tried)
        else every([*useful, len(useful) == len(tried) or None]),
    )


def _moles(plain: dict[str, Pooled], censored: dict[str, Pooled]) -> Iterator[Finding]:
    lowered, raised = {}, {}
    for task in (task for task in plain if task in censored):
        before, hidden = plain[task].gains, plain[task].worst
        changes = {s: x - before[s] for s, x in censored[task].gains.items() if s in before}
        lowered[task] = before[hidden] - censored[task].gains[hidden]
        del changes[hidden]
        raised[task] = some(change.above() for change in changes.values())
    if not lowered:
        claim = "Censoring one attribute raises the gain on another."
        yield Finding(claim=claim, measured="No run under GRAD finished.", agrees=None)
        return
    fall = mean(lowered.values())
    cost = mean(plain[task].utility - censored[task].utility for task in lowered)
    yield Finding(
        claim="GRAD lowers the gain on the attribute that it censors.",
        measured=f"The gain falls by {fall} bits on average, and the utility by {cost}.",
        agrees=fall.above(),
    )
    shown = [task for task, answer in raised.items() if answer]
    yield Finding(
        claim="Censoring one attribute raises the gain on another.",
        measured=f"A rise is shown for {len(shown)} of {len(raised)} tasks"
        + f": {', '.join(shown)}" * bool(shown)
        + ".",
        agrees=some(raised.get(task) for task in faces.ATTRIBUTES),
    )


def _lengths(record: Reproduction) -> dict[str, dict[float, Pooled]]:
    return {task: found for task in _DOUBTED if (found := by_level(record.measurements, task))}


def _by_length(record: Reproduction) -> Iterator[Finding]:
    for task, found in _lengths(record).items():
        steps = (f"{x.deltas[x.worst]} after {rounds:,.0f}" for rounds, x in found.items())
        longest = found[max(found)]
        complete = set(longest.gains) | {task} == set(faces.ATTRIBUTES)
        yield Finding(
            claim=f"Trained for longest, {task} has a listed attribute with Δ_Adv > 0.",
            measured=f"The largest is {', '.join(steps)} rounds. The witness search then gives "
            f"{_rule(longest)}.",
            agrees=longest.exceeded if complete else longest.exceeded or None,
        )


def _witness(found: Pooled) -> Estimate | None:
    """The Δ_Adv of each repeat's best rule."""
    deltas = [gain_of(run.witness) - utility_of(run) for run in found.runs if run.witness]
    return mean(deltas) if deltas else None


def _rule(found: Pooled) -> str:
    rules = [run.witness.property for run in found.runs if run.witness]
    return f"{max(rules, key=rules.count)}, {_witness(found)}" if rules else "no rule"


def _witnesses(plain: dict[str, Pooled]) -> Finding:
    """Judge whether each task has a rule with Δ_Adv > 0.

    The search tries few of all attributes, so it can bear the theorem out but not refute it.
    """
    useful = {task: found for task, found in plain.items() if found.utility.above()}
    shown = [task for task, x in useful.items() if (delta := _witness(x)) and delta.above()]
    rest = [f"{task}: {_rule(found)}" for task, found in useful.items() if task not in shown]
    return Finding(
        claim="A short rule over all of LFWA+'s attributes has Δ_Adv > 0 for each task.",
        measured=f"The search confirms one for {len(shown)} of the {len(useful)} tasks whose "
        "model beats guessing." + f" Its best for {'; '.join(rest)}." * bool(rest),
        agrees=every(task in shown or None for task in faces.ATTRIBUTES),
        ours=True,
    )


def _figures(record: Reproduction) -> dict[str, Figure]:
    plain, censored = (by_task(record.measurements, arm) for arm in (_PLAIN, _CENSORED))
    arms = {_PLAIN: plain, _CENSORED: censored}
    if published := by_task(record.measurements, _AS_PUBLISHED):
        arms[_AS_PUBLISHED] = published
    boxed = {
        (arm, task): found.worst
        for task, found in plain.items()
        for arm in arms
        if task in arms[arm]
    }
    figures = {"figure": gains_by_arm(arms, record.size, boxed)}
    if lengths := _lengths(record):
        figures["length"] = _length_figure(lengths)
    return figures


def _length_figure(lengths: dict[str, dict[float, Pooled]]) -> Figure:
    figure = Figure(figsize=(9, 4.4))
    grid = figure.subplots(1, len(lengths), sharey=True, squeeze=False)
    for (task, found), axes in zip(lengths.items(), grid.flat, strict=True):
        listed = {rounds: x.gains[x.worst] for rounds, x in found.items()}
        curve(axes, listed, color(0), "largest gain on a listed attribute")
        rules = {r: [gain_of(y.witness) for y in x.runs if y.witness] for r, x in found.items()}
        witness = {rounds * 1.08: mean(gains) for rounds, gains in rules.items() if gains}
        curve(axes, witness, color(2), "gain on the witness search's rule")
        curve(axes, {rounds / 1.08: x.utility for rounds, x in found.items()}, color(1), "utility")
        axes.set(title=f"Task {task}", xlabel="rounds of plain training", xscale="log")
        axes.set_xticks(list(found), [f"{rounds:,.0f}" for rounds in found])
        axes.minorticks_off()
    grid[0, 0].set(ylabel="bits", ylim=(0, None))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


WHACK_A_MOLE = Experiment(
    source="Stadler et al., Figures 4 and 5",
    full=faces.FULL.model_copy(
        update={"lengths": (53, faces.ONE_PASS, 15 * faces.ONE_PASS), "censored": faces.ATTRIBUTES}
    ),
    quick=faces.QUICK.model_copy(update={"lengths": (20,), "censored": faces.ATTRIBUTES}),
    trials=_trials,
    follow_up=_censored,
    findings=_findings,
    figures=_figures,
    min_rounds=faces.ONE_PASS,
    notes=(
        *faces.NOTES,
        "GRAD censors the attribute with the largest gain, which the grid boxes. The paper's "
        f"weight can make our training diverge, so it is also run at {_WEIGHT}.",
    ),
)
