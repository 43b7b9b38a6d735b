"""Turns columns into the numbers that a model takes and predicts, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.bins import classes_of
from fedlpl.data.dataset import is_numeric
from fedlpl.errors import InputError

MAX_CLASSES = 1000
MAX_CATEGORIES = 100  # features for one column
MAX_FEATURE_VALUES = 700_000_000  # rows times features: 2.8 GB
OTHER = "(other)"
_ALL = slice(None)


@dataclass(frozen=True)
class Labels:
    """Each row's label, as its place among the `classes`."""

    codes: Ints
    classes: tuple[str, ...]


def encode_labels(columns: Sequence[pd.Series], asked_by: str = "--task") -> Labels:
    """Number the classes of a task's columns.

    Several columns make one joint label. A missing value is a class of its own.
    """
    codes = np.zeros(len(columns[0]), dtype=np.int64)
    classes: list[tuple[str, ...]] = [()]
    for column in map(classes_of, columns):
        names = [*column.cat.categories, "missing"]
        joint = codes * len(names) + column.cat.codes.to_numpy(np.int64) % len(names)
        seen, codes = np.unique(joint, return_inverse=True)
        classes = [(*classes[code // len(names)], names[code % len(names)]) for code in seen]
    task = ",".join(str(column.name) for column in columns)
    if len(classes) < 2:
        raise InputError(f"{asked_by}: {task} has only one value; choose a column that varies")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{asked_by}: {task} has {len(classes):,} values, over the limit of {MAX_CLASSES:,}; "
            "choose a coarser column, or keep fewer people with --min-records"
        )
    return Labels(codes.astype(np.int64), tuple(" & ".join(map(str, parts)) for parts in classes))


@dataclass(frozen=True)
class Number:
    """One standardized feature; a missing value becomes the mean. `whole` if all were integers.

    It stays within `limit` deviations, since the rows that set the scale may all be alike.
    """

    name: str
    features: slice
    mean: float
    scale: float
    low: float
    high: float
    whole: bool
    limit: float = math.inf

    def write(self, cells: pd.Series, block: Floats) -> None:
        """Encode the cells into this column's block of features."""
        standard = ((cells - self.mean) / self.scale).fillna(0.0)
        block[:, 0] = standard.to_numpy(np.float64).clip(-self.limit, self.limit)

    def text(self, record: Floats) -> str:
        """Write this column's cell of an encoded record, for a reader."""
        value = float(record[self.features.start]) * self.scale + self.mean
        return str(round(value)) if self.whole else f"{value:.5g}"


@dataclass(frozen=True)
class Category:
    """One feature for each of `categories`, where None is a missing value.

    If `pooled`, the last is OTHER, and takes all that are not listed. Otherwise those are all zero.
    """

    name: str
    features: slice
    categories: tuple[str | None, ...]
    pooled: bool = False

    def write(self, cells: pd.Series, block: Floats) -> None:
        """Encode the cells into this column's block of features, which must be zeros."""
        place = {category: index for index, category in enumerate(self.categories)}
        unlisted = len(self.categories) - 1 if self.pooled else -1
        coded = cells.astype("category").cat
        places = [place.get(category, unlisted) for category in (*coded.categories, None)]
        positions = np.array(places, dtype=np.int64)[coded.codes.to_numpy()]
        listed = np.flatnonzero(positions >= 0)
        block[listed, positions[listed]] = 1.0

    def text(self, record: Floats) -> str:
        """Write this column's likeliest category in an encoded record, for a reader."""
        if not (block := record[self.features]).any():
            return "(unlisted)"
        category = self.categories[int(block.argmax())]
        return "(missing)" if category is None else str(category)


@dataclass(frozen=True)
class Encoding:
    """How a table's columns become standardized numbers and one-hot categories.

    Whatever is fitted on clients' rows tells of them, so scales and frequencies come from public
    rows. The list of categories is the schema, and comes from all rows: without its own feature, a
    value that one patient has would seem not to leak.

    >>> table = pd.DataFrame({"age": [20.0, 40.0, 99.0], "sex": pd.Categorical(list("fmm"))})
    >>> encoding = Encoding.fit(table, public=np.array([0, 1]))
    >>> encoding.encode(table[:2]).tolist()
    [[-1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    >>> [column.text(np.array([0.26, 0.3, 0.6])) for column in encoding.columns]
    ['33', 'm']
    """

    columns: tuple[Number | Category, ...]

    @property
    def width(self) -> int:
        """How many features a row has."""
        return int(self.columns[-1].features.stop)

    @staticmethod
    def fit(table: pd.DataFrame, public: Ints, listed: Ints | slice = _ALL) -> "Encoding":
        """Return a table's encoding, with scales from the `public` rows.

        The categories are those of the `listed` rows.
        """
        most = _most_categories(table)
        # No row is further out in a scale that it helped to fit.
        limit = math.sqrt(len(table))
        columns: list[Number | Category] = []
        for _, cells in table.items():
            known, start = cells.iloc[public], columns[-1].features.stop if columns else 0
            if is_numeric(cells):
                columns.append(_number(known, start, limit))
            else:
                columns.append(_category(cells.iloc[listed], known, start, most))
        return Encoding(tuple(columns))

    def encode(self, table: pd.DataFrame) -> Floats:
        """Return the features of any rows that have these columns."""
        features = np.zeros((len(table), self.width), dtype=np.float32)
        for column in self.columns:
            column.write(table[column.name], features[:, column.features])
        return features


def _number(known: pd.Series, start: int, limit: float) -> Number:
    present = known.dropna() if known.hasnans else known
    if present.empty:
        known = present = pd.Series([0.0], name=known.name)
    return Number(
        name=str(known.name),
        features=slice(start, start + 1),
        mean=float(known.mean()),
        # A constant's deviation can come out as rounding error, which would blow other rows up.
        scale=float(known.std(ddof=0)) if present.min() < present.max() else 1.0,
        low=float(present.min()),
        high=float(present.max()),
        whole=bool((present == present.round()).all()),
        limit=limit,
    )


def _category(cells: pd.Series, known: pd.Series, start: int, most: int) -> Category:
    """List the values of `cells`. If they are too many, list those commonest among the `known`."""
    seen = np.unique(cells.cat.codes.to_numpy(np.int64) + 1)  # missing is a category too
    if pooled := len(seen) > most:
        counts = np.bincount(known.cat.codes.to_numpy(np.int64) + 1, minlength=seen[-1] + 1)
        seen = np.sort(seen[np.argsort(-counts[seen], kind="stable")[: most - 1]])
    categories = [known.cat.categories[code - 1] if code else None for code in seen.tolist()]
    if pooled:
        categories.append(OTHER)
    return Category(
        str(known.name), slice(start, start + len(categories)), tuple(categories), pooled
    )


def _most_categories(table: pd.DataFrame) -> int:
    """Return how many features a column may have: fewer if so many rows would fill the memory."""
    widths = [
        1 if is_numeric(cells) else len(cells.cat.categories) + int(cells.hasnans)
        for _, cells in table.items()
    ]
    fits = (
        most
        for most in range(MAX_CATEGORIES, 2, -1)
        if len(table) * np.minimum(widths, most).sum() <= MAX_FEATURE_VALUES
    )
    return next(fits, 2)
