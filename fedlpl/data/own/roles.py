"""Settles what each row and column of the user's data is for: its site, its person, or nothing."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Bools
from fedlpl.common.words import listed
from fedlpl.config.study import Study
from fedlpl.data.dataset import FEW, Dataset, is_numeric, rejoined
from fedlpl.data.own import codings, persons
from fedlpl.data.properties import parse_property
from fedlpl.data.readers.columns import ReadColumn, Request
from fedlpl.data.readers.file_names import names_a_split
from fedlpl.data.readers.folders import Opened
from fedlpl.data.readers.objects import Passed
from fedlpl.data.unlabeled import labeled_rows, only_labeled
from fedlpl.errors import InputError

_MAX_NAMED = 5


def settled(
    dataset: Dataset,
    study: Study,
    opened: Opened,
    passed: Passed,
    columns: Mapping[str, ReadColumn],
    requests: Mapping[str, Request],
) -> Dataset:
    """Return it without unlabeled rows, and with its sites, its people and what is no input.

    The table must not depend on --sensitive or --drop, which one study changes from run to run.
    """
    unsaid = [name for name in ("task", "sensitive") if getattr(study, name) is None]
    study = study.model_copy(update={name: dataset.implied.get(name, ()) for name in unsaid})
    asked_for = {name for name, request in requests.items() if request.keep or request.kind}
    if opened.site in dataset.table and not requests[str(opened.site)].is_task:
        dataset = _with_clients(replace(dataset, site=opened.site), str(opened.site))
    splits = [
        name for name in dataset.table.columns if name == opened.split or _is_a_split(dataset, name)
    ]
    dataset = _withholding(dataset, set(splits) - asked_for, "says which split a row came from")
    of_sites = _naming_the_site(dataset)
    dataset = _withholding(
        dataset, of_sites - {*asked_for, dataset.person}, "only says which site it is"
    )
    if opened.grid.parts:
        unchecked = {opened.site, opened.grid.clients, *splits, *of_sites, *passed.inputs}
        unchecked |= {name for name in requests if requests[name].kind or columns[name].sign}
        dataset = _with_codings_checked(dataset, study, opened, passed, unchecked)
    labeled = labeled_rows(dataset, study.task or ())
    dataset = only_labeled(dataset, study.task or ())
    if study.group is None or dataset.person is not None:
        dataset = _with_people(dataset, study, columns, asked_for, splits)
    if study.group is None and dataset.person in (None, persons.COPIES):
        no_people = [*splits, None if opened.are_people else dataset.site]
        dataset = _with_possible_people(dataset, study, columns, passed, labeled, no_people)
    if opened.grid.clients in dataset.table:
        dataset = _with_users_as_clients(dataset, str(opened.grid.clients))
    return dataset


def _with_clients(dataset: Dataset, column: str) -> Dataset:
    return replace(dataset, implied={**dataset.implied, "partition": f"by:{column}"})


def _with_users_as_clients(dataset: Dataset, column: str) -> Dataset:
    """Clients are called by the column's values, unless it is the person's. Those are ids."""
    if column != dataset.person:
        users = dataset.table[column].cat
        numbered = users.rename_categories([f"client {x}" for x in range(len(users.categories))])
        dataset = replace(dataset, table=dataset.table.assign(**{column: numbered}), site=column)
    return _with_clients(dataset, column)


def _naming_the_site(dataset: Dataset) -> set[str]:
    """Return the other columns that have one value at each site, and another at every other."""
    if dataset.site is None:
        return set()
    table = dataset.table
    sites = pd.factorize(table[dataset.site])[0]
    firsts = table.iloc[np.unique(sites, return_index=True)[1]]
    return {
        name
        for name in table.columns.drop(dataset.site)
        if firsts[name].is_unique and np.array_equal(pd.factorize(table[name])[0], sites)
    }


def _is_a_split(dataset: Dataset, name: str) -> bool:
    cells = dataset.table[name]
    if is_numeric(cells) or not 2 <= len(values := cells.cat.categories) <= FEW:
        return False
    return all(map(names_a_split, values)) and any("train" in text.lower() for text in values)


def _withholding(dataset: Dataset, names: Collection[str], reason: str) -> Dataset:
    if not (ordered := [name for name in dataset.table.columns if name in names]):
        return dataset
    implied = {**dataset.implied, "drop": (*dataset.implied.get("drop", ()), *ordered)}
    if dataset.modality != "table":  # whose model gets no column anyway
        return replace(dataset, implied=implied)
    notice = (
        f"the model does not get {listed(ordered, _MAX_NAMED)}, since "
        f"{'it' if len(ordered) == 1 else 'each'} {reason}; to make a column an input, pass "
        "--kinds COLUMN=category or COLUMN=number"
    )
    return replace(dataset, implied=implied, notices=(*dataset.notices, notice))


def _with_codings_checked(
    dataset: Dataset,
    study: Study,
    opened: Opened,
    passed: Passed,
    unchecked: Collection[str | None],
) -> Dataset:
    in_play = _columns_in(dataset, (*(study.task or ()), *(study.sensitive or ())))
    unused = _columns_in(dataset, study.drop) - in_play
    names = [name for name in dataset.table.columns if name not in unchecked and name not in unused]
    if opened.are_people:  # whose traits differ anyway
        values = dataset.table.groupby(str(opened.site), observed=True)[names].nunique().min()
        names = [name for name in names if values[name] > 1]
    # One program codes all the shards of a data set, or all clients' labels, and may sort them.
    trusted = names if opened.split or opened.are_people else passed.task
    notices = codings.check(dataset.table[names], opened.grid, in_play, trusted, study.examples)
    return replace(dataset, notices=(*dataset.notices, *notices))


def _columns_in(dataset: Dataset, specs: Iterable[str]) -> set[str]:
    """Return the columns that these names and rules are about."""
    names: set[str] = set()
    for spec in map(dataset.spelled, rejoined(list(specs), dataset.table.columns)):
        if spec in dataset.table:
            names.add(spec)
        else:
            with suppress(InputError):  # which is raised again when the study is checked
                names.update(parse_property(spec, dataset).columns)
    return names


def _with_people(
    dataset: Dataset,
    study: Study,
    columns: Mapping[str, ReadColumn],
    asked_for: Collection[str],
    splits: Collection[str],
) -> Dataset:
    if dataset.person is None:
        dataset = persons.with_copies(dataset, splits)
    if dataset.person is None:
        return dataset
    aliases = set(persons.other_identifiers(dataset, columns))
    if dataset.person != persons.COPIES:
        notices = persons.notices_of(dataset, was_named=study.group is not None)
        dataset = replace(dataset, notices=(*dataset.notices, *notices))
        # Where the game is to tell who it is, two people must not become one.
        if dataset.person not in _columns_in(dataset, study.task or ()):
            dataset = persons.with_copies(dataset, {*splits, *aliases})
    return _withholding(dataset, aliases - {*asked_for}, "identifies the same people")


def _with_possible_people(
    dataset: Dataset,
    study: Study,
    columns: Mapping[str, ReadColumn],
    passed: Passed,
    labeled: Bools,
    no_people: Collection[str | None],
) -> Dataset:
    ids = {x: own[labeled].reset_index(drop=True) for x, own in persons.signed(columns).items()}
    # If a plain id differs in every row, only another plain one casts doubt on it.
    is_settled = persons.plainest(columns, passed.inputs) is not None
    if is_settled:
        ids = {x: own for x, own in ids.items() if (sign := columns[x].sign) and sign.plainly}
    known = _columns_in(dataset, (*(study.task or ()), study.partition.removeprefix("by:")))
    candidates = persons.possible_people(dataset, ids, guess=not is_settled)
    if not (names := [name for name in candidates if name not in {*known, *no_people}]):
        return dataset
    notices = (*dataset.notices, persons.notice_of_possible(names))
    return replace(dataset, possible_people=tuple(names), notices=notices)
