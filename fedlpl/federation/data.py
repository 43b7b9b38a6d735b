"""A study's data as its parties hold it: the clients, the attacker, and the held-out test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Labels
from fedlpl.data.partition import owners_like
from fedlpl.data.people import units_of
from fedlpl.data.split import Split
from fedlpl.modalities.base import AnyEncoding, Modality
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import numpy_rng


@dataclass(frozen=True)
class FederatedData:
    """The encoded records, and who holds which rows.

    Attributes:
        records: What the model is fed. It ends early where an app's clients' inputs are unknown.
        inputs: The columns that the model is fed.
        units: Each row's unit. The rows of one unit, say a person, are not independent.
        partitions: Each client's rows.
        attacker_folds: Positions in `split.attacker`, which share no unit.
        task: The columns that the labels are made of.
        iid: Whether the rows were dealt to the clients at random.
        shared_by: The column that the rows were shared out by, if any.
        strata: What decides a row's client, besides its label.
        sites: Each row's site, for each column that names sites.
        shows_records: Whether what is stored and printed may tell of single rows.
        fitted_to: The rows that scales and frequencies come from, if not the attacker's.
        exposed: What training took from the clients' rows past any defense, in words.
        people_sought: Whether the columns were searched for people's ids.
        before_selection: All of each client's rows, if a defense has it keep only some.
        stayed_out: The study's clients that had too few to keep. The others are numbered anew.
    """

    dataset: Dataset
    records: Records
    labels: Labels
    inputs: tuple[str, ...]
    encoding: AnyEncoding
    units: Ints
    split: Split
    partitions: list[Ints]
    attacker_folds: list[Ints]
    task: tuple[str, ...] = ()
    iid: bool = False
    shared_by: pd.Series | None = None
    strata: Ints | None = None
    sites: Sequence[Ints] = ()
    shows_records: bool = False
    fitted_to: Ints | None = None
    exposed: tuple[str, ...] = ()
    people_sought: bool = True
    before_selection: list[Ints] | None = None
    stayed_out: tuple[int, ...] = ()

    @property
    def held(self) -> list[Ints]:
        """The rows that are each client's make-up, whether or not it trains on them."""
        return self.before_selection or self.partitions

    @property
    def ids(self) -> list[int]:
        """Each client's number in the study."""
        every = np.arange(len(self.partitions) + len(self.stayed_out))
        return [int(client) for client in np.setdiff1d(every, self.stayed_out)]

    @property
    def public(self) -> Ints:
        """The rows behind whatever training takes from the data as a whole."""
        return self.split.attacker if self.fitted_to is None else self.fitted_to

    @property
    def classes(self) -> int:
        """How many labels there are."""
        return len(self.labels.classes)

    @property
    def modality(self) -> Modality[Any]:
        """What kind of record it holds: rows of a table, images, texts or signals."""
        return MODALITIES[self.dataset.modality]

    @property
    def by_person(self) -> bool:
        """Whether some rows go together, as one person's do."""
        return len(np.unique(self.units)) < len(self.units)

    @cached_property
    def people(self) -> Ints | None:
        """Each row's person, however the rows are split; None if the data names no people."""
        return None if self.dataset.person is None else units_of(self.dataset, None, ())

    def likely_owners(self, rows: Ints, rng: np.random.Generator) -> Ints:
        """Return a client for each of these rows, so that each one's are like those it holds."""
        strata = 0 if self.strata is None else self.strata
        return owners_like(rows, self.partitions, self.labels.codes + self.classes * strata, rng)

    def held_out_owners(self, seed: int) -> Ints:
        """Return the `likely_owners` of the held-out rows, the same at every call."""
        return self.likely_owners(self.split.held_out, numpy_rng(seed, "held-out owners"))
