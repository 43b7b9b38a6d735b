"""`fedlpl simulate`: a live federation, through the pipeline, on as many processes as pay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedlpl.attacks.registry import own_attacker
from fedlpl.federation.job import LARGEST_COHORT
from fedlpl.federation.scenario import Scenario
from fedlpl.models.stages import stages_of
from fedlpl.preparation.memory import check_memory, client_workers, in_transit, runs_beside
from fedlpl.results.simulation import Result
from fedlpl.runtime.session import has_joined, usable_cores
from fedlpl.runtime.tasks import Queue, RayTasks, start_tasks
from fedlpl.runtime.workers import LocalWorkers, Workers, load, start_workers
from fedlpl.sources.live import Live
from fedlpl.sources.writer import start_trace
from fedlpl.workflows import checkpoints
from fedlpl.workflows.checkpoints import CheckpointManager
from fedlpl.workflows.pipeline import Elsewhere, Pipeline, Progress, Scored

_QUICK_ROUND = 2**24  # weights times records: about what a round trip to a worker costs


def simulate(
    scenario: Scenario, progress: Progress = lambda doing, done: None, folder: Path | None = None
) -> Result:
    """Train and attack. `folder`, by default the study's `out`, gets traces and checkpoints."""
    check_memory(scenario)
    managers = checkpoints.managers(scenario, folder := folder or scenario.study.out)
    trace = start_trace(scenario, folder, going_on=any(each.found for each in managers.values()))
    progress("starting", 0)
    with _processes(scenario, managers, traced=trace is not None) as (workers, elsewhere):
        for defense in scenario.defenses.values():
            load(defense.slow_imports)  # the workers are still starting
        result = Pipeline.of(Live(scenario, workers), trace).measure(progress, managers, elsewhere)
    checkpoints.discard(managers)
    return result


@contextmanager
def _processes(
    scenario: Scenario, managers: Mapping[str, CheckpointManager], traced: bool
) -> Iterator[tuple[Workers, Elsewhere]]:
    """Give Ray's workers whole runs, or the clients of each round, or nothing: whatever is best."""
    study, here = scenario.study, LocalWorkers(scenario.study.timeout)
    left = [x for x in scenario.defenses if not (x in managers and managers[x].finished)]
    # An attacker that follows every round needs a core, and is slowed if workers fight it for one.
    follows = bool(scenario.probed or (scenario.properties and not scenario.plan.per_record))
    private = study.engine == "ray" and not (study.ray_address or has_joined())
    spare = study.workers or usable_cores() - 1
    # Spreading a round's clients is better where they are many or slow, and cores are plenty.
    few = spare < len(left) or (study.sampled <= LARGEST_COHORT and not scenario.modality.heavy)
    if not study.workers and spare and len(left) == spare + 2:
        spare += 1  # or the last run would have the machine to itself
    count = min(spare, len(left) - 1, runs_beside(scenario))
    stays = traced or own_attacker(study.attacker)  # a user's attacker may keep notes of its own
    if private and follows and few and count > 0 and not stays:
        with start_tasks(study.engine, count, study.device, scenario) as tasks:
            # This process starts on the first, so the workers start on the last.
            jobs = {spec: (spec, managers.get(spec)) for spec in left[:0:-1]}
            on_ray = isinstance(tasks, RayTasks) and _OnWorkers(tasks.queue(_whole_run, jobs))
            yield here, on_ray or Elsewhere()
    elif private and not study.workers and _is_quick(scenario):
        yield here, Elsewhere()
    else:
        with start_workers(
            study.engine,
            client_workers(scenario),
            study.sampled,
            study.device,
            ["fedlpl.federation.grid"],
            spare=int(follows),
            address=study.ray_address,
            timeout=study.timeout,
            held=in_transit(scenario),
        ) as workers:
            yield workers, Elsewhere()


def _is_quick(scenario: Scenario) -> bool:
    """Whether a round is over before a worker could be asked. Users' code still gets a worker."""
    plan, links = scenario.plan, (x for each in scenario.defenses.values() for x in each.links)
    work = plan.weights * max(plan.batch_size, 32) * plan.steps * scenario.study.sampled
    ours = all(link.is_built_in for link in links) and not stages_of(scenario.model)
    return ours and work <= _QUICK_ROUND and not scenario.modality.heavy


class _OnWorkers(Elsewhere):
    def __init__(self, queue: Queue[str, Scored]) -> None:
        self._queue, self._ended = queue, dict[str, Scored | Exception]()

    def tend(self) -> None:
        if self._queue.waiting:
            self._ended.update(self._queue.ended(wait=False))

    def scored(self, spec: str) -> Scored | None:
        self._queue.waiting.pop(spec, None)
        while any(key == spec for key, _ in self._queue.running.values()):
            self._ended.update(self._queue.ended())
        if isinstance(found := self._ended.get(spec), Exception):
            raise found
        return found


def _whole_run(scenario: Scenario, job: tuple[str, CheckpointManager | None]) -> Scored:
    return Pipeline.of(Live(scenario)).score(*job)
