"""Finds out whose record each row of the user's table is."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedlpl.common.arrays import Ints
from fedlpl.common.words import listed
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.data.own.copies import MIN_SHARE, copies_in
from fedlpl.data.readers.columns import ReadColumn
from fedlpl.data.readers.identifiers import MIN_IDENTIFIERS, is_numeric_identifier, names_things

COPIES = "(copies)"  # the column that is added where only copies say who is who
_MAX_NAMED = 5
_MAX_COLUMNS_COMPARED = 200
_MAX_PAIRS = 200
_BY_CHANCE = 1e-6


def found_among(
    columns: Mapping[str, ReadColumn], clients: str | None, inputs: Collection[str]
) -> str | None:
    """Return the column that says whose record a row is, unless each row is another person's.

    `clients` is the one that the format gives. None of a user's model's `inputs` is taken from it.
    """
    if clients is not None and columns[clients].cells is not None:
        return clients
    name = plainest(columns, inputs)
    return name if name is not None and columns[name].as_people else None


def plainest(columns: Mapping[str, ReadColumn], inputs: Collection[str]) -> str | None:
    """Return the column that most plainly names people, of those that are no `inputs`."""
    ranks = {
        name: column.sign.rank
        for name, column in columns.items()
        if column.sign and column.sign.plainly and name not in inputs
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def signed(columns: Mapping[str, ReadColumn]) -> dict[str, pd.Series]:
    """Return the ids in each column that shows a sign of naming people."""
    ids = {name: column.as_people.cells for name, column in columns.items() if column.as_people}
    return {name: cells for name, cells in ids.items() if cells is not None}


def notices_of(dataset: Dataset, was_named: bool) -> Iterator[str]:
    """Say what follows from `dataset.person`, which the user named or else we found."""
    people = dataset.table[str(dataset.person)]
    if not was_named:
        yield (
            f"{people.name} names {people.nunique():,} people, so it is taken as --group, and is "
            "no input; if that is wrong, pass --group COLUMN or --group none"
        )
        if nameless := int(people.isna().sum()):
            yield f"{people.name} is missing in {nameless:,} rows, which count as one person's"
    if dataset.site not in (None, dataset.person):
        sites = dataset.table[dataset.site].groupby(people, observed=True).nunique()
        if shared := int((sites > 1).sum()):
            yield (
                f"{shared:,} values of {people.name} are at several sites, and each counts as one "
                "person; if each site numbers its own people, give them different ids"
            )


def with_copies(dataset: Dataset, ignored: Collection[str]) -> Dataset:
    """Make one person of the copies of a row, and of all the people who hold one of them."""
    name = dataset.person
    people = None if name is None else _codes(dataset.table[name])
    rows = copies_in(dataset, {*ignored, *filter(None, [name, dataset.site])}, people)
    if rows is None:
        return dataset
    if name is None or people is None:
        distinct = int(rows.max()) + 1
        cells = pd.Categorical.from_codes(rows, pd.RangeIndex(1, distinct + 1).astype(str))
        notice = (
            f"{len(rows) - distinct:,} rows are copies of another, too many for chance, so a row "
            "and its copies are one person; if they are different people, pass --group none"
        )
    else:
        before = dataset.table[name].cat.categories
        firsts = _first_of_those_linked(people, rows)
        cells = pd.Categorical.from_codes(firsts - 1, before).remove_unused_categories()
        notice = (
            f"some rows are copies of another person's, too many for chance, so the "
            f"{len(before):,} values of {name} count as {len(cells.categories):,} people"
        )
    return replace(
        dataset,
        table=dataset.table.assign(**{name or COPIES: cells}),
        person=name or COPIES,
        notices=(*dataset.notices, notice),
    )


def _codes(people: pd.Series) -> Ints:
    """Each row's person, with 0 for the rows that name nobody."""
    return people.cat.codes.to_numpy(np.int64) + 1


def _first_of_those_linked(people: Ints, rows: Ints) -> Ints:
    """Give each row the lowest person that a chain of shared copies leads to."""
    count = people.max() + 1
    size = count + rows.max() + 1
    links = sparse.coo_array((np.ones(len(rows)), (people, count + rows)), shape=(size, size))
    components = connected_components(links, directed=False)[1]
    lowest: Ints = np.unique(components, return_index=True)[1][components[people]]
    return lowest


