"""Runs trials through `run` and `compare`, each as a cached job."""

from collections.abc import Callable, Sequence
from typing import Any

from fedlpl.commands.compare import compare, plan
from fedlpl.commands.runner import Outcome, Runner
from fedlpl.commands.simulate import simulate
from fedlpl.config.study import Study, Sweep
from fedlpl.papers.experiment import PlannedRun
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare
from fedlpl.results.reproduction import ArmRun, Scored
from fedlpl.runtime.tasks import Tasks


class ExperimentRunner:
    """Runs or recalls an experiment's studies.

    `data` is the data's fingerprint, and `where` the settings that say where a study runs.
    """

    def __init__(self, tasks: Tasks, data: str, where: dict[str, Any]) -> None:
        self._runner, self._data, self._where = Runner(tasks), data, where

    def measure(
        self, trials: Sequence[PlannedRun], report: Callable[[float], None]
    ) -> list[ArmRun]:
        """Return a measurement for each trial. A study that serves two arms is run once."""
        keys = [self._key(trial.study) for trial in trials]
        jobs = {
            k: t.study.model_copy(update=self._where) for k, t in zip(keys, trials, strict=True)
        }
        answers = self._runner.outcomes(_work, Outcome[Scored], list(jobs.items()), report)
        outcomes = dict(zip(jobs, answers, strict=True))
        return [_measurement(t, outcomes[key]) for key, t in zip(keys, trials, strict=True)]

    def recall(self, trial: PlannedRun) -> ArmRun | None:
        """Return the trial's measurement if it is in the cache."""
        outcome = self._runner.recall(self._key(trial.study), Outcome[Scored])
        return _measurement(trial, outcome) if outcome else None

    def _key(self, study: Study) -> str:
        return fingerprints.digest(["reproduce", self._data, fingerprints.of_study(study)])


def _work(_: None, study: Study) -> Scored:
    if isinstance(study, Sweep):
        return Scored.of(compare(plan(study.model_copy(update={"measure": "all"}))))
    return Scored.of(simulate(prepare(study)))


def _measurement(trial: PlannedRun, outcome: Outcome[Scored]) -> ArmRun:
    study = trial.study
    return ArmRun(
        arm=trial.arm,
        level=trial.level,
        task=",".join(study.task or ()),
        defense=" ".join(study.defense or ()),
        command=study.command(),
        run=outcome.run,
        failure=outcome.failure,
        diverged=outcome.diverged,
    )
