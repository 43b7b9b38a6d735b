"""A client's work for one message: a pure function of weights, batches, seed and state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlpl.defenses.base import Defense, Step
from fedlpl.errors import RunError
from fedlpl.models.network import Network, Records


@dataclass(frozen=True)
class Protocol:
    """How every client trains. It is public: the attacker follows it too."""

    model: nn.Sequential
    defense: Defense
    share: str
    learning_rate: float


class Trainer:
    def __init__(self, protocol: Protocol, device: torch.device) -> None:
        self.protocol = protocol
        self.network = Network(protocol.model, device)
        self._gradient = protocol.defense.gradient_function(self.network)

    def message(self, weights: Tensor, batches: Sequence[Records], step: Step) -> Tensor:
        """The defended sum of the local steps' gradients. With one batch, that is its gradient."""
        self.network.load(weights)
        total = self._gradient(batches[0], step)
        for batch in batches[1:]:
            self.network.load(weights.sub(total, alpha=self.protocol.learning_rate))
            total += self._gradient(batch, step)
        # Checked before the defense, which could clip or round a divergence out of sight.
        if not math.isfinite(total @ total):
            raise RunError("its loss diverged (the gradient is not finite); lower --learning-rate")
        return self.protocol.defense.protect(total[None], step.generator)[0]
