"""A cell: one training run of a comparison, small enough to cache and to send to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedlpl.config import plugins
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import RunError
from fedlpl.federation.scenario import Scenario
from fedlpl.preparation import fingerprints
from fedlpl.preparation.own_model import version_of
from fedlpl.preparation.prepare import prepare
from fedlpl.results.simulation import Run
from fedlpl.runtime.tasks import Tasks
from fedlpl.runtime.threads import background, single_threaded
from fedlpl.runtime.workers import LocalWorkers
from fedlpl.workflows import tasks as store
from fedlpl.workflows.pipeline import learning_rate, live, start_run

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


Outcome = store.Outcome[Run]


class CellStore(store.Store):
    def __init__(self, scenario: Scenario, tasks: Tasks) -> None:
        super().__init__(tasks)
        self._scenario = fingerprints.of_scenario(scenario)

    def outcomes(self, cells: Sequence[Cell], finished: Callable[[], None]) -> list[Outcome]:
        return self.answers(compute, Outcome, [(self._key(x), x) for x in cells], finished)

    def _key(self, cell: Cell) -> str:
        own = cell.plug_ins, cell.purpose, repr(cell.factor), fingerprints.of_study(cell.study)
        return fingerprints.digest([self._scenario, *own])


def compute(dataset: Dataset, cell: Cell) -> Run:
    scenario = prepare(cell.study, dataset=dataset)
    defense = scenario.defenses[cell.spec]
    code = fingerprints.of_plug_ins(defense) + version_of(cell.study.model)
    # A worker was sent the very source that the key was made from, and may lack the file.
    if code != cell.plug_ins and not plugins.were_brought():
        raise RunError("its source changed after it was loaded; start the comparison afresh")
    rate = cell.factor * learning_rate(scenario, defense.calibrated(scenario.plan))
    scenario = replace(scenario, study=scenario.study.model_copy(update={"learning_rate": rate}))
    if cell.purpose in ("tuning", "accuracy"):
        scenario = scenario.unstaged()
    if cell.purpose == "tuning":
        # Half of the attacker's rows validate, so that no choice is made on the held-out ones.
        own, validation = (scenario.split.attacker[fold] for fold in scenario.attacker_folds)
        scenario = replace(
            scenario, split=replace(scenario.split, attacker=own, held_out=validation)
        )
    with single_threaded(), background() as attacker:
        rounds, extras = live(LocalWorkers(cell.study.timeout)), cell.purpose == "first attack"
        return start_run(scenario, cell.spec, rounds, attacker, lambda _: None, extras).result()
