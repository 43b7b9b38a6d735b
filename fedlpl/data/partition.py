"""Shares the training rows among the clients."""

import copy
import heapq
import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.common.words import listed
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data.bins import plain
from fedlpl.data.dataset import FEW, Dataset, is_numeric
from fedlpl.data.split import deal, equal_sizes, positions_by_part
from fedlpl.errors import InputError

_AS_GIVEN = "<as given>"
_ROW = "fedlpl row"


@dataclass(frozen=True)
class Partition:
    """A way to share rows among clients.

    Identically distributed, unless `alpha` skews the labels or `column` sorts the rows.

    With `as_given`, each of the column's categories is a client.
    """

    alpha: float | None = None
    column: pd.Series | None = None
    as_given: bool = False

    @property
    def is_iid(self) -> bool:
        """Whether rows are dealt out at random."""
        return self.alpha is None and self.column is None

    @property
    def sites(self) -> pd.Series | None:
        """The column, if each of its values is a site. Ranges of an amount are none."""
        return None if self.column is None or is_numeric(self.column) else self.column

    @property
    def strata(self) -> Ints | None:
        """Each row's rank by the column, if there is one."""
        return None if self.column is None else pd.factorize(self.column, sort=True)[0]

    def assign(
        self, rows: Ints, labels: Ints, units: Ints, clients: int, rng: np.random.Generator
    ) -> list[Ints]:
        """Return each client's rows. Everyone gets some, and a unit's rows go to one client.

        Only a `column` that differs among a unit's rows parts them.
        """
        if self.is_iid:
            parts = deal(units[rows], equal_sizes(len(rows), clients), rng)
            return [np.sort(rows[part]) for part in parts]
        if self.as_given and self.column is not None:
            return _as_given(self.column, rows)
        _, firsts, unit = np.unique(units[rows], return_index=True, return_inverse=True)
        if self.column is None:
            assert self.alpha is not None
            parts = _dirichlet(labels[rows[firsts]], self.alpha, clients, rng)
        else:
            values = pd.factorize(self.column.iloc[rows])[0]
            if (values != values[firsts][unit]).any():
                firsts = unit = np.arange(len(rows))
            parts = _by_value(self.column.iloc[rows[firsts]], clients, rng)
        owner = np.empty(len(firsts), dtype=np.int64)
        for client, part in enumerate(parts):
            owner[part] = client
        parts = positions_by_part(owner[unit], clients)
        return [np.sort(rows[part]) for part in parts]


def parse_partition(study: Study, dataset: Dataset) -> Partition:
    """Return what `--partition` asks for."""
    spec = study.partition
    kind, _, argument = spec.partition(":")
    if spec == "iid":
        return Partition()
    if spec.startswith("<") and dataset.owners is not None:
        return Partition(column=dataset.owners, as_given=True)
    if kind == "by" and argument:
        column = dataset.column(argument, "--partition")
        if is_numeric(column) and _numbers_sites(column):
            column = column.astype("category")
            column = column.cat.rename_categories(lambda site: f"{column.name} {plain(site)}")
        return Partition(column=column)
    if kind == "dirichlet":
        try:
            alpha = float(argument)
        except ValueError:
            alpha = math.nan
        if 0 < alpha < math.inf:
            return Partition(alpha=alpha)
        raise InputError(f"--partition {spec}: ALPHA must be a number above 0, as in dirichlet:0.5")
    raise InputError(f"--partition is {spec!r}; choose iid, dirichlet:ALPHA or by:COLUMN")


def sites_in(dataset: Dataset, study: Study) -> list[Ints]:
    """Return each row's site, for each column that names sites. A site may be several clients."""
    columns = [] if dataset.site is None else [dataset.table[dataset.site]]
    if study.partition.startswith("by:"):
        sites = parse_partition(study, dataset).sites
        if sites is not None:
            columns.append(sites)
    return [column.cat.codes.to_numpy(np.int64) + 1 for column in columns]


def _numbers_sites(column: pd.Series) -> bool:
    """Say whether its numbers are few, or count up from 0 or 1, and so are no amounts."""
    values = np.sort(column.dropna().unique())
    if len(values) <= FEW:
        return True
    counts_up = values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    return counts_up and len(values) <= len(column) / 2


def _as_given(owners: pd.Series, rows: Ints) -> list[Ints]:
    names = owners.cat.categories
    _, *parts = positions_by_part(owners.cat.codes.to_numpy(np.int64)[rows] + 1, len(names) + 1)
    if empty := [name for name, part in zip(names, parts, strict=True) if not len(part)]:
        raise InputError(
            f"{listed(empty, 3)} would have no row to train on, once a third of all rows is set "
            "aside for the attacker and the test; give each client more rows"
        )
    return [np.sort(rows[part]) for part in parts]


