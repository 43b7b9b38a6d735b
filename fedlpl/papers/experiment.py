"""What every experiment is made of, and the study files that it starts from."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedlpl.config.commands import EXPERIMENTS
from fedlpl.config.study import Study, Sweep, read_settings
from fedlpl.results.reproduction import ArmRun, PaperClaim, Reproduction, Size

Tables = dict[str, list[list[float]]]


@dataclass(frozen=True)
class PlannedRun:
    """One study to run, with one task and one defense."""

    arm: str
    study: Study
    level: float | None = None


@dataclass(frozen=True)
class Experiment:
    """One published experiment: what to run, and how to judge and draw it.

    Attributes:
        source: The paper and its figure.
        full: The default size. No claim is judged on fewer photos than it has.
        quick: The size under `--quick`.
        trials: Plans the studies to train.
        follow_up: Plans further studies, by the outcome of those.
        compute: Gives the tables of an experiment that trains nothing.
        min_rounds: No claim is judged after fewer.
    """

    source: str
    full: Size
    quick: Size
    findings: Callable[[Reproduction], list[PaperClaim]]
    figures: Callable[[Reproduction], dict[str, Figure]]
    trials: Callable[[Size], list[PlannedRun]] = lambda size: []
    follow_up: Callable[[Size, Sequence[ArmRun]], list[PlannedRun]] = lambda size, measured: []
    compute: Callable[[Size, Path | None], Tables] = lambda size, data_dir: {}
    min_rounds: int = 0
    notes: tuple[str, ...] = ()


def experiment_called(name: str) -> Experiment:
    """Import one of the `EXPERIMENTS`."""
    home = f"fedlpl.papers.{EXPERIMENTS[name]}:{name.replace('-', '_').upper()}"
    experiment: Experiment = pkgutil.resolve_name(home)
    return experiment


def study_file(name: str) -> Path:
    """Find a study file, in a wheel's own copy or else in experiments/papers."""
    here = Path(__file__).parent
    packaged = here / "studies" / name
    return packaged if packaged.exists() else here.parents[1] / "experiments" / "papers" / name


def read_study(name: str) -> Study:
    """Return the study in one of the papers' files."""
    return Study(**read_settings(study_file(name)), probes=0)  # the papers attack one message


def full_size(study: Study, tasks: Sequence[str] = ()) -> Size:
    """Return five repeats of the study as written, or with each of `tasks` as its task."""
    assert study.task
    assert study.sensitive
    assert study.rounds
    return Size(
        data=study.data,
        tasks=tuple(tasks or [",".join(study.task)]),
        sensitive=tuple(sorted({*study.sensitive, *tasks})) if tasks else study.sensitive,
        repeats=5,
        rounds=study.rounds,
        min_records=study.min_records if study.data == "lfwa" else 0,
    )


def smaller(size: Size, **changes: Any) -> Size:
    """Return a size for `--quick`: one repeat, and these changes."""
    return size.model_copy(update={"repeats": 1, "quick": True} | changes)


def repeated(
    study: Study, size: Size, arm: str, level: float | None = None, **changes: Any
) -> Iterator[PlannedRun]:
    """Yield the study for each task and seed. It is a Sweep if `changes` has `seeds`."""
    for seed in range(size.repeats):
        for task in size.tasks:
            settings = study.model_dump(exclude_unset=True) | {
                "task": task,
                "sensitive": [name for name in size.sensitive if name != task],
                "rounds": size.rounds,
                "min_records": size.min_records or 1,
                "seed": seed,
            }
            kind = Sweep if "seeds" in changes else Study
            yield PlannedRun(arm, kind(**settings | changes), level)
