"""The study on LFWA+ that Figures 3 to 5 and 7 to 9 of Stadler et al. share."""

from collections.abc import Mapping

from fedlpl.results.reproduction import PaperClaim, Size
from fedlpl.workflows.reproduce.evidence import Pooled, every
from fedlpl.workflows.reproduce.experiment import full_size, read_study, smaller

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
    "Short training favors Δ_Adv > 0 by its low utility. The last step of plain SGD can also leave "
    "a poor model, so one repeat's utility is rough.",
)

_MAX_SPELLED_OUT = 3


def every_task_exceeded(
    found: Mapping[str, Pooled], size: Size, full: Size, how: str
) -> PaperClaim:
    """Judge the claim that every task has an attribute with Δ_Adv > 0.

    Only all tasks can bear the claim out, and only all secrets can refute it.
    """
    answers = {task: found[task].exceeded if task in found else None for task in size.tasks}
    if set(size.sensitive) | set(size.tasks[:1]) < set(full.sensitive):
        answers = {task: answer or None for task, answer in answers.items()}

    def described(task: str) -> str:
        if task not in found:
            return f"{task}: the run failed"
        each = found[task]
        idle = "" if each.learned else ", but the model is no better than guessing"
        return f"{task}: {each.worst} {each.deltas[each.worst]}{idle}"

    if len(answers) <= _MAX_SPELLED_OUT:
        measured = f"Largest Δ_Adv for {'; '.join(map(described, answers))}."
    else:
        measured = f"Shown for {list(answers.values()).count(True)} of {len(answers)} tasks."
        idle = [task for task in found if not found[task].learned]
        for words, tasks in (
            ("None has for", [described(task) for task in answers if answers[task] is False]),
            ("Undecided for", [t for t in found if answers[t] is None and t not in idle]),
            ("No better than guessing at", idle),
            ("Failed for", [task for task in answers if task not in found]),
        ):
            measured += f" {words} {', '.join(tasks)}." * bool(tasks)
    unrun = [None] * (len(full.tasks) - len(size.tasks))
    return PaperClaim(
        claim=f"{how}, every task has a listed attribute with Δ_Adv > 0.",
        measured=measured + f" {len(unrun)} of {len(full.tasks)} tasks were not run." * bool(unrun),
        agrees=every([*answers.values(), *unrun]),
    )
