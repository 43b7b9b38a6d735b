"""What every data set looks like once loaded."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedlpl.common.words import choices
from fedlpl.errors import InputError

FEW = 12  # distinct numbers that may as well be categories
_MAX_COMMAS_IN_A_NAME = 4


@dataclass(frozen=True)
class Reading:
    """How one column of the user's file was read."""

    name: str
    kind: str
    detail: str
    dropped: bool = False

    @property
    def is_the_input(self) -> bool:
        """Whether it holds the model's whole input.

        Images, signals and texts leave the table, and the model takes them alone.
        """
        return self.kind in ("image", "signal", "text")


@dataclass(frozen=True)
class Dataset:
    """A loaded data set: a table, and any images, signals or texts that its rows label.

    A row is a record. Columns are numeric or categorical, and NaN means missing.

    `modality` names the kind of record, and `images` are [row, color, height, width].
    `signals` are [row, ...], in the shape that the user gave.
    `texts` has a string for each row. `rules` are the columns made of others, with their sources.
    `person` names the categorical column that says whose record a row is, and `site` the one
    that says at which site it is kept.
    `notices` are what the user should hear of, though the run can go on.
    Only the user's own data has `readings`. `bins` are the cuts that the user asked for.
    Data passed in Python may have `implied` settings, and `owners`: each row's client, by name.
    """

    name: str
    table: pd.DataFrame
    credit: str
    task: str
    sensitive: tuple[str, ...]
    images: NDArray[np.uint8] | None = None
    modality: str = "table"
    person: str | None = None
    model: str = "mlp"
    notices: tuple[str, ...] = ()
    readings: tuple[Reading, ...] = ()
    bins: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    owners: pd.Series | None = None
    texts: NDArray[np.object_] | None = None
    rules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    signals: NDArray[np.float32] | None = None
    site: str | None = None
    # Columns that might name people, where the user has not said.
    possible_people: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.table)

    @property
    def payload(self) -> bytes | memoryview:
        """The records' bytes that are not in the table."""
        if self.texts is not None:
            return json.dumps(self.texts.tolist()).encode()
        array = self.images if self.signals is None else self.signals
        return b"" if array is None else array.reshape(-1).data

    def noting(self, *notices: str) -> "Dataset":
        """Return it with more notices."""
        return replace(self, notices=(*self.notices, *notices))

    def only(self, kept: NDArray[np.bool_]) -> "Dataset":
        """Return just these rows. The people and the sites that have none are forgotten."""
        table = self.table[kept].reset_index(drop=True)
        for name in filter(None, (self.person, self.site)):
            table[name] = table[name].cat.remove_unused_categories()
        return replace(
            self,
            table=table,
            images=None if self.images is None else self.images[kept],
            signals=None if self.signals is None else self.signals[kept],
            texts=None if self.texts is None else self.texts[kept],
            owners=None if self.owners is None else self.owners[kept].reset_index(drop=True),
        )

    def spelled(self, typed: str, names: Iterable[str] | None = None) -> str:
        """Return a column, or one of `names`, as the data spells it.

        Users' files may be in any case.
        """
        names = list(self.table.columns if names is None else names)
        if typed in names or not self.readings:
            return typed
        return next((name for name in names if folded(name) == folded(typed)), typed)

    def sources(self, names: Iterable[str]) -> list[str]:
        """Return these columns, and those that any of them is made of."""
        return [column for name in names for column in (name, *self.rules.get(name, ()))]

    def was_dropped(self, name: str) -> Reading | None:
        """Return how the column of this name was read, if it was dropped."""
        return next(
            (r for r in self.readings if r.dropped and folded(r.name) == folded(name)), None
        )

    def column(self, name: str, asked_by: str) -> pd.Series:
        """Return a column by its name as typed, or raise an InputError that blames `asked_by`."""
        if (name := self.spelled(name)) in self.table.columns:
            return self.table[name]
        if gone := self.was_dropped(name):
            remedy = "choose another column"
            if gone.kind == "text":
                raise InputError(f"{asked_by}: {name} is the model's input, in --text; {remedy}")
            if gone.kind not in ("empty", "not cells", "image", "signal"):
                remedy = f"to keep it, pass --kinds {name}=category or --kinds {name}=number"
            raise InputError(
                f"{asked_by}: {name} was dropped ({gone.kind}: {gone.detail}); {remedy}"
            )
        remedy = choices(name, self.table.columns)
        if all(self.spelled(f"{name}_{number}") in self.table.columns for number in (1, 2)):
            remedy = f"where a header repeats a name, the columns are {name}_1, {name}_2 and so on"
        raise InputError(f"{asked_by}: {self.name} has no column {name!r}; {remedy}")


def folded(name: str) -> str:
    """Return what stays of a name whatever its case and padding."""
    return " ".join(unicodedata.normalize("NFKC", name).strip("\ufeff").split()).casefold()


def rejoined(typed: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    """Join what a flag's list has cut at the commas within a column's name.

    >>> rejoined(["sex", "age", "years>40"], ["sex", "Age, years"])
    ('sex', 'age, years>40')
    """
    with_commas = [folded(name) for name in names if "," in name]
    joined, rest = [], list(typed)
    while rest:
        tries = (
            (count, glue.join(rest[:count]))
            for count in range(2, min(len(rest), _MAX_COMMAS_IN_A_NAME + 1) + 1)
            for glue in (", ", ",")
        )
        fitting = (
            (count, text)
            for count, text in tries
            if any(folded(text).startswith(name) for name in with_commas)
        )
        count, text = next(fitting, (1, rest[0]))
        joined.append(text)
        del rest[:count]
    return tuple(joined)


def is_numeric(column: pd.Series) -> bool:
    """Say whether a column holds numbers. Every other one holds categories."""
    return not isinstance(column.dtype, pd.CategoricalDtype)
