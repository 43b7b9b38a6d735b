"""The Source contract: where a run's rounds come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from fedlpl.attacks.base import Attack
from fedlpl.config.attack import AttackSettings
from fedlpl.defenses.plan import Plan
from fedlpl.federation.job import Clients, Job, Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Findings, Game
from fedlpl.games.messages import MessageGame, granted
from fedlpl.games.registry import parse_game
from fedlpl.metrics.gate import gate
from fedlpl.preparation.defaults import learning_rate
from fedlpl.preparation.summary import data_summary, description
from fedlpl.results.simulation import Data, Result, Run
from fedlpl.sharing.view import View
from fedlpl.storage.container import HEADER, Header, damaged
from fedlpl.training.observers import Observer

Observe = Callable[[View], None]


class Source(ABC):
    """Gives one job for each of its scenario's defenses, and that job's views in order."""

    waits: ClassVar[bool] = False  # for its clients, so an attacker may work in the meantime
    simulates: ClassVar[bool] = True  # so a control can be run on its clients' records

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> "Source":
        """Check a trace that names this source as its origin, before any long work."""
        raise damaged(folder / HEADER, "its origin is one that keeps no trace")

    @property
    def game(self) -> Game:
        """The game that its study names."""
        return parse_game(self.scenario.study)

    @property
    def steps(self) -> int:
        """All its rounds."""
        return self.scenario.plan.rounds * len(self.scenario.defenses)

    @property
    def trials(self) -> int:
        """How many of its messages a benchmark takes, unless it is told."""
        return self.scenario.modality.bench_trials

    @property
    def local_steps(self) -> int:
        """How many lie behind a typical message."""
        return self.scenario.plan.steps

    @property
    def doubts(self) -> Sequence[str]:
        """Reasons why an attack that finds nothing in it would settle nothing."""
        return ()

    def obstacles(self, game: Game, attack: Attack) -> Iterator[str]:
        """Say why this attack cannot play on rounds that are already over."""
        if attack.malicious:
            yield "it changes the model that is sent, and a trace is past; use fedlpl bench"
        if self.scenario.study.observer == "participant" and isinstance(game, MessageGame):
            yield "it reads single messages, and this run's attacker is a site, which sees none"
        if game.usage and not (game == self.game and self.scenario.properties):
            yield "the run staged no secret for it; simulate again with --sensitive"
        yield from self._unmet(game, attack)

    def threat_model(self, game: Game) -> Iterator[str]:
        """Say what an attacker has, where that is not what it has in a benchmark."""
        if self.scenario.study.observer == "participant":
            yield from description(self.scenario, game)["threat_model"]

    def data(self) -> Data:
        return data_summary(self.scenario)

    def doing(self, spec: str) -> str:
        return f"training under {spec}"

    def job(self, spec: str, game: Game) -> Job:
        return game.staged(job_for(self.scenario, spec))

    @abstractmethod
    def rounds(self, job: Job, observe: Observe) -> Trained:
        """Show each view to `observe`, and return what was trained."""

    def result(self, game: Game, runs: list[Run], findings: list[Findings]) -> Result:
        study = self.scenario.study
        passed = gate(runs, study.max_gain, study.max_run_gain) if study.has_limit else None
        return Result(**description(self.scenario, game), runs=runs, gate=passed)

    def _unmet(self, game: Game, attack: Attack) -> Iterator[str]:
        yield from game.problems(self.scenario)
        yield from attack.unmet(granted(self.scenario))


def job_for(
    scenario: Scenario, spec: str, rate: float | None = None, plan: Plan | None = None
) -> Job:
    """Return the unstaged job. A run that was cut short has its own `plan`, past calibration."""
    defense, study = scenario.defenses[spec].calibrated(scenario.plan), scenario.study
    scenario, protocol = scenario.under(defense, rate or learning_rate(scenario, defense))
    server = defense.at_server
    observer = Observer("aggregate" if server.hides_single_messages else "server", study.own_client)
    if study.observer == "participant":
        observer = Observer("participant", study.own_client, server.server_noise(scenario.plan))
    if observer.sees_sums and not observer.server_noise:
        # Two probes are in the same real sum as often as a client takes part.
        own = scenario.plan
        others = max(observer.other_clients(round(own.senders)) - 1, 0) * own.senders / own.clients
        observer = replace(observer, shared_noise=defense.message_noise(own) * others**0.5)
    schedule = scenario.schedule(defense.on_gradient)
    clients = Clients(protocol, scenario.records, schedule, scenario.device, scenario.releases)
    return Job(spec, replace(scenario, plan=plan or scenario.plan), clients, observer)
