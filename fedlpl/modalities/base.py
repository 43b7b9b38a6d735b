"""The Modality contract: all that depends on the kind of record."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Encoding
from fedlpl.data.split import Split
from fedlpl.data.vocabulary import TextEncoding
from fedlpl.modalities.spaces import Space, assignment
from fedlpl.models.network import Records
from fedlpl.results.benchmark import Pairs

_EXAMPLE_RECORDS = 4

SpaceT = TypeVar("SpaceT", bound=Space)
AnyEncoding = Encoding | TextEncoding | None


@dataclass(frozen=True)
class Paired:
    """True records, and the guesses that are scored against them.

    Row i of `guessed` goes with row i of `true`. Records that have no partner are left out.

    If `pooled`, each guessed row is a set in no order, and the rows are not paired yet.
    Otherwise `places` says where each of `true` was in its batch.
    """

    true: Tensor
    guessed: Tensor
    confidence: Tensor | None
    pooled: bool = False
    places: Tensor | None = None

    @property
    def shown(self) -> tuple[Tensor, Tensor]:
        """The first few true and guessed records, which an example shows."""
        return self.true[:_EXAMPLE_RECORDS], self.guessed[:_EXAMPLE_RECORDS]


def paired(
    space: Space,
    true: Tensor,
    values: Tensor,
    confidence: Tensor | None = None,
    pooled: bool = False,
) -> Paired:
    """Pair guessed records with true ones, as well as can be done, unless they are `pooled`."""
    guessed = space.nearest(values)
    if pooled:
        return Paired(true, guessed, None, pooled=True)
    rows, partners = assignment(space.costs(true, guessed).double() + space.ties(true, guessed))
    sure = None if confidence is None else confidence[partners]
    return Paired(true[rows], guessed[partners], sure, places=rows)


class Modality(ABC, Generic[SpaceT]):
    """A kind of record: how it is encoded, what a valid one is, and how a guess is scored."""

    heavy = False  # a record costs far more to pass through a model than a table's row does
    rounds = 300  # by default, in a game whose attacker follows them all
    # For property inference: the records in a pool, the most shadow rounds, and all their shadows.
    shadow_budget = 160, 150, 600
    surrogate_records = 1000  # the most in a shadow client of an app
    bench_batch_size: int | None = None
    bench_trials = 20
    headline: str  # the first of `recovery`
    lineup = 0  # the others that `picked_out` wants

    def inputs(self, dataset: Dataset, left_out: Container[str | None]) -> tuple[str, ...] | None:
        """Return the columns that the model is fed, or None if it takes no columns."""
        return None

    @abstractmethod
    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, AnyEncoding]:
        """Return every record as `Records` holds it. The held-out rows are never fitted to."""

    def stored(self, encoding: AnyEncoding) -> Any:
        """Return an encoding as plain values and dataclasses, for a trace."""
        return encoding

    def restored(self, stored: Any, study: Study) -> Any:
        """Return what a trace holds of an encoding as that encoding, or as its fields."""
        return stored

    def vocabulary_size(self, encoding: AnyEncoding) -> int | None:
        """Return how many ids there are, if the model takes tokens."""
        return None

    def notices(self, dataset: Dataset, encoding: AnyEncoding) -> Iterator[str]:
        """Say what the encoding lost."""
        yield from ()

    @abstractmethod
    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """Return a copy of the encoded records, in which some input plainly says `holds`."""

    @abstractmethod
    def space(self, encoding: AnyEncoding, auxiliary: Records, device: torch.device) -> SpaceT:
        """Return the valid records, as far as the attacker's `auxiliary` ones show them."""

    @abstractmethod
    def recovery(
        self, space: SpaceT, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        """Return, by metric, the values whose mean it is. `columns` are also scored alone."""

    def exported(self, space: SpaceT, records: Tensor) -> Tensor:
        """Return records as a user's own metric gets them: by default, as the model does."""
        return records

    def picked_out(self, space: SpaceT, others: Tensor) -> Callable[[Paired], dict[str, Tensor]]:
        """Return what gives further metrics, which set each true record among these `others`."""
        return lambda pairs: {}

    @abstractmethod
    def example(self, space: SpaceT, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        """Return the first true and recovered records, as text or pictures."""


class HeavyModality(Modality[SpaceT]):
    """Large arrays, of which an attacker can afford few."""

    heavy = True
    rounds = 200
    shadow_budget = 112, 60, 300
    surrogate_records = 100
    bench_batch_size, bench_trials = 1, 5
