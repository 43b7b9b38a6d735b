"""Where results go. An earlier result is never overwritten unasked."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedlpl.errors import RunError
from fedlpl.results.base import RESULT
from fedlpl_record.files import write_whole

REPORT = "report.html"
RUNS = Path("runs")


def folder_problems(folder: Path | None, force: bool) -> Iterator[str]:
    if folder is None:
        return
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        yield f"--out {folder}: {existing} is not a folder; choose another place"
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield f"--out {folder}: {existing} is not writable; choose another place"
    elif _taken(folder) and not force:
        yield f"--out {folder} already holds a result; choose another folder, or add --force"


def new_folder_name() -> Path:
    """Under `runs/`, named by the time."""
    return _free(RUNS / time.strftime("%Y%m%d-%H%M%S"))


def save(folder: Path, force: bool, files: Mapping[str, str | bytes]) -> Path:
    """Returns the folder used: one beside it, if another run took it while this one worked."""
    if _taken(folder) and not force:
        folder = _free(folder.resolve())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_whole(folder / name, text)
    except OSError as error:
        raise RunError(
            f"cannot write to {folder}: {error.strerror}; choose another --out"
        ) from None
    return folder


def _taken(folder: Path) -> bool:
    return (folder / RESULT).exists() or (folder / REPORT).exists()


def _free(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], numbered) if not path.exists())
