"""`--resume`: each defense's run keeps a file with how far it got, and at last with its scores."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fedlpl import fingerprints, output, recording
from fedlpl.errors import InputError
from fedlpl.federation.rounds import Journal, Standing
from fedlpl.memory import Arrays, memorized, recalled
from fedlpl.result import Checkpoint, Run
from fedlpl.scans.base import Scan
from fedlpl.scenario import Scenario
from fedlpl.study import Study, flag
from fedlpl.trace import storage
from fedlpl.trace.simulated import as_arrays, as_tensors, named_states, states_among

FOLDER = "checkpoints"
_FEWEST_SECONDS_APART = 3.0
_MOST_SHARE_OF_TIME = 0.03  # spent on writing
_NOT_THE_STUDYS = set(recording.NOT_OF_THE_ROUNDS) - {"keep_trace"}
_SOURCES = "sources"
_MODEL = "model/"

_notices = logging.getLogger("fedlpl")


class Kept(storage.Stored):
    """`study` has the settings, and a digest of the data and of the user's own code.

    `memory` is the attacker's, and means something only to the same `software`.
    """

    study: dict[str, Any]
    software: str
    position: int
    run: Run | None = None
    round: int = 0
    seconds: float = 0.0
    curve: list[Checkpoint] = []  # noqa: RUF012 (pydantic copies it)
    memory: Any = None


class Keeper:
    """One run's checkpoint. If it is `found`, the run goes on from there."""

    def __init__(self, path: Path, blank: Kept, found: Path | None) -> None:
        self.path, self.found, self._blank = found or path, found is not None, blank
        self._kept, self._arrays = storage.read_arrays(found, Kept) if found else (blank, {})
        self._next = 0.0

    @property
    def finished(self) -> Run | None:
        return self._kept.run

    def journal(
        self, scan: Scan, device: torch.device, later: Callable[[Callable[[], None]], object]
    ) -> Journal:
        """`later` runs a job once the `scan` has seen all the rounds so far."""
        self._next = time.monotonic() + _FEWEST_SECONDS_APART

        def keep(standing: Standing) -> None:
            self._next = float("inf")  # until this one is written
            later(lambda: self._keep(standing, scan))

        return Journal(self._restored(scan, device), lambda: time.monotonic() >= self._next, keep)

    def finish(self, run: Run) -> None:
        self._write({"run": run}, {})

    def _restored(self, scan: Scan, device: torch.device) -> Standing | None:
        kept, arrays, self._arrays = self._kept, self._arrays, {}
        if not kept.round:
            return None
        if scan.MEMORY and kept.software != self._blank.software:
            _notices.warning("note: other software began this run's attack, so it starts afresh")
            return None
        recalled(kept.memory, scan, arrays, device)
        scan.skip(kept.round)
        tensors = as_tensors(arrays, torch.device("cpu"))
        model = {n.removeprefix(_MODEL): x for n, x in tensors.items() if n.startswith(_MODEL)}
        return Standing(kept.round, model, kept.curve, kept.seconds, states_among(tensors))

    def _keep(self, standing: Standing, scan: Scan) -> None:
        started = time.monotonic()
        tensors = {_MODEL + name: tensor for name, tensor in standing.model.items()}
        arrays = dict(as_arrays(tensors | named_states(standing.states.items())))
        fields = {"round": standing.round, "seconds": standing.seconds, "curve": standing.curve}
        if self._write(fields | {"memory": memorized(scan, arrays)}, arrays):
            spent = time.monotonic() - started
            self._next = started + max(_FEWEST_SECONDS_APART, spent / _MOST_SHARE_OF_TIME)

    def _write(self, fields: dict[str, Any], arrays: Arrays) -> bool:
        try:
            storage.write_arrays(self.path, self._blank.model_copy(update=fields), arrays)
        except OSError as error:  # the run itself needs no disk
            _notices.warning("note: no checkpoint can be kept for --resume: %s", error.strerror)
            return False
        return True


def keepers(scenario: Scenario, out: Path | None) -> dict[str, Keeper]:
    """By defense. Going on gives the same bits, so it is also done unasked, but for --force."""
    study = scenario.study
    if out is None:
        if study.resume:
            raise InputError("--resume needs the folder of the run that stopped; set --out")
        return {}
    identity, software = _identity(scenario), fingerprints.of_software()
    name = fingerprints.digest([repr(identity)])[:12]
    there = dict(_checkpoints(out, strict=study.resume))
    own = {path: kept for path, kept in there.items() if not _differences(kept.study, identity)}
    if study.resume and there and not own:
        differing = min((_differences(kept.study, identity) for kept in there.values()), key=len)
        raise InputError(
            f"--resume: the run in {out} differs in {', '.join(differing)}; repeat its command, "
            "or leave out --resume to start afresh"
        )
    if not study.resume and (study.force or any(k.software != software for k in own.values())):
        _remove(list(own))
        own = {}
    if own:
        _notices.warning("note: going on from the checkpoint of this study")
    elif study.resume:
        _notices.warning("note: this study has no checkpoint, so it starts at its first round")
    found = {kept.position: path for path, kept in own.items()}
    return {
        spec: Keeper(
            out / FOLDER / f"{name}-{position}{storage.SUFFIX}",
            Kept(study=identity, software=software, position=position),
            found.get(position),
        )
        for position, spec in enumerate(scenario.defenses, start=1)
    }


def discard(finished: dict[str, Keeper]) -> None:
    _remove([keeper.path for keeper in finished.values()])


def stopped_run(scenario: Scenario) -> Path | None:
    """The newest folder under `runs/` with a checkpoint of this study."""
    identity = _identity(scenario)
    for out in sorted((path.parent for path in output.RUNS.glob(f"*/{FOLDER}")), reverse=True):
        if any(not _differences(kept.study, identity) for _, kept in _checkpoints(out, False)):
            return out
    return None


def _checkpoints(out: Path, strict: bool) -> Iterator[tuple[Path, Kept]]:
    for path in sorted((out / FOLDER).glob(f"*{storage.SUFFIX}")):
        try:
            yield path, storage.read_about(path, Kept)
        except InputError as error:
            if strict:
                raise InputError(f"--resume: {error}, without --resume") from None


def _identity(scenario: Scenario) -> dict[str, Any]:
    data = recording.table_sha256(scenario), recording.inputs_sha256(scenario)
    code = fingerprints.of_plug_ins(*scenario.defenses.values()) + fingerprints.of_model(scenario)
    sources = fingerprints.digest([*data, code])
    return scenario.study.model_dump(mode="json", exclude=_NOT_THE_STUDYS) | {_SOURCES: sources}


def _differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A setting that is newer than the checkpoint was at its default."""
    stored = Study().model_dump(mode="json") | stored
    return [
        "its data or your own code" if name == _SOURCES else flag(name)
        for name, value in now.items()
        if stored.get(name) != value
    ]


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            for each in (*path.parent.glob(f".{path.name}.*"), path):  # a kill leaves a draft
                each.unlink(missing_ok=True)
            path.parent.rmdir()
