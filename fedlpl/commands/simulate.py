"""`fedlpl simulate`: a federation that trains now, measured on as many processes as pay."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedlpl.attacks.registry import own_attacker
from fedlpl.commands import checkpoints
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard, within
from fedlpl.commands.scoring import scored
from fedlpl.common.words import listed
from fedlpl.config.study import Study
from fedlpl.errors import DivergenceError, RefutedError, RunError
from fedlpl.federation.base import LARGEST_COHORT
from fedlpl.measure import measure
from fedlpl.metrics.gate import gate
from fedlpl.models.stages import stages_of
from fedlpl.preparation.memory import check_memory, client_workers, in_transit, runs_beside
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.simulation import Failure, Measured, Result
from fedlpl.runtime.cluster import has_joined, usable_cores
from fedlpl.runtime.devices import gpus_here
from fedlpl.runtime.tasks import Tasks, start_tasks
from fedlpl.runtime.workers import Joined, LocalWorkers, RayWorkers, Workers, load, start_workers
from fedlpl.sources.base import System
from fedlpl.sources.budget import step_work
from fedlpl.sources.live import Simulation
from fedlpl.sources.writer import start_trace
from fedlpl.storage.checkpoints import Checkpoint

# These end one defense's run, and leave the others. Any other error may not happen again, and
# --resume loses nothing.
_LASTING = DivergenceError, RefutedError
# Costs are in weights times records.
_ROUND_TRIP = 2**24
_A_WEIGHT = 64  # sending one back from a worker, or drawing its noise

Job = tuple[str, Checkpoint | None]  # a defense


def simulate(
    prepared: PreparedStudy, progress: Progress = unheard, folder: Path | None = None
) -> Result:
    """Train and attack. `folder`, by default the study's `out`, gets traces and checkpoints."""
    check_memory(prepared)
    study, folder = prepared.study, folder or prepared.study.out
    kept = checkpoints.of(Simulation(prepared), folder, study.resume, study.force)
    trace = start_trace(prepared, folder, going_on=any(each.found for each in kept.values()))
    progress("starting", 0)
    left = len(prepared.defenses) - sum(bool(each.finished) for each in kept.values())
    stays = trace or own_attacker(study.attacker)  # a user's attacker may keep notes of its own
    if not stays and (count := _runs_elsewhere(prepared, left)) > 0:
        with start_tasks(
            study.engine, count, prepared.device_choice, system := Simulation(prepared)
        ) as tasks:
            return measure_system(system, progress, kept, tasks)
    with _for_clients(prepared) as workers:
        for defense in prepared.defenses.values():
            load(defense.slow_imports)  # the workers are still starting
        return measure_system(Simulation(prepared, workers, trace), progress, kept)


def measure_system(
    system: System,
    progress: Progress = unheard,
    kept: Mapping[str, Checkpoint] | None = None,
    tasks: Tasks | None = None,
) -> Result:
    """Put the system's own questions to its run under each defense, going on from any `kept`.

    This process does the runs, with any workers that `tasks` has. `progress` counts rounds.
    """
    kept, settings = kept or {}, system.settings

    def here(job: Job, tend: Callable[[], None]) -> Measured:
        def round_over(number: int) -> None:
            before = system.defenses.index(job[0]) * system.rounds
            progress(doing, before + min(number, system.rounds))
            tend()

        round_over(0)
        return measure_run(system, job, round_over)

    finished = {name: system.redacted(x.finished) for name, x in kept.items() if x.finished}
    outcomes = {name: Outcome[Measured](run=finished.get(name)) for name in system.defenses}
    left = [name for name in system.defenses if name not in finished]
    runner = Runner(tasks or Tasks(system), settings.timeout, _LASTING)
    jobs = [(None, (name, kept.get(name))) for name in left]
    doing = system.doing(listed(left, 3))
    report = within(progress, doing, len(finished) * system.rounds, system.rounds)
    found = runner.outcomes(measure_run, Outcome[Measured], jobs, report, here)
    outcomes |= zip(left, found, strict=True)
    progress("scoring", len(system.defenses) * system.rounds)
    measured = [outcome.run for outcome in outcomes.values() if outcome.run]
    errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
    if not measured:
        raise _under(*next(iter(errors.items())))
    failures = [Failure(defense=x, seed=settings.seed, cause=str(why)) for x, why in errors.items()]
    runs, limits = [each.run for each in measured], (settings.max_gain, settings.max_run_gain)
    passed = None if limits == (None, None) else gate(runs, *limits, failures)
    result = Result(**system.description(measured), runs=runs, gate=passed, failures=failures)
    checkpoints.discard(kept)
    return result