def _dirichlet(labels: Ints, alpha: float, clients: int, rng: np.random.Generator) -> list[Ints]:
    owner = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        holders = labels == label
        shares = rng.dirichlet(np.full(clients, alpha))
        owner[holders] = rng.choice(clients, holders.sum(), p=shares)
    # A small alpha leaves clients empty, so each is dealt one row whatever its shares.
    owner[rng.choice(len(labels), clients, replace=False)] = np.arange(clients)
    return positions_by_part(owner, clients)


def _by_value(column: pd.Series, clients: int, rng: np.random.Generator) -> list[Ints]:
    """Numbers go in equal ranges; a category gets clients of its own, or shares one whole."""
    if is_numeric(column):
        return np.array_split(np.argsort(column.to_numpy(), kind="stable"), clients)
    values, codes = np.unique(column.cat.codes, return_inverse=True)
    groups = sorted(positions_by_part(codes, len(values)), key=len, reverse=True)
    if len(groups) >= clients:
        loads = [(0, client) for client in range(clients)]
        owner = np.empty(len(column), dtype=np.int64)
        for group in groups:
            load, client = loads[0]
            owner[group] = client
            heapq.heapreplace(loads, (load + len(group), client))
        return positions_by_part(owner, clients)
    sizes = np.array([len(group) for group in groups])
    seats = np.ones(len(groups), dtype=np.int64)
    for _ in range(clients - len(groups)):
        seats[np.argmax(sizes / seats)] += 1
    return [
        part
        for group, count in zip(groups, seats, strict=True)
        for part in np.array_split(rng.permutation(group), count)
    ]


def owners_like(rows: Ints, partitions: list[Ints], kinds: Ints, rng: np.random.Generator) -> Ints:
    """Give each row to the client of a random training row of its kind, or of the nearest kind."""
    if not len(held := np.concatenate(partitions)):  # as in an app whose records are unknown
        return np.zeros(len(rows), dtype=np.int64)
    order = np.argsort(kinds[held], kind="stable")
    first = np.searchsorted(kinds[held][order], kinds[rows], "left")
    last = np.searchsorted(kinds[held][order], kinds[rows], "right")
    picks = (first + rng.random(len(rows)) * (last - first)).astype(np.int64)
    clients = np.repeat(np.arange(len(partitions)), [len(part) for part in partitions])
    owners: Ints = clients[order[picks.clip(max=len(held) - 1)]]
    return owners


def partitioned(dataset: Dataset, study: Study) -> Dataset:
    """Return the data with the owners that a Flower Datasets partitioner gives to its rows."""
    if (
        not isinstance(study.partition, Given)
        or dataset.implied.get("partition") == study.partition
    ):
        return dataset
    import datasets  # it comes with the partitioner

    partitioner, owners = copy.deepcopy(study.partition.value), np.full(len(dataset), -1)
    if partitioner.is_dataset_assigned():
        raise InputError(f"--partition {study.partition} has a data set; pass it as `data`")
    columns = {
        name: cells.to_numpy()
        if is_numeric(cells)
        else cells.astype(object).fillna("missing").map(str)
        for name, cells in dataset.table.reset_index(drop=True).items()
    }
    try:
        table = pd.DataFrame(columns | {_ROW: np.arange(len(dataset))})
        partitioner.dataset = datasets.Dataset.from_pandas(table)
        for client in range(count := partitioner.num_partitions):
            owners[partitioner.load_partition(client).select_columns(_ROW).to_dict()[_ROW]] = client
    except Exception as error:
        raise InputError(
            f"--partition {study.partition} raised {type(error).__name__} ({error}); check its "
            "settings against the data's columns"
        ) from error
    names = pd.Index([f"client {client}" for client in range(count)])
    return replace(
        dataset,
        owners=pd.Series(pd.Categorical.from_codes(owners, names)),
        implied={**dataset.implied, "partition": str(study.partition)},
    )


def with_implied(study: Study, dataset: Dataset) -> Study:
    """Fill in what the data itself says, where the study is silent."""
    given = study.given()
    implied = {name: value for name, value in dataset.implied.items() if name not in given}
    implied["drop"] = tuple(dict.fromkeys((*study.drop, *dataset.implied.get("drop", ()))))
    if dataset.owners is not None and given.get("partition", "<").startswith("<"):
        count = len(dataset.owners.cat.categories)
        if given.get("clients", count) != count:
            raise InputError(f"--clients is {study.clients:,}, but {count:,} were given; omit it")
        implied |= {"clients": count, "partition": given.get("partition", _AS_GIVEN)}
    return study.model_copy(update={name: value for name, value in implied.items() if value})
