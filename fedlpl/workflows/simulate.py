"""The one way through: study, data, federation, attack, measure, result."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fedlpl.attacks.property.priors import Record
from fedlpl.errors import RunError
from fedlpl.federation.scenario import Scenario
from fedlpl.games.threat_model import threat_model
from fedlpl.metrics.gate import gate
from fedlpl.preparation.summary import data_summary
from fedlpl.results.simulation import Participation, Result, Run
from fedlpl.runtime.devices import device_memory
from fedlpl.runtime.threads import background, single_threaded
from fedlpl.runtime.workers import load, start_workers
from fedlpl.sources import cached
from fedlpl.sources.writer import recorder
from fedlpl.workflows import checkpoints
from fedlpl.workflows.pipeline import Source, live, start_run

# Called with what is being done, and how many of all the study's rounds are over.
Progress = Callable[[str, int], None]


def simulate(
    scenario: Scenario, progress: Progress = lambda doing, done: None, folder: Path | None = None
) -> Result:
    """`folder`, by default the study's `out`, gets what is stored along the way."""
    study = scenario.study
    keepers = checkpoints.keepers(scenario, folder := folder or study.out)
    recorded = recorder(scenario, folder, going_on=any(each.found for each in keepers.values()))
    progress("starting", 0)
    # An attacker that follows every round needs a core, and is slowed if workers fight it for one.
    follows = bool(scenario.properties) and not isinstance(scenario.game, Record)
    with start_workers(
        study.engine,
        study.workers,
        study.clients_per_round or study.clients,
        gpus_for(scenario),
        ["fedlpl.federation.grid"],
        spare=int(follows),
        address=study.ray_address,
        timeout=study.timeout,
    ) as workers:
        for defense in scenario.defenses.values():
            load(defense.slow_imports)  # the workers are still starting
        source = recorded(cached.reusing(live(workers)))
        result = measure(scenario, source, progress, keepers)
    checkpoints.discard(keepers)
    return result


def measure(
    scenario: Scenario,
    source: Source,
    progress: Progress,
    keepers: Mapping[str, checkpoints.CheckpointManager] | None = None,
) -> Result:
    """Attack and score each defense's rounds, wherever they come from."""
    runs: list[Future[Run]] = []

    def round_done(spec: str, number: int) -> None:
        progress(f"training under {spec}", len(runs) * scenario.plan.rounds + number)

    images = scenario.dataset.images is not None
    with device_memory(), single_threaded(), background(threaded=images) as attacker:
        for spec in scenario.defenses:
            keeper = (keepers or {}).get(spec)
            if keeper and keeper.finished:
                runs.append(Future())
                runs[-1].set_result(keeper.finished)
                continue
            round_done(spec, 0)
            report = partial(round_done, spec)
            try:
                runs.append(start_run(scenario, spec, source, attacker, report, keeper=keeper))
            except RunError as error:
                raise RunError(f"under --defense {spec}, {error}") from error
        progress("scoring", len(runs) * scenario.plan.rounds)
    finished = [run.result() for run in runs]
    limit = scenario.study.max_gain
    verdict = None if limit is None else gate(finished, limit)
    return Result(**description(scenario), runs=finished, gate=verdict)


def gpus_for(scenario: Scenario) -> int:
    return torch.cuda.device_count() if scenario.device.type == "cuda" else 0


def description(scenario: Scenario) -> dict[str, Any]:
    """The fields of a result that say what was studied."""
    return {
        "version": version("fedlpl"),
        "command": scenario.command,
        "study": scenario.study.model_dump(mode="json"),
        "data": data_summary(scenario),
        "threat_model": threat_model(scenario),
        "participation": _participation(scenario),
    }


def _participation(scenario: Scenario) -> Participation:
    plan = scenario.plan
    asked = (scenario.study.clients_per_round or plan.clients) * plan.rounds
    sent = round((plan.mean_senders or plan.clients) * plan.rounds)
    return Participation(asked=asked, dropped_out=asked - sent, most_rounds=plan.turns)
