"""One defense's training: who the clients are, how far it has come, and what it left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Releases, Schedule
from fedlpl.models.network import Records
from fedlpl.results.simulation import CurvePoint
from fedlpl.sharing.view import RecordView, View
from fedlpl.storage.container import Arrays
from fedlpl.storage.tensors import as_arrays, as_tensors, states_among
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol, Trainer

LARGEST_COHORT = 25
_MAX_COHORT_WORK = 2**27  # weights times records; past it, more workers gain more than stacking


@dataclass(frozen=True)
class MaliciousClient:
    """An active attacker among the clients: its own protocol, and the secrets that it trains on."""

    protocol: Protocol
    secrets: Tensor


@dataclass(frozen=True)
class Clients:
    """All that the clients hold between them. Each reads only the rows that it is scheduled."""

    protocol: Protocol
    records: Records
    schedule: Schedule
    device: torch.device
    releases: Releases | None = None
    malicious: MaliciousClient | None = None

    @cached_property
    def cohort_size(self) -> int:
        """How many clients to stack at most. It depends on the model, and on no machine."""
        trainer, batching = Trainer(self.protocol, torch.device("cpu")), self.schedule.batching
        if self.protocol.sharing.split or trainer.stack(self.records) is None:
            return 1
        work = (
            len(trainer.network.weights)
            * batching.size
            * (1 if batching.epochs else batching.steps)
        )
        return min(math.ceil(_MAX_COHORT_WORK / work), LARGEST_COHORT)

    def rows(self, view: View, client: int) -> Ints:
        """Return the records behind this client's part of a view. They are the truth."""
        if self.releases and isinstance(view, RecordView):
            return self.releases.of(client, view.number)
        return self.schedule.draw(client, view.number).rows


@dataclass(frozen=True)
class Trained:
    """What a finished training left: the model, its learning curve, and the clients' states."""

    weights: Tensor
    statistics: Tensor
    curve: list[CurvePoint]
    states: list[State]
    updates_per_second: float

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the model and the states, named for storing."""
        model = {"weights": self.weights, "statistics": self.statistics}
        return as_arrays(model, dict(enumerate(self.states)))

    @classmethod
    def of(cls, arrays: Arrays, clients: int, curve: list[CurvePoint], speed: float) -> Self:
        """Return what `arrays` was made from."""
        held = states_among(tensors := as_tensors(arrays))
        states = [held.get(client, {}) for client in range(clients)]
        return cls(tensors["weights"], tensors["statistics"], curve, states, speed)


@dataclass(frozen=True)
class TrainingState:
    """All that training needs to go on after a round. `states` are by client."""

    round: int
    model: dict[str, Tensor]
    curve: list[CurvePoint]
    seconds: float
    states: dict[int, State]


@dataclass(frozen=True)
class Checkpointing:
    """When and how a training is kept.

    Training goes on from `start`. After a round, it is kept if that is `due`.
    """

    start: TrainingState | None
    due: Callable[[], bool] = lambda: False
    keep: Callable[[TrainingState], None] = lambda state: None


@dataclass(frozen=True)
class Job:
    """One defense's training: its clients, and who observes them.

    `scenario` is as it is under this defense, and `spec` names the defense.
    """

    spec: str
    scenario: Scenario
    clients: Clients
    observer: Observer
    more_trials: str = "raise --rounds"  # the remedy for too few
    checkpointing: Checkpointing | None = None
    meanwhile: Callable[[], None] = lambda: None  # what to do while the clients work

    @property
    def plan(self) -> Plan:
        """The run's public facts."""
        return self.scenario.plan

    @property
    def protocol(self) -> Protocol:
        """How the honest clients train."""
        return self.clients.protocol

    @property
    def schedule(self) -> Schedule:
        """Which clients take part in each round, and with which records."""
        return self.clients.schedule

    @cached_property
    def held_out(self) -> Records:
        """The records that the model is scored on."""
        return self.scenario.records.subset(self.scenario.split.held_out)

    def with_clients(self, **changes: Any) -> "Job":
        """Return a copy with these fields of `clients` changed."""
        return replace(self, clients=replace(self.clients, **changes))

    def with_model(self, model: nn.Sequential) -> "Job":
        """Return a copy whose clients start from this model."""
        return self.with_clients(protocol=replace(self.protocol, model=model))
