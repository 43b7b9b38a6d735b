"""`--keep-trace`: stores every view on its way to the attacker, and the truth apart from it."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from fedlpl.config.fields import Trait
from fedlpl.config.study import Study
from fedlpl.core import Source
from fedlpl.errors import InputError, RunError
from fedlpl.federation.rounds import TrainingLoop
from fedlpl.preparation.fingerprints import inputs_sha256, table_sha256
from fedlpl.preparation.migration import as_it_began
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.sharing.view import RoundView, View
from fedlpl.sources.stored_study import parts_of, wordings_of
from fedlpl.storage import container, earlier, output
from fedlpl.storage.container import HEADER, NEW_TRACE, SERVER, TRACE, TRUTH, Header
from fedlpl.storage.traces import (
    STUDY,
    End,
    RunSettings,
    Setup,
    StoredRows,
    StoredRun,
    TraceFiles,
)
from fedlpl.storage.values import packed
from fedlpl_record.files import free_bytes, in_units, private_folder

_BLOCK = 4096  # a disk spends at least this on a file


def estimated_bytes(prepared: PreparedStudy) -> int:
    """Return about how much room a study's trace takes, with its copy of the records."""
    plan, releases = prepared.plan, prepared.releases
    weights = 4 * sum(parameter.numel() for parameter in prepared.model.parameters())
    senders = plan.senders
    rows, record = senders * plan.batch_size * plan.steps, 4 * plan.message_size + 8
    if plan.epochs:
        rows = plan.epochs * len(prepared.data.split.training) * senders / plan.clients
    study = prepared.study
    optimizers = {study.optimizer or x.optimizer or "sgd" for x in prepared.defenses.values()}
    steps_on = study.strategy != "fedavg" or (optimizers != {"sgd"} and not plan.optimizer)
    each_round = (senders + 2 + steps_on) * weights + 8 * rows + _BLOCK
    if plan.sharing.split:
        each_round += weights + rows * record
    released = sum(map(len, releases.rows)) * record + releases.parts * weights if releases else 0
    local = 4 * plan.clients * len(prepared.local.weights) if prepared.local else 0
    each_run = plan.rounds * each_round + released + weights + local
    tree, arrays = packed(parts_of(prepared))
    copy = len(json.dumps(tree, indent=1)) + sum(array.nbytes for array in arrays.values())
    return round(len(prepared.defenses) * each_run) + 16 * len(prepared.data.dataset) + copy


def announcement(prepared: PreparedStudy, out: Path) -> str:
    """Return what the user is told before a trace is begun."""
    size = in_units(estimated_bytes(prepared))
    return f"the trace in {out / TRACE} will take about {size}, with a copy of the records"


def start_trace(
    prepared: PreparedStudy, out: Path | None, going_on: bool = False
) -> TraceFiles | None:
    """Check the disk and begin the trace, if the study keeps one.

    Where `out` holds an earlier result or trace, it waits beside them until its result is saved.
    """
    force = prepared.study.force
    if not prepared.study.keep_trace:
        if out and not force and earlier.is_simulated(out / TRACE):
            raise InputError(
                f"{out / TRACE} holds an earlier run's trace; choose another --out, or add --force"
            )
        return None
    if out is None:
        raise InputError("--keep-trace needs a folder for the trace; set --out")
    setup, size = _setup(prepared), estimated_bytes(prepared)
    usual, waiting = out / TRACE, out / NEW_TRACE
    begun = {folder: _begun(folder, setup, force) for folder in (usual, waiting)}
    if going_on and begun[usual] and not begun[waiting]:
        folder = usual
    elif output.holds_result(out) or any(map(earlier.is_simulated, begun)):
        folder = waiting
    else:
        folder = usual
    parts = [folder / SERVER, folder / TRUTH]
    reusable = sum(x.stat().st_size for part in parts for x in part.rglob("*") if x.is_file())
    if size > (free := free_bytes(folder)) + reusable:
        raise InputError(
            f"--keep-trace would store about {in_units(size)}, and {folder} has room for "
            f"{in_units(free + reusable)}; choose another --out, or fewer --rounds, --clients or "
            "defenses"
        )
    if going_on and not begun[folder]:
        logging.getLogger("fedlpl").warning(
            "note: the trace of the rounds before the checkpoint is gone, so `fedlpl attack` "
            "will lack them; for a whole trace, start afresh with --force and without --resume"
        )
    files = TraceFiles(folder, begun[folder] or setup.id)
    made_of = parts_of(prepared) | {"wordings": wordings_of(prepared)}
    with _writing(folder):
        if folder == usual:
            earlier.remove_trace(waiting)  # or it would be taken for this run's
        if not (begun[folder] and going_on):
            for part in filter(Path.exists, parts):
                shutil.rmtree(part)
        container.write_json(folder / HEADER, Header(origin="simulation", id=files.id))
        for own in (folder, *parts):
            private_folder(own)
        files.write_parts(made_of)
        container.write_json(folder / STUDY, setup.model_copy(update={"id": files.id}))
        files.write_rows(_rows(prepared))
    return files


