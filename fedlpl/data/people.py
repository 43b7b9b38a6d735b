"""Data in which one person has several records."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedlpl.common.arrays import Ints
from fedlpl.data.bins import plain
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.errors import InputError

NOBODY = "none"  # for --group: each row is its own person


def grouped(dataset: Dataset, name: str | None) -> Dataset:
    """Return the data with this column saying whose record a row is."""
    if name is None:
        return dataset
    if name == NOBODY:
        return replace(dataset, person=None)
    people = dataset.column(name, "--group")
    if is_numeric(people):
        people = people.map(plain, na_action="ignore").astype("category")
    name = str(people.name)
    return replace(dataset, table=dataset.table.assign(**{name: people}), person=name)


def units_of(dataset: Dataset, split_by: str | None, columns_in_play: Sequence[str]) -> Ints:
    """What stays together in a split: a person's records, unless the game is about who it is."""
    about_identity = dataset.person in columns_in_play
    if split_by == "person" and dataset.person is None:
        raise InputError(
            f"--split-by person: {dataset.name} names no people; name their column with --group"
        )
    if split_by == "person" and about_identity:
        raise InputError(
            f"--split-by person leaves the attacker no record of anyone that it must recognize by "
            f"{dataset.person}; use --split-by row"
        )
    if dataset.person is None or split_by == "row" or about_identity:
        return np.arange(len(dataset))
    people = dataset.table[dataset.person].cat
    # Rows that name nobody could all be one person's, so they stay together too.
    return people.codes.to_numpy(np.int64) % (len(people.categories) + 1)


def with_enough_records(dataset: Dataset, fewest: int) -> Dataset:
    """Only the people who have at least `fewest` records."""
    if fewest == 1:
        return dataset
    if dataset.person is None:
        raise InputError(
            f"--min-records: {dataset.name} names no people; name their column with --group"
        )
    people = dataset.table[dataset.person]
    counts = people.value_counts()
    kept = people.isin(counts.index[counts >= fewest]).to_numpy()
    if not kept.any():
        raise InputError(f"--min-records: nobody has more than {counts.max()} records; lower it")
    return dataset.only(kept)


def labeled_by_person(dataset: Dataset, task: Sequence[str]) -> Dataset:
    """Give each record its person's commonest values of the task's columns, taken together.

    A tie goes to the earliest record's values, and a record that names nobody keeps its own.
    """
    if dataset.person is None:
        raise InputError(
            f"--label-by person: {dataset.name} names no people; name their column with --group"
        )
    table = dataset.table.reset_index(drop=True)
    people, names = table[dataset.person], list(task)
    cells = [people, *(table[name] for name in names)]
    alike = people.index.to_series().groupby(cells, observed=True, dropna=False).transform("size")
    usual = alike.groupby(people, observed=True, dropna=False).transform("idxmax")
    rows = np.where(people.isna(), table.index, usual)
    shared = {name: table[name].array.take(rows) for name in names}
    return replace(dataset, table=dataset.table.assign(**shared))
