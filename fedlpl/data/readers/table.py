"""Makes a data set of the user's table, and of the images that it labels."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fedlpl.common.validation import choices
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, Reading, folded, rejoined
from fedlpl.data.faults import readable
from fedlpl.data.readers import folders, images, objects, signals, texts
from fedlpl.data.readers.columns import ReadColumn, Request, dropped, read_column
from fedlpl.data.readers.formats import open_grid
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options, parse_kinds, parse_options
from fedlpl.data.readers.spellings import Spellings
from fedlpl.data.readers.typed import read_frame
from fedlpl.data.readers.values import PRESUMED
from fedlpl.errors import InputError

_CONVENTIONS = {"number": {"point", "comma"}, "date": {"day-first", "month-first"}}
_MAX_FAULTS = 10
_COMPARED = re.compile(r"\s*(!=|[<>=]).*")  # what follows the first column of a rule


def load(study: Study) -> Dataset:
    options = parse_options(study.read, study.examples)
    if isinstance(study.data, Given):
        passed = objects.read(study.data.value, options, study.objective == "classification")
        grid, name, folder, files = passed.grid, _name_of(study.data), study.images, None
    else:
        grid, name, folder, files = _open(study, options)
        passed = objects.Passed(grid)
    _check_rows(grid)
    kinds = {_named(grid, n, "--kinds"): kind for n, kind in parse_kinds(study.kinds).items()}
    task = {folded(name) for name in rejoined(study.task or passed.task, grid.columns)}
    task = {x if x in map(folded, grid.columns) else _COMPARED.sub("", x) for x in task}
    kept = task | {folded(name) for name in passed.inputs}  # a user's model counts on every one
    if not grid.has_header and not task <= set(grid.columns):
        raise InputError(
            f"--task: {grid.source} seems to have no header, so its columns are called column1 to "
            f"column{len(grid.columns)}; use those names, or pass --read header=LINE"
        )
    person = _named(grid, study.group, "--group") if study.group is not None else None
    if person is not None:
        kinds[person] = "category"
    if folder is not None:
        files = images.find(grid, folder, next((n for n in kinds if kinds[n] == "image"), None))
    if files is not None:
        kinds[files.column] = "image"
    elif "image" in kinds.values() or (study.image_size and grid.pixels is None):
        raise InputError("--image-size and the kind `image` need --images FOLDER; add it")
    text = _named(grid, study.text, "--text") if study.text is not None else None
    if text is not None:
        if files is not None or grid.pixels is not None or text == person:
            raise InputError("--text cannot go with images, or name --group's column; omit one")
        written, about = texts.read(grid, text)
        kinds[text] = "skip"
    unused = {folded(name) for name in rejoined(study.drop, grid.columns)}
    requests = {
        name: Request(kinds.get(name), keep=folded(name) in kept, is_person=name == person)
        for name in grid.columns
    }
    columns, pixels, waves = _columns(grid, options, requests, unused), None, None
    if files is not None:
        pixels, detail = images.read(files, study.image_size)
        # By the file, since rows may spell its name in several ways.
        people = pd.Series(files.names, dtype="category") if files.column == person else None
        columns[files.column] = ReadColumn(
            people, Reading(files.column, "image", detail, dropped=True)
        )
    elif grid.pixels is not None and not _are_images(grid, options):
        waves, detail = signals.read(grid, study.image_size)
        columns = {"(signals)": dropped("(signals)", "signal", detail), **columns}
    elif grid.pixels is not None:
        pixels, detail = images.from_array(grid, study.image_size)
        columns = {"(images)": dropped("(images)", "image", detail), **columns}
    notices = [notice for column in columns.values() for notice in column.notices]
    if text is not None:
        columns[text] = dropped(text, "text", about)
    dataset = Dataset(
        name=name,
        table=_frame(columns, len(grid.lines)),
        credit=f"your own, from {name}",
        task="",
        sensitive=(),
        images=pixels,
        modality="table" if pixels is None else "image",
        person=person,
        model="mlp" if pixels is None else images.model_for(pixels),
        notices=(
            *grid.notices,
            *notices,
            *_drop_notices(column.reading for column in columns.values()),
        ),
        readings=tuple(column.reading for column in columns.values()),
        implied=_implied(passed, study),
        owners=passed.clients,
    )
    if waves is not None:
        return replace(dataset, signals=waves, modality="signal", model="signalnet")
    return (
        dataset if text is None else replace(dataset, texts=written, modality="text", model="dan")
    )


def _are_images(grid: Grid, options: Options) -> bool:
    assert grid.pixels is not None
    return options.rules == "earlier" or signals.are_images(grid.pixels)


def _name_of(data: Given) -> str:
    return "DataFrame" if isinstance(data.value, pd.DataFrame) else "your data"


def _implied(passed: objects.Passed, study: Study) -> dict[str, Any]:
    """Attributes that come beside the inputs are the secrets, and withheld unless among them."""
    if not passed.task:
        return {}
    secrets = [name for name in passed.attributes if name not in (*(study.task or ()), study.group)]
    unused = [name for name in passed.task if study.task and name not in study.task]
    withheld = [name for name in secrets if name not in passed.inputs]
    implied = {"task": tuple(passed.task), "drop": (*withheld, *unused)}
    return implied | ({"sensitive": tuple(secrets)} if secrets else {})


def read_plain(
    path: Path | pd.DataFrame, categories: Collection[str] = (), read: Iterable[str] = ()
) -> pd.DataFrame:
    """Every column that holds anything. Those in `categories` stay text, even if digits."""
    options = parse_options(read)
    if isinstance(path, pd.DataFrame):
        grid = read_frame(path, "the DataFrame", options)
    else:
        with readable(path):
            grid = open_grid(path, options, categories)
    _check_rows(grid)
    as_text = {folded(name) for name in categories}
    requests = {
        name: Request("category" if folded(name) in as_text else None, keep=True, has_kinds=False)
        for name in grid.columns
    }
    return _frame(_columns(grid, options, requests, ()), len(grid.lines))


def _open(
    study: Study, options: Options
) -> tuple[Grid, str, Path | None, images.ImageFiles | None]:
    """Return the cells, their name, and any folder of images that they name, or the images."""
    path = Path(study.data).expanduser()
    wanted = (
        *(study.task or ()),
        *(study.sensitive or ()),
        *filter(None, [study.group, study.text]),
    )
    tables = folders.tables_in(path) if path.is_dir() else [path]
    if not tables:
        grid, files = folders.read_classes(path)
        return grid, path.name or str(path), study.images, files
    if len(tables) > 1:
        return (
            folders.read_sites(tables, options, wanted, study.partition),
            path.name or str(path),
            study.images,
            None,
        )
    grid = open_grid(tables[0], options, wanted)
    has_images = path.is_dir() and grid.pixels is None and any(images.files_in(path))
    return grid, tables[0].name, study.images or (path if has_images else None), None


def _check_rows(grid: Grid) -> None:
    if not len(grid.lines):
        raise InputError(f"{grid.source} has a header but no rows; export it again")


def _named(grid: Grid, name: str, asked_by: str) -> str:
    for own in grid.columns:
        if folded(own) == folded(name):
            return own
    raise InputError(
        f"{asked_by}: {grid.source} has no column {name!r}; {choices(name, grid.columns)}"
    )


def _columns(
    grid: Grid, options: Options, requests: Mapping[str, Request], unused: Collection[str]
) -> dict[str, ReadColumn]:
    """Uses up the grid's cells. A column in doubt waits to hear what the others prove."""

    def read(name: str, conventions: Mapping[str, str | None]) -> ReadColumn:
        if requests[name].kind in ("skip", "image"):
            return dropped(name, "skipped", "as --kinds asks")
        try:
            spellings = Spellings(grid, name, options)
        except pa.ArrowException:
            return dropped(name, "not cells", f"it holds {grid.columns[name].type}")
        return read_column(spellings, requests[name], conventions)

    names, found, faults = list(grid.columns), {}, []
    conventions: dict[str, str | None] = {"number": options.decimal, "date": options.dates}
    for name in names:
        try:
            found[name] = read(name, conventions)
        except InputError:
            continue
        del grid.columns[name]
        pa.default_memory_pool().release_unused()
    evidence = {sign for column in found.values() for sign in column.evidence}
    for kind, both in _CONVENTIONS.items():
        if conventions[kind] is None and len(proved := evidence & both) == 1:
            conventions[kind] = proved.pop()
    if not (evidence & _CONVENTIONS["number"] or grid.hints_at_commas):
        conventions["number"] = conventions["number"] or PRESUMED
    for name in grid.columns:
        try:
            found[name] = read(name, conventions)
        except InputError as error:
            found[name] = dropped(name, "unreadable", str(error))
            faults += [] if folded(name) in unused else error.problems
    if faults:
        raise InputError(faults[:_MAX_FAULTS])
    return {
        name: found[name]
        for place, name in enumerate(names, start=1)
        if not (
            grid.has_header and name == f"column{place}" and found[name].reading.kind == "empty"
        )
    }


def _frame(columns: Mapping[str, ReadColumn], rows: int) -> pd.DataFrame:
    cells = {name: column.cells for name, column in columns.items() if column.cells is not None}
    return pd.DataFrame(cells, index=pd.RangeIndex(rows), copy=False)


def _drop_notices(readings: Iterable[Reading]) -> list[str]:
    found = [each for each in readings if each.dropped and each.kind != "skipped"]
    has_input = any(each.is_the_input for each in found)
    if not (found := [each for each in found if not each.is_the_input]):
        return []
    listed = ", ".join(f"{each.name} ({each.kind})" for each in found)
    remedy = "to keep a column, pass --kinds COLUMN=category or COLUMN=number"
    if not has_input and any(each.kind == "free text" for each in found):
        remedy += ", and to train on a text, --text COLUMN"
    return [f"dropped {listed}; {remedy}"]