def measure_run(
    system: System, job: Job, round_over: Callable[[int], None] = lambda number: None
) -> Measured:
    """Measure and score the system under one defense."""
    defense, checkpoint = job
    try:
        measurement = measure(system.source(defense), system.questions(), round_over, checkpoint)
        measured = scored(system, measurement)
    except _LASTING:
        raise
    except RunError as error:
        raise _under(defense, error) from error
    if checkpoint:
        checkpoint.finish(measured)
    return measured


def _under(defense: str, error: Exception) -> Exception:
    return type(error)(f"under --defense {defense}, {error}")


def _runs_elsewhere(prepared: PreparedStudy, runs: int) -> int:
    """Return how many workers should take whole runs, beside this process."""
    study = prepared.study
    spare = study.workers or usable_cores() - 1
    # Spreading a round's clients is better where they are many or slow, and cores are plenty.
    few = spare < runs or (study.sampled <= LARGEST_COHORT and not prepared.data.modality.heavy)
    if not (_is_private(study) and _follows(prepared) and few):
        return 0
    # A run on a table takes little longer than a worker takes to start.
    is_long = prepared.data.dataset.modality != "table"
    if not study.workers and spare and runs == spare + 2 and is_long:
        spare += 1  # or the last run would have the machine to itself
    return min(spare, runs - 1, runs_beside(prepared))


@contextmanager
def _for_clients(prepared: PreparedStudy) -> Iterator[Workers]:
    study, here, follows = prepared.study, LocalWorkers(prepared.study.timeout), _follows(prepared)
    # A user's code gets a worker whatever it costs, since a worker can be replaced if it dies.
    helps = _is_private(study) and not study.workers and _is_all_ours(prepared)
    # Workers would only share the one card, and send every message through the host.
    one_card = _is_private(study) and not study.workers and gpus_here(prepared.device_choice) == 1
    if one_card or (helps and _saved_by_workers(prepared) <= _ROUND_TRIP):
        yield here
        return
    with start_workers(
        study.engine,
        client_workers(prepared),
        study.sampled,
        prepared.device_choice,
        ["fedlpl.federation.grid"],
        spare=int(follows or helps),
        address=study.ray_address,
        timeout=study.timeout,
        held=in_transit(prepared),
    ) as workers:
        joins = helps and not follows and isinstance(workers, RayWorkers)
        yield Joined(here, workers) if joins else workers


def _is_private(study: Study) -> bool:
    return study.engine == "ray" and not (study.ray_address or has_joined())


def _follows(prepared: PreparedStudy) -> bool:
    """An attacker that follows every round needs a core, and is slowed if workers fight for it."""
    return bool(prepared.probes.secrets or (prepared.game.secrets and not prepared.plan.per_record))


def _is_all_ours(prepared: PreparedStudy) -> bool:
    defenses = prepared.defenses.values()
    return all(defense.is_built_in for defense in defenses) and not stages_of(prepared.model)


def _saved_by_workers(prepared: PreparedStudy) -> float:
    """Return how much of a round's work this process is spared. An attacker's is spared all."""
    plan, clients, cores = prepared.plan, prepared.study.sampled, usable_cores()
    work = plan.steps * step_work(
        plan.weights, plan.batch_size, prepared.data.modality, stacked=True
    )
    if _follows(prepared) and cores > 1:
        return clients * work
    sending = _A_WEIGHT * plan.weights
    work += sending * any(x.on_message or x.on_gradient for x in prepared.defenses.values())
    return clients * (work - (work + sending) / cores)
