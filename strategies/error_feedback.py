"""Top-k with error feedback: a defense with state for each client.

fedlpl simulate --defense strategies/error_feedback.py:ErrorFeedback:keep=0.01
"""

import torch
from torch import Generator, Tensor

from fedlpl import CustomDefense


class ErrorFeedback(CustomDefense):
    """Send the largest coordinates, and add the rest to the client's next message."""

    keep: float = 0.01

    def protect_with_state(
        self, messages: Tensor, generator: Generator, state: dict[str, Tensor]
    ) -> Tensor:
        count, sent = max(1, round(self.keep * messages.shape[1])), torch.zeros_like(messages)
        for message, row in zip(messages, sent, strict=True):
            owed = message + state.get("residual", 0)
            largest = owed.abs().topk(count).indices
            row[largest] = owed[largest]
            state["residual"] = owed - row
        return sent
