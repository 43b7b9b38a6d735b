"""A checkpoint: one file for each defense, with how far its run got, and at last its scores.

`checkpoints/*.safetensors` have the container of traces, in format 1. Each holds the settings with
a digest of the data and of the user's code. Then it holds either the finished run, or the round,
the learning curve, `model/*`, `states/CLIENT/*` and the attacker's `memory/*`. A later release
keeps finished runs and continues training that is not attacked. An attack in progress starts again
there, since it may be a different attack.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedlpl.common.state import Arrays, Stateful, load_state_dict, state_dict
from fedlpl.errors import InputError
from fedlpl.results.simulation import CurvePoint, Measured, Run, Sought
from fedlpl.storage import container
from fedlpl.storage.tensors import States, as_arrays, as_tensors, states_among

FOLDER = container.CHECKPOINTS
_MODEL = "model/"
_MIN_SECONDS_APART = 3.0
_MAX_SHARE_OF_TIME = 0.01  # spent on writing

_notices = logging.getLogger("fedlpl")


@dataclass(frozen=True)
class TrainingState:
    """All that a source needs to go on after a round. A recording needs only the `round`."""

    round: int
    model: dict[str, Tensor]
    curve: list[CurvePoint]
    seconds: float
    states: States


class StoredCheckpoint(container.Stored):
    """What a checkpoint's file says of itself.

    Attributes:
        study: The command's settings, and a digest of the data and of the user's own code.
        position: Of its defense, counted from 1.
        run: The scores, once the run is finished.
        memory: The attacker's, which means something only to the same `software`.
    """

    command: str = "simulate"
    study: dict[str, Any]
    software: str
    position: int
    run: Run | None = None
    sought: list[Sought] = []
    round: int = 0
    seconds: float = 0.0
    curve: list[CurvePoint] = []
    memory: Any = None


class Checkpoint:
    """One run's checkpoint. If its file was `found`, the run goes on from there."""

    def __init__(self, path: Path, blank: StoredCheckpoint, found: Path | None) -> None:
        self.path, self.found, self._blank = found or path, found is not None, blank
        try:
            self._kept, self._arrays = (
                container.read_arrays(found, StoredCheckpoint) if found else (blank, {})
            )
        except InputError as error:
            raise _unusable(error) from None
        self._next = 0.0

    @property
    def finished(self) -> Measured | None:
        """Its scores, unless other software's would claim more than ours.

        Earlier releases proved more, and tried the positive control only after the last run.
        """
        if (run := self._kept.run) is None:
            return None
        unshown = any(leak.verdict == "not shown" for leak in (*run.leakage, *run.whole_run))
        overstated = any(not guarantee.public for guarantee in run.guarantees)
        if self._kept.software != self._blank.software and (unshown or overstated):
            return None
        return Measured(run=run, sought=self._kept.sought)

    def restore(self, attackers: Sequence[Stateful], device: torch.device) -> TrainingState | None:
        """Give the attackers their memory back, and return where the rounds go on."""
        kept, arrays, self._arrays = self._kept, self._arrays, {}
        self._next = time.monotonic() + _MIN_SECONDS_APART
        if not kept.round:
            return None
        if any(attacker.STATE for attacker in attackers):
            if kept.software != self._blank.software:
                _notices.warning(
                    "note: other software began this run's attack, so it starts afresh"
                )
                return None
            load_state_dict(kept.memory, list(attackers), arrays, device)
        tensors = as_tensors({x: arrays[x] for x in arrays if not x.startswith("memory/")})
        model = {x.removeprefix(_MODEL): tensors[x] for x in tensors if x.startswith(_MODEL)}
        return TrainingState(kept.round, model, kept.curve, kept.seconds, states_among(tensors))

    def keep(
        self, current: Callable[[], TrainingState | None], attackers: Sequence[Stateful]
    ) -> None:
        """Write the `current` state and the attackers' memory, if enough time has passed."""
        started = time.monotonic()
        if started < self._next or (state := current()) is None:
            return
        arrays = as_arrays({_MODEL + name: x for name, x in state.model.items()}, state.states)
        fields = {"round": state.round, "seconds": state.seconds, "curve": state.curve}
        self._next = float("inf")  # if the disk is full, once is enough to say so
        if self._write(fields | {"memory": state_dict(list(attackers), arrays)}, arrays):
            spent = time.monotonic() - started
            self._next = started + max(_MIN_SECONDS_APART, spent / _MAX_SHARE_OF_TIME)

    def finish(self, measured: Measured) -> None:
        """Replace the state by the scores."""
        self._write(dict(measured), {})

    def _write(self, fields: dict[str, Any], arrays: Arrays) -> bool:
        try:
            container.write_arrays(self.path, self._blank.model_copy(update=fields), arrays)
        except OSError as error:  # the run itself needs no disk
            _notices.warning("note: no checkpoint can be kept for --resume: %s", error.strerror)
            return False
        return True


def path_of(out: Path, name: str, position: int) -> Path:
    """Return the file for the defense at this position, in the study of this name."""
    return out / FOLDER / f"{name}-{position}{container.SUFFIX}"


def checkpoints_in(
    out: Path, strict: bool, command: str = "simulate"
) -> Iterator[tuple[Path, StoredCheckpoint]]:
    """Yield a command's checkpoints under `--out`. A damaged one is skipped, unless `strict`."""
    there = os.path.isdir(out / FOLDER)  # noqa: PTH112 (it never raises)
    for path in sorted((out / FOLDER).glob(f"*{container.SUFFIX}")) if there else ():
        try:
            if (kept := container.read_about(path, StoredCheckpoint)).command == command:
                yield path, kept
        except InputError as error:
            if strict:
                raise _unusable(error) from None


def remove_checkpoints(paths: list[Path]) -> None:
    """Remove these files, their drafts, and their folder if that leaves it empty."""
    for path in paths:
        with suppress(OSError):
            for file in (*path.parent.glob(f".{path.name}.*"), path):  # a kill leaves a draft
                file.unlink(missing_ok=True)
            path.parent.rmdir()


def _unusable(error: InputError) -> InputError:
    """Return the fault of a checkpoint's file, with the way to run the study all the same."""
    cause = str(error).removesuffix(f"; {container.RESTORE}")
    return InputError(f"{cause}; to start afresh, add --force and leave out --resume")
