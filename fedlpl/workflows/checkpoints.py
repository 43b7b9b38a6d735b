"""`--resume`: each defense's run keeps a file with how far it got, and at last with its scores."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fedlpl.attacks.registry import ATTACKS, own_attacker
from fedlpl.common.state import Arrays, load_state_dict, state_dict
from fedlpl.config.fields import Trait, flag
from fedlpl.config.study import S, Study
from fedlpl.data.catalog import DATASETS
from fedlpl.defenses.registry import joined
from fedlpl.errors import InputError
from fedlpl.federation.job import Checkpointing, TrainingState
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger
from fedlpl.models.catalog import MODELS
from fedlpl.preparation import fingerprints
from fedlpl.preparation.migration import (
    OLD_READING,
    as_it_began,
    is_early,
    old_readings,
    with_old_censoring,
)
from fedlpl.results.simulation import Run
from fedlpl.sources.stored_study import is_built_in
from fedlpl.storage import container, output
from fedlpl.storage.checkpoints import (
    FOLDER,
    StoredCheckpoint,
    checkpoints_in,
    model_among,
    model_arrays,
    path_of,
    remove_checkpoints,
    unusable,
)

_MIN_SECONDS_APART = 3.0
_MAX_SHARE_OF_TIME = 0.01  # spent on writing
_NEW_DEFAULTS = {"code_stretch", "game", "learning_rate", "optimizer", "probes", "read"}
_SOURCES = "sources"

_notices = logging.getLogger("fedlpl")


class CheckpointManager:
    """One run's checkpoint. If it is `found`, the run goes on from there."""

    def __init__(self, path: Path, blank: StoredCheckpoint, found: Path | None) -> None:
        self.path, self.found, self._blank = found or path, found is not None, blank
        try:
            self._kept, self._arrays = (
                container.read_arrays(found, StoredCheckpoint) if found else (blank, {})
            )
        except InputError as error:
            raise unusable(error) from None
        self._next = 0.0

    @property
    def finished(self) -> Run | None:
        """Its scores, unless an earlier release worked out their bounds, which claimed more."""
        run = self._kept.run
        return None if run and any(not each.public for each in run.guarantees) else run

    def checkpointing(
        self,
        challenger: Challenger,
        device: torch.device,
        later: Callable[[Callable[[], None]], object],
    ) -> Checkpointing:
        """`later` runs a job once the `challenger` has seen all the rounds so far."""
        self._next = time.monotonic() + _MIN_SECONDS_APART

        def keep(state: TrainingState) -> None:
            self._next = float("inf")  # until this one is written
            later(lambda: self._keep(state, challenger))

        return Checkpointing(
            self._restored(challenger, device), lambda: time.monotonic() >= self._next, keep
        )

    def finish(self, run: Run) -> None:
        self._write({"run": run}, {})

    def _restored(self, challenger: Challenger, device: torch.device) -> TrainingState | None:
        kept, arrays, self._arrays = self._kept, self._arrays, {}
        if not kept.round:
            return None
        if challenger.STATE and kept.software != self._blank.software:
            _notices.warning("note: other software began this run's attack, so it starts afresh")
            return None
        load_state_dict(kept.memory, challenger, arrays, device)
        challenger.skip(kept.round)
        model, states = model_among(arrays)
        return TrainingState(kept.round, model, kept.curve, kept.seconds, states)

    def _keep(self, state: TrainingState, challenger: Challenger) -> None:
        started = time.monotonic()
        arrays = model_arrays(state.model, state.states)
        fields = {"round": state.round, "seconds": state.seconds, "curve": state.curve}
        if self._write(fields | {"memory": state_dict(challenger, arrays)}, arrays):
            spent = time.monotonic() - started
            self._next = started + max(_MIN_SECONDS_APART, spent / _MAX_SHARE_OF_TIME)

    def _write(self, fields: dict[str, Any], arrays: Arrays) -> bool:
        try:
            container.write_arrays(self.path, self._blank.model_copy(update=fields), arrays)
        except OSError as error:  # the run itself needs no disk
            _notices.warning("note: no checkpoint can be kept for --resume: %s", error.strerror)
            return False
        return True


