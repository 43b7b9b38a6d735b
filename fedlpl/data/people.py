"""Whose record each row is: as the user says, as a column shows, or as copies of a row do."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import pdtrc

from fedlpl.common.arrays import Ints
from fedlpl.data.bins import plain
from fedlpl.data.dataset import FEW, Dataset, is_numeric
from fedlpl.data.readers.columns import ReadColumn
from fedlpl.data.readers.identifiers import MIN_IDENTIFIERS, is_numeric_identifier, names_things
from fedlpl.data.split import MIN_UNITS
from fedlpl.errors import InputError

NOBODY = "none"  # for --group: each row is its own person

COPIES = "(copies)"  # the column that is added where only copies say who is who
_MAX_COLUMNS_COMPARED = 200
_MAX_PAIRS = 200
_BY_CHANCE = 1e-6

_MIN_SHARE = 0.01  # of the rows, that repeat another
_BEYOND_CHANCE = 10  # times as many equal rows as independent columns would give
_LEVEL = 1e-3
_UNSEEN = 0.1  # equal rows that chance may give a row that has no near match
_BLOCKS = (2, 4, 16)
_MIN_COARSE_ROWS = 50
_MIN_WITH_NEIGHBORS = 0.1

Hashes = NDArray[np.uint64]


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


def _people(dataset: Dataset, asked_by: str) -> pd.Series:
    """Return each row's person, or raise an error that blames the flag which needs them."""
    if dataset.person is None:
        raise InputError(
            f"{asked_by}: {dataset.name} names no people; name their column with --group"
        )
    return dataset.table[dataset.person]


def units_of(dataset: Dataset, split_by: str | None, columns_in_play: Sequence[str]) -> Ints:
    """Number the units that a split keeps whole: people, unless the game is about who it is."""
    about_identity = dataset.person in columns_in_play
    if split_by == "person":
        _people(dataset, "--split-by person")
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
    """Keep only the people who have at least `fewest` records."""
    if fewest == 1:
        return dataset
    people = _people(dataset, "--min-records")
    counts = people.value_counts()
    kept = people.isin(counts.index[counts >= fewest]).to_numpy()
    if not kept.any():
        raise InputError(f"--min-records: nobody has more than {counts.max()} records; lower it")
    return dataset.only(kept)


def labeled_by_person(dataset: Dataset, task: Sequence[str]) -> Dataset:
    """Give each record its person's commonest values of the task's columns, taken together.

    A tie goes to the earliest record's values, and a record that names nobody keeps its own.
    """
    people = _people(dataset, "--label-by person").reset_index(drop=True)
    table, names = dataset.table.reset_index(drop=True), list(task)
    cells = [people, *(table[name] for name in names)]
    alike = people.index.to_series().groupby(cells, observed=True, dropna=False).transform("size")
    usual = alike.groupby(people, observed=True, dropna=False).transform("idxmax")
    rows = np.where(people.isna(), table.index, usual)
    shared = {name: table[name].array.take(rows) for name in names}
    return replace(dataset, table=dataset.table.assign(**shared))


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


def signed(columns: Mapping[str, ReadColumn], plainly: bool) -> dict[str, pd.Series]:
    """Return the ids in each column that shows a sign of naming people, or that `plainly` does."""
    ids = {
        name: column.as_people.cells
        for name, column in columns.items()
        if column.as_people and column.sign and (column.sign.plainly or not plainly)
    }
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
    rows = _copies_in(dataset, {*ignored, *filter(None, [name, dataset.site])}, people)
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
    table = dataset.table.assign(**{name or COPIES: cells})
    return replace(dataset, table=table, person=name or COPIES).noting(notice)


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
            and _fixes_a_trait(table[name], (arrays[other] for other in arrays if other != name))
        ]
    return candidates


def _repeats(cells: pd.Series) -> bool:
    return bool(cells.count() - cells.nunique() > _MIN_SHARE * len(cells))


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


def _copies_in(dataset: Dataset, ignored: Collection[str], people: Ints | None) -> Ints | None:
    """Number the rows so that copies share a number, or return None if copies do not matter.

    Given each row's person, only copies that belong to different `people` matter.
    """
    fields = [
        *(cells for name, cells in dataset.table.items() if name not in ignored),
        *_payload(dataset),
    ]
    fields = [cells for cells in fields if not _numbers_the_rows(cells)]
    rows = pd.factorize(_hashed(fields, len(dataset)))[0]
    judged = np.arange(len(rows))
    if people is not None:
        judged = np.flatnonzero(~pd.Series(people * len(rows) + rows).duplicated())
    if len(judged) - (distinct := rows.max() + 1) <= _MIN_SHARE * len(rows):
        return None
    # A column that restates another, as a name does its code, tells no more rows apart.
    fields = list({hash(pd.factorize(cells)[0].tobytes()): cells for cells in fields}.values())
    if _are_kinds(fields, distinct):
        return None
    fields = _one_hot_joined([cells.iloc[judged] for cells in fields])
    if len(fields) < 2 or not (_beyond_chance(fields) or _rare_rows_repeat(fields)):
        return None
    return rows


