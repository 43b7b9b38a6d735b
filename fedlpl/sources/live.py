"""A simulation, and its sources: a federation that trains now, and one held at fixed weights."""

import copy
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from pydantic import BaseModel, ConfigDict

from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.registry import own_attacker
from fedlpl.config.fields import Trait
from fedlpl.config.study import Study
from fedlpl.core import Game, Question, Source
from fedlpl.defenses.chain import Chain
from fedlpl.federation.apps import FlowerGrid
from fedlpl.federation.base import Federation, Trained
from fedlpl.federation.grid import NumberedGrid, Renumbered
from fedlpl.federation.rounds import TrainingLoop, at_fixed_weights, worker_grid
from fedlpl.federation.schedule import Releases
from fedlpl.models.network import with_weights
from fedlpl.preparation import fingerprints, summary
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.simulation import CurvePoint, Data, Measured
from fedlpl.runtime.hangs import PATIENCE
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.runtime.workers import LocalWorkers, Workers
from fedlpl.sharing.view import View
from fedlpl.sources import writer
from fedlpl.sources.base import System
from fedlpl.sources.budget import simulation_plan
from fedlpl.storage import cache
from fedlpl.storage.checkpoints import TrainingState
from fedlpl.storage.tensors import as_tensors
from fedlpl.storage.traces import TraceFiles

_MODELS = "models"  # the cache's shelf for --reuse-model


class Simulation(System):
    """A study whose clients train now.

    They run in this process, on `workers`, or on the `grid` of Flower's own runtime. Given a
    `trace`, every view is stored there on its way to the attacker.
    """

    command = "simulate"
    settings: Study

    def __init__(
        self,
        prepared: PreparedStudy,
        workers: Workers | None = None,
        trace: TraceFiles | None = None,
        grid: FlowerGrid | None = None,
    ) -> None:
        self.prepared, self.workers, self.trace, self.grid = prepared, workers, trace, grid
        self.settings, self.data, self.rounds = prepared.study, prepared.data, prepared.plan.rounds
        self.defenses, self.games = list(prepared.defenses), (prepared.game, prepared.probes)

    @property
    def device(self) -> torch.device:
        return self.prepared.device

    def source(self, defense: str, learning_rate: float | None = None) -> Source:
        federation = self.prepared.federation(defense, learning_rate)
        return Live(self, defense, self.prepared.game.staged(federation))

    def identity(self) -> dict[str, Any]:
        prepared, data = self.prepared, self.data
        own = filter(None, [own_attacker(self.settings.attacker)])
        code = fingerprints.of_plug_ins(*prepared.defenses.values(), *own)
        code += fingerprints.of_model(prepared) + fingerprints.of_objects(prepared.study)
        code += fingerprints.of_owners(prepared)
        digests = fingerprints.table_sha256(data), fingerprints.inputs_sha256(data), code
        free = set(Study.having(Trait.SAME_ROUNDS)) - {
            "keep_trace",
            "probes",
        }  # they see each round
        settings = self.settings.model_dump(mode="json", exclude=free)
        return settings | {fingerprints.SOURCES: fingerprints.digest(digests)}

    def description(self, measured: Sequence[Measured] = ()) -> dict[str, Any]:
        return summary.description(self.prepared)

    def data_summary(self, games: Sequence[Game] = ()) -> Data:
        return summary.data_summary(self.prepared)

    def doing(self, defense: str) -> str:
        return f"training under {defense}"


class Simulated(Source):
    """The base of the sources whose clients are ours, so that a control can be run on them."""

    def __init__(self, prepared: PreparedStudy, defense: str, federation: Federation) -> None:
        super().__init__(defense, federation, prepared.study.effort)
        self._prepared, self.control_aucs = prepared, prepared.control_aucs

    def shadow_plan(self, probes: int, ranks_clients: bool) -> ShadowPlan:
        return simulation_plan(self, probes, ranks_clients)

    def control(self, game: Game) -> tuple[Source, Game]:
        control = self._prepared.control(game)
        return Simulation(control).source("none"), control.game


