"""`fedlpl simulate`: a live federation, through the pipeline."""

from pathlib import Path

from fedlpl.federation.scenario import Scenario
from fedlpl.preparation.memory import client_workers, in_transit
from fedlpl.results.simulation import Result
from fedlpl.runtime.workers import load, start_workers
from fedlpl.sources.live import Live
from fedlpl.sources.writer import start_trace
from fedlpl.workflows import checkpoints
from fedlpl.workflows.pipeline import Pipeline, Progress


def simulate(
    scenario: Scenario, progress: Progress = lambda doing, done: None, folder: Path | None = None
) -> Result:
    """Train and attack. `folder`, by default the study's `out`, gets traces and checkpoints."""
    study, count = scenario.study, client_workers(scenario)
    managers = checkpoints.managers(scenario, folder := folder or study.out)
    trace = start_trace(scenario, folder, going_on=any(each.found for each in managers.values()))
    progress("starting", 0)
    # An attacker that follows every round needs a core, and is slowed if workers fight it for one.
    follows = bool(scenario.probed or (scenario.properties and not scenario.plan.per_record))
    with start_workers(
        study.engine,
        count,
        study.sampled,
        study.device,
        ["fedlpl.federation.grid"],
        spare=int(follows),
        address=study.ray_address,
        timeout=study.timeout,
        held=in_transit(scenario),
    ) as workers:
        for defense in scenario.defenses.values():
            load(defense.slow_imports)  # the workers are still starting
        result = Pipeline.of(Live(scenario, workers), trace).measure(progress, managers)
    checkpoints.discard(managers)
    return result
