"""One federation under one defense: its clients, its server's settings, and what it trained."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedlpl.config.optimizers import Optimizer, Strategy
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import Releases, Schedule
from fedlpl.models.network import Records
from fedlpl.results.simulation import CurvePoint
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


@dataclass(frozen=True)
class Federation:
    """All that a training needs, and who watches it.

    Attributes:
        plan: The public facts, as they are under this defense.
        optimizer: The study's. The server runs it where clients send gradients.
        strategy: The server's step from the clients' average to the next model.
        average: The last share of the rounds, over which the final model is a mean.
    """

    data: FederatedData
    plan: Plan
    clients: Clients
    observer: Observer
    optimizer: Optimizer
    strategy: Strategy
    average: float = 0.0

    @property
    def protocol(self) -> Protocol:
        """How the honest clients train."""
        return self.clients.protocol

    @property
    def schedule(self) -> Schedule:
        """Which clients take part in each round, and with which records."""
        return self.clients.schedule

    def with_clients(self, **changes: Any) -> Self:
        """Return a copy with these fields of `clients` changed."""
        return replace(self, clients=replace(self.clients, **changes))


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
