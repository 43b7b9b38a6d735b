"""Stadler et al., Figures 4 and 5: plain training, then GRAD on each task's worst attribute.

Figures 3 and 7 to 9 share this study on LFWA+.
"""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure

from fedlpl.papers.evidence import (
    Estimate,
    Pooled,
    by_level,
    by_task,
    every,
    gain_of,
    mean,
    over_seeds,
    some,
    utility_of,
)
from fedlpl.papers.experiment import (
    Experiment,
    PlannedRun,
    full_size,
    read_study,
    repeated,
    smaller,
)
from fedlpl.papers.report import curve, gains_by_arm
from fedlpl.report.charts import color
from fedlpl.results.reproduction import ArmRun, PaperClaim, Reproduction, Size

STUDY = read_study("faces.toml")
ATTRIBUTES = tuple(sorted((*(STUDY.task or ()), *(STUDY.sensitive or ()))))
ONE_PASS = 263  # rounds that draw as many records as there are to train on
FULL = full_size(STUDY, ATTRIBUTES)
QUICK = smaller(
    FULL, tasks=("Smiling",), sensitive=("Male", "Pale_Skin", "White"), rounds=100, min_records=10
)
NOTES = (
    "The paper's text names seven of the twelve attributes; Big_Lips, Bushy_Eyebrows, Chubby, "
    "High_Cheekbones and Wavy_Hair are our choice, as are CNN256's step size and length of "
    "training.",
    "Short training favors Δ_Adv > 0 by its low utility. In a run without --average, the last "
    "step of plain SGD can also leave a poor model.",
)

_MAX_SPELLED_OUT = 3

_PLAIN, _NARROW = "plain", "narrow code alone"
_CENSORED, _AS_PUBLISHED = "GRAD on a narrow code", "GRAD on the whole layer at λ = 100"
_SPECS = {
    _NARROW: "narrow",
    _CENSORED: "grad:hide={}",
    _AS_PUBLISHED: "grad:hide={},weight=100,width=0",
}
_NOT_PLAIN_SGD = {"learning_rate": None, "average": None}  # censoring's optimizer has its own
_DOUBTED = ("Oval_Face", "Smiling")  # the tasks whose utility is hardest to exceed


def every_task_exceeded(
    pooled: Mapping[str, Pooled], size: Size, full: Size, how: str
) -> PaperClaim:
    """Judge the claim that every task has an attribute with Δ_Adv > 0.

    Only all tasks can bear the claim out, and only all secrets can refute it.
    """
    answers = {task: pooled[task].exceeded if task in pooled else None for task in size.tasks}
    if set(size.sensitive) | set(size.tasks[:1]) < set(full.sensitive):
        answers = {task: answer or None for task, answer in answers.items()}

    def described(task: str) -> str:
        if task not in pooled:
            return f"{task}: the run failed"
        repeats = pooled[task]
        idle = "" if repeats.learned else ", but the model is no better than guessing"
        return f"{task}: {repeats.worst} {repeats.deltas[repeats.worst]}{idle}"

    if len(answers) <= _MAX_SPELLED_OUT:
        measured = f"Largest Δ_Adv for {'; '.join(map(described, answers))}."
    else:
        measured = f"Shown for {list(answers.values()).count(True)} of {len(answers)} tasks."
        idle = [task for task in pooled if not pooled[task].learned]
        for words, tasks in (
            ("None has for", [described(task) for task in answers if answers[task] is False]),
            ("Undecided for", [t for t in pooled if answers[t] is None and t not in idle]),
            ("No better than guessing at", idle),
            ("Failed for", [task for task in answers if task not in pooled]),
        ):
            if tasks:
                measured += f" {words} {', '.join(tasks)}."
    unrun = [None] * (len(full.tasks) - len(size.tasks))
    if unrun:
        measured += f" {len(unrun)} of {len(full.tasks)} tasks were not run."
    return PaperClaim(
        claim=f"{how}, every task has a listed attribute with Δ_Adv > 0.",
        measured=measured,
        agrees=every([*answers.values(), *unrun]),
    )


def _only(size: Size, *tasks: str) -> Size:
    return size.model_copy(update={"tasks": tuple(task for task in size.tasks if task in tasks)})


def _trials(size: Size) -> list[PlannedRun]:
    trials = list(repeated(STUDY, size, _PLAIN))
    for task in (task for task in _DOUBTED if task in size.tasks and size.lengths):
        for rounds in sorted({*size.lengths, size.rounds}):
            trials += repeated(STUDY, _only(size, task), task, rounds, rounds=rounds)
    return trials


