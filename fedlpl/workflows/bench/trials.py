"""A worker's task: a model's training, or some trials of one attack through the pipeline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fedlpl.attacks.base import Attack
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import RunError
from fedlpl.games.base import Findings, Game
from fedlpl.metrics.leakage import References
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.threads import single_threaded
from fedlpl.sources.frozen import Frozen, Snapshot
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline


@dataclass(frozen=True)
class AttackTask:
    study: Study
    data: int
    game: Game
    attack: Attack
    snapshot: Snapshot | None


class TimedFindings(Findings):
    seconds: float = 0.0


def trained(datasets: Sequence[Dataset], task: tuple[Study, int]) -> Snapshot:
    source = Live(prepare(task[0], dataset=datasets[task[1]]).unstaged())
    with single_threaded():
        job = source.job(next(iter(source.scenario.defenses)), Game())
        return Snapshot.of(source.rounds(job, lambda view: None))


def attacked(datasets: Sequence[Dataset], task: AttackTask) -> TimedFindings:
    started, scenario = time.process_time(), prepare(task.study, dataset=datasets[task.data])
    live = task.game.follows_training
    source = Live(scenario) if live else Frozen(scenario, task.snapshot, task.attack)
    return timed(Pipeline(source, task.game, task.attack), started)


def timed(pipeline: Pipeline, started: float, spec: str | None = None) -> TimedFindings:
    found = pipeline.play(lambda played: played.challenger.score(References(played.family)), spec)
    # A benchmark shows no trial of a secret, and the cache must not keep their truth.
    leaks = [x.model_copy(update={"by_trial": None}) for x in found.leakage or found.whole_run]
    found = found.model_copy(update={"leakage": leaks, "whole_run": []})
    unscored = [f"{each.property} is not scored: {each.reason}" for each in found.unscored]
    if not (found.trials or found.leakage):
        raise RunError("; ".join(unscored))
    changed = {"notices": found.notices + unscored, "seconds": time.process_time() - started}
    return TimedFindings(**dict(found) | changed)
