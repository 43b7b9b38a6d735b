"""Where results go. An earlier result is never overwritten unasked."""

import itertools
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fedlpl.errors import RunError
from fedlpl.results.base import RESULT

REPORT, RECOMMENDED = "report.html", "recommended.toml"
RUNS = Path("runs")
_SHOWN = 40
_USUAL_LIMITS = 255, 32_767  # of a name and of a path, on Windows
_DEEPEST = 100  # the longest path below the folder, which is a draft in a trace


def folder_problems(folder: Path | None, force: bool) -> Iterator[str]:
    """Say why a result cannot be saved in this folder, if so."""
    if folder is None:
        return
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        yield f"--out {folder}: {existing} is not a folder; choose another place"
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield f"--out {folder}: {existing} is not writable; choose another place"
    elif not _fits(folder, existing):
        yield f"--out {str(folder)[:_SHOWN]}… is too long for this file system; shorten it"
    elif holds_result(folder) and not force:
        yield f"--out {folder} already holds a result; choose another folder, or add --force"


def new_folder_name() -> Path:
    """Return a name under `runs/`: the time, and a random end for runs that begin together."""
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def holds_result(folder: Path) -> bool:
    """Say whether a folder has any of a result's files."""
    return any((folder / name).exists() for name in (RESULT, REPORT, RECOMMENDED))


def save(
    folder: Path,
    force: bool,
    files: Mapping[str, str | bytes],
    private: bool = False,
    traced: bool = False,
    reading: Path | None = None,
) -> Path:
    """Write a result's files, and with `force` remove what earlier runs left beside them.

    Returns the folder used: one beside it, if another run took it while this one worked.

    Args:
        private: Only the owner may read the files.
        traced: The run kept a trace in the folder.
        reading: The trace that was attacked, or the run that holds it. That trace stays.
    """
    from fedlpl.storage import earlier  # with NumPy, which --help need not wait for
    from fedlpl_record.files import write_whole

    try:
        folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
        old = [folder / REPORT, folder / RECOMMENDED, *earlier.figures_in(folder)] if force else []
        if not force:
            folder = _claimed(folder, private)
        try:
            write_whole(folder / RESULT, files[RESULT], private)
        except BaseException:
            if not force:
                (folder / RESULT).unlink()  # the claim
            raise
        for path in old:
            path.unlink(missing_ok=True)
        if traced:
            earlier.adopt_new_trace(folder)
        if force:
            earlier.remove_runs(folder, traced, reading)
        for name in files.keys() - {RESULT}:
            write_whole(folder / name, files[name], private or name == RECOMMENDED)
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


def _claimed(folder: Path, private: bool) -> Path:
    """Create the result's file here, or else in a new folder beside it. Only one run can."""
    place, whole, numbers = folder, folder.resolve(), itertools.count(2)
    while True:
        with suppress(FileExistsError):
            place.mkdir(mode=0o700 if private else 0o777, exist_ok=place is folder)
            if not (place / REPORT).exists():
                (place / RESULT).touch(mode=0o600, exist_ok=False)
                return place
        place = whole.with_name(f"{whole.name}-{next(numbers)}")
