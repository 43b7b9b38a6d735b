"""All that an attack may read of a round."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class RoundView:
    """One round of training, as an observer sees it.

    Row i of `messages` came from `clients[i]`: a gradient, or old weights minus new.

    An observer that sees only a sum has one row, which is all these clients' together.
    """

    number: int
    weights: Tensor
    clients: tuple[int, ...]
    messages: Tensor
    next_weights: Tensor
    statistics: Tensor | None = None  # BatchNorm's, as they were sent out
    moved_statistics: Tensor | None = None  # how each client's reply differs from those
    shares: Tensor | None = None  # each message's weight in the average, if not all are 1
    average: Tensor | None = None  # of the clients' models, if the server steps on from there

    def senders(self, row: int) -> tuple[int, ...]:
        """Return the clients behind one of the messages."""
        return self.clients if len(self.messages) < len(self.clients) else (self.clients[row],)

    def is_same(self, other: "RoundView | None") -> bool:
        """Say whether the other is of the same round and clients."""
        return other is not None and (self.number, self.clients) == (other.number, other.clients)

    def weighted(self, messages: Tensor, rows: list[int]) -> Tensor:
        """Return what these would add to the sum, in the places of those `rows`."""
        return messages if self.shares is None else messages * self.shares[rows, None]


@dataclass(frozen=True)
class RecordView:
    """A row for each record that was sent, in client order: its activation, or its gradient."""

    number: int
    weights: Tensor
    statistics: Tensor | None
    messages: Tensor
    labels: Tensor
    eraser: Tensor | None = None  # which the server fitted, and clients applied
    clients: tuple[int, ...] = ()


View = RoundView | RecordView
