"""`fedlpl simulate`: a live federation, through the pipeline, on as many processes as pay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedlpl.attacks.registry import own_attacker
from fedlpl.config.study import Study
from fedlpl.federation.job import LARGEST_COHORT
from fedlpl.federation.scenario import Scenario
from fedlpl.games.following import step_work
from fedlpl.models.stages import stages_of
from fedlpl.preparation.memory import check_memory, client_workers, in_transit, runs_beside
from fedlpl.results.simulation import Result
from fedlpl.runtime.cluster import has_joined, usable_cores
from fedlpl.runtime.tasks import Queue, RayTasks, start_tasks
from fedlpl.runtime.workers import Joined, LocalWorkers, RayWorkers, Workers, load, start_workers
from fedlpl.sources.live import Live
from fedlpl.sources.writer import start_trace
from fedlpl.workflows import checkpoints
from fedlpl.workflows.checkpoints import CheckpointManager
from fedlpl.workflows.pipeline import Elsewhere, Pipeline, Progress, Scored

# Costs are in weights times records.
_ROUND_TRIP = 2**24
_A_WEIGHT = 64  # sending one back from a worker, or drawing its noise


def simulate(
    scenario: Scenario, progress: Progress = lambda doing, done: None, folder: Path | None = None
) -> Result:
    """Train and attack. `folder`, by default the study's `out`, gets traces and checkpoints."""
    check_memory(scenario)
    managers = checkpoints.managers(scenario, folder := folder or scenario.study.out)
    trace = start_trace(scenario, folder, going_on=any(each.found for each in managers.values()))
    progress("starting", 0)
    with _processes(scenario, managers, traced=trace is not None) as (workers, elsewhere):
        result = Pipeline.of(Live(scenario, workers), trace).measure(progress, managers, elsewhere)
    checkpoints.discard(managers)
    return result


@contextmanager
def _processes(
    scenario: Scenario, managers: Mapping[str, CheckpointManager], traced: bool
) -> Iterator[tuple[Workers, Elsewhere]]:
    """Give Ray's workers whole runs, or the clients of each round, or nothing: whatever is best."""
    study = scenario.study
    left = [x for x in scenario.defenses if not (x in managers and managers[x].finished)]
    stays = traced or own_attacker(study.attacker)  # a user's attacker may keep notes of its own
    if not stays and (count := _runs_elsewhere(scenario, len(left))) > 0:
        with start_tasks(study.engine, count, study.device, scenario) as tasks:
            # This process starts on the first, so the workers start on the last.
            jobs = {spec: (spec, managers.get(spec)) for spec in left[:0:-1]}
            on_ray = isinstance(tasks, RayTasks) and _OnWorkers(tasks.queue(_whole_run, jobs))
            yield LocalWorkers(study.timeout), on_ray or Elsewhere()
        return
    with _for_clients(scenario) as workers:
        for defense in scenario.defenses.values():
            load(defense.slow_imports)  # the workers are still starting
        yield workers, Elsewhere()


def _runs_elsewhere(scenario: Scenario, runs: int) -> int:
    """Return how many workers should take whole runs, beside this process."""
    study = scenario.study
    spare = study.workers or usable_cores() - 1
    # Spreading a round's clients is better where they are many or slow, and cores are plenty.
    few = spare < runs or (study.sampled <= LARGEST_COHORT and not scenario.modality.heavy)
    if not (_is_private(study) and _follows(scenario) and few):
        return 0
    if not study.workers and spare and runs == spare + 2:
        spare += 1  # or the last run would have the machine to itself
    return min(spare, runs - 1, runs_beside(scenario))


@contextmanager
def _for_clients(scenario: Scenario) -> Iterator[Workers]:
    study, here, follows = scenario.study, LocalWorkers(scenario.study.timeout), _follows(scenario)
    # A user's code gets a worker whatever it costs, since a worker can be replaced if it dies.
    helps = _is_private(study) and not study.workers and _is_all_ours(scenario)
    if helps and _saved_by_workers(scenario) <= _ROUND_TRIP:
        yield here
        return
    with start_workers(
        study.engine,
        client_workers(scenario),
        study.sampled,
        study.device,
        ["fedlpl.federation.grid"],
        spare=int(follows or helps),
        address=study.ray_address,
        timeout=study.timeout,
        held=in_transit(scenario),
    ) as workers:
        joins = helps and not follows and isinstance(workers, RayWorkers)
        yield Joined(here, workers) if joins else workers


def _is_private(study: Study) -> bool:
    return study.engine == "ray" and not (study.ray_address or has_joined())


def _follows(scenario: Scenario) -> bool:
    """An attacker that follows every round needs a core, and is slowed if workers fight for it."""
    return bool(scenario.probed or (scenario.properties and not scenario.plan.per_record))


def _is_all_ours(scenario: Scenario) -> bool:
    links = (link for defense in scenario.defenses.values() for link in defense.links)
    return all(link.is_built_in for link in links) and not stages_of(scenario.model)


def _saved_by_workers(scenario: Scenario) -> float:
    """Return how much of a round's work this process is spared. An attacker's is spared all."""
    plan, clients, cores = scenario.plan, scenario.study.sampled, usable_cores()
    work = plan.steps * step_work(plan.weights, plan.batch_size, scenario.modality, stacked=True)
    if _follows(scenario) and cores > 1:
        return clients * work
    sending = _A_WEIGHT * plan.weights
    work += sending * any(x.on_message or x.on_gradient for x in scenario.defenses.values())
    return clients * (work - (work + sending) / cores)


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