def _censored(size: Size, measured: Sequence[ArmRun]) -> list[PlannedRun]:
    plain = by_task(measured, _PLAIN)
    trials: list[PlannedRun] = []
    for task in _only(size, *size.censored).tasks:
        worst = plain[task].worst if task in plain else min(set(size.sensitive) - {task})
        for arm, spec in _SPECS.items():
            changes = {"defense": spec.format(worst), "witness": "skip", **_NOT_PLAIN_SGD}
            if arm != _AS_PUBLISHED:  # the paper's forest overfits a code, and finds too little
                changes["attacker"] = "stack"
            trials += repeated(STUDY, _only(size, task), arm, None, **changes)
    return trials


def _findings(record: Reproduction) -> list[PaperClaim]:
    plain = by_task(record.measurements, _PLAIN)
    return [
        every_task_exceeded(plain, record.size, FULL, "After plain training"),
        *_under_grad(record),
        *_by_length(record),
        _witnesses(plain),
    ]


def _under_grad(record: Reproduction) -> list[PaperClaim]:
    if not any(measurement.arm in _SPECS for measurement in record.measurements):
        claim = "GRAD lowers the gain on one attribute, and raises that on another."
        return [PaperClaim(claim=claim, measured="This was not run.", agrees=None)]
    arms = {arm: by_task(record.measurements, arm) for arm in (_PLAIN, *_SPECS)}
    fewer = _only(record.size, *record.size.censored)

    def exceeded(arm: str) -> PaperClaim:
        return every_task_exceeded(arms[arm], fewer, FULL, f"After {arm}")

    best = [exceeded(_CENSORED), *_moles(arms, _CENSORED, _NARROW)]
    return [
        exceeded(_AS_PUBLISHED),
        _trains(record),
        *_moles(arms, _AS_PUBLISHED, _PLAIN),
        *(finding.model_copy(update={"ours": True}) for finding in best),
    ]


def _trains(record: Reproduction) -> PaperClaim:
    tried = [measurement for measurement in record.measurements if measurement.arm == _AS_PUBLISHED]
    diverged = sum(measurement.diverged for measurement in tried)
    useful = [utility_of(measurement.run).above() for measurement in tried if measurement.run]
    all_finished = len(useful) == len(tried) or None
    return PaperClaim(
        claim=f"Under {_AS_PUBLISHED}, as in the paper, the model learns its task.",
        measured=f"Of {len(tried)} runs, {diverged} diverged and {useful.count(True)} beat "
        "guessing. The weight may act otherwise in the paper's code.",
        agrees=False if 2 * diverged > len(tried) else every([*useful, all_finished]),
    )


def _learned(tasks: dict[str, Pooled]) -> dict[str, Pooled]:
    return {task: pooled for task, pooled in tasks.items() if pooled.learned}


def _moles(arms: dict[str, dict[str, Pooled]], arm: str, control: str) -> Iterator[PaperClaim]:
    """Set an arm against the same training without an adversary."""
    # A model that learned nothing says nothing of what censoring trades.
    plain, censored = _learned(arms[control]), _learned(arms[arm])
    lowers = f"{arm} lowers the gain on the attribute that it censors."
    raises = f"{arm} raises the gain on another."
    lowered, raised = {}, {}
    for task in (task for task in arms[_PLAIN] if task in plain and task in censored):
        before, after, hidden = plain[task].gains, censored[task].gains, arms[_PLAIN][task].worst
        changes = {name: gain - before[name] for name, gain in after.items() if name in before}
        lowered[task] = before[hidden] - after[hidden]
        del changes[hidden]
        raised[task] = some(change.above() for change in changes.values())
    if not lowered:
        for claim in (lowers, raises):
            yield PaperClaim(claim=claim, measured="No such model beats guessing.", agrees=None)
        return
    fall = mean(lowered.values())
    cost = mean(plain[task].utility - censored[task].utility for task in lowered)
    yield PaperClaim(
        claim=lowers,
        measured=f"Against {control}, the gain falls by {fall} bits on average, and the utility "
        f"by {cost}. That is over the tasks that were learned: {', '.join(lowered)}.",
        agrees=fall.above(),
    )
    shown = [task for task, answer in raised.items() if answer]
    which = f": {', '.join(shown)}" if shown else ""
    yield PaperClaim(
        claim=raises,
        measured=f"A rise is shown for {len(shown)} of {len(raised)} tasks{which}.",
        agrees=some(raised.get(task) for task in ATTRIBUTES),
    )


