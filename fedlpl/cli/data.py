"""`fedlpl data`: list, verify and fetch the data sets, or show how a file is read."""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedlpl.cli.common import JsonFlag
from fedlpl.cli.flags import with_flags
from fedlpl.common.words import printable
from fedlpl.config.parts import FileSettings
from fedlpl.config.study import Study
from fedlpl.errors import InputError


class Action(StrEnum):
    """What `fedlpl data` is asked to do."""

    LIST = "list"
    VERIFY = "verify"
    FETCH = "fetch"
    SHOW = "show"


# What `show` takes of a study's settings, beside those for reading files.
_COLUMNS = ("group", "task", "objective", "bins", "sensitive", "drop")


@with_flags(FileSettings, own=["max_tokens"], also=dict.fromkeys(("data_dir", *_COLUMNS), Study))
def data(
    settings: dict[str, Any],
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    name: Annotated[
        str | None, typer.Argument(help="adult, lfwa or texas; for show, your file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List, verify or fetch data sets, or show how your file is read. Only fetch downloads.

    All flags but --data-dir and --json are for show.
    """
    data_dir = Path(settings.pop("data_dir")) if "data_dir" in settings else None
    if action is Action.LIST:
        _list(name, data_dir, as_json)
    elif action is Action.SHOW:
        _read(name, settings, as_json)
    elif name is None:
        raise InputError(f"{action} needs a data set's name, as in `fedlpl data {action} lfwa`")
    elif action is Action.VERIFY:
        _verify(name, data_dir, as_json)
    else:
        _fetch(name, data_dir, as_json)


def _list(name: str | None, data_dir: Path | None, as_json: bool) -> None:
    from fedlpl.data import catalog

    statuses = [catalog.status(known, data_dir) for known in ([name] if name else catalog.DATASETS)]
    lines = []
    for status in statuses:
        where = "packaged with fedlpl" if status.packaged else status.folder or "no data folder"
        lines.append(f"{status.name:<7}{'present' if status.present else 'missing':<9}{where}")
        lines += [f"{'':<7}{lack}" for lack in status.lacks]
    _show({"datasets": [asdict(status) for status in statuses]}, lines, as_json)


def _read(name: str | None, settings: dict[str, Any], as_json: bool) -> None:
    from fedlpl.data import catalog
    from fedlpl.preparation.reading import dataset_of
    from fedlpl.report import tables, terminal
    from fedlpl.report.blocks import ReportTable

    if name is None or name in catalog.DATASETS:
        raise InputError("show needs a file of your own, as in `fedlpl data show people.csv`")
    study = Study(data=name, examples=True, **settings)
    dataset = dataset_of(study)
    withheld = set(map(dataset.spelled, (*study.drop, *dataset.implied.get("drop", ()))))
    roles = dict.fromkeys(withheld, "withheld") | {dataset.site: "site", dataset.person: "group"}
    columns = [
        asdict(r)
        | {"role": "dropped" if r.dropped and not r.is_the_input else roles.get(r.name, "kept")}
        for r in dataset.readings
    ]
    if not as_json:
        rows = [[column[key] for key in ("name", "kind", "role", "detail")] for column in columns]
        terminal.show([ReportTable.of(tables.READING_COLUMNS, rows)])
    people = None if dataset.person is None else dataset.table[dataset.person].nunique()
    sites = [] if dataset.site is None else list(dataset.table[dataset.site].cat.categories)
    size = f"{len(dataset):,} rows"
    if people is not None:
        size += f" of {people:,} people"
    if sites:
        size += f" at {len(sites):,} sites"
    shown = {
        "rows": len(dataset),
        "columns": columns,
        "group": dataset.person,
        "people": people,
        "possible_people": dataset.possible_people,
        "sites": sites,
        "notices": dataset.notices,
    }
    _show(shown, [size, *(f"note: {notice}" for notice in dataset.notices)], as_json)


def _verify(name: str, data_dir: Path | None, as_json: bool) -> None:
    from fedlpl.data import catalog

    outcome = catalog.verify(name, data_dir)
    lines = [f"notice: {notice}" for notice in outcome.notices]
    if not outcome.faults:
        lines.append(
            f"{name} passes with {outcome.rows:,} rows. Checked: {'; '.join(outcome.checks)}."
        )
    _show({"name": name, "ok": not outcome.faults, **asdict(outcome)}, lines, as_json)
    if outcome.faults:
        raise InputError(outcome.faults)


def _fetch(name: str, data_dir: Path | None, as_json: bool) -> None:
    from fedlpl.data import catalog

    fetched = catalog.fetch(name, data_dir, lambda url: print(f"Getting {url}", file=sys.stderr))
    status = catalog.status(name, data_dir, must_exist=False)
    lines = [f"Unpacked {folder}" for folder in fetched]
    if status.present:
        lines.append(f"{name} is ready." if fetched else f"{name} is already there.")
    _show({**asdict(status), "fetched": fetched}, lines, as_json)
    if status.lacks:
        raise InputError(status.lacks)


def _show(result: dict[str, Any], lines: list[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2, default=str), flush=True)
    elif lines:
        print(*map(printable, lines), sep="\n", flush=True)
