"""Where results go. An earlier result is never overwritten unasked."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedlpl.errors import RunError
from fedlpl.results.base import RESULT

REPORT = "report.html"
RUNS = Path("runs")
_SHOWN = 40
_USUAL_LIMITS = 255, 32_767  # of a name and of a path, on Windows
_DEEPEST = 100  # the longest path below the folder, which is a draft in a trace


def folder_problems(folder: Path | None, force: bool) -> Iterator[str]:
    if folder is None:
        return
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        yield f"--out {folder}: {existing} is not a folder; choose another place"
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield f"--out {folder}: {existing} is not writable; choose another place"
    elif not _fits(folder, existing):
        yield f"--out {str(folder)[:_SHOWN]}… is too long for this file system; shorten it"
    elif _taken(folder) and not force:
        yield f"--out {folder} already holds a result; choose another folder, or add --force"


def new_folder_name() -> Path:
    """Under `runs/`, named by the time."""
    return _free(RUNS / time.strftime("%Y%m%d-%H%M%S"))


def save(folder: Path, force: bool, files: Mapping[str, str | bytes]) -> Path:
    """Returns the folder used: one beside it, if another run took it while this one worked."""
    from fedlpl_record.files import write_whole  # with NumPy, which --help need not wait for

    try:
        if _taken(folder) and not force:
            folder = _free(folder.resolve())
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_whole(folder / name, text)
    except OSError as error:
        raise RunError(
            f"cannot write to {folder}: {error.strerror}; choose another --out"
        ) from None
    return folder


def _fits(folder: Path, existing: Path) -> bool:
    """Say whether each of its names can be made, and the whole path with our files in it."""
    name, path = _USUAL_LIMITS
    if hasattr(os, "pathconf"):
        name, path = (os.pathconf(existing, key) for key in ("PC_NAME_MAX", "PC_PATH_MAX"))
    whole = os.fsencode(folder.absolute())
    return max(map(len, whole.split(os.sep.encode()))) <= name and len(whole) + _DEEPEST < path


def _taken(folder: Path) -> bool:
    return (folder / RESULT).exists() or (folder / REPORT).exists()


def _free(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], numbered) if not path.exists())