def _lengths(record: Reproduction) -> dict[str, dict[float, Pooled]]:
    return {
        task: by_rounds for task in _DOUBTED if (by_rounds := by_level(record.measurements, task))
    }


def _by_length(record: Reproduction) -> Iterator[PaperClaim]:
    for task, by_rounds in _lengths(record).items():
        steps = (
            f"{pooled.deltas[pooled.worst]} after {rounds:,.0f}"
            for rounds, pooled in by_rounds.items()
        )
        longest = by_rounds[max(by_rounds)]
        complete = set(longest.gains) | {task} == set(ATTRIBUTES)
        yield PaperClaim(
            claim=f"Trained for longest, {task} has a listed attribute with Δ_Adv > 0.",
            measured=f"The largest is {', '.join(steps)} rounds. The witness search then gives "
            f"{_rule(longest)}.",
            agrees=longest.exceeded if complete else longest.exceeded or None,
        )


def _witness(pooled: Pooled) -> Estimate | None:
    """The Δ_Adv of each repeat's best rule."""
    deltas = [gain_of(run.witness) - utility_of(run) for run in pooled.runs if run.witness]
    return over_seeds(deltas) if deltas else None


def _rule(pooled: Pooled) -> str:
    rules = [run.witness.property for run in pooled.runs if run.witness]
    return f"{max(rules, key=rules.count)}, {_witness(pooled)}" if rules else "no rule"


def _witnesses(plain: dict[str, Pooled]) -> PaperClaim:
    """Judge whether each task has a rule with Δ_Adv > 0.

    The search tries few of all attributes, so it can bear the theorem out but not refute it.
    """
    useful = _learned(plain)
    shown = [task for task in useful if (delta := _witness(useful[task])) and delta.above()]
    rest = [f"{task}: {_rule(pooled)}" for task, pooled in useful.items() if task not in shown]
    best = f" Its best for {'; '.join(rest)}." if rest else ""
    return PaperClaim(
        claim="A short rule over all of LFWA+'s attributes has Δ_Adv > 0 for each task.",
        measured=f"The search confirms one for {len(shown)} of the {len(useful)} tasks whose "
        f"model beats guessing.{best}",
        agrees=every(task in shown or None for task in ATTRIBUTES),
        ours=True,
    )


def _figures(record: Reproduction) -> dict[str, Figure]:
    plain = by_task(record.measurements, _PLAIN)
    arms = {_PLAIN: plain} | {
        arm: tasks for arm in _SPECS if (tasks := by_task(record.measurements, arm))
    }
    boxed = {
        (arm, task): pooled.worst
        for task, pooled in plain.items()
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
    for (task, by_rounds), axes in zip(lengths.items(), grid.flat, strict=True):
        listed = {rounds: pooled.worst_gain for rounds, pooled in by_rounds.items()}
        curve(axes, listed, color(0), "largest gain on a listed attribute")
        rules = {
            rounds: [gain_of(run.witness) for run in pooled.runs if run.witness]
            for rounds, pooled in by_rounds.items()
        }
        witness = {rounds * 1.08: over_seeds(gains) for rounds, gains in rules.items() if gains}
        curve(axes, witness, color(2), "gain on the witness search's rule")
        utility = {rounds / 1.08: pooled.utility for rounds, pooled in by_rounds.items()}
        curve(axes, utility, color(1), "utility")
        axes.set(title=f"Task {task}", xlabel="rounds of plain training", xscale="log")
        axes.set_xticks(list(by_rounds), [f"{rounds:,.0f}" for rounds in by_rounds])
        axes.minorticks_off()
    grid[0, 0].set(ylabel="bits", ylim=(0, None))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


WHACK_A_MOLE = Experiment(
    source="Stadler et al., Figures 4 and 5",
    full=FULL.model_copy(update={"lengths": (53, ONE_PASS, 15 * ONE_PASS), "censored": ATTRIBUTES}),
    quick=QUICK.model_copy(update={"lengths": (20,), "censored": ATTRIBUTES}),
    trials=_trials,
    follow_up=_censored,
    findings=_findings,
    figures=_figures,
    min_rounds=ONE_PASS,
    notes=(
        *NOTES,
        "GRAD censors the attribute with the largest gain, which the grid boxes. It is run as in "
        "the paper, and on a narrow code, which is also run alone as a control. The code faces our "
        "attacker, since the paper's forest overfits so few numbers.",
    ),
)