def other_identifiers(dataset: Dataset, columns: Mapping[str, ReadColumn]) -> Iterator[str]:
    """Yield the columns that would be identifiers if each person had one row."""
    people = dataset.table[str(dataset.person)]
    _, firsts, person = np.unique(_codes(people), return_index=True, return_inverse=True)
    for name, column in columns.items():
        if name not in dataset.table or name in (dataset.person, dataset.site):
            continue
        cells = dataset.table[name]
        once = cells.iloc[firsts]
        if is_numeric(cells) and not column.sign:
            identifies = column.reading.kind == "number" and is_numeric_identifier(once)
        else:
            identifies = once.nunique() >= max(MIN_IDENTIFIERS, (once.count() + 1) / 2)
        if identifies:
            codes = pd.factorize(cells)[0]
            # A few people move or change their name.
            if (codes != codes[firsts][person]).sum() <= 0.1 * (len(codes) - len(firsts)):
                yield name


def possible_people(dataset: Dataset, ids: Mapping[str, pd.Series], guess: bool) -> list[str]:
    """Return the columns that might name people, and that put together rows which are no copies.

    `ids` are of those with a sign of it. To `guess` is to look at how the others behave too.
    """
    table = dataset.table
    once = ~table[COPIES].duplicated() if COPIES in table else np.ones(len(table), bool)
    candidates = [name for name, cells in ids.items() if _repeats(cells[once])]
    if guess and len(table.columns) <= _MAX_COLUMNS_COMPARED:
        table = table[once] if COPIES in table else table
        table = table.drop(columns=[COPIES, dataset.site], errors="ignore")
        kinds = {reading.name: reading.kind for reading in dataset.readings}
        arrays = {
            str(name): (cells if is_numeric(cells) else cells.cat.codes).to_numpy()
            for name, cells in table.items()
        }
        candidates += [
            name
            for name in table.columns
            if name not in ids
            and kinds[name] in ("number", "category")
            and not names_things(name)
            and _fixes_a_trait(table[name], (own for x, own in arrays.items() if x != name))
        ]
    return candidates


def notice_of_possible(names: list[str]) -> str:
    """Return the notice that these columns might name people."""
    return (
        f"{listed(names, _MAX_NAMED)} might name people, so a person's rows are not kept together, "
        "and nothing is proved about a person; pass --group "
        f"{shlex.quote(names[0]) if len(names) == 1 else 'COLUMN'} if so, or else --group none"
    )


def _repeats(cells: pd.Series) -> bool:
    return bool(cells.count() - cells.nunique() > MIN_SHARE * len(cells))


def _fixes_a_trait(cells: pd.Series, others: Iterable[NDArray[Any]]) -> bool:
    """Whether rows with one number in this column always share a coarser one, as a person's sex."""
    if is_numeric(cells):
        are_numbers = not (cells % 1).any()
    else:
        are_numbers = bool(cells.cat.categories.str.contains(r"\d").all())
    counts = cells.value_counts()
    if not are_numbers or len(counts) < MIN_IDENTIFIERS or counts.iloc[0] > len(cells) / 4:
        return False
    codes = pd.factorize(cells, sort=True)[0]
    ends = pd.Series(np.flatnonzero(codes >= 0)).groupby(codes[codes >= 0]).agg(["min", "max"])
    pairs = ends[ends["min"] < ends["max"]].to_numpy()
    if 2 * len(pairs) < len(ends):
        return False
    pairs = pairs[:: -(-len(pairs) // _MAX_PAIRS)]
    for other in others:
        if not np.array_equal(other[pairs[:, 0]], other[pairs[:, 1]], equal_nan=True):
            continue
        first = pd.factorize(other[pairs[:, 0]])[0]
        shares = np.bincount(first + 1) / len(first)
        agree = shares @ shares
        # A trait jumps about from one person to the next, where the bins of an amount do not.
        jumps = np.mean(first[1:] != first[:-1]) > (1 - agree) / 2
        is_coarser = 2 * len(shares) < len(first)
        if is_coarser and jumps and agree ** len(first) < _BY_CHANCE:
            return True
    return False