class Live(Simulated):
    """A federation that trains while it is measured."""

    def __init__(self, system: Simulation, defense: str, federation: Federation) -> None:
        super().__init__(system.prepared, defense, federation)
        self._system = system

    def rounds(self, start: TrainingState | None = None) -> Generator[View]:
        trace, federation = self._system.trace, self.federation
        reuses = self._prepared.study.reuse_model and federation.protocol.defense == Chain()
        kept = self._cached_model() if reuses else None
        self._loop = TrainingLoop(federation, self._grid(kept or start), kept or start)
        if trace:
            yield from writer.stored(trace, self._prepared, self, self._loop)
        else:
            yield from self._loop.views()
        self.trained = self._loop.trained()
        if reuses and not kept:
            self._cache_model()

    def state(self) -> TrainingState:
        return self._loop.state()

    def _grid(self, start: TrainingState | None) -> NumberedGrid:
        system, timeout = self._system, self._prepared.study.timeout
        if system.grid:
            clients = self.federation.plan.clients
            return Renumbered(system.grid, clients, self.defense, timeout or PATIENCE)
        return worker_grid(self.federation, system.workers or LocalWorkers(timeout), start)

    def _cached_model(self) -> TrainingState | None:
        kept = cache.recall(_MODELS, self._model_key(), tuple[list[CurvePoint], float])
        if kept is None:
            return None
        (curve, seconds), arrays = kept
        return TrainingState(self.federation.plan.rounds, as_tensors(arrays), curve, seconds, {})

    def _cache_model(self) -> None:
        plan, trained = self.federation.plan, self.trained
        seconds = plan.senders * plan.rounds / trained.updates_per_second
        arrays = {name: array for name, array in trained.arrays().items() if len(array)}
        cache.keep(_MODELS, self._model_key(), (trained.curve, seconds), arrays)

    def _model_key(self) -> str:
        """The secrets can change who holds which rows, and the message the model, so both count."""
        prepared, data = self._prepared, self._prepared.data
        weights = self.federation.protocol.network(torch.device("cpu")).weights
        arrays = weights.numpy(), data.records.labels.numpy(), *data.partitions, data.split.held_out
        return fingerprints.TaskKeys(prepared).of(
            prepared.study.model_copy(update={"defense": (), "attacker": "stack"}),
            fingerprints.of_software(),
            repr(prepared.model),
            *(array.tobytes() for array in arrays),
            but=Study.having(Trait.AFTER_TRAINING),
        )


class Snapshot(BaseModel):
    """A trained model and its clients' states, in a form that a cached task can return."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    arrays: bytes
    accuracy: float

    @classmethod
    def of(cls, trained: Trained) -> Self:
        """Return that of a finished training."""
        arrays = {name: np.ascontiguousarray(array) for name, array in trained.arrays().items()}
        return cls(arrays=safetensors.numpy.save(arrays), accuracy=trained.curve[-1].accuracy)


class Frozen(Simulated):
    """A federation whose model is held still for one question: untrained, or as in a `snapshot`.

    Its clients send only what the game's trials need. A malicious attack chooses the model.
    """

    more_trials = "raise --trials"

    def __init__(
        self, prepared: PreparedStudy, question: Question, snapshot: Snapshot | None = None
    ) -> None:
        (defense,), (game, attack) = prepared.defenses, question
        federation, trained = prepared.federation(defense), None
        if federation.clients.releases:
            federation = federation.with_clients(releases=_releases(prepared, game.trials.stop))
        federation = game.staged(federation)
        model = federation.protocol.model
        if snapshot:
            arrays = safetensors.numpy.load(snapshot.arrays)
            trained = Trained.of(arrays, federation.plan.clients, [], 0.0)
            model = with_weights(model, trained.weights, trained.statistics)
        federation = federation.with_clients(protocol=replace(federation.protocol, model=model))
        if attack.malicious:
            known = Live(Simulation(prepared), defense, federation).knowledge.before_training
            model = attack.tampered(copy.deepcopy(model), known)
            federation = federation.with_clients(protocol=replace(federation.protocol, model=model))
        self._turns = list(game.turns(federation))
        plan = replace(federation.plan, rounds=len(self._turns))
        super().__init__(prepared, defense, replace(federation, plan=plan))
        network = federation.protocol.network(prepared.device)
        self.trained = trained or Trained(network.weights, network.statistics, [], [], 0.0)

    def rounds(self, start: TrainingState | None = None) -> Generator[View]:
        workers = LocalWorkers(self._prepared.study.timeout)
        yield from at_fixed_weights(self.federation, workers, self.trained.states, self._turns)


def _releases(prepared: PreparedStudy, trials: int) -> Releases:
    """Return a part for each trial, of records that the model has never seen."""
    unseen, size = prepared.data.split.held_out, prepared.plan.batch_size
    draws = (numpy_rng(prepared.study.seed, "released", trial) for trial in range(trials))
    rows = np.concatenate([rng.choice(unseen, size, replace=len(unseen) < size) for rng in draws])
    return Releases([rows] * prepared.plan.clients, size)
