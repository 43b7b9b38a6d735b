"""A simulation's trace, replayed."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import passed_around
from fedlpl.config.study import Study
from fedlpl.data.split import Split
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError, RunError
from fedlpl.federation.evaluation import evaluated
from fedlpl.federation.job import Job, Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Draw, Recorded, Releases
from fedlpl.games.base import Findings, Game
from fedlpl.models.network import Network
from fedlpl.preparation import fingerprints
from fedlpl.preparation.migration import OLD_READING, is_early, other_readings, with_old_settings
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.summary import description
from fedlpl.results.simulation import CurvePoint, Data, Result, Run
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sources.base import Observe, Source, job_for
from fedlpl.sources.stored_study import study_of
from fedlpl.storage import container
from fedlpl.storage.container import TRUTH, Header
from fedlpl.storage.traces import STUDY, End, Numbered, RunSettings, Setup, StoredRun, TraceFiles

_BATCHES_FOR_STATISTICS = 40
_CURVE_POINTS = 5


@dataclass(frozen=True)
class _Run:
    stored: StoredRun
    settings: RunSettings
    rounds: int
    senders: dict[int, tuple[int, ...]]  # by round; one that all dropped out of has no file
    finished: bool

    def cut(self, scenario: Scenario) -> Plan | None:
        """Return the plan of the rounds that it reached, if it stopped early."""
        if self.finished:
            return None
        turns = Counter(client for clients in self.senders.values() for client in clients)
        senders, most = turns.total() / self.rounds, max(turns.values())
        return replace(scenario.plan, rounds=self.rounds, mean_senders=senders, max_turns=most)


class StoredSimulation(Source):
    """Under each defense it has the stored truth, and only as many rounds as were stored."""

    def __init__(self, scenario: Scenario, files: TraceFiles, study: dict[str, Any]) -> None:
        rows, self._study, self._notices = files.read_rows(), study, list[str]()
        self._notices += [OLD_READING] * (is_early(study) and bool(scenario.dataset.readings))
        self._empty = set(rows.empty_rounds.tolist())
        self._releases = Releases(rows.released, n) if (n := rows.released_at_once) else None
        self.scenario = replace(
            scenario,
            split=Split(rows.attacker, rows.held_out, rows.training),
            partitions=list(rows.clients),
            attacker_folds=list(rows.folds),
        )
        self._runs = {
            spec: run
            for position, spec in enumerate(scenario.defenses, start=1)
            if (run := self._run(StoredRun(files, position), spec))
        }
        if not self._runs:
            why = "; ".join(self._notices)
            raise InputError(f"{files.folder} has nothing to attack: {why}. Run it again")
        super().__init__(
            replace(self.scenario, defenses={x: scenario.defenses[x] for x in self._runs})
        )

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> Source:
        if problems := settings.simulation_problems():
            raise InputError(problems)
        if not (folder / TRUTH).is_dir():
            raise InputError(
                f"{folder / TRUTH} is missing. It holds the study and the secrets, so without it "
                "nothing can be scored, nor shown to leak or not to; put it back"
            )
        if (setup := container.read_json(folder / STUDY, Setup)).id != header.id:
            raise container.damaged(folder / STUDY, "it belongs to another trace")
        scenario = _as_recorded(study_of(folder / STUDY, setup, settings), setup)
        _check_data(scenario, setup, folder)
        scenario = replace(scenario, command=settings.command())
        return cls(scenario, TraceFiles(folder, header.id), setup.study)

    def doing(self, spec: str) -> str:
        return f"replaying the rounds under {spec}"

    def job(self, spec: str, game: Game) -> Job:
        run = self._runs[spec]
        job = job_for(self.scenario, spec, run.settings.learning_rate, run.cut(self.scenario))
        draws = functools.cache(lambda n: {c: Draw(*own) for c, own in run.stored.read_draws(n)})
        schedule = replace(job.schedule, recorded=Recorded(run.senders, draws))
        return game.staged(job.with_clients(schedule=schedule, releases=self._releases))

    def rounds(self, job: Job, observe: Observe) -> Trained:
        run, device, releases = self._runs[job.spec], job.clients.device, self._releases
        for number, senders in run.senders.items():
            if job.plan.sharing.split:
                observe(replace(run.stored.read_records(number, device), clients=senders))
            observe(run.stored.read_round(number, device))
        for part in range(releases.parts) if releases else ():
            assert releases is not None
            senders = tuple(releases.senders(part))
            observe(replace(run.stored.read_records(part, device), clients=senders))
        if not run.finished:
            return _unfinished(run, job)
        end, arrays = run.stored.files.read(run.stored.end, End)
        return Trained.of(arrays, job.plan.clients, end.curve, end.updates_per_second)

    def data(self) -> Data:
        data = super().data()
        return data.model_copy(update={"notices": [*data.notices, *self._notices]})

    def result(self, game: Game, runs: list[Run], findings: list[Findings]) -> Result:
        result, longest = (
            super().result(game, runs, findings),
            max(self._runs.values(), key=lambda run: run.rounds),
        )
        said = description(
            replace(self.scenario, plan=longest.cut(self.scenario) or self.scenario.plan), game
        )
        now = {"rounds": longest.rounds, "examples": self.scenario.study.examples}
        study = passed_around(self._study | now)
        return result.model_copy(update=said | {"data": self.data(), "study": study})

    def _run(self, stored: StoredRun, spec: str) -> _Run | None:
        planned, finished = self.scenario.plan.rounds, stored.has(stored.end)
        rounds = planned if finished else min(stored.last_round(), planned)
        if not rounds or (self._releases and not finished):
            before = "its records were all sent" if rounds else "its first round ended"
            self._notices.append(f"the run under {spec} is left out, as it stopped before {before}")
            return None
        settings = stored.files.about(stored.settings, RunSettings)
        _check_given_again(settings, spec, self.scenario, self._notices)
        empty = self._empty if settings.empty_rounds is None else set(settings.empty_rounds)
        senders = self._senders(stored, rounds, empty)
        if finished:
            stored.files.read(stored.end, End)
        else:
            self._notices.append(
                f"the run under {spec} stopped after round {rounds:,} of {planned:,}: its figures "
                "are for those rounds, and what clients kept to themselves (such as the ε of "
                "staged batches) is not known"
            )
        return _Run(stored, settings, rounds, senders, finished)

    def _senders(
        self, stored: StoredRun, rounds: int, empty: set[int]
    ) -> dict[int, tuple[int, ...]]:
        """Return each round's, and check that every file is there and of its full length."""
        about, senders = partial(stored.files.about, kind=Numbered), {}
        for number in range(1, rounds + 1):
            if number not in empty:
                senders[number] = about(stored.round(number)).clients
                about(stored.round(number, TRUTH))
        parts = range(self._releases.parts if self._releases else 0)
        for number in senders if self.scenario.plan.sharing.split else parts:
            about(stored.records(number))
        return senders


