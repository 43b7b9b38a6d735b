"""Makes a data set of the user's own data, and settles what each row and column is for."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Bools
from fedlpl.common.words import listed
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data import codings, labels, people
from fedlpl.data.dataset import FEW, Dataset, Reading, folded, is_numeric, rejoined
from fedlpl.data.labels import labeled_rows, only_labeled
from fedlpl.data.people import NOBODY
from fedlpl.data.properties import parse_property
from fedlpl.data.readers import images, objects, signals
from fedlpl.data.readers.base import MAX_NAMED, Grid, parse_kinds, parse_options, readable
from fedlpl.data.readers.columns import (
    ReadColumn,
    Request,
    check_rows,
    dropped,
    frame_of,
    read_columns,
    read_texts,
)
from fedlpl.data.readers.folders import Opened, open_path
from fedlpl.data.readers.formats import names_a_split, open_grid
from fedlpl.data.readers.typed import read_frame
from fedlpl.errors import InputError

_COMPARED = re.compile(r"\s*(!=|[<>=]).*")  # what follows the first column of a rule


@dataclass(frozen=True)
class OwnTable:
    """The user's data once each column is read, before anything is made of its rows.

    `payload` has the data set's fields for a model's input that is no table.
    """

    study: Study
    opened: Opened
    requests: Mapping[str, Request]
    columns: dict[str, ReadColumn]
    payload: Mapping[str, Any]

    @property
    def group(self) -> str | None:
        """The column that --group names."""
        return next((name for name, request in self.requests.items() if request.is_person), None)

    @property
    def asked_for(self) -> set[str]:
        """The columns that the study or the user's model counts on."""
        return {name for name, request in self.requests.items() if request.keep or request.kind}

    def dataset(self, person: str | None) -> Dataset:
        """Return it as a data set, in which the column `person` says whose record a row is."""
        grid, data = self.opened.grid, self.study.data
        name = grid.source
        if isinstance(data, Given):
            name = "DataFrame" if isinstance(data.value, pd.DataFrame) else "your data"
        readings = tuple(column.reading for column in self.columns.values())
        notices = [notice for column in self.columns.values() for notice in column.notices]
        return Dataset(
            name=name,
            table=frame_of(self.columns, len(grid.lines)),
            credit=f"your own, from {name}",
            task="",
            sensitive=(),
            person=person,
            notices=(*grid.notices, *notices, *_drop_notices(readings)),
            readings=readings,
            implied=_implied(self.opened, self.study, person),
            owners=self.opened.owners,
            **self.payload,
        )


def load(study: Study) -> Dataset:
    """Read the cells, then each column, then what the model takes, and last who holds each row."""
    options = parse_options(study.read, study.examples)
    if isinstance(study.data, Given):
        opened = objects.read(study.data.value, options, study.objective == "classification")
    else:
        opened = open_path(Path(study.data).expanduser(), options, names_in(study), study.group)
    check_rows(opened.grid)
    if study.objective == "classification":
        opened = _with_one_hot_joined(opened, study.task)
    opened = with_images(opened, study)
    task = _task_columns(study, opened)
    table = read_table(study, opened, requests_of(study, opened))
    columns, has_a_count = table.columns, any(spec.isdecimal() for spec in study.bins)
    for name, is_an_amount in task.items():
        if not is_an_amount and table.requests[name].kind is None:
            columns[name] = labels.as_classes(columns[name], may_ask=not has_a_count)
    person = table.group
    if study.group is None:
        person = people.found_among(columns, opened.grid.clients, opened.inputs)
    if person is not None:
        columns[person] = columns[person].as_people or columns[person]
    return _settled(table.dataset(person), table)


def names_in(study: Study) -> list[str]:
    """Return the names of columns that the user typed, which help to find a file's header."""
    typed = (*(study.task or ()), *(study.sensitive or ()), study.group, study.text)
    return list(filter(None, typed))


