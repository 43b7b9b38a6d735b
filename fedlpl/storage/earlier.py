"""What earlier runs left in a folder, and its removal once a new result is there.

The trace of a user's app cannot be made again, so nothing here removes one.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from fedlpl.errors import InputError
from fedlpl.results.base import RESULT
from fedlpl.results.reproduction import Reproduction
from fedlpl.storage import container
from fedlpl.storage.container import CHECKPOINTS, HEADER, NEW_TRACE, SERVER, TRACE, TRUTH, Header

FIGURES = ("figure.png", "embedding.png", "length.png")  # all that `fedlpl reproduce` draws
_TRACE_PARTS = (SERVER, TRUTH, HEADER)
# With the draft that a kill leaves. A user's own models may lie in the same folder.
_CHECKPOINT = re.compile(r"\.?[0-9a-f]{12}-\d+\.safetensors(\..+\.draft)?")


def figures_in(out: Path) -> list[Path]:
    """Return the places of the figures that go with the result in `out`."""
    with suppress(InputError):
        Reproduction.load(out / RESULT)
        return [out / name for name in FIGURES]
    return []


def is_simulated(trace: Path) -> bool:
    """Say whether a folder holds a simulation's trace, which can be made again."""
    with suppress(InputError):
        return container.read_json(trace / HEADER, Header).origin == "simulation"
    return False


def remove_trace(trace: Path) -> None:
    """Remove a simulation's trace. Other files in its folder stay, and so does a link's target."""
    if not is_simulated(trace):
        return
    if trace.is_symlink():
        trace.unlink()
        return
    for part in filter(Path.exists, (trace / SERVER, trace / TRUTH)):
        shutil.rmtree(part)
    (trace / HEADER).unlink()
    if not any(trace.iterdir()):
        trace.rmdir()


def adopt_new_trace(out: Path) -> None:
    """Put the trace that waited for its result in the place of the earlier one."""
    new, trace = out / NEW_TRACE, out / TRACE
    if not is_simulated(new):
        return
    remove_trace(trace)
    trace.mkdir(mode=0o700, exist_ok=True)
    for name in filter(lambda name: (new / name).exists(), _TRACE_PARTS):
        shutil.move(new / name, trace / name)
    if not any(new.iterdir()):
        new.rmdir()


def remove_runs(out: Path, traced: bool, reading: Path | None) -> None:
    """Remove the traces and checkpoints of other runs. `reading` is what was attacked."""
    read = [reading.resolve(), (reading / TRACE).resolve()] if reading else []
    traces = [] if traced else [out / TRACE, out / NEW_TRACE]
    others = [trace for trace in traces if trace.resolve() not in read]
    for trace in others:
        remove_trace(trace)
    if others == traces:  # the run that was attacked may have stopped, and can still go on
        _remove_checkpoints(out / CHECKPOINTS)


def _remove_checkpoints(folder: Path) -> None:
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (only names are needed)
    ours = [name for name in names if _CHECKPOINT.fullmatch(name)]
    for name in ours:
        (folder / name).unlink()
    if ours and ours == names and not folder.is_symlink():
        folder.rmdir()
