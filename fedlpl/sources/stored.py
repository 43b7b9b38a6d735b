"""Replays a simulation's trace through the scans and the scoring that the live run went through."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.data.split import Split
from fedlpl.defenses.base import Defense, Plan
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError, RunError
from fedlpl.federation.rounds import Trained, checkpoint
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Draw, Releases, Schedule
from fedlpl.models.network import Network
from fedlpl.preparation.prepare import prepare
from fedlpl.results.simulation import CurvePoint, Result
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sharing.view import View
from fedlpl.sources import writer
from fedlpl.sources.stored_study import study_of
from fedlpl.storage import container
from fedlpl.storage.container import TRUTH, Header
from fedlpl.storage.traces import (
    ROWS,
    STUDY,
    End,
    Numbered,
    Owned,
    RunSettings,
    Setup,
    StoredRun,
    TraceFiles,
    as_tensors,
    states_among,
)
from fedlpl.training.step import Protocol
from fedlpl.workflows import simulate
from fedlpl.workflows.pipeline import Job

_BATCHES_FOR_STATISTICS = 40
_CHECKPOINTS = 5


@dataclass(frozen=True)
class _Run:
    stored: StoredRun
    settings: RunSettings
    rounds: int
    senders: dict[int, tuple[int, ...]]  # by round; one that all dropped out of has no file
    finished: bool

    def cut(self, scenario: Scenario) -> Plan:
        if self.finished:
            return scenario.plan
        turns = Counter(client for clients in self.senders.values() for client in clients)
        senders, most = turns.total() / self.rounds, max(turns.values())
        return replace(scenario.plan, rounds=self.rounds, mean_senders=senders, most_turns=most)


@dataclass(frozen=True, kw_only=True)
class _StoredSchedule(Schedule):
    """The truth as it was stored, so that it stands even if a later release draws otherwise."""

    run: _Run
    read: dict[int, dict[int, Draw]] = field(default_factory=dict)

    def present(self, round_number: int) -> Sequence[int]:
        return self.run.senders.get(round_number, ())

    def draw(self, client: int, round_number: int) -> Draw:
        if round_number not in self.read:
            self.read[round_number] = dict(self.run.stored.read_draws(round_number))
        return self.read[round_number].get(client) or super().draw(client, round_number)


@dataclass(frozen=True, kw_only=True)
class _Replayed(Scenario):
    """Under each defense it has the stored truth, and only as many rounds as were stored."""

    runs: dict[str, _Run]
    released: Releases | None
    empty_rounds: set[int]
    current: _Run | None = None

    def under(self, defense: Defense, learning_rate: float) -> tuple[Scenario, Protocol]:
        specs = (s for s, each in self.defenses.items() if each.calibrated(self.plan) == defense)
        run = self.runs[next(specs)]
        cut = replace(self, plan=run.cut(self), current=run)
        return Scenario.under(cut, defense, run.settings.learning_rate)

    def schedule(self, poisson: bool, one_victim: bool = False) -> Schedule:
        drawn = super().schedule(poisson, one_victim)
        return _StoredSchedule(**_fields(drawn), run=self.current) if self.current else drawn

    @cached_property
    def releases(self) -> Releases | None:
        return self.released


@dataclass(frozen=True)
class Replay:
    """A trace that has been checked against its data, and is ready to be attacked."""

    scenario: _Replayed
    study: dict[str, Any]
    notices: list[str]

    @property
    def steps(self) -> int:
        return self.scenario.plan.rounds * len(self.scenario.runs)

    def attack(self, progress: simulate.Progress) -> Result:
        def replaying(doing: str, done: int) -> None:
            progress(doing.replace("training", "replaying the rounds", 1), done)

        result = simulate.measure(self.scenario, self._source, replaying)
        data = result.data.model_copy(update={"notices": [*result.data.notices, *self.notices]})
        longest = max(self.scenario.runs.values(), key=lambda run: run.rounds)
        said = simulate.description(replace(self.scenario, plan=longest.cut(self.scenario)))
        study = self.study | {"rounds": longest.rounds}
        return result.model_copy(update=said | {"data": data, "study": study})

    def _source(self, job: Job, observe: Callable[[View], None]) -> Trained:
        run, clients = self.scenario.runs[job.spec], job.clients
        for number in run.senders:
            if job.plan.split:
                observe(run.stored.read_records(number, clients.device))
            observe(run.stored.read_round(number, clients.device))
        for part in range(clients.releases.parts if clients.releases else 0):
            observe(run.stored.read_records(part, clients.device))
        return _finished(run, job) if run.finished else _unfinished(run, job)


def open_simulation(folder: Path, header: Header, request: AttackSettings) -> Replay:
    """Raises InputError, before any long work, for whatever would stop or falsify the replay."""
    if not (folder / TRUTH).is_dir():
        raise InputError(
            f"{folder / TRUTH} is missing. It holds the study and the secrets, so without it "
            "nothing can be scored, nor shown to leak or not to; put it back"
        )
    setup, files = container.read_json(folder / STUDY, Setup), TraceFiles(folder, header.id)
    if setup.id != header.id:
        raise container.damaged(folder / STUDY, "it belongs to another trace")
    scenario = prepare(study_of(folder / STUDY, setup, request))
    _check_data(scenario, setup, folder)
    stored = _with_stored_rows(scenario, files)
    notices: list[str] = []
    for position, spec in enumerate(scenario.defenses, start=1):
        if run := _run(StoredRun(files, position), spec, stored, notices):
            stored.runs[spec] = run
    if not stored.runs:
        raise InputError(f"{folder} has nothing to attack: {'; '.join(notices)}. Run it again")
    defenses = {spec: scenario.defenses[spec] for spec in stored.runs}
    replayed = replace(stored, defenses=defenses, command=request.command())
    return Replay(replayed, setup.study, notices)


def _fields(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value) if each.init}


def _check_data(scenario: Scenario, setup: Setup, folder: Path) -> None:
    if writer.table_sha256(scenario) != setup.table_sha256:
        changed = "has changed since"
    elif writer.inputs_sha256(scenario) != setup.inputs_sha256:
        changed = f"gives the model other inputs than when fedlpl {setup.version} saw it, as"
    else:
        return
    raise InputError(
        f"the data ({scenario.study.data}) {changed} {folder} was recorded, so the scores would "
        "be wrong; name the original with --data or --data-dir"
    )


def _with_stored_rows(scenario: Scenario, files: TraceFiles) -> _Replayed:
    arrays = files.read(ROWS, Owned)[1]

    def listed(name: str) -> list[Ints]:
        count = sum(key.startswith(f"{name}/") for key in arrays)
        return [arrays[f"{name}/{position}"] for position in range(count)]

    at_once = int(arrays["released_at_once"])
    rows: dict[str, Any] = {
        "split": Split(arrays["attacker"], arrays["held_out"], arrays["training"]),
        "partitions": listed("clients"),
        "attacker_folds": listed("folds"),
    }
    released = Releases(listed("released"), at_once) if at_once else None
    empty = set(arrays["empty_rounds"].tolist()) if "empty_rounds" in arrays else set()
    return _Replayed(**_fields(scenario) | rows, runs={}, released=released, empty_rounds=empty)


def _run(stored: StoredRun, spec: str, scenario: _Replayed, notices: list[str]) -> _Run | None:
    planned, finished = scenario.plan.rounds, stored.has(stored.end)
    rounds = planned if finished else min(stored.last_round(), planned)
    if not rounds or (scenario.releases and not finished):
        before = "its records were all sent" if rounds else "its first round ended"
        notices.append(f"the run under {spec} is left out, as it stopped before {before}")
        return None
    settings = stored.files.about(stored.settings, RunSettings)
    _check_given_again(settings, spec, scenario, notices)
    senders = _senders(stored, rounds, scenario)
    if finished:
        stored.files.read(stored.end, End)
    else:
        notices.append(
            f"the run under {spec} stopped after round {rounds:,} of {planned:,}: its figures are "
            "for those rounds, and what clients kept to themselves (such as the ε of staged "
            "batches) is not known"
        )
    return _Run(stored, settings, rounds, senders, finished)


def _check_given_again(
    settings: RunSettings, spec: str, scenario: Scenario, notices: list[str]
) -> None:
    shapes = [list(parameter.shape) for parameter in scenario.model.parameters()]
    if shapes != list(settings.parameters.values()):
        raise InputError(
            f"--model {scenario.study.model} has parameters of shapes {shapes}, but the trace's "
            f"are {list(settings.parameters.values())}; give the model that was trained"
        )
    now = scenario.defenses[spec].calibrated(scenario.plan).model_dump(mode="json")
    if now == settings.settings:
        return
    if spec != settings.defense:
        raise InputError(
            f"--defense {spec} has the settings {now}, but the trace's run under "
            f"{settings.defense} had {settings.settings}; give the same defense"
        )
    # Not refused, since a later release may give one of its own defenses a new setting.
    notices.append(
        f"{spec} was recorded with the settings {settings.settings}, and now has {now}. The "
        "attacker and any ε go by the latter, so they may not fit the stored rounds"
    )


def _senders(stored: StoredRun, rounds: int, scenario: _Replayed) -> dict[int, tuple[int, ...]]:
    """On the way it checks that every file is there, and is of its full length."""
    about, senders = partial(stored.files.about, kind=Numbered), {}
    for number in range(1, rounds + 1):
        if number not in scenario.empty_rounds:
            senders[number] = about(stored.round(number)).clients
            about(stored.round(number, TRUTH))
    parts = range(scenario.releases.parts if scenario.releases else 0)
    for number in senders if scenario.plan.split else parts:
        about(stored.records(number))
    return senders


def _finished(run: _Run, job: Job) -> Trained:
    end, arrays = run.stored.files.read(run.stored.end, End)
    tensors = as_tensors(arrays, torch.device("cpu"))
    weights, statistics, held = tensors["weights"], tensors["statistics"], states_among(tensors)
    states = [held.get(client, {}) for client in range(job.plan.clients)]
    return Trained(weights, statistics, end.curve, states, end.updates_per_second)


def _unfinished(run: _Run, job: Job) -> Trained:
    """The model as the stored rounds left it."""
    stored, device = run.stored, job.clients.device
    network, curve = job.clients.protocol.network(device), []
    numbers = list(run.senders)
    for number in sorted({0, *numbers[:: -math.ceil(len(numbers) / _CHECKPOINTS)]}):
        view = stored.read_round(number or numbers[0], device)
        network.load(view.next_weights if number else view.weights)
        curve.append(_checkpoint(network, job, number))
    first, last = (stored.files.about(stored.round(n), Numbered) for n in (numbers[0], run.rounds))
    speed = sum(len(run.senders[n]) for n in numbers[1:]) / max(last.time - first.time, 1e-9)
    states: list[State] = [{} for _ in range(job.plan.clients)]
    return Trained(network.weights, network.statistics, curve, states, speed)


def _checkpoint(network: Network, job: Job, number: int) -> CurvePoint:
    schedule, device = job.clients.schedule, job.clients.device
    if len(network.statistics):  # BatchNorm's are in no round, so they are gathered anew
        network.draw_from(torch_rng(schedule.seed, "statistics", number, device=device))
        shape = _BATCHES_FOR_STATISTICS, job.plan.batch_size
        training = np.concatenate(schedule.partitions)
        batches = numpy_rng(schedule.seed, "statistics").choice(training, shape)
        with torch.no_grad():
            for rows in batches:
                network.module(job.clients.records.take(rows, device).inputs)
    try:
        return checkpoint(job.clients, network, job.held_out, number)
    except RunError as error:  # here nothing ran: the trace is at fault
        raise InputError(f"under {job.spec}, {error} and record it again") from None