def read_plain(
    path: Path | pd.DataFrame,
    categories: Collection[str] = (),
    read: Iterable[str] = (),
    examples: bool = False,
    wanted: Collection[str] = (),
    files_as: str | None = None,
) -> pd.DataFrame:
    """Read every column that holds anything. Those in `categories` stay text, even if digits.

    Their names, and those that are `wanted`, help to find the header. Given `files_as`, the path
    may be a folder: its files are joined, and named in that column unless they have it already.
    """
    options = parse_options(read, examples)
    if isinstance(path, pd.DataFrame):
        grid = read_frame(path, "the DataFrame", options)
    else:
        with readable(path):
            if files_as and path.is_dir():
                grid = (opened := open_path(path, options, [*categories, *wanted])).grid
                if (added := opened.site or opened.split) and files_as not in map(
                    folded, grid.columns
                ):
                    grid.columns[files_as] = grid.columns.pop(added)
            else:
                grid = open_grid(path, options, [*categories, *wanted])
    check_rows(grid)
    as_text = {folded(name) for name in categories}
    requests = {
        name: Request("category" if folded(name) in as_text else None, keep=True, has_kinds=False)
        for name in grid.columns
    }
    return frame_of(read_columns(grid, requests, ()), len(grid.lines))


def _with_one_hot_joined(opened: Opened, task: tuple[str, ...] | None) -> Opened:
    for name in task or [name.removesuffix("_1") for name in opened.task[:1]]:
        if (parts := labels.join_one_hot(opened.grid, name)) and tuple(parts) == opened.task:
            opened = replace(opened, task=(parts[0].removesuffix("_1"),))
    return opened


def _kinds(study: Study, grid: Grid) -> dict[str, str]:
    """Return the kinds that --kinds gives, by the file's names for the columns."""
    return {grid.named(name, "--kinds"): kind for name, kind in parse_kinds(study.kinds).items()}


def with_images(opened: Opened, study: Study) -> Opened:
    """Return it with the image files that one of its columns names, if the study has any."""
    column = next(
        (name for name, kind in _kinds(study, opened.grid).items() if kind == "image"), None
    )
    if folder := study.images or opened.folder:
        return replace(opened, files=images.find(opened.grid, folder, column))
    if opened.files is None and (column or (study.image_size and opened.grid.pixels is None)):
        raise InputError("--image-size and the kind `image` need --images FOLDER; add it")
    return opened


def requests_of(study: Study, opened: Opened) -> dict[str, Request]:
    """Return what the study asks of each column."""
    grid, kinds = opened.grid, _kinds(study, opened.grid)
    known = set(map(folded, grid.columns))
    specs = map(folded, rejoined(study.task or opened.task, grid.columns))
    task = {spec if spec in known else _COMPARED.sub("", spec) for spec in specs}
    kept = task | {folded(name) for name in opened.inputs}  # a user's model counts on every one
    if not grid.has_header and not task <= set(grid.columns):
        raise InputError(
            f"--task: {grid.source} seems to have no header, so its columns are called column1 to "
            f"column{len(grid.columns)}; use those names, or pass --read header=LINE"
        )
    person = None
    if study.group is not None and (study.group != NOBODY or NOBODY in grid.columns):
        person = grid.named(study.group, "--group")
        kinds[person] = "category"
    if opened.files is not None:
        kinds[opened.files.column] = "image"
    if study.text is not None:
        text = grid.named(study.text, "--text")
        if opened.files is not None or grid.pixels is not None or text == person:
            raise InputError("--text cannot go with images, or name --group's column; omit one")
        kinds[text] = "text"
    return {
        name: Request(kinds.get(name), folded(name) in kept, name == person, folded(name) in task)
        for name in grid.columns
    }


def read_table(study: Study, opened: Opened, requests: Mapping[str, Request]) -> OwnTable:
    """Read the model's input and every column, as the requests ask. Uses up the grid's cells."""
    grid = opened.grid
    for name, is_an_amount in _task_columns(study, opened).items():
        if is_an_amount and grid.declared.get(name) == "category":
            del grid.declared[name]
    payload, inputs = _payload(study, opened, requests)
    unused = {folded(name) for name in rejoined(study.drop, grid.columns)}
    columns = read_columns(grid, requests, unused)
    in_front = {name: column for name, column in inputs.items() if name not in columns}
    return OwnTable(study, opened, requests, in_front | columns | inputs, payload)


