"""Makes a data set of the user's own data, and settles what each row and column is for."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Bools
from fedlpl.common.words import choices, listed
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data import codings, labels, people
from fedlpl.data.dataset import FEW, Dataset, Reading, folded, is_numeric, rejoined
from fedlpl.data.labels import labeled_rows, only_labeled
from fedlpl.data.people import NOBODY
from fedlpl.data.properties import parse_property
from fedlpl.data.readers import images, objects, signals
from fedlpl.data.readers.base import Grid, Options, parse_kinds, parse_options, readable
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
from fedlpl.data.readers.objects import Passed
from fedlpl.data.readers.typed import read_frame
from fedlpl.errors import InputError

_COMPARED = re.compile(r"\s*(!=|[<>=]).*")  # what follows the first column of a rule

_MAX_NAMED = 5


def load(study: Study) -> Dataset:
    """Read the cells, then each column, then what the model takes, and last who holds each row."""
    options = parse_options(study.read, study.examples)
    earlier = options.rules == "earlier"
    if isinstance(study.data, Given):
        passed = objects.read(study.data.value, options, study.objective == "classification")
        opened = Opened(passed.grid)
        name = "DataFrame" if isinstance(study.data.value, pd.DataFrame) else "your data"
    else:
        wanted = (*(study.task or ()), *(study.sensitive or ()), study.group, study.text)
        opened = open_path(
            Path(study.data).expanduser(), options, list(filter(None, wanted)), study.group
        )
        passed, name = Passed(opened.grid), opened.grid.source
    grid = opened.grid
    check_rows(grid)
    if study.objective == "classification" and not earlier:
        passed = _with_one_hot_joined(passed, study.task)
    task = _task_columns(study, passed)
    for target, is_an_amount in task.items():
        if is_an_amount and grid.declared.get(target) == "category":
            del grid.declared[target]
    requests, files = _requests(study, opened, passed, options)
    fields, inputs = _inputs(study, grid, files, requests, options)
    unused = {folded(name) for name in rejoined(study.drop, grid.columns)}
    columns = read_columns(grid, options, requests, unused)
    columns = {x: own for x, own in inputs.items() if x not in columns} | columns | inputs
    person = next((name for name in requests if requests[name].is_person), None)
    if not earlier:
        has_a_count = any(spec.isdecimal() for spec in study.bins)
        for target, is_an_amount in task.items():
            if not is_an_amount and requests[target].kind is None:
                columns[target] = labels.as_classes(columns[target], may_ask=not has_a_count)
        if study.group is None:
            person = people.found_among(columns, grid.clients, passed.inputs)
        if person is not None:
            columns[person] = columns[person].as_people or columns[person]
    dataset = Dataset(
        name=name,
        table=frame_of(columns, len(grid.lines)),
        credit=f"your own, from {name}",
        task="",
        sensitive=(),
        person=person,
        notices=(
            *grid.notices,
            *(notice for column in columns.values() for notice in column.notices),
            *_drop_notices(column.reading for column in columns.values()),
        ),
        readings=tuple(column.reading for column in columns.values()),
        implied=_implied(passed, study, person),
        owners=passed.clients,
        **fields,
    )
    return dataset if earlier else _settled(dataset, study, opened, passed, columns, requests)


def read_plain(
    path: Path | pd.DataFrame,
    categories: Collection[str] = (),
    read: Iterable[str] = (),
    examples: bool = False,
    wanted: Collection[str] = (),
) -> pd.DataFrame:
    """Read every column that holds anything. Those in `categories` stay text, even if digits.

    Their names, and those that are `wanted`, help to find the header.
    """
    options = parse_options(read, examples)
    if isinstance(path, pd.DataFrame):
        grid = read_frame(path, "the DataFrame", options)
    else:
        with readable(path):
            grid = open_grid(path, options, [*categories, *wanted])
    check_rows(grid)
    as_text = {folded(name) for name in categories}
    requests = {
        name: Request("category" if folded(name) in as_text else None, keep=True, has_kinds=False)
        for name in grid.columns
    }
    return frame_of(read_columns(grid, options, requests, ()), len(grid.lines))


def _with_one_hot_joined(passed: Passed, task: tuple[str, ...] | None) -> Passed:
    for name in task or [name.removesuffix("_1") for name in passed.task[:1]]:
        if (parts := labels.join_one_hot(passed.grid, name)) and parts == passed.task:
            passed = replace(passed, task=[parts[0].removesuffix("_1")])
    return passed


def _requests(
    study: Study, opened: Opened, passed: Passed, options: Options
) -> tuple[dict[str, Request], images.ImageFiles | None]:
    """Return what the study asks of each column, and the image files that one of them names."""
    grid, files = opened.grid, opened.files
    kinds = {_named(grid, n, "--kinds"): kind for n, kind in parse_kinds(study.kinds).items()}
    task = {folded(name) for name in rejoined(study.task or passed.task, grid.columns)}
    task = {x if x in map(folded, grid.columns) else _COMPARED.sub("", x) for x in task}
    kept = task | {folded(name) for name in passed.inputs}  # a user's model counts on every one
    if not grid.has_header and not task <= set(grid.columns):
        raise InputError(
            f"--task: {grid.source} seems to have no header, so its columns are called column1 to "
            f"column{len(grid.columns)}; use those names, or pass --read header=LINE"
        )
    person = None
    if study.group is not None and (study.group != NOBODY or NOBODY in grid.columns):
        person = _named(grid, study.group, "--group")
        kinds[person] = "category"
    if folder := study.images or opened.folder:
        column = next((name for name in kinds if kinds[name] == "image"), None)
        files = images.find(grid, folder, column, options.examples)
    if files is not None:
        kinds[files.column] = "image"
    elif "image" in kinds.values() or (study.image_size and grid.pixels is None):
        raise InputError("--image-size and the kind `image` need --images FOLDER; add it")
    if study.text is not None:
        text = _named(grid, study.text, "--text")
        if files is not None or grid.pixels is not None or text == person:
            raise InputError("--text cannot go with images, or name --group's column; omit one")
        kinds[text] = "text"
    return {
        name: Request(kinds.get(name), folded(name) in kept, name == person, folded(name) in task)
        for name in grid.columns
    }, files


def _inputs(
    study: Study,
    grid: Grid,
    files: images.ImageFiles | None,
    requests: Mapping[str, Request],
    options: Options,
) -> tuple[dict[str, Any], dict[str, ReadColumn]]:
    """Return the data set's fields for a model's input that is no table, and how it was read."""
    if study.text is not None:
        name = _named(grid, study.text, "--text")
        written, detail = read_texts(grid, name, options.examples)
        fields = {"texts": written, "modality": "text", "model": "dan"}
        return fields, {name: dropped(name, "text", detail)}
    if files is not None:
        pixels, detail = images.read(files.paths, grid, study.image_size, options)
        column = dropped(name := files.column, "image", detail)
        if requests[name].is_person:  # by the file, since rows may spell its name in several ways
            column = replace(column, cells=pd.Series(files.names, dtype="category"))
    elif grid.pixels is None:
        return {}, {}
    elif signals.held_by(grid, options):
        waves, detail = signals.read(grid, study.image_size)
        fields = {"signals": waves, "modality": "signal", "model": "signalnet"}
        return fields, {"(signals)": dropped("(signals)", "signal", detail)}
    else:
        pixels, detail = images.from_array(grid, study.image_size, options)
        column = dropped(name := "(images)", "image", detail)
    fields = {"images": pixels, "modality": "image", "model": images.model_for(pixels)}
    return fields, {name: column}


def _task_columns(study: Study, passed: Passed) -> dict[str, bool]:
    """Return the columns that the task names, and whether the study says that each is an amount."""
    columns = passed.grid.columns
    named = {folded(name) for name in rejoined(study.task or passed.task, columns)}
    with_cuts = {folded(spec.rpartition("=")[0]) for spec in study.bins}
    return {
        name: study.objective == "regression" or folded(name) in with_cuts
        for name in columns
        if folded(name) in named
    }


def _implied(passed: Passed, study: Study, person: str | None) -> dict[str, Any]:
    """Attributes that come beside the inputs are the secrets, and withheld unless among them."""
    if not passed.task:
        return {}
    secrets = [name for name in passed.attributes if name not in (*(study.task or ()), person)]
    unused = [name for name in passed.task if study.task and name not in study.task]
    withheld = [name for name in secrets if name not in passed.inputs]
    implied = {"task": tuple(passed.task), "drop": (*withheld, *unused)}
    return implied | ({"sensitive": tuple(secrets)} if secrets else {})


def _named(grid: Grid, name: str, asked_by: str) -> str:
    for column in grid.columns:
        if folded(column) == folded(name):
            return column
    raise InputError(
        f"{asked_by}: {grid.source} has no column {name!r}; {choices(name, grid.columns)}"
    )


def _drop_notices(readings: Iterable[Reading]) -> list[str]:
    gone = [each for each in readings if each.dropped and each.kind != "skipped"]
    has_input = any(each.is_the_input for each in gone)
    if not (gone := [each for each in gone if not each.is_the_input]):
        return []
    listed = ", ".join(f"{each.name} ({each.kind})" for each in gone)
    if all(each.kind in ("empty", "not cells") for each in gone):
        return [f"dropped {listed}"]
    remedy = "to keep a column, pass --kinds COLUMN=category or COLUMN=number"
    if not has_input and any(each.kind == "free text" for each in gone):
        remedy += ", and to train on a text, --text COLUMN"
    return [f"dropped {listed}; {remedy}"]


def _settled(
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
    if study.group is None and dataset.person in (None, people.COPIES):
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
        dataset = people.with_copies(dataset, splits)
    if dataset.person is None:
        return dataset
    aliases = set(people.other_identifiers(dataset, columns))
    if dataset.person != people.COPIES:
        notices = people.notices_of(dataset, was_named=study.group is not None)
        dataset = replace(dataset, notices=(*dataset.notices, *notices))
        # Where the game is to tell who it is, two people must not become one.
        if dataset.person not in _columns_in(dataset, study.task or ()):
            dataset = people.with_copies(dataset, {*splits, *aliases})
    return _withholding(dataset, aliases - {*asked_for}, "identifies the same people")


def _with_possible_people(
    dataset: Dataset,
    study: Study,
    columns: Mapping[str, ReadColumn],
    passed: Passed,
    labeled: Bools,
    no_people: Collection[str | None],
) -> Dataset:
    ids = {x: own[labeled].reset_index(drop=True) for x, own in people.signed(columns).items()}
    # If a plain id differs in every row, only another plain one casts doubt on it.
    is_settled = people.plainest(columns, passed.inputs) is not None
    if is_settled:
        ids = {x: own for x, own in ids.items() if (sign := columns[x].sign) and sign.plainly}
    known = _columns_in(dataset, (*(study.task or ()), study.partition.removeprefix("by:")))
    candidates = people.possible_people(dataset, ids, guess=not is_settled)
    if not (names := [name for name in candidates if name not in {*known, *no_people}]):
        return dataset
    notices = (*dataset.notices, people.notice_of_possible(names))
    return replace(dataset, possible_people=tuple(names), notices=notices)
