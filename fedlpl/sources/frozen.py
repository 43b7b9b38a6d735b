"""A federation whose model is held still, untrained or as training left it, for a benchmark."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict

from fedlpl.attacks.base import Attack
from fedlpl.federation.fixed_weights import ask_at_fixed_weights
from fedlpl.federation.job import Job, Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Releases
from fedlpl.games.base import Game
from fedlpl.games.messages import message_knowledge
from fedlpl.models.network import with_weights
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sources.base import Observe, Source


class Snapshot(BaseModel):
    """A trained model and its clients' states, in a form that a cached task can return."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    arrays: bytes
    accuracy: float

    @classmethod
    def of(cls, trained: Trained) -> Self:
        arrays = {name: np.ascontiguousarray(array) for name, array in trained.arrays().items()}
        return cls(arrays=safetensors.numpy.save(arrays), accuracy=trained.curve[-1].accuracy)


class Frozen(Source):
    """A malicious `attack` chooses the model that is sent."""

    def __init__(self, scenario: Scenario, snapshot: Snapshot | None, attack: Attack) -> None:
        super().__init__(scenario)
        self._attack, self._trained = attack, None
        if snapshot:
            arrays = safetensors.numpy.load(snapshot.arrays)
            self._trained = Trained.of(arrays, scenario.plan.clients, [], 0.0)

    def job(self, spec: str, game: Game) -> Job:
        job = super().job(spec, game)
        if trained := self._trained:
            job = job.with_model(
                with_weights(job.protocol.model, trained.weights, trained.statistics)
            )
        if self._attack.malicious:
            model = copy.deepcopy(job.protocol.model)
            job = job.with_model(self._attack.tampered(model, message_knowledge(job)))
        if job.clients.releases:
            job = job.with_clients(releases=_releases(job.scenario, game.trials.stop))
        self._turns = list(game.turns(job))
        scenario = replace(job.scenario, plan=replace(job.plan, rounds=len(self._turns)))
        return replace(job, scenario=scenario, more_trials="raise --trials")

    def rounds(self, job: Job, observe: Observe) -> Trained:
        network = job.protocol.network(job.clients.device)
        trained = self._trained or Trained(network.weights, network.statistics, [], [], 0.0)
        ask_at_fixed_weights(job, trained.states, self._turns, observe)
        return trained


def _releases(scenario: Scenario, trials: int) -> Releases:
    """Return a part for each trial, of records that the model has never seen."""
    unseen, size = scenario.split.held_out, scenario.plan.batch_size
    draws = (numpy_rng(scenario.study.seed, "released", trial) for trial in range(trials))
    rows = np.concatenate([rng.choice(unseen, size, replace=len(unseen) < size) for rng in draws])
    return Releases([rows] * scenario.plan.clients, size)
