"""Finds a data set by name, or reads the user's own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedlpl.common.words import choices, not_found
from fedlpl.config.fields import Given, flag
from fedlpl.config.parts import FileSettings
from fedlpl.config.study import Study
from fedlpl.data import adult, lfwa, texas
from fedlpl.data.dataset import Dataset
from fedlpl.data.known import KnownDataset, Verification
from fedlpl.data.known import fetch as fetch_archive
from fedlpl.data.labels import only_labeled
from fedlpl.data.people import grouped
from fedlpl.data.readers.base import readable
from fedlpl.errors import InputError

DATASETS: dict[str, KnownDataset] = {
    "adult": adult.SOURCE,
    "lfwa": lfwa.SOURCE,
    "texas": texas.SOURCE,
}


@dataclass(frozen=True)
class Status:
    """The state of a known data set's files.

    `folder` is where the files are or belong; `lacks` says what to get.
    """

    name: str
    present: bool
    packaged: bool
    folder: Path | None
    lacks: list[str]


def for_study(study: Study) -> Dataset:
    """Load the data that a study names.

    A known name wins over a file or folder that is called the same; `./adult` names that.
    """
    if study.data in DATASETS:
        dataset = built_in(study)
        return only_labeled(dataset, study.task or (dataset.task,))
    from fedlpl.data import own_data

    with reading(study.data):
        return own_data.load(study)


def built_in(study: Study) -> Dataset:
    """Load all the rows of the known data set that a study names."""
    if given := [flag(name) for name in FileSettings.model_fields if getattr(study, name)]:
        raise InputError(f"{given[0]} is for a file of your own, not {study.data}; omit it")
    return grouped(load(study.data, study.data_dir), study.group)


@contextmanager
def reading(data: str) -> Iterator[None]:
    """Check that the user's own data is there, and turn a failure to read it into an InputError."""
    if not isinstance(data, Given) and not os.path.lexists(os.path.expanduser(data)):  # noqa: PTH111
        if Path(data).suffix or os.sep in data:
            raise InputError(f"--data: there is no file {data}; check the path")
        raise InputError(
            f"--data: no data set or file is called {data!r}; {choices(data, DATASETS)}"
        )
    with readable(data):
        yield


def load(name: str, data_dir: Path | None) -> Dataset:
    """Load a known data set by its name."""
    with _opened(name, data_dir, "--data: ") as (source, folder):
        return source.load(folder)


def status(name: str, data_dir: Path | None, must_exist: bool = True) -> Status:
    """Say whether a known data set's files are there, without opening one."""
    with _opened(name, data_dir, must_exist=must_exist) as (source, folder):
        lacks = source.lacks(folder)
        packaged = source.packaged and not (folder and folder.is_dir())
    return Status(name, not lacks, packaged, None if packaged else folder, lacks)


def verify(name: str, data_dir: Path | None) -> Verification:
    """Check a known data set's files. Faults are returned, and not raised."""
    with _opened(name, data_dir) as (source, folder):
        try:
            return source.verify(folder)
        except InputError as error:
            return Verification(rows=None, faults=tuple(error.problems))


def fetch(name: str, data_dir: Path | None, announce: Callable[[str], None]) -> list[Path]:
    """Download what is lacking and can be checked. Returns the new folders."""
    with _opened(name, data_dir, must_exist=False) as (source, folder):
        if source.downloads is None:
            return []
        if folder is None:
            raise InputError("no data folder is named; pass --data-dir or set FEDLPL_DATA_DIR")
        fetched = []
        for archive in source.downloads(folder):
            announce(archive.url)
            fetched.append(fetch_archive(archive, folder))
        return fetched


@contextmanager
def _opened(
    name: str, data_dir: Path | None, asked_by: str = "", must_exist: bool = True
) -> Iterator[tuple[KnownDataset, Path | None]]:
    if name not in DATASETS:
        raise InputError(asked_by + not_found("data set", name, DATASETS))
    root = data_dir or os.environ.get("FEDLPL_DATA_DIR")
    with readable(root):
        if must_exist and data_dir is not None and not data_dir.is_dir():
            raise InputError(f"--data-dir: {data_dir} is not a folder; check the path")
        yield DATASETS[name], Path(root) / DATASETS[name].folder if root else None
