"""`--resume`: finds a stopped command's checkpoints, and the settings that it began with."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedlpl.attacks.registry import ATTACKS
from fedlpl.config.fields import flag
from fedlpl.config.study import S, Study
from fedlpl.errors import InputError
from fedlpl.models.catalog import MODELS
from fedlpl.preparation import fingerprints, migration
from fedlpl.preparation.replay_settings import is_built_in
from fedlpl.sources.base import System
from fedlpl.storage import output
from fedlpl.storage.checkpoints import (
    FOLDER,
    Checkpoint,
    StoredCheckpoint,
    checkpoints_in,
    path_of,
    remove_checkpoints,
)

_notices = logging.getLogger("fedlpl")


def of(system: System, out: Path | None, resume: bool, force: bool) -> dict[str, Checkpoint]:
    """Return one for each defense. Going on gives the same bits, so it is done unasked."""
    if out is None:
        if resume:
            raise InputError("--resume needs the folder of the run that stopped; set --out")
        return {}
    identity, software = system.identity(), fingerprints.of_software()
    name = fingerprints.digest([repr(identity)])[:12]
    there = dict(checkpoints_in(out, resume, system.command))
    own = {path: kept for path, kept in there.items() if not _differences(kept.study, identity)}
    if resume and there and not own:
        differing = min((_differences(kept.study, identity) for kept in there.values()), key=len)
        raise InputError(
            f"--resume: the run in {out} differs in {', '.join(differing)}; repeat its command, "
            "or leave out --resume to start afresh"
        )
    if not resume and (force or any(kept.software != software for kept in own.values())):
        remove_checkpoints(list(own))
        own = {}
    if own:
        _notices.warning("note: going on from the checkpoint of this study")
    elif resume:
        _notices.warning("note: this study has no checkpoint, so it starts at its first round")
    found = {kept.position: path for path, kept in own.items()}
    blank = {"command": system.command, "study": identity, "software": software}
    return {
        defense: Checkpoint(
            path_of(out, name, position),
            StoredCheckpoint(**blank, position=position),
            found.get(position),
        )
        for position, defense in enumerate(system.defenses, start=1)
    }


def discard(finished: Mapping[str, Checkpoint]) -> None:
    """Remove the files of a command that has its result."""
    remove_checkpoints([checkpoint.path for checkpoint in finished.values()])


def resumed(study: S) -> S:
    """Under --resume, give each setting that the user left out the value that the run began with.

    No stored text may name code to run. Without --out, only changed defaults are taken, since the
    settings must still say which run is meant.
    """
    given = study.model_dump(mode="json", include=study.model_fields_set)
    folders = [study.out] if study.out else _stopped_folders()
    for out in folders if study.resume else ():
        for _, kept in checkpoints_in(out, strict=False):
            began = migration.converted_checkpoint(kept.study, given)
            stored, typed = began.settings, given | began.retyped
            if study.out or all(_alike(stored.get(name, x), x) for name, x in typed.items()):
                names = stored.keys() & (Study.model_fields if study.out else began.old_defaults)
                taken = {x: stored[x] for x in names - given.keys() if _is_plain(x, stored[x])}
                for notice in began.notices:
                    _notices.warning("note: %s", notice)
                return type(study)(**study.given() | taken | began.retyped)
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


def folder_for(system: System, out: Path | None, resume: bool) -> Path:
    """Return `out`; or else the newest folder under `runs/` to `resume` from, or a new one."""
    if out or not resume:
        return out or output.new_folder_name()
    identity = system.identity()
    for folder in _stopped_folders():
        stopped = checkpoints_in(folder, False, system.command)
        if any(not _differences(kept.study, identity) for _, kept in stopped):
            return folder
    return output.new_folder_name()


def _differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A setting that is newer than the checkpoint was at its default."""
    stored = Study().model_dump(mode="json") | migration.as_it_began(stored)
    return [
        "its data or your own code" if name == fingerprints.SOURCES else flag(name)
        for name, value in now.items()
        if stored.get(name) != value
    ]
