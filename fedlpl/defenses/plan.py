"""The public facts of a training run, which a defense is calibrated and accounted for."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

from fedlpl.config.optimizers import Optimizer
from fedlpl.results.guarantees import Traffic
from fedlpl.sharing.ways import Sharing

_MAX_RECORDS = 20_000
_MAX_VALUES_KEPT = 2**27


class Holding(NamedTuple):
    """How one person's records lie: at so many `clients`, with up to so many `records` at each."""

    records: int = 1
    clients: int = 1


@dataclass(frozen=True)
class Plan:
    """The public facts of a run, which a defense is calibrated and accounted for."""

    sharing: Sharing
    clients: int
    rounds: int
    steps: int
    batch_size: int
    min_rows: int
    message_size: int
    width: int = 1  # of a record's activation at the cut
    weights: int = 0  # in the model
    game: str = "planted"
    per_record: bool = False  # the game is about one record, which is sent alone
    by_sender: bool = False  # the game must tell one sender's message from another's
    # The most rows about one unit that a client sent, where that is not one a round.
    counted_releases: int | None = None
    # About how long an undefended message is when training starts.
    message_norm: float = 1.0
    # Where not every client takes part in every round: the mean who do, and one's most rounds.
    mean_senders: float | None = None
    max_turns: int | None = None
    asked: int | None = None  # in a round, by default all
    drop_out: float = 0.0
    dishonest: int = 0  # clients in every round that are the attacker's
    # With epochs, a client's steps follow from its size, and `steps` is a typical client's.
    epochs: int | None = None
    sizes: tuple[int, ...] = ()
    optimizer: Optimizer | None = None  # the clients', unless it is plain SGD
    by_size: bool = False  # clients count in the average by their sizes
    # Nobody's records lie worse than all of these do.
    holdings: tuple[Holding, ...] = (Holding(),)
    # The mean that a person has at one client, or None if it is not known who the people are.
    records_a_person: float | None = None
    tensors: tuple[int, ...] = ()  # the size of each of the model's parameters, in order
    rows: int = 0  # of all the clients together
    alike_noise: bool = False  # at all clients, as in a run that an earlier release began

    @property
    def senders(self) -> float:
        """How many messages a round averages."""
        return max(self.mean_senders or self.clients, 1)

    @property
    def turns(self) -> int:
        """The most rounds that any honest client takes part in."""
        return min(self.max_turns or self.rounds, self.rounds)

    @property
    def unit(self) -> Literal["message", "record"]:
        """What one row that passes through `Defense.protect` is about."""
        return "record" if self.sharing.activations else "message"

    @property
    def traffic(self) -> tuple[Traffic, ...]:
        """All that clients send."""
        return ("training", "releases") if self.per_record else ("training",)

    @property
    def releases(self) -> int:
        """The most rows about one unit that a client sends over the whole run."""
        return self.counted_releases or self.turns

    @property
    def max_records(self) -> int:
        """How many of the attacker's records the record game keeps, and of the victims'."""
        kept = self.message_size if self.sharing.activations else 0  # gradients are pooled
        return min(_MAX_RECORDS, _MAX_VALUES_KEPT // max(kept, 1))

    @property
    def sampling_rate(self) -> float:
        """The smallest client's chance to draw a record for a batch, with nothing staged."""
        return min(1.0, self.batch_size / self.min_rows)

    @property
    def pooled_rate(self) -> float:
        """The chance of each record, where all clients draw at one rate to fill the mean batch."""
        return min(1.0, self.batch_size * self.clients / max(self.rows, self.min_rows))

    def in_bands(self, starts: Sequence[int]) -> list["Plan"]:
        """Return the plan of each band of clients, where a new one `starts` at each size."""
        if not starts:
            return [self]
        bands = (tuple(x) for _, x in groupby(self.sizes, lambda size: bisect_right(starts, size)))
        return [replace(self, sizes=sizes, min_rows=sizes[0]) for sizes in bands]

    @property
    def exposures(self) -> list[tuple[float, int]]:
        """Pairs of a sampling rate and the run's steps, of which no client's is worse than all."""
        if not self.epochs:
            return [(self.sampling_rate, self.turns * self.steps)]
        # Of the clients with the same steps, the smallest has the highest rate.
        smallest = {steps_an_epoch(n, self.batch_size): n for n in sorted(self.sizes, reverse=True)}
        return [
            (min(1.0, self.batch_size / size), self.turns * self.epochs * steps)
            for steps, size in reversed(smallest.items())
        ]

    def exposures_at(self, clients: int) -> list[tuple[float, int]]:
        """Return the same for someone who is at so many clients, whichever they are."""
        if clients == 1:
            return self.exposures
        rates, steps = zip(*self.exposures, strict=True)
        return [(max(rates), clients * max(steps))]


def steps_an_epoch(records: int, batch_size: int) -> int:
    """Count a pass's batches. A lone last record, which BatchNorm refuses, joins the one before.

    >>> [steps_an_epoch(records, 32) for records in (5, 64, 65, 66)]
    [1, 2, 2, 3]
    """
    joining = 1 if batch_size > 1 else 0
    return max(1, math.ceil((records - joining) / batch_size))