def _as_recorded(study: Study, setup: Setup) -> Scenario:
    """Return the scenario whose table has the stored digest, if any reading gives that."""
    first = prepare(study)
    others = (Problems().attempt(prepare, each) for each in other_readings(study, first.dataset))
    tried = filter(None, itertools.chain([first], others))
    return next((x for x in tried if fingerprints.table_sha256(x) == setup.table_sha256), first)


def _check_data(scenario: Scenario, setup: Setup, folder: Path) -> None:
    if fingerprints.table_sha256(scenario) != setup.table_sha256:
        changed = "has changed since"
    elif fingerprints.inputs_sha256(scenario) != setup.inputs_sha256:
        changed = f"gives the model other inputs than when fedlpl {setup.version} saw it, as"
    else:
        return
    raise InputError(
        f"the data ({scenario.study.data}) {changed} {folder} was recorded, so the scores would "
        "be wrong; name the original with --data or --data-dir"
    )


def _check_given_again(
    settings: RunSettings, spec: str, scenario: Scenario, notices: list[str]
) -> None:
    shapes = [list(parameter.shape) for parameter in scenario.model.parameters()]
    if shapes != list(settings.parameters.values()):
        raise InputError(
            f"--model {scenario.study.model} has parameters of shapes {shapes}, but the trace's "
            f"are {list(settings.parameters.values())}; give the model that was trained"
        )
    now = scenario.defenses[spec].calibrated(scenario.plan).settings
    if now in (settings.settings, with_old_settings(settings.settings)):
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


def _unfinished(run: _Run, job: Job) -> Trained:
    """Return the model as the stored rounds left it."""
    stored, device = run.stored, job.clients.device
    network, curve = job.clients.protocol.network(device), []
    numbers = list(run.senders)
    for number in sorted({0, *numbers[:: -math.ceil(len(numbers) / _CURVE_POINTS)]}):
        view = stored.read_round(number or numbers[0], device)
        network.load(view.next_weights if number else view.weights)
        curve.append(_curve_point(network, job, number))
    first, last = (stored.files.about(stored.round(n), Numbered) for n in (numbers[0], run.rounds))
    speed = sum(len(run.senders[n]) for n in numbers[1:]) / max(last.time - first.time, 1e-9)
    states: list[State] = [{} for _ in range(job.plan.clients)]
    return Trained(network.weights, network.statistics, curve, states, speed)


def _curve_point(network: Network, job: Job, number: int) -> CurvePoint:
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
        return evaluated(job, network, number)
    except RunError as error:  # here nothing ran: the trace is at fault
        if len(job.scenario.defenses) > 1:  # the others are still attacked
            raise
        raise InputError(f"under {job.spec}, {error} and record it again") from None
