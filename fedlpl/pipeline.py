"""The one way through: study, data, federation, attack, measure, result."""

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version

import numpy as np
import torch

from fedlpl.defenses.base import Defense
from fedlpl.errors import RunError
from fedlpl.federation.client import Clients
from fedlpl.federation.rounds import Trained, train
from fedlpl.measure.gain import TESTS_PER_ATTRIBUTE
from fedlpl.measure.leakage import Yardsticks
from fedlpl.report.threat_model import threat_model
from fedlpl.result import Data, Leakage, Result, Run, Unscored
from fedlpl.scan import Scan
from fedlpl.scenario import Scenario
from fedlpl.scheduling import Background, Workers, background, single_threaded, start_workers
from fedlpl.step import Protocol
from fedlpl.trace.view import RoundView

# Called with what is being done, and how many of all the study's rounds are over.
Progress = Callable[[str, int], None]

_BACKLOG_VALUES = 2**24  # of messages waiting for the attacker: 64 MB
_BASE_LEARNING_RATE = 0.4
_TOLERATED_DRIFT = 0.15  # how far noise alone may move each weight over the whole run


def simulate(scenario: Scenario, progress: Progress = lambda doing, done: None) -> Result:
    study = scenario.study
    gpus = torch.cuda.device_count() if scenario.device.type == "cuda" else 0
    runs: list[Future[Run]] = []
    progress("starting", 0)
    engine = start_workers(study.engine, study.workers, study.clients, gpus, _preload(scenario))
    with single_threaded(), background() as attacker, engine as workers:
        for spec in scenario.defenses:
            shifted = _shifted(progress, spec, len(runs) * study.rounds)
            try:
                runs.append(_run(scenario, spec, workers, attacker, shifted))
            except RunError as error:
                raise RunError(f"under --defense {spec}, {error}") from error
        progress("scoring", len(runs) * study.rounds)
    return Result(
        version=version("fedlpl"),
        command=scenario.command,
        study=study.model_dump(mode="json"),
        data=Data(
            name=scenario.dataset.name,
            credit=scenario.dataset.credit,
            rows=len(scenario.dataset),
            attacker_rows=len(scenario.split.attacker),
            held_out_rows=len(scenario.split.held_out),
            client_rows=[len(rows) for rows in scenario.partitions],
            classes=list(scenario.labels.classes),
        ),
        threat_model=threat_model(scenario),
        runs=[run.result() for run in runs],
    )


def _preload(scenario: Scenario) -> list[str]:
    needed = [name for defense in scenario.defenses.values() for name in defense.slow_imports]
    return ["fedlpl.federation.client", *needed]


def _shifted(progress: Progress, spec: str, before: int) -> Progress:
    return lambda doing, done: progress(f"{spec}: {doing}", before + done)


def _run(
    scenario: Scenario, spec: str, workers: Workers, attacker: Background, progress: Progress
) -> Future[Run]:
    study, plan = scenario.study, scenario.plan
    progress("training", 0)
    defense = scenario.defenses[spec].calibrated(plan)
    protocol = Protocol(scenario.model, defense, study.share, _learning_rate(scenario, defense))
    schedule = scenario.schedule(defense.poisson_batches)
    scan = Scan(scenario, protocol, schedule) if scenario.properties else None

    backlog = max(1, _BACKLOG_VALUES // (plan.clients * plan.message_size))

    def observe(view: RoundView) -> None:
        if scan:
            attacker.submit(partial(scan.observe, view), backlog)
        progress("training", view.number)

    held_out = scenario.records.take(scenario.split.held_out, scenario.device)
    clients = Clients(protocol, scenario.records, schedule, scenario.device)
    trained = train(clients, plan.rounds, held_out, workers, observe, defense.server_noise(plan))
    return attacker.submit(partial(_score, scenario, spec, protocol, trained, scan), backlog)


def _score(
    scenario: Scenario, spec: str, protocol: Protocol, trained: Trained, scan: Scan | None
) -> Run:
    defense, plan = protocol.defense, scenario.plan
    held_out = scenario.labels.codes[scenario.split.held_out]
    accuracy = trained.curve[-1].accuracy
    majority = int(np.bincount(held_out).max()) / len(held_out)
    utility = math.log2(max(accuracy, 0.5 / len(held_out)) / majority)
    privacy = defense.privacy(plan, trained.states)
    family = TESTS_PER_ATTRIBUTE * len(scenario.properties) * len(scenario.defenses)
    against = Yardsticks(family, utility, privacy.gain_bound)
    scores = [scan.score(i, against) for i in range(len(scenario.properties))] if scan else []
    return Run(
        defense=spec,
        settings=defense.model_dump(mode="json"),
        learning_rate=protocol.learning_rate,
        accuracy=accuracy,
        majority_accuracy=majority,
        utility_bits=utility,
        model_sha256=hashlib.sha256(trained.weights.cpu().numpy().tobytes()).hexdigest(),
        updates_per_second=trained.updates_per_second,
        guarantees=list(privacy.guarantees),
        unprotected=list(privacy.unprotected),
        bound_covers=privacy.bound_covers,
        leakage=[score for score in scores if isinstance(score, Leakage)],
        unscored=[*scenario.unscored, *(score for score in scores if isinstance(score, Unscored))],
        learning_curve=trained.curve,
    )


def _learning_rate(scenario: Scenario, defense: Defense) -> float:
    """A step that suits plain gradients lets heavy noise wreck the model, which flatters no one."""
    if scenario.study.learning_rate is not None:
        return scenario.study.learning_rate
    plan = scenario.plan
    drift = defense.message_noise(plan) * math.sqrt(plan.rounds / plan.clients)
    if noise := defense.server_noise(plan):
        drift += noise.multiplier * noise.clip / plan.clients * math.sqrt(plan.rounds)
    return min(_BASE_LEARNING_RATE, _TOLERATED_DRIFT / drift if drift else math.inf)
