"""A checkpoint's file: one for each defense, with how far its run got, and at last its scores."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from fedlpl.errors import InputError
from fedlpl.results.simulation import CurvePoint, Run
from fedlpl.storage import container
from fedlpl.storage.tensors import States, as_arrays, as_tensors, states_among

FOLDER = container.CHECKPOINTS
_MODEL = "model/"


class StoredCheckpoint(container.Stored):
    """What a checkpoint's file says of itself.

    `study` has the settings, and a digest of the data and of the user's own code.

    `memory` is the attacker's, and means something only to the same `software`.
    """

    study: dict[str, Any]
    software: str
    position: int
    run: Run | None = None
    round: int = 0
    seconds: float = 0.0
    curve: list[CurvePoint] = []
    memory: Any = None


def path_of(out: Path, name: str, position: int) -> Path:
    """Return the file for the defense at this position, in the study of this name."""
    return out / FOLDER / f"{name}-{position}{container.SUFFIX}"


def model_arrays(model: Mapping[str, Tensor], states: States) -> dict[str, NDArray[Any]]:
    """Return a model and its clients' states, named as a checkpoint holds them."""
    return as_arrays({_MODEL + name: tensor for name, tensor in model.items()}, states)


def model_among(arrays: container.Arrays) -> tuple[dict[str, Tensor], States]:
    """Undo `model_arrays`."""
    tensors = as_tensors(arrays)
    model = {n.removeprefix(_MODEL): x for n, x in tensors.items() if n.startswith(_MODEL)}
    return model, states_among(tensors)


def checkpoints_in(out: Path, strict: bool) -> Iterator[tuple[Path, StoredCheckpoint]]:
    """Yield the checkpoints under `--out`. A damaged one is skipped, unless `strict`."""
    there = os.path.isdir(out / FOLDER)  # noqa: PTH112 (it never raises)
    for path in sorted((out / FOLDER).glob(f"*{container.SUFFIX}")) if there else ():
        try:
            yield path, container.read_about(path, StoredCheckpoint)
        except InputError as error:
            if strict:
                raise unusable(error) from None


def unusable(error: InputError) -> InputError:
    """Return the fault of a checkpoint's file, with the way to run the study all the same."""
    cause = str(error).removesuffix(f"; {container.RESTORE}")
    return InputError(f"{cause}; to start afresh, add --force and leave out --resume")


def remove_checkpoints(paths: list[Path]) -> None:
    """Remove these files, their drafts, and their folder if that leaves it empty."""
    for path in paths:
        with suppress(OSError):
            for file in (*path.parent.glob(f".{path.name}.*"), path):  # a kill leaves a draft
                file.unlink(missing_ok=True)
            path.parent.rmdir()
