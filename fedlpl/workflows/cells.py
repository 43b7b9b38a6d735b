"""A cell: one training run of a comparison, small enough to cache and to send to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedlpl.attacks.registry import own_attacker
from fedlpl.config import plugins
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import RunError
from fedlpl.federation.scenario import Scenario
from fedlpl.preparation import fingerprints
from fedlpl.preparation.defaults import learning_rate
from fedlpl.preparation.own_model import version_of
from fedlpl.preparation.prepare import prepare
from fedlpl.results.simulation import Run
from fedlpl.runtime.tasks import Tasks
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline
from fedlpl.workflows.scoring import Played
from fedlpl.workflows.tasks import CachedTasks, Outcome

Purpose = Literal["tuning", "accuracy", "attack", "first attack"]


@dataclass(frozen=True)
class Cell:
    """`study` names one defense and one seed. `factor` multiplies the automatic learning rate.

    `tuning` and `accuracy` train with nothing staged, and are scored on the attacker's rows and on
    the held-out ones. `first attack` also has the naive attacker and the picture.
    """

    purpose: Purpose
    study: Study
    plug_ins: str
    factor: float = 1.0

    @property
    def spec(self) -> str:
        assert self.study.defense is not None
        return self.study.defense[0]


class CellStore(CachedTasks):
    def __init__(self, scenario: Scenario, tasks: Tasks) -> None:
        super().__init__(tasks)
        self._scenario = fingerprints.of_scenario(scenario)

    def outcomes(self, cells: Sequence[Cell], finished: Callable[[], None]) -> list[Outcome[Run]]:
        return self.answers(compute, Outcome[Run], [(self._key(x), x) for x in cells], finished)

    def _key(self, cell: Cell) -> str:
        own = cell.plug_ins, cell.purpose, repr(cell.factor), fingerprints.of_study(cell.study)
        return fingerprints.digest([self._scenario, *own])


def code_of(scenario: Scenario, spec: str) -> str:
    """Return the digest of the user's files behind a configuration. Objects are in its study's."""
    study = scenario.study
    named = {spec: scenario.defenses[spec], study.attacker: own_attacker(study.attacker)}
    in_files = (own for name, own in named.items() if own and not isinstance(name, Given))
    return fingerprints.of_plug_ins(*in_files) + version_of(study.model)


def compute(dataset: Dataset, cell: Cell) -> Run:
    scenario = prepare(cell.study, dataset=dataset)
    defense = scenario.defenses[cell.spec]
    # A worker was sent the very source that the key was made from, and may lack the file.
    if code_of(scenario, cell.spec) != cell.plug_ins and not plugins.were_brought():
        raise RunError("its source changed after it was loaded; start the comparison afresh")
    rate = cell.factor * learning_rate(scenario, defense.calibrated(scenario.plan))
    scenario = scenario.with_optimizer_of(defense)  # which that rate is for
    scenario = replace(scenario, study=scenario.study.model_copy(update={"learning_rate": rate}))
    if cell.purpose in ("tuning", "accuracy"):
        scenario = scenario.unstaged()
    if cell.purpose == "tuning":
        # Half of the attacker's rows validate, so that no choice is made on the held-out ones.
        own, validation = (scenario.split.attacker[fold] for fold in scenario.attacker_folds)
        scenario = replace(
            scenario, split=replace(scenario.split, attacker=own, held_out=validation)
        )
    extras = cell.purpose == "first attack"

    def finish(played: Played) -> Run:
        run, _ = played.score()
        return played.with_extras(run) if extras else run

    pipeline = replace(Pipeline.of(Live(scenario)), with_naive=extras)
    return pipeline.controlled(pipeline.play(finish))