def managers(scenario: Scenario, out: Path | None) -> dict[str, CheckpointManager]:
    """Return one for each defense. Going on gives the same bits, so it is done unasked."""
    study = scenario.study
    if out is None:
        if study.resume:
            raise InputError("--resume needs the folder of the run that stopped; set --out")
        return {}
    identity, software = _identity(scenario), fingerprints.of_software()
    name = fingerprints.digest([repr(identity)])[:12]
    there = dict(checkpoints_in(out, strict=study.resume))
    own = {path: kept for path, kept in there.items() if not _differences(kept.study, identity)}
    if study.resume and there and not own:
        differing = min((_differences(kept.study, identity) for kept in there.values()), key=len)
        raise InputError(
            f"--resume: the run in {out} differs in {', '.join(differing)}; repeat its command, "
            "or leave out --resume to start afresh"
        )
    if not study.resume and (study.force or any(k.software != software for k in own.values())):
        remove_checkpoints(list(own))
        own = {}
    if own:
        _notices.warning("note: going on from the checkpoint of this study")
    elif study.resume:
        _notices.warning("note: this study has no checkpoint, so it starts at its first round")
    found = {kept.position: path for path, kept in own.items()}
    return {
        spec: CheckpointManager(
            path_of(out, name, position),
            StoredCheckpoint(study=identity, software=software, position=position),
            found.get(position),
        )
        for position, spec in enumerate(scenario.defenses, start=1)
    }


def discard(finished: dict[str, CheckpointManager]) -> None:
    remove_checkpoints([manager.path for manager in finished.values()])


def resumed(study: S) -> S:
    """Under --resume, give each setting that the user left out the value that the run began with.

    No stored text may name code to run. Without --out, only changed defaults are taken, since the
    settings must still say which run is meant.
    """
    given = study.model_dump(mode="json", include=study.model_fields_set)
    folders = [study.out] if study.out else _stopped_folders()
    for out in folders if study.resume else ():
        for _, kept in checkpoints_in(out, strict=False):
            stored = as_it_began(kept.study)
            old = [("read", reading) for reading in old_readings(given.get("read", ()))]
            if given.get("defense"):
                old.append(("defense", with_old_censoring(joined(given["defense"]))))
            migrated = {name: value for name, value in old if stored[name] == value}
            if study.out or all(_alike(stored.get(n, x), x) for n, x in (given | migrated).items()):
                names = stored.keys() & (Study.model_fields if study.out else _NEW_DEFAULTS)
                taken = {x: stored[x] for x in names - given.keys() if _is_plain(x, stored[x])}
                if is_early(kept.study) and stored["data"] not in DATASETS:
                    _notices.warning("note: %s", OLD_READING)
                return type(study)(**study.given() | taken | migrated)
    return study


def _alike(stored: object, typed: object) -> bool:
    """A stored setting has the data's own spelling of names, and an empty list for none."""

    def plain(value: object) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return "".join(text.casefold().split()) or "none"

    return plain(stored) == plain(typed)


def _is_plain(name: str, value: Any) -> bool:
    if name == "defense":
        return all(map(is_built_in, value))
    if name == "attacker":
        return value in ("stack", *ATTACKS)
    return value in MODELS if name == "model" else not str(value).startswith("<")


def _stopped_folders() -> list[Path]:
    return sorted((path.parent for path in output.RUNS.glob(f"*/{FOLDER}")), reverse=True)


def stopped_run(scenario: Scenario) -> Path | None:
    """The newest folder under `runs/` with a checkpoint of this study."""
    identity = _identity(scenario)
    for out in _stopped_folders():
        if any(not _differences(kept.study, identity) for _, kept in checkpoints_in(out, False)):
            return out
    return None


def _identity(scenario: Scenario) -> dict[str, Any]:
    data = fingerprints.table_sha256(scenario), fingerprints.inputs_sha256(scenario)
    own = filter(None, [own_attacker(scenario.study.attacker)])
    code = fingerprints.of_plug_ins(*scenario.defenses.values(), *own)
    code += fingerprints.of_model(scenario) + fingerprints.of_objects(scenario.study)
    code += fingerprints.of_owners(scenario)
    sources = fingerprints.digest([*data, code])
    free = set(Study.having(Trait.SAME_ROUNDS)) - {"keep_trace", "probes"}  # these see every round
    return scenario.study.model_dump(mode="json", exclude=free) | {_SOURCES: sources}


def _differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A setting that is newer than the checkpoint was at its default."""
    stored = Study().model_dump(mode="json") | as_it_began(stored)
    return [
        "its data or your own code" if name == _SOURCES else flag(name)
        for name, value in now.items()
        if stored.get(name) != value
    ]
