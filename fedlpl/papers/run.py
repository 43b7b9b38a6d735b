"""From a request to its findings: settle the size, check the data, run, and judge."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

from fedlpl.commands.runner import Progress
from fedlpl.common.words import choices
from fedlpl.config.commands import ReproduceSettings
from fedlpl.config.fields import flag
from fedlpl.errors import InputError, RunError
from fedlpl.papers.experiment import Experiment, experiment_called
from fedlpl.papers.runner import ExperimentRunner
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare
from fedlpl.results.reproduction import ArmRun, Reproduction, Size
from fedlpl.runtime.devices import gpus_here
from fedlpl.runtime.tasks import Tasks, start_tasks

# On faces the training varies much with the seed, and only repeats can show by how much.
_MIN_REPEATS_ON_FACES = 3


@dataclass(frozen=True)
class ReproductionPlan:
    """An experiment at a checked size. `data` is the fingerprint of its data, if it trains."""

    request: ReproduceSettings
    experiment: Experiment
    size: Size
    data: str = ""

    @cached_property
    def runs(self) -> tuple[int, int]:
        """Return how many distinct runs are not in the cache, and how many there are in all.

        Stand-ins take the place of the runs that earlier ones have yet to pick.
        """
        runner = ExperimentRunner(Tasks(None), self.data, {})
        first = self.experiment.trials(self.size)
        measured = list(filter(None, map(runner.recall, first)))
        trials = {x.study: x for x in (*first, *self.experiment.follow_up(self.size, measured))}
        return sum(not runner.recall(trial) for trial in trials.values()), len(trials)

    def summary(self) -> str:
        """Say what is about to run."""
        size = f"{self.request.name}: {self.size}."
        if not self.data:
            return size
        left, total = self.runs
        if not left:
            return f"{size} Every run is in the cache."
        return (
            f"{size} Runs to do: {left:,} of {total:,}. Each is kept as it ends, so the same "
            "command goes on after an interruption."
        )


def plan(request: ReproduceSettings) -> ReproductionPlan:
    """Settle the size. Raises InputError if it is unsound, or the data is missing."""
    experiment = experiment_called(request.name)
    usual = experiment.quick if request.quick else experiment.full
    size = usual.model_copy(update=request.sizes())
    if problems := list(_size_problems(request, experiment, size)):
        raise InputError(problems)
    if not (trials := experiment.trials(size)):
        return ReproductionPlan(request, experiment, size)
    others = tuple(name for name in (*size.sensitive, *size.tasks) if name != size.tasks[0])
    # This machine needs no GPU of its own to check a study that a cluster will run.
    here = {"sensitive": others} | ({"device": "auto"} if request.ray_address else {})
    prepared = prepare(trials[0].study.model_copy(update=_where(request) | here))
    # Other runs may have larger models than the first, and take a GPU that it leaves.
    takes_a_gpu = gpus_here(request.device) or (request.ray_address and request.device == "cuda")
    inputs = fingerprints.of_inputs(prepared) + (request.device if takes_a_gpu else "")
    return ReproductionPlan(request, experiment, size, inputs)


def _where(request: ReproduceSettings) -> dict[str, Any]:
    """Return where each study runs. A worker takes whole studies, so their clients are local."""
    folder = request.data_dir and request.data_dir.absolute()
    return {"engine": "local", "device": request.device, "data_dir": folder}


def _size_problems(request: ReproduceSettings, experiment: Experiment, size: Size) -> Iterator[str]:
    full = experiment.full if size.data == experiment.full.data else experiment.quick
    for name, value in request.sizes().items():
        known = getattr(full, name)
        if not known or (name == "tasks" and not full.rounds):
            yield f"{request.name} has no use for {flag(name)}; leave it out"
        elif name in ("tasks", "sensitive", "censored"):
            for unknown in (given for given in value if given not in known):
                yield f"{flag(name)}: {request.name} has no {unknown!r}; {choices(unknown, known)}"
    if size.censored and set(size.censored).isdisjoint(size.tasks):
        yield "--censored names none of the tasks that are run; add one of them to --tasks"
    if len(size.sensitive) == 1 and size.sensitive[0] in size.tasks:
        yield f"--sensitive leaves the task {size.sensitive[0]} no secret; name one more"


def run(planned: ReproductionPlan, progress: Progress = lambda doing, done: None) -> Reproduction:
    """Run the experiment, and return its record with the claims judged."""
    request, size = planned.request, planned.size
    record = Reproduction(
        version=version("fedlpl"),
        experiment=request.name,
        command=request.command(),
        size=size,
        tables=planned.experiment.compute(size, request.data_dir),
        measurements=_measure(planned, progress),
    )
    if record.measurements and not any(measurement.run for measurement in record.measurements):
        raise RunError(f"no run finished: {record.measurements[0].failure}")
    return judged(record)


def _measure(planned: ReproductionPlan, progress: Progress) -> list[ArmRun]:
    request, experiment, size = planned.request, planned.experiment, planned.size
    if not planned.data:
        return []
    before, total = 0, planned.runs[1]

    def report(done: float) -> None:
        done = min(before + done, total)
        progress(f"{int(done)} of {total} runs", done / total)

    workers = request.engine, request.workers, request.device
    with start_tasks(*workers, None, request.ray_address) as tasks:
        runner = ExperimentRunner(tasks, planned.data, _where(request))
        measured = runner.measure(experiment.trials(size), report)
        before = len({each.command for each in measured})
        return measured + runner.measure(experiment.follow_up(size, measured), report)


def judged(record: Reproduction) -> Reproduction:
    """Return the record with findings and notes made afresh from its measurements."""
    experiment, size = experiment_called(record.experiment), record.size
    findings, notes = experiment.findings(record), list(experiment.notes)
    fewer_photos = size.min_records > experiment.full.min_records
    on_faces = size.data == "lfwa" and bool(size.rounds)
    fewer_seeds = on_faces and size.repeats < _MIN_REPEATS_ON_FACES
    if fewer_photos or fewer_seeds or size.rounds < experiment.min_rounds:
        findings = [finding.model_copy(update={"agrees": None}) for finding in findings]
        photos = f" and --min-records {experiment.full.min_records}" if fewer_photos else ""
        seeds = f" and --repeats {_MIN_REPEATS_ON_FACES}" if on_faces else ""
        notes.insert(
            0,
            "This run is too small to judge any claim; that takes at least "
            f"--rounds {experiment.min_rounds}{seeds}{photos}.",
        )
    return record.model_copy(update={"findings": findings, "notes": notes})