def stored(
    files: TraceFiles, prepared: PreparedStudy, source: Source, loop: TrainingLoop
) -> Iterator[View]:
    """Yield the loop's views, and store each on its way."""
    run = StoredRun(files, list(prepared.defenses).index(source.defense) + 1)
    properties = 0 if prepared.plan.per_record else len(prepared.game.secrets)
    protocol, schedule, rounds = (
        source.federation.protocol,
        source.truth.schedule,
        prepared.plan.rounds,
    )
    attends_apart = schedule.attendance.fewest or source.truth.data.stayed_out
    with _writing(files.folder):
        files.write(
            run.settings,
            RunSettings,
            {},
            defense=source.defense,
            settings=protocol.defense.settings,
            learning_rate=protocol.learning_rate,
            parameters={name: list(p.shape) for name, p in protocol.model.named_parameters()},
            empty_rounds=schedule.empty_rounds(rounds) if attends_apart else None,
        )
    with closing(loop.views()) as views:
        for view in views:
            with _writing(files.folder):
                if isinstance(view, RoundView):  # first, so that no view is left without its truth
                    draws = {client: schedule.draw(client, view.number) for client in view.clients}
                    run.write_draws(view.number, draws, properties)
                run.write_view(view)
            yield view
    trained = loop.trained()
    with _writing(files.folder):
        speed = trained.updates_per_second
        files.write(run.end, End, trained.arrays(), curve=trained.curve, updates_per_second=speed)


def _setup(prepared: PreparedStudy) -> Setup:
    return Setup(
        id=secrets.token_hex(8),
        version=version("fedlpl"),
        study=prepared.study.model_dump(mode="json"),
        table_sha256=table_sha256(prepared.data),
        inputs_sha256=inputs_sha256(prepared.data),
    )


def _begun(folder: Path, setup: Setup, force: bool) -> str | None:
    """The id of the trace that this very study began here. Any other is in the way."""

    def essence(each: Setup) -> tuple[object, ...]:
        free = Study.having(Trait.SAME_ROUNDS)
        stored = Study().model_dump(mode="json") | as_it_began(each.study)
        study = {key: value for key, value in stored.items() if key not in free}
        return study, each.table_sha256, each.inputs_sha256

    if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
        return None
    with suppress(InputError):
        if essence(stored := container.read_json(folder / STUDY, Setup)) == essence(setup):
            return stored.id
    # The trace of a user's own app cannot be made again, so not even --force removes it.
    if not earlier.is_simulated(folder):
        raise InputError(f"{folder} is in the way of the trace; move it, or choose another --out")
    if not force:
        raise InputError(f"{folder} holds another trace; choose another --out, or add --force")
    return None


def _rows(prepared: PreparedStudy) -> StoredRows:
    releases = prepared.releases
    return StoredRows(
        **vars(prepared.data.split),
        released_at_once=releases.size if releases else 0,
        empty_rounds=np.array(
            prepared.truth.schedule.empty_rounds(prepared.plan.rounds), dtype=np.int64
        ),
        clients=prepared.data.partitions,
        folds=prepared.data.attacker_folds,
        released=releases.rows if releases else [],
    )


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write to {folder}: {error.strerror}. The rounds so far are whole, and "
            f"`fedlpl attack {folder}` reads them; for the rest, free some space"
        ) from None