def _are_kinds(fields: Sequence[pd.Series], distinct: int) -> bool:
    """Whether the different rows are just the few that such columns allow, and no people."""
    fine = [cells for cells in fields if cells.nunique() > FEW]
    if distinct < MIN_UNITS or len(fields) < 2:
        return True
    if not fine:
        return distinct < _MIN_COARSE_ROWS
    # As where the label follows from the age, and nothing else is known.
    return len(fine) == 1 and fine[0].name is not None and fine[0].nunique() == distinct


def _beyond_chance(fields: Sequence[pd.Series]) -> bool:
    """Where chance makes rows equal, it also makes many that are equal in all but some columns.

    If a block of columns is independent of the rest, the rows that match only inside it and those
    that match only outside it predict the rows that match in both. Copies far exceed that for
    every block: either over the whole table, or for enough single rows.
    """
    rows = len(fields[0])
    whole = _hashed(fields, rows)
    equal, pairs_by_chance, equal_by_chance = _others_like(whole), 0.0, np.zeros(rows)
    for block in _blocks(len(fields)):
        inside = _hashed(fields[block.start : block.stop], rows, block.start)
        only_inside = _others_like(inside) - equal
        only_outside = _others_like(whole - inside) - equal
        neither = rows - 1 - equal - only_inside - only_outside
        pairs = only_inside.sum() * only_outside.sum() / max(neither.sum(), 1) / 2
        pairs_by_chance = max(pairs_by_chance, pairs)
        equal_by_chance = np.fmax(equal_by_chance, only_inside * only_outside / neither.clip(min=1))
    if _is_unlikely(equal.sum() / 2, pairs_by_chance):
        return True
    copied = _is_unlikely(equal, equal_by_chance + _UNSEEN)
    return bool(copied.mean() > _MIN_SHARE)


def _rare_rows_repeat(fields: Sequence[pd.Series]) -> bool:
    """Whether rows that resemble no other have copies, as after resampling a fairly coarse table.

    Its common rows are equal so often by chance that they hide this. Chance gives a rare row a
    neighbor that differs in one block far more often than an equal, by odds that the block shows.
    """
    whole = _hashed(fields, len(fields[0]))
    _, firsts, counts = np.unique(whole, return_index=True, return_counts=True)
    fields, whole = [cells.iloc[firsts] for cells in fields], whole[firsts]
    neighbors, by_chance = np.zeros(len(whole)), []
    for block in _blocks(len(fields), _BLOCKS[-1:]):
        inside = _hashed(fields[block.start : block.stop], len(whole), block.start)
        near, alike = _others_like(whole - inside), _others_like(inside)
        neighbors += near
        by_chance.append(near * alike / (len(whole) - 1 - alike).clip(min=1) / 2)
    # With hardly any neighbors, the columns may follow from one another, as a total does.
    if (neighbors > 0).mean() < _MIN_WITH_NEIGHBORS:
        return False
    copied = counts[neighbors == 0] > 1
    expected = max(odds[neighbors == 1].sum() for odds in by_chance)
    return bool(copied.sum() > _MIN_SHARE * len(copied) and _is_unlikely(copied.sum(), expected))


def _one_hot_joined(fields: Sequence[pd.Series]) -> list[pd.Series]:
    """Make one field of a run of flags that no row has two of, since none can differ alone."""
    joined: list[pd.Series] = []
    run = None  # which flag each row has, or 0
    for place, cells in enumerate(fields, start=1):
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        has = codes != np.bincount(codes).argmax()
        if len(values) > 2:
            run = None
            joined.append(cells)
        elif run is None or run[has].any():
            run = np.where(has, place, 0)
            joined.append(pd.Series(run))
        else:
            run = np.where(has, place, run)
            joined[-1] = pd.Series(run)
    return joined


def _is_unlikely(count: Any, by_chance: Any) -> Any:
    return pdtrc(count - 1, _BEYOND_CHANCE * by_chance) < _LEVEL


def _payload(dataset: Dataset) -> Iterator[pd.Series]:
    """Each row's image, signal or text, as a hash. Unlike a column, these have no name."""
    if dataset.texts is not None:
        yield pd.Series(pd.util.hash_array(dataset.texts))
    for array in (dataset.images, dataset.signals):
        if array is not None:
            yield pd.Series([hash(record.tobytes()) for record in array])


def _numbers_the_rows(cells: pd.Series) -> bool:
    """Such a column may have been added after the copies were made."""
    is_a_column = cells.name is not None
    return is_a_column and (not is_numeric(cells) or not (cells % 1).any()) and cells.is_unique


def _hashed(fields: Sequence[pd.Series], rows: int, first: int = 0) -> Hashes:
    """Hash each row as a sum over its fields, so that leaving some out is a subtraction."""
    total = np.zeros(rows, np.uint64)
    for place, cells in enumerate(fields, first):
        hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        total += pd.util.hash_array(hashes + np.uint64(place))
    return total


def _blocks(fields: int, counts: Sequence[int] = _BLOCKS) -> list[range]:
    """Runs of adjacent fields, since those often depend on one another."""
    cuts = (np.array_split(np.arange(fields), min(count, fields)) for count in counts)
    return list(dict.fromkeys(range(run[0], run[-1] + 1) for runs in cuts for run in runs))


def _others_like(hashes: Hashes) -> NDArray[np.float64]:
    """Count for each row the other rows that have its hash."""
    codes = pd.factorize(hashes)[0]
    return (np.bincount(codes)[codes] - 1).astype(np.float64)
