"""The active attacker of Melis et al.: a participant that teaches the model the property."""

import torch
from torch import Tensor, nn

from fedlpl.models.network import Objective, Records

_LENGTH = 4.0


class PropertyHead(Objective):
    """A loss that trains the shared layers to tell properties apart, so gradients show them."""

    def __init__(self, width: int, properties: int, weight: float) -> None:
        super().__init__()
        self.task_weight = 1 - weight
        self.head = nn.Linear(width, properties)

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        assert batch.secrets is not None
        # Scaled to one length, so that one step size suits every model's features.
        logits = self.head(nn.functional.normalize(features.flatten(1), dim=1) * _LENGTH)
        losses = nn.functional.binary_cross_entropy_with_logits(
            logits, batch.secrets.to(torch.float32), reduction="none"
        )
        return (1 - self.task_weight) * losses.mean(dim=1).sum()