def _payload(
    study: Study, opened: Opened, requests: Mapping[str, Request]
) -> tuple[dict[str, Any], dict[str, ReadColumn]]:
    """Return the data set's fields for a model's input that is no table, and how it was read."""
    grid, files = opened.grid, opened.files
    if study.text is not None:
        name = grid.named(study.text, "--text")
        written, detail = read_texts(grid, name)
        fields = {"texts": written, "modality": "text", "model": "dan"}
        return fields, {name: dropped(name, "text", detail)}
    if files is not None:
        pixels, detail = images.read(files.paths, grid, study.image_size)
        column = dropped(name := files.column, "image", detail)
        if requests[name].is_person:  # by the file, since rows may spell its name in several ways
            column = replace(column, cells=pd.Series(files.names, dtype="category"))
    elif grid.pixels is None:
        return {}, {}
    elif signals.held_by(grid):
        waves, detail = signals.read(grid, study.image_size)
        fields = {"signals": waves, "modality": "signal", "model": "signalnet"}
        return fields, {"(signals)": dropped("(signals)", "signal", detail)}
    else:
        pixels, detail = images.from_array(grid, study.image_size)
        column = dropped(name := "(images)", "image", detail)
    fields = {"images": pixels, "modality": "image", "model": images.model_for(pixels)}
    return fields, {name: column}


def _task_columns(study: Study, opened: Opened) -> dict[str, bool]:
    """Return the columns that the task names, and whether the study says that each is an amount."""
    columns = opened.grid.columns
    named = {folded(name) for name in rejoined(study.task or opened.task, columns)}
    with_cuts = {folded(spec.rpartition("=")[0]) for spec in study.bins}
    return {
        name: study.objective == "regression" or folded(name) in with_cuts
        for name in columns
        if folded(name) in named
    }


def _implied(opened: Opened, study: Study, person: str | None) -> dict[str, Any]:
    """Attributes that come beside the inputs are the secrets, and withheld unless among them."""
    if not opened.task:
        return {}
    secrets = [name for name in opened.attributes if name not in (*(study.task or ()), person)]
    unused = [name for name in opened.task if study.task and name not in study.task]
    withheld = [name for name in secrets if name not in opened.inputs]
    implied = {"task": opened.task, "drop": (*withheld, *unused)}
    return implied | ({"sensitive": tuple(secrets)} if secrets else {})


def _drop_notices(readings: Iterable[Reading]) -> list[str]:
    gone = [reading for reading in readings if reading.dropped and reading.kind != "skipped"]
    has_input = any(reading.is_the_input for reading in gone)
    if not (gone := [reading for reading in gone if not reading.is_the_input]):
        return []
    names = ", ".join(f"{reading.name} ({reading.kind})" for reading in gone)
    if all(reading.kind in ("empty", "not cells") for reading in gone):
        return [f"dropped {names}"]
    remedy = "to keep a column, pass --kinds COLUMN=category or COLUMN=number"
    if not has_input and any(reading.kind == "free text" for reading in gone):
        remedy += ", and to train on a text, --text COLUMN"
    return [f"dropped {names}; {remedy}"]


def _settled(dataset: Dataset, read: OwnTable) -> Dataset:
    """Return it without unlabeled rows, and with its sites, its people and what is no input.

    The table must not depend on --sensitive or --drop, which one study changes from run to run.
    """
    opened, asked_for = read.opened, read.asked_for
    unsaid = [name for name in ("task", "sensitive") if getattr(read.study, name) is None]
    study = read.study.model_copy(update={name: dataset.implied.get(name, ()) for name in unsaid})
    read = replace(read, study=study)
    if opened.site in dataset.table and not read.requests[str(opened.site)].is_task:
        dataset = _with_clients(replace(dataset, site=opened.site), str(opened.site))
    splits = {
        name for name in dataset.table.columns if name == opened.split or _is_a_split(dataset, name)
    }
    dataset = _withholding(dataset, splits - asked_for, "says which split a row came from")
    of_sites = _naming_the_site(dataset)
    dataset = _withholding(
        dataset, of_sites - {*asked_for, dataset.person}, "only says which site it is"
    )
    if opened.grid.parts:
        dataset = _with_codings_checked(dataset, read, splits | of_sites)
    labeled = labeled_rows(dataset, study.task or ())
    dataset = only_labeled(dataset, study.task or ())
    if study.group is None or dataset.person is not None:
        dataset = _with_people(dataset, read, splits)
    if study.group is None and dataset.person in (None, people.COPIES):
        dataset = _with_possible_people(dataset, read, labeled, splits)
    if opened.grid.clients in dataset.table:
        dataset = _with_users_as_clients(dataset, str(opened.grid.clients))
    return dataset


