"""One defense's run: set it up, train the federation, and let the attacker watch."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch

from fedlpl.attacks.property.active import PropertyHead
from fedlpl.attacks.property.priors import Record
from fedlpl.defenses.base import Defense, NoDefense, Plan
from fedlpl.federation.client import Clients, MaliciousClient
from fedlpl.federation.rounds import Checkpointing, Trained, train
from fedlpl.federation.scenario import Scenario, own_client
from fedlpl.federation.schedule import Schedule
from fedlpl.games.base import Challenger
from fedlpl.games.batches import BatchChallenger
from fedlpl.games.records import RecordChallenger
from fedlpl.models.catalog import cut_width, learning_rate_of
from fedlpl.models.network import Records, seeded
from fedlpl.models.random_layers import RandomLayer
from fedlpl.results.simulation import Run
from fedlpl.runtime.randomness import integer_seed
from fedlpl.runtime.threads import Background
from fedlpl.runtime.workers import Overlapped, Workers
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol
from fedlpl.workflows.scoring import score, with_extras

if TYPE_CHECKING:
    from fedlpl.workflows.checkpoints import CheckpointManager

_BACKLOG_VALUES = 2**24  # of messages waiting for the attacker: 64 MB
_TOLERATED_DRIFT = 0.15  # how far noise alone may move each weight over the whole run
_TOLERATED_RELATIVE_NOISE = 2.0  # its length in the clients' average, over the gradient's


@dataclass(frozen=True)
class Job:
    """One defense's training, and the scenario as it is under that defense."""

    spec: str
    clients: Clients
    scenario: Scenario
    checkpointing: Checkpointing | None = None
    meanwhile: Callable[[], None] = lambda: None  # what to do while the clients work

    @property
    def plan(self) -> Plan:
        return self.scenario.plan

    @cached_property
    def held_out(self) -> Records:
        return self.scenario.records.subset(self.scenario.split.held_out)


# Where a run's rounds come from: it shows each view in order, and returns what was trained.
Source = Callable[[Job, Callable[[View], None]], Trained]


def live(workers: Workers) -> Source:
    def federation(job: Job, observe: Callable[[View], None]) -> Trained:
        busy = Overlapped(workers, job.meanwhile)
        noise = job.clients.protocol.defense.server_noise(job.plan)
        return train(
            job.clients, job.plan.rounds, job.held_out, busy, observe, noise, job.checkpointing
        )

    return federation


def job_for(scenario: Scenario, spec: str) -> Job:
    defense = scenario.defenses[spec].calibrated(scenario.plan)
    scenario, protocol = scenario.under(defense, learning_rate(scenario, defense))
    one_victim = _observer(scenario, defense).sees_sums
    schedule = scenario.schedule(defense.poisson_batches, one_victim)
    malicious = _malicious(scenario, protocol, schedule)
    clients = Clients(
        protocol, scenario.records, schedule, scenario.device, scenario.releases, malicious
    )
    return Job(spec, clients, scenario)


def start_run(
    scenario: Scenario,
    spec: str,
    source: Source,
    attacker: Background,
    round_done: Callable[[int], None],
    extras: bool = False,
    keeper: "CheckpointManager | None" = None,
) -> Future[Run]:
    """Returns when training ends; the attacker may still be at work.

    `extras` adds the naive attacker's scores and a picture of the representation.
    """
    job = job_for(scenario, spec)
    scenario, plan, clients, protocol = job.scenario, job.plan, job.clients, job.clients.protocol
    observer, schedule = _observer(scenario, protocol.defense), clients.schedule
    scan = _scan(scenario, protocol, schedule, observer)
    naive = Challenger()
    if extras and _changes_shadows(protocol):
        _, plain = scenario.under(NoDefense(), protocol.learning_rate)
        naive = _scan(scenario, plain, schedule, observer)
    backlog = max(1, _BACKLOG_VALUES // (int(plan.senders) * plan.message_size))

    def observe(view: View) -> None:
        for each in (scan, naive):
            if each.wants(view):
                attacker.submit(partial(each.observe, view), backlog)
        if isinstance(view, RoundView):
            round_done(view.number)

    if keeper:
        later = partial(attacker.submit, backlog=backlog)
        job = replace(job, checkpointing=keeper.checkpointing(scan, scenario.device, later))
    trained = source(replace(job, meanwhile=attacker.catch_up), observe)

    def finish() -> Run:
        run = score(scenario, spec, clients, trained, scan)
        if keeper:
            keeper.finish(run)
        return with_extras(run, scenario, protocol, trained, scan, naive) if extras else run

    scored = attacker.submit(finish, backlog)
    attacker.catch_up()
    return scored


def learning_rate(scenario: Scenario, defense: Defense) -> float:
    """A step that suits plain gradients lets heavy noise wreck the model, which flatters no one."""
    if scenario.study.learning_rate is not None:
        return scenario.study.learning_rate
    plan, usual = scenario.plan, learning_rate_of(str(scenario.study.model))
    if plan.share != "activations":
        # Noise that grows with the gradient feeds on itself, and ends in divergence.
        relative = math.sqrt(defense.relative_variance(plan) / plan.senders)
        usual /= max(1.0, relative / _TOLERATED_RELATIVE_NOISE)
    drift = defense.gradient_noise(plan) * math.sqrt(plan.rounds / plan.senders)
    if noise := defense.server_noise(plan):
        drift += noise.multiplier * noise.clip / plan.senders * math.sqrt(plan.rounds)
    return min(usual, _TOLERATED_DRIFT / drift) if drift else usual


def _observer(scenario: Scenario, defense: Defense) -> Observer:
    own = own_client(scenario.study)
    if scenario.study.observer == "participant":
        return Observer("participant", own, defense.server_noise(scenario.plan))
    return Observer("aggregate" if defense.hides_single_messages else "server", own)


def _scan(
    scenario: Scenario, protocol: Protocol, schedule: Schedule, observer: Observer
) -> Challenger:
    if isinstance(scenario.game, Record):
        return RecordChallenger(scenario, protocol, schedule)
    return (
        BatchChallenger(scenario, protocol, schedule, observer)
        if scenario.properties
        else Challenger()
    )


def _malicious(
    scenario: Scenario, protocol: Protocol, schedule: Schedule
) -> MaliciousClient | None:
    if (weight := scenario.study.active) is None:
        return None
    width = cut_width(scenario.model, scenario.cut, scenario.records.inputs.shape[1:])
    build = partial(PropertyHead, width, len(schedule.holds), weight)
    head = seeded(build, integer_seed(scenario.study.seed, "property head"))
    return MaliciousClient(
        replace(protocol, defense=NoDefense(), objective=head), torch.from_numpy(schedule.holds.T)
    )


def _changes_shadows(protocol: Protocol) -> bool:
    """Otherwise the defense lies wholly in the shared weights, which any attacker has."""
    defense = protocol.defense
    draws = any(isinstance(layer, RandomLayer) for layer in protocol.model.modules())
    in_the_gradient = defense.poisson_batches and protocol.share != "activations"
    in_the_rows = defense.alters_rows or bool(protocol.erased)
    return draws or in_the_gradient or in_the_rows or protocol.heads_shape_messages
