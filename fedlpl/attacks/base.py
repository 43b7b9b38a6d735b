"""The contract that every attack of the benchmark keeps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.models.network import Records

Finds = Literal["records", "labels", "members", "property"]

# What an attack can need, and what to say when the threat model does not grant it.
NEEDS = {
    "gradients": "it reads gradients or updates; use --share gradients",
    "activations": "it reads activations; use --share activations",
    "table": "it recovers rows of a table, and the data is images; use inverting-gradients",
    "dense input": "it needs a model that starts with a dense layer and its bias; use --model mlp",
    "single messages": "it needs one client's own message, and secagg shows only the sum",
}


@dataclass(frozen=True)
class Intercept:
    """One message, as the mean gradient of its records or as a row of activations for each.

    `suspects` are the records that a membership attack is asked about, in a random order.
    """

    message: Tensor
    generator: torch.Generator
    suspects: Records | None = None


@dataclass(frozen=True)
class Guess:
    """Records in the model's features, counts of labels, or a score for each suspect.

    `confidence` is [record, column], from 0 to 1.
    """

    values: Tensor
    confidence: Tensor | None = None


class Attack(BaseModel):
    """Fields are the keys of `--attack NAME:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    needs: ClassVar[tuple[str, ...]] = ("gradients",)
    finds: ClassVar[Finds] = "records"
    searches: ClassVar[bool] = False  # each trial is slow, so trials are spread over the workers

    @property
    def malicious(self) -> bool:
        return type(self).tampered is not Attack.tampered

    def unmet(self, granted: frozenset[str]) -> Iterator[str]:
        return (NEEDS[need] for need in self.needs if need not in granted)

    def tampered(self, model: nn.Sequential, known: MessageKnowledge) -> nn.Sequential:
        """What a malicious server sends in the model's place. `model` is its own to change."""
        return model

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        """Raises RunError if it diverges."""
        raise NotImplementedError


class PropertyAttack(Attack):
    """The attacker of `fedlpl simulate`, which follows many rounds and is scored by its game."""

    finds = "property"
