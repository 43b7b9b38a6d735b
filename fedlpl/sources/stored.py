"""A simulation's trace, replayed."""

import functools
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError

from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import passed_around
from fedlpl.core import Game, Question, Source
from fedlpl.data.split import Split
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError, RunError
from fedlpl.federation.base import Federation, Trained
from fedlpl.federation.evaluation import HeldOut
from fedlpl.federation.schedule import Draw, Recorded, Releases
from fedlpl.models.network import Network
from fedlpl.preparation import fingerprints, migration, summary
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.replay_settings import CHOSEN_ANEW, study_of
from fedlpl.results.simulation import CurvePoint, Data, Measured
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sharing.view import View
from fedlpl.sources.base import past_obstacles
from fedlpl.sources.live import Simulated, Simulation
from fedlpl.sources.stored_study import restored
from fedlpl.storage import container
from fedlpl.storage.checkpoints import TrainingState
from fedlpl.storage.container import TRUTH, Header
from fedlpl.storage.traces import (
    PARTS,
    STUDY,
    End,
    Numbered,
    RunSettings,
    Setup,
    StoredRun,
    TraceFiles,
)

_BATCHES_FOR_STATISTICS = 40
_CURVE_POINTS = 5


@dataclass(frozen=True)
class _Run:
    """How far one defense's stored run got."""

    stored: StoredRun
    settings: RunSettings
    rounds: int
    senders: dict[int, tuple[int, ...]]  # by round; one that all dropped out of has no file
    finished: bool

    def plan(self, planned: Plan) -> Plan:
        """Return the plan of the rounds that it reached."""
        if self.finished:
            return planned
        turns = Counter(client for clients in self.senders.values() for client in clients)
        senders, most = turns.total() / self.rounds, min(max(turns.values()), planned.turns)
        return replace(planned, rounds=self.rounds, mean_senders=senders, max_turns=most)


class StoredSimulation(Simulation):
    """Under each defense it has the stored truth, and only as many rounds as were stored."""

    command = "attack"

    def __init__(
        self, prepared: PreparedStudy, files: TraceFiles, study: dict[str, Any], notices: list[str]
    ) -> None:
        rows, self._files, self._study, self._notices = files.read_rows(), files, study, notices
        self._empty = set(rows.empty_rounds.tolist())
        self._releases = Releases(rows.released, n) if (n := rows.released_at_once) else None
        self.prepared = prepared.with_data(
            split=Split(rows.attacker, rows.held_out, rows.training),
            partitions=list(rows.clients),
            attacker_folds=list(rows.folds),
        )
        self._runs = {
            spec: run
            for position, spec in enumerate(prepared.defenses, start=1)
            if (run := self._run(StoredRun(files, position), spec))
        }
        if not self._runs:
            why = "; ".join(self._notices)
            raise InputError(f"{files.folder} has nothing to attack: {why}. Run it again")
        defenses = {spec: prepared.defenses[spec] for spec in self._runs}
        super().__init__(replace(self.prepared, defenses=defenses))

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> Self:
        """Check a trace, before any long work."""
        if problems := settings.simulation_problems():
            raise InputError(problems)
        if not (folder / TRUTH).is_dir():
            raise InputError(
                f"{folder / TRUTH} is missing. It holds the study and the secrets, so without it "
                "nothing can be scored, nor shown to leak or not to; put it back"
            )
        if (setup := container.read_json(folder / STUDY, Setup)).id != header.id:
            raise container.damaged(folder / STUDY, "it belongs to another trace")
        files, notices = TraceFiles(folder, header.id), list[str]()
        if setup.format == 1:
            prepared, notices = migration.converted_trace(folder, settings, prepare)
        else:
            prepared = _restored(files, setup, settings)
        return cls(replace(prepared, command=settings.command()), files, setup.study, notices)

    def source(self, defense: str, learning_rate: float | None = None) -> Source:
        run = self._runs[defense]
        federation = self.prepared.federation(defense, run.settings.learning_rate)
        draws = functools.cache(lambda n: {c: Draw(*own) for c, own in run.stored.read_draws(n)})
        schedule = replace(federation.schedule, recorded=Recorded(run.senders, draws))
        federation = federation.with_clients(schedule=schedule, releases=self._releases)
        federation = replace(federation, plan=run.plan(federation.plan))
        return Replay(self.prepared, defense, self.prepared.game.staged(federation), run)

    def identity(self) -> dict[str, Any]:
        identity, name = super().identity(), fingerprints.SOURCES
        return identity | {name: identity[name] + fingerprints.of_trace(self._files.folder)}

    def description(self, measured: Sequence[Measured] = ()) -> dict[str, Any]:
        longest = max(self._runs.values(), key=lambda run: run.rounds)
        said = summary.description(replace(self.prepared, plan=longest.plan(self.prepared.plan)))
        now = self.settings.model_dump(mode="json", include=CHOSEN_ANEW & self._study.keys())
        study = self._study | now | {"rounds": longest.rounds, "examples": self.settings.examples}
        return said | {"data": self.data_summary(), "study": passed_around(study)}

    def data_summary(self, games: Sequence[Game] = ()) -> Data:
        data = super().data_summary()
        return data.model_copy(update={"notices": [*data.notices, *self._notices]})

    def doing(self, defense: str) -> str:
        return f"replaying the rounds under {defense}"

    def threat_model(self, game: Game) -> Iterator[str]:
        if self.settings.observer == "participant":
            yield from summary.threat_model(self.prepared)

    def _run(self, stored: StoredRun, spec: str) -> _Run | None:
        planned, finished = self.prepared.plan.rounds, stored.has(stored.end)
        rounds = planned if finished else min(stored.last_round(), planned)
        if not rounds or (self._releases and not finished):
            before = "its records were all sent" if rounds else "its first round ended"
            self._notices.append(f"the run under {spec} is left out, as it stopped before {before}")
            return None
        settings = stored.files.about(stored.settings, RunSettings)
        _check_given_again(settings, spec, self.prepared, self._notices)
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
        about, senders = functools.partial(stored.files.about, kind=Numbered), {}
        for number in range(1, rounds + 1):
            if number not in empty:
                senders[number] = about(stored.round(number)).clients
                about(stored.round(number, TRUTH))
        parts = range(self._releases.parts if self._releases else 0)
        for number in senders if self.prepared.plan.sharing.split else parts:
            about(stored.records(number))
        return senders


