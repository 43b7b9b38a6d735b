"""Makes a data set of the user's table, and of the images, signals or texts that it labels."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedlpl.common.validation import choices
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, Reading, folded, rejoined
from fedlpl.data.own import labels, persons, roles
from fedlpl.data.people import NOBODY
from fedlpl.data.readers import images, objects, signals, texts
from fedlpl.data.readers.columns import ReadColumn, Request, dropped
from fedlpl.data.readers.folders import Opened, open_path
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options, parse_kinds, parse_options
from fedlpl.data.readers.table import check_rows, frame_of, read_columns
from fedlpl.errors import InputError

_COMPARED = re.compile(r"\s*(!=|[<>=]).*")  # what follows the first column of a rule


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
        passed, name = objects.Passed(opened.grid), opened.grid.source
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
            person = persons.found_among(columns, grid.clients, passed.inputs)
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
    return dataset if earlier else roles.settled(dataset, study, opened, passed, columns, requests)


def _with_one_hot_joined(passed: objects.Passed, task: tuple[str, ...] | None) -> objects.Passed:
    for name in task or [name.removesuffix("_1") for name in passed.task[:1]]:
        if (parts := labels.join_one_hot(passed.grid, name)) and parts == passed.task:
            passed = replace(passed, task=[parts[0].removesuffix("_1")])
    return passed


def _requests(
    study: Study, opened: Opened, passed: objects.Passed, options: Options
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
        written, detail = texts.read(grid, name, options.examples)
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


def _task_columns(study: Study, passed: objects.Passed) -> dict[str, bool]:
    """Return the columns that the task names, and whether the study says that each is an amount."""
    columns = passed.grid.columns
    named = {folded(name) for name in rejoined(study.task or passed.task, columns)}
    with_cuts = {folded(spec.rpartition("=")[0]) for spec in study.bins}
    return {
        name: study.objective == "regression" or folded(name) in with_cuts
        for name in columns
        if folded(name) in named
    }


def _implied(passed: objects.Passed, study: Study, person: str | None) -> dict[str, Any]:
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
