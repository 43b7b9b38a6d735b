"""What the threat model grants the attacker, besides the messages."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.property.priors import Prior
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.models.network import Records
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol

FOLDS = 2  # of the attacker's records


@dataclass(frozen=True)
class Auxiliary:
    """The attacker's own records. `holds` is [property, record]; a unit is, say, one person.

    The `folds` share no unit, so that what is learned on one can be judged on the other.
    """

    records: Records
    holds: Bools
    units: Ints
    folds: list[Ints]


@dataclass(frozen=True)
class Population:
    """How labels and properties go together in the data that clients draw from.

    `frequencies` is [stratum, property, has it, label], and sums to one over the last two. Clients
    with identically distributed rows share one stratum. `players` gives, for each property, the
    stratum of every client that is asked about it.
    """

    frequencies: Floats
    stratum_of_client: Ints
    prevalence: Floats
    players: list[Ints]

    def pooled(self) -> tuple[Floats, Floats]:
        """Return, over all strata, each label's share and P(property | label) by property."""
        joint = self.frequencies.mean(axis=0)
        return joint[0].sum(axis=0), joint[:, 1] / joint.sum(axis=1).clip(min=1e-12)


class AttackBudget(NamedTuple):
    """How much of its own records the attacker runs through the model.

    Attributes:
        pool_size: Records that it samples from each fold, whenever it learns.
        crowd_size: The most records of a fold that tell it what is usual in a sum.
        stride: It learns, and its shadows answer, in one of so many rounds.
        effort: What its usual number of shadows is multiplied by.
    """

    pool_size: int
    crowd_size: int
    stride: int
    effort: float


@dataclass(frozen=True)
class PropertyKnowledge:
    protocol: Protocol
    prior: Prior
    batching: Batching
    budget: AttackBudget
    rounds: int
    message_noise: float
    observer: Observer
    other_clients: int
    population: Population
    auxiliary: Auxiliary
    seed: int
    device: torch.device
    told_labels: bool = True  # otherwise it knows only how many records a message is about
    labels_matched: bool = False  # to be alike on both sides of the secret
    sizes: tuple[int, ...] = ()  # of the real clients, where those decide their steps
    rebuilding: MessageKnowledge | None = None  # given, it may rebuild the records of a sample

    @property
    def seen_noise(self) -> float:
        """On each coordinate of what the observer sees."""
        return self.observer.seen_noise(self.message_noise, self.other_clients)
