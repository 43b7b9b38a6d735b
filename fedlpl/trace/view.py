"""All that an attack may read of a round."""

from dataclasses import dataclass

from torch import Tensor

from fedlpl.arrays import Ints


@dataclass(frozen=True)
class RoundView:
    """Row i of `messages` came from `clients[i]`: a gradient, or old weights minus new."""

    number: int
    weights: Tensor
    clients: tuple[int, ...]
    messages: Tensor


@dataclass(frozen=True)
class Question:
    """One trial: does this client's message hold this property?

    The threat model grants the label counts, so that leaks are measured beyond them.
    """

    client: int
    property: int
    label_counts: Ints
