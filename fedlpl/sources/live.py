"""A federation that trains now: on our workers, or on Flower's own runtime."""

from fedlpl.federation.apps import FlowerGrid
from fedlpl.federation.job import Job, Trained
from fedlpl.federation.renumbered import Renumbered
from fedlpl.federation.rounds import train, train_on
from fedlpl.federation.scenario import Scenario
from fedlpl.runtime.hangs import PATIENCE
from fedlpl.runtime.workers import LocalWorkers, Overlapped, Workers
from fedlpl.sources.base import Observe, Source
from fedlpl.sources.cached import reusing


class Live(Source):
    waits = True

    def __init__(self, scenario: Scenario, workers: Workers | None = None) -> None:
        """By default the clients run in this process."""
        super().__init__(scenario)
        self._workers = workers or LocalWorkers(scenario.study.timeout)

    def rounds(self, job: Job, observe: Observe) -> Trained:
        return reusing(
            job, lambda own: train(own, Overlapped(self._workers, own.meanwhile), observe)
        )


class Hosted(Source):
    waits = True

    def __init__(self, scenario: Scenario, grid: FlowerGrid) -> None:
        super().__init__(scenario)
        self._grid = grid

    def rounds(self, job: Job, observe: Observe) -> Trained:
        patience = self.scenario.study.timeout or PATIENCE
        return train_on(Renumbered(self._grid, job.plan.clients, job.spec, patience), job, observe)