def _with_clients(dataset: Dataset, column: str) -> Dataset:
    return replace(dataset, implied={**dataset.implied, "partition": f"by:{column}"})


def _with_users_as_clients(dataset: Dataset, column: str) -> Dataset:
    """Clients are called by the column's values, unless it is the person's. Those are ids."""
    if column != dataset.person:
        users = dataset.table[column].cat
        numbered = users.rename_categories(
            [f"client {place}" for place in range(len(users.categories))]
        )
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
        f"the model does not get {listed(ordered, MAX_NAMED)}, since "
        f"{'it' if len(ordered) == 1 else 'each'} {reason}; to make a column an input, pass "
        "--kinds COLUMN=category or COLUMN=number"
    )
    return replace(dataset, implied=implied).noting(notice)


def _with_codings_checked(dataset: Dataset, read: OwnTable, withheld: set[str]) -> Dataset:
    study, opened = read.study, read.opened
    unchecked = {opened.site, opened.grid.clients, *withheld, *opened.inputs}
    unchecked |= {
        name for name, asked in read.requests.items() if asked.kind or read.columns[name].sign
    }
    in_play = _columns_in(dataset, (*(study.task or ()), *(study.sensitive or ())))
    unused = _columns_in(dataset, study.drop) - in_play
    names = [name for name in dataset.table.columns if name not in unchecked and name not in unused]
    if opened.are_people:  # whose traits differ anyway
        values = dataset.table.groupby(str(opened.site), observed=True)[names].nunique().min()
        names = [name for name in names if values[name] > 1]
    # One program codes all the shards of a data set, or all clients' labels, and may sort them.
    trusted = names if opened.split or opened.are_people else opened.task
    notices = codings.check(dataset.table[names], opened.grid, in_play, trusted)
    return dataset.noting(*notices)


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


def _with_people(dataset: Dataset, read: OwnTable, splits: set[str]) -> Dataset:
    if dataset.person is None:
        dataset = people.with_copies(dataset, splits)
    if dataset.person is None:
        return dataset
    aliases = set(people.other_identifiers(dataset, read.columns))
    if dataset.person != people.COPIES:
        dataset = dataset.noting(*people.notices_of(dataset, read.study.group is not None))
        # Where the game is to tell who it is, two people must not become one.
        if dataset.person not in _columns_in(dataset, read.study.task or ()):
            dataset = people.with_copies(dataset, {*splits, *aliases})
    return _withholding(dataset, aliases - read.asked_for, "identifies the same people")


def _with_possible_people(
    dataset: Dataset, read: OwnTable, labeled: Bools, splits: set[str]
) -> Dataset:
    study, opened = read.study, read.opened
    # If a plain id differs in every row, only another plain one casts doubt on it.
    is_settled = people.plainest(read.columns, opened.inputs) is not None
    ids = {
        name: cells[labeled].reset_index(drop=True)
        for name, cells in people.signed(read.columns, plainly=is_settled).items()
    }
    known = _columns_in(dataset, (*(study.task or ()), study.partition.removeprefix("by:")))
    no_people = {*known, *splits, None if opened.are_people else dataset.site}
    candidates = people.possible_people(dataset, ids, guess=not is_settled)
    if not (names := [name for name in candidates if name not in no_people]):
        return dataset
    return replace(dataset, possible_people=tuple(names)).noting(
        f"{listed(names, MAX_NAMED)} might name people, so a person's rows are not kept together, "
        "and nothing is proved about a person; pass --group "
        f"{shlex.quote(names[0]) if len(names) == 1 else 'COLUMN'} if so, or else --group none"
    )
