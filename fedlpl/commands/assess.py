"""`fedlpl assess`: five questions, put to one run under each defense, or to a recorded app."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fedlpl.commands.assess_risks import Assessed, assessed, held_to
from fedlpl.commands.attack import Showing, open_trace, unshown
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard
from fedlpl.commands.scoring import scored
from fedlpl.common.words import counted, listed
from fedlpl.config.fields import flag
from fedlpl.config.study import Assess, AssessApp, Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import DivergenceError, InputError, RefutedError, RunError
from fedlpl.measure import measure
from fedlpl.metrics import risks as risk_rules
from fedlpl.models.random_layers import global_seed
from fedlpl.preparation import fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.secrets import secret_notices
from fedlpl.results.assessment import Assessment
from fedlpl.results.simulation import Failure
from fedlpl.runtime.gauges import Gauge, gauges
from fedlpl.runtime.tasks import Tasks, start_tasks
from fedlpl.sources.app.source import RecordedApp
from fedlpl.sources.base import System
from fedlpl.sources.live import Simulation
from fedlpl.storage import container

_OTHER_SEEDS = 3  # that a noisy training is repeated on


@dataclass(frozen=True)
class AssessPlan:
    """A checked assessment: its settings, the study that they make, and that study laid out."""

    assess: Assess
    study: Study
    prepared: PreparedStudy


def plan(assess: Assess, known_problems: Sequence[str] = ()) -> AssessPlan:
    """Check an assessment and choose its defenses. Raises one InputError with every fault."""
    given = assess.given()
    refused = [
        f"{flag(name)} cannot be used here: assess chooses its own games; use fedlpl simulate"
        for name in Assess.REFUSED
        if given.get(name, default := Study.model_fields[name].default) != default
    ]
    if not assess.probes:
        refused.append("--probes 0 leaves the make-up unasked; raise it")
    kept = Study.model_fields.keys() - {*Assess.REFUSED, "max_run_gain"}
    settings = {name: value for name, value in given.items() if name in kept}
    settings |= {} if assess.sharing.activations else {"game": "natural"}
    study = Study(**{"defense": "none"} | settings)
    prepared = prepare(study, [*known_problems, *refused])
    if names := prepared.data.dataset.possible_people:
        raise InputError(
            f"{listed(names, 3)} may say whose record a row is, and every answer about a person "
            f"depends on that; pass --group {shlex.quote(names[0])}, or --group none if each row "
            "is a different person"
        )
    if assess.defense is None:
        offered = ["dp-sgd:epsilon=1", f"distributed-dp:gain={assess.bits:g}"]
        if prepared.data.people is not None:
            offered.insert(1, "dp-sgd:epsilon=1,unit=person")
        tries = (study.model_copy(update={"defense": (spec,)}) for spec in offered)
        suited = [Problems().attempt(prepare, each, (), prepared.data.dataset) for each in tries]
        specs = ["none", *(spec for spec, fits in zip(offered, suited, strict=True) if fits)]
        study = study.model_copy(update={"defense": tuple(specs)})
        prepared = prepare(study, dataset=prepared.data.dataset)
    of_the_batches = {*secret_notices(prepared)} - {*secret_notices(_on_the_whole_run(prepared))}
    dataset = prepared.data.dataset
    notices = tuple(notice for notice in dataset.notices if notice not in of_the_batches)
    prepared = prepared.with_data(dataset=replace(dataset, notices=notices))
    return AssessPlan(assess, study, _on_the_whole_run(prepared))


def assess(planned: AssessPlan, progress: Progress = unheard) -> Assessment:
    """Assess a study, with one cached task for each defense."""
    settings, prepared = planned.assess, planned.prepared
    studies = [planned.study.model_copy(update={"defense": (spec,)}) for spec in prepared.defenses]
    keys, dataset = fingerprints.TaskKeys(prepared), prepared.data.dataset
    doing = f"training and attacking under {counted(len(studies), 'configuration')}"
    workers = run_workers(prepared)
    with (
        start_tasks(
            settings.engine, workers, settings.device, dataset, settings.ray_address
        ) as tasks,
        gauges(len(studies), partial(progress, doing)) as (shares, finished),
    ):
        jobs = [(keys.of(job[0], "assess"), job) for job in zip(studies, shares, strict=True)]
        runner = Runner(tasks, settings.timeout)
        # The defended ones take longest, so they start first.
        outcomes = runner.outcomes(_of_a_study, Outcome[Assessed], jobs[::-1], finished)[::-1]
    if settings.resume:
        runner.note_resumed()
    return _concluded(Simulation(prepared), outcomes, settings)


def assess_app(settings: AssessApp, showing: Showing = unshown) -> Assessment:
    """Assess the trace of a user's own app, as one cached task."""
    if faults := settings.refused(AssessApp.REFUSED, "is for fedlpl attack"):
        raise InputError(faults)
    if container.find(settings.folder)[1].origin == "simulation":
        raise InputError(
            f"{settings.folder} is a simulation's trace; give fedlpl assess that study's flags "
            "in its place, so that it can try defenses too"
        )
    app = open_trace(settings)
    with global_seed(settings.seed), showing(app.rounds) as progress:
        doing, runner = app.doing(app.defenses[0]), Runner(Tasks(app), settings.timeout, ())
        progress(doing, 0)
        job = fingerprints.digest(["assess", repr(app.identity())]), partial(progress, doing)
        outcomes = runner.outcomes(_of_an_app, Outcome[Assessed], [job])
    if settings.resume:
        runner.note_resumed()
    return _concluded(app, outcomes, settings)