class Replay(Simulated):
    """One defense's stored rounds."""

    def __init__(
        self, prepared: PreparedStudy, defense: str, federation: Federation, run: _Run
    ) -> None:
        super().__init__(prepared, defense, federation)
        self._run, self._round = run, 0

    def rounds(self, start: TrainingState | None = None) -> Generator[View]:
        run, stored, device = self._run, self._run.stored, self.knowledge.device
        for number, senders in run.senders.items():
            if start and number <= start.round:
                continue
            self._round = number
            if self.knowledge.plan.sharing.split:
                yield replace(stored.read_records(number, device), clients=senders)
            yield stored.read_round(number, device)
        if releases := self.truth.releases:
            for part in range(releases.parts):
                yield replace(
                    stored.read_records(part, device), clients=tuple(releases.senders(part))
                )
        if run.finished:
            end, arrays = stored.files.read(stored.end, End)
            clients = self.knowledge.plan.clients
            self.trained = Trained.of(arrays, clients, end.curve, end.updates_per_second)
        else:
            self.trained = self._unfinished()

    def state(self) -> TrainingState:
        return TrainingState(self._round, {}, [], 0.0, {})

    def obstacles(self, question: Question) -> Iterator[str]:
        yield from past_obstacles(question, self._prepared.game)
        yield from super().obstacles(question)

    def _unfinished(self) -> Trained:
        """Return the model as the stored rounds left it."""
        run, stored, device = self._run, self._run.stored, self.knowledge.device
        network, curve = self.federation.protocol.network(device), []
        numbers = list(run.senders)
        for number in sorted({0, *numbers[:: -math.ceil(len(numbers) / _CURVE_POINTS)]}):
            view = stored.read_round(number or numbers[0], device)
            network.load(view.next_weights if number else view.weights)
            curve.append(self._curve_point(network, number))
        first, last = (
            stored.files.about(stored.round(n), Numbered) for n in (numbers[0], run.rounds)
        )
        speed = sum(len(run.senders[n]) for n in numbers[1:]) / max(last.time - first.time, 1e-9)
        states: list[State] = [{} for _ in range(self.knowledge.plan.clients)]
        return Trained(network.weights, network.statistics, curve, states, speed)

    def _curve_point(self, network: Network, number: int) -> CurvePoint:
        data, seed, device = self.truth.data, self.knowledge.seed, self.knowledge.device
        if len(network.statistics):  # BatchNorm's are in no round, so they are gathered anew
            network.draw_from(torch_rng(seed, "statistics", number, device=device))
            shape = _BATCHES_FOR_STATISTICS, self.knowledge.plan.batch_size
            with torch.no_grad():
                for rows in numpy_rng(seed, "statistics").choice(
                    np.concatenate(data.partitions), shape
                ):
                    network.module(data.records.take(rows, device).inputs)
        try:
            return HeldOut(self.federation).curve_point(network, number)
        except RunError as error:  # here nothing ran: the trace is at fault
            if len(self._prepared.defenses) > 1:  # the others are still attacked
                raise
            raise InputError(f"under {self.defense}, {error} and record it again") from None


def _restored(files: TraceFiles, setup: Setup, given: AttackSettings) -> PreparedStudy:
    study = study_of(files.folder / STUDY, migration.with_old_training(setup.study), given)
    try:
        return restored(study, files.read_parts())
    except ValidationError:
        raise container.damaged(files.folder / PARTS, "this fedlpl knows other fields") from None


def _check_given_again(
    settings: RunSettings, spec: str, prepared: PreparedStudy, notices: list[str]
) -> None:
    shapes = [list(parameter.shape) for parameter in prepared.model.parameters()]
    if shapes != list(settings.parameters.values()):
        raise InputError(
            f"--model {prepared.study.model} has parameters of shapes {shapes}, but the trace's "
            f"are {list(settings.parameters.values())}; give the model that was trained"
        )
    now = prepared.calibrated(spec).settings
    if migration.same_settings(now, settings.settings):
        return
    if spec != settings.defense:
        raise InputError(
            f"--defense {spec} has the settings {now}, but the trace's run under "
            f"{settings.defense} had {settings.settings}; give the same defense"
        )
    # Not refused, since a later release of its code may give a defense a new setting.
    notices.append(
        f"{spec} was recorded with the settings {settings.settings}, and now has {now}. The "
        "attacker and any ε go by the latter, so they may not fit the stored rounds"
    )
