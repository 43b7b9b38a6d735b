"""The Attack contract. What an attack `finds` says which games it plays."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.models.network import Records
from fedlpl.sharing.view import RoundView

# What an attack can need, and what to say when the threat model does not grant it.
NEEDS = {
    "gradients": "it reads gradients or updates; use --share gradients",
    "activations": "it reads activations; use --share activations",
    "numbers": "it searches for numbers, and the data is texts; use tokens, dager or hidden-states",
    "table": "it recovers rows of a table, and the data is no table; use inverting-gradients",
    "image": "it rebuilds images, and the data has none; use tableak-plus or inverting-gradients",
    "dense layer": "it needs a dense layer that takes the image, or what convolutions make of it",
    "text": "it recovers texts; name their column with --text",
    "trained embedding": "the embedding is not trained or not sent, so it has no gradient",
    "causal model": "it needs a causal transformer that trains and sends two blocks; use --model "
    "hf:distilbert/distilgpt2 or the like",
    "token states": "it needs a state for each token; use --model hf:NAME with --layer block1",
    "dense input": "it needs a model that starts with a dense layer and its bias; use --model mlp",
    "patches": "it needs a vision transformer that trains its patch and position embeddings; use "
    "--model vit",
    "plain convolutions": "it needs only small convolutions, each with an activation, before one "
    "dense layer; use --model lenet",
    "one record": "it solves for one image, and a message holds more; use --batch-size 1, with one "
    "local step and no secagg",
    "few labels": "it weighs every label, and there are too many; choose a coarser --task",
    "single messages": "it needs one client's own message, and secagg shows only the sum",
}


@dataclass(frozen=True)
class Intercept:
    """One message, as the mean gradient of its records or as a row of activations for each.

    `suspects` are the records that a membership attack is asked about, in a random order.
    `moved_statistics` is how the BatchNorm statistics in the same reply differ from those sent out.
    """

    message: Tensor
    generator: torch.Generator
    suspects: Records | None = None
    moved_statistics: Tensor | None = None


class Origin(NamedTuple):
    """One message of a run: its round, and the clients behind it."""

    number: int
    clients: tuple[int, ...]


@dataclass(frozen=True)
class Guess:
    """An attack's answer: records in the model's features, label counts, or suspects' scores.

    `confidence` is [record, column], from 0 to 1. A `pooled` guess names each record's parts, and
    not their order. `doubt` says why it would prove nothing if this guess were wrong.

    Records from a whole run come with their `origins`, and perhaps `labels`. An attack that
    chooses among others says `by` which.
    """

    values: Tensor
    confidence: Tensor | None = None
    pooled: bool = False
    doubt: str | None = None
    origins: Sequence[Origin] = ()
    labels: Ints | None = None
    by: str | None = None


class Attack(BaseModel):
    """The base of every attack. Fields are the keys of `--attack NAME:key=value`.

    One that follows the rounds has `prepare`, which returns an attacker that observes and guesses.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    needs: ClassVar[tuple[str, ...]] = ("gradients",)
    finds: ClassVar[str]
    told: ClassVar[tuple[str, ...]] = ()  # of a batch, beside its message: "labels", "statistics"
    in_bench: ClassVar[bool] = True
    beside_ours: ClassVar[bool] = False  # as --attacker it is played too, and not instead
    searches: ClassVar[bool] = False  # each trial is slow, so trials are spread over the workers

    @property
    def malicious(self) -> bool:
        """Whether it tampers with the model that the server sends."""
        return type(self).tampered is not Attack.tampered

    def unmet(self, granted: frozenset[str]) -> Iterator[str]:
        """Yield a complaint for each of its needs that the threat model has not `granted`."""
        # What takes a table or a dense input takes numbers, which is the likelier thing to lack.
        implied = ["numbers"] if {"table", "dense input"} & {*self.needs} else []
        return (NEEDS[need] for need in (*implied, *self.needs) if need not in granted)

    def reading(self, activations: bool) -> "Attack":
        """Return its form for a run that sends activations, or for one that does not."""
        return self

    def affordable_steps(self, usual: int, known: MessageKnowledge) -> int:
        """Return the steps of a search: as the user set them, or else as the effort buys."""
        return usual if "steps" in self.model_fields_set else known.affordable(usual)

    def tampered(self, model: nn.Sequential, known: MessageKnowledge) -> nn.Sequential:
        """Return what a malicious server sends in the model's place. It may change `model`."""
        return model


class MessageAttack(Attack):
    """An attack on one message alone. What it prepares for all trials goes in `known.once`."""

    finds = "records"

    def is_certain(self, seen: Intercept, known: MessageKnowledge) -> bool:
        """Say whether the message itself shows that this attack tells its records apart exactly."""
        return False

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        """Return what one message gives away. Raises RunError if the search diverges."""
        raise NotImplementedError


@dataclass(frozen=True)
class Withheld:
    """A secret that is left out of the suspects' records: some `features`, or else the label.

    Attributes:
        own: Its value in each of the attacker's own records, as a code.
        prior: [suspect, code]: the log-chance of each, from the rest of the record alone.
    """

    features: Tensor | None
    own: Ints
    prior: Tensor


@dataclass(frozen=True)
class Suspects:
    """The people who are asked about: did `clients[i]` train on record i, or with what secret?"""

    records: Records
    clients: Ints
    withheld: Withheld | None = None


class Follower(ABC):
    """An attacker that sees every round as its observer does, and guesses at the end."""

    @abstractmethod
    def observe(self, view: RoundView) -> None:
        """Take in one round."""

    @abstractmethod
    def guess(self) -> Guess:
        """Return what all the rounds so far give away."""


class RunAttack(Attack):
    """An attack that follows a whole training."""

    def prepare(self, known: MessageKnowledge, suspects: Suspects | None) -> Follower:
        """Return a fresh attacker. `known` is as it was before the first round."""
        raise NotImplementedError