def _of_an_app(app: RecordedApp, round_over: Callable[[int], None]) -> Assessed:
    try:
        return assessed(app, round_over)
    except RefutedError as error:  # a claim whose noise is there, and whose clipping may not be
        assert app.claim
        reason = (
            f"{str(error).partition('. ')[0]}; check the clipping, and that people have one row"
        )
        app.claim = app.claim.model_copy(update={"verdict": "contradicted", "reasons": [reason]})
        return assessed(app, round_over)


def _on_the_whole_run(prepared: PreparedStudy) -> PreparedStudy:
    """Return the study with its secrets played for by the probes alone."""
    return replace(prepared, game=replace(prepared.game, secrets=(), unscored=()))


def _of_a_study(dataset: Dataset, job: tuple[Study, Gauge]) -> Assessed:
    study, gauge = job
    system = Simulation(_on_the_whole_run(prepare(study, dataset=dataset)))
    evidence = assessed(system, lambda number: gauge.set(number / system.rounds))
    run = evidence.run
    # Noise alone can point a model the right way, but not on seed after seed.
    if run.guarantees and risk_rules.beats_guessing(run, len(system.data.split.held_out)):
        seeds = range(study.seed + 1, study.seed + 1 + _OTHER_SEEDS)
        run = run.model_copy(update={"other_leads": [_lead(dataset, study, x) for x in seeds]})
    gauge.clear()
    return evidence.model_copy(update={"run": run})


def _lead(dataset: Dataset, study: Study, seed: int) -> float:
    """Return the model's lead over guessing on another seed, with nobody attacking."""
    unasked = study.model_copy(update={"seed": seed, "sensitive": ("none",)})
    try:
        system = Simulation(prepare(unasked, dataset=dataset))
        source = system.source(system.defenses[0])
        return scored(system, measure(source, system.questions())).run.lead()
    except (InputError, DivergenceError):  # this split left a site no rows, or the like
        return 0.0


def _concluded(
    system: System, outcomes: Sequence[Outcome[Assessed]], settings: Assess | AssessApp
) -> Assessment:
    """Hold the evidence to the user's limits, and recommend."""
    failures = [
        Failure(defense=defense, seed=settings.seed, cause=outcome.failure)
        for defense, outcome in zip(system.defenses, outcomes, strict=True)
        if outcome.failure
    ]
    if not (found := [outcome.run for outcome in outcomes if outcome.run]):
        raise RunError(
            f"no configuration finished; under {failures[0].defense}, {failures[0].cause}"
        )
    runs, risks = (
        [each.run for each in found],
        [x for each in found for x in held_to(each, settings)],
    )
    useful = [
        run for run in runs if risk_rules.beats_guessing(run, len(system.data.split.held_out))
    ]
    recommended = risk_rules.recommend(useful, partial(risk_rules.is_proved, risks=risks))
    said = system.description(found)
    limits = {"max_run_gain": settings.bits, "max_membership": settings.max_membership}
    return Assessment(
        **said | {"study": said["study"] | limits, "command": settings.command()},
        runs=runs,
        failures=failures,
        risks=risks,
        recommended=recommended,
        proved=recommended is not None,
        useful=[run.defense for run in useful],
        sites=said["data"].sites,
        digests={
            "data": fingerprints.table_sha256(system.data),
            "software": fingerprints.of_software(),
        },
    )
