"""`fedlpl assess`: five questions, put to one run under each defense, or to a recorded app."""

import datetime
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedlpl.commands.assess_risks import Assessed, assessed, held_to
from fedlpl.commands.assess_trainings import Examined, Trainings
from fedlpl.commands.attack import Showing, open_trace, unshown
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard, within
from fedlpl.common.words import listed
from fedlpl.config.fields import flag
from fedlpl.config.study import Assess, AssessApp, Limits, Study
from fedlpl.errors import InputError, RefutedError, RunError
from fedlpl.federation.data import FederatedData
from fedlpl.metrics import risks as risk_rules
from fedlpl.models.random_layers import global_seed
from fedlpl.preparation import deployment, fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.secrets import secret_notices
from fedlpl.results.assessment import Assessment
from fedlpl.results.simulation import Failure
from fedlpl.runtime.tasks import Tasks, start_tasks
from fedlpl.sources.app.source import RecordedApp
from fedlpl.sources.app.twin import FREE_IN_AN_APP, Twin, twin_of
from fedlpl.sources.base import System
from fedlpl.sources.live import Simulation
from fedlpl.storage import container

_RARE = 0.4  # of an even share; under it, always giving another label is accurate
_BEFORE_A_SEARCH = 0.2  # of the work on an app, for the progress bar
_LIMITS = {"max_membership", "accept", "name", "min_metric"}


@dataclass(frozen=True)
class AssessPlan:
    """A checked assessment: its settings, the study that they make, and that study laid out."""

    assess: Assess
    study: Study
    prepared: PreparedStudy


def plan(assess: Assess, known_problems: Sequence[str] = ()) -> AssessPlan:
    """Check an assessment, and lay out the system as described. Raises one InputError."""
    given = assess.given()
    ordinary = {} if assess.sharing.activations else {"game": "natural"}
    refused = [
        f"{flag(name)} cannot be used here: assess chooses its own games; use fedlpl simulate"
        for name in Assess.REFUSED
        if name in given
        and given[name] not in (Study.model_fields[name].default, ordinary.get(name))
    ]
    if not assess.probes:
        refused.append("--probes 0 leaves the make-up unasked; raise it")
    kept = Study.model_fields.keys() - {*Assess.REFUSED, "max_run_gain"}
    settings = {name: value for name, value in given.items() if name in kept}
    study = Study(**{"defense": "none"} | settings | ordinary)
    prepared = prepare(study, [*known_problems, *refused])
    if names := prepared.data.dataset.possible_people:
        raise InputError(
            f"{listed(names, 3)} may say whose record a row is, and every answer about a person "
            f"depends on that; pass --group {shlex.quote(names[0])}, or --group none if each row "
            "is a different person"
        )
    if study.metric is None and _has_a_rare_label(prepared.data):
        study = Study(**study.given() | {"metric": "auroc"})
        prepared = prepare(study, dataset=prepared.data.dataset)
    of_the_batches = {*secret_notices(prepared)} - {*secret_notices(prepared.on_the_whole_run())}
    dataset = prepared.data.dataset
    notices = tuple(notice for notice in dataset.notices if notice not in of_the_batches)
    prepared = prepared.with_data(dataset=replace(dataset, notices=notices))
    return AssessPlan(assess, study, prepared.on_the_whole_run())


def assess(planned: AssessPlan, progress: Progress = unheard) -> Assessment:
    """Assess a study: search if it names no defense, attack, and see what the models are worth."""
    settings, prepared, dataset = planned.assess, planned.prepared, planned.prepared.data.dataset
    workers = run_workers(prepared)
    with start_tasks(
        settings.engine, workers, prepared.device_choice, dataset, settings.ray_address
    ) as tasks:
        trainings = Trainings(dataset, planned.study, prepared, tasks, progress)
        found = trainings.examined(settings, list(prepared.defenses))
    if settings.resume:
        trainings.runner.note_resumed()
    return _concluded(Simulation(prepared), found, settings)


def assess_app(settings: AssessApp, showing: Showing = unshown) -> Assessment:
    """Assess the trace of a user's own app. Given its clients' records, search for a defense."""
    if faults := settings.refused(AssessApp.REFUSED, "is for fedlpl attack"):
        raise InputError(faults)
    if container.find(settings.folder)[1].origin == "simulation":
        raise InputError(
            f"{settings.folder} is a simulation's trace; give fedlpl assess that study's flags "
            "in its place, so that it can try defenses too"
        )
    app = open_trace(settings, showing)
    assert isinstance(app, RecordedApp)
    if settings.metric is None and _has_a_rare_label(app.data):
        app.settings = app.settings.model_copy(update={"metric": "auroc"})
    with global_seed(settings.seed), showing(1) as progress:
        twin = None if settings.defense else twin_of(app)  # a claim is the one thing to assess
        share = _BEFORE_A_SEARCH if isinstance(twin, Twin) else 1
        report = within(progress, app.doing(app.defenses[0]), 0, share)
        key, runner = (
            fingerprints.digest(["assess", repr(app.identity()), str(app.device)]),
            Runner(Tasks(app), settings.timeout, ()),
        )
        outcomes = runner.outcomes(_of_an_app, Outcome[Assessed], [(key, None)], report)
        found = Examined(dict(zip(app.defenses, outcomes, strict=True)))
        if isinstance(twin, Twin):
            searched = _searched(
                twin, key, settings, lambda x, y: progress(x, share + (1 - share) * y)
            )
            found = replace(searched, outcomes=found.outcomes | searched.outcomes)
        elif twin:
            app.run.note(f"no defense was searched for, as {twin}")
    if settings.resume:
        runner.note_resumed()
    return _concluded(app, found, settings)


def _of_an_app(app: RecordedApp, _: None) -> Assessed:
    try:
        return assessed(app)
    except RefutedError as error:  # a claim whose noise is there, and whose clipping may not be
        assert app.claim
        reason = (
            f"{str(error).partition('. ')[0]}; check the clipping, and that people have one row"
        )
        app.claim = app.claim.model_copy(update={"verdict": "contradicted", "reasons": [reason]})
        return assessed(app)


def _searched(twin: Twin, key: str, settings: AssessApp, progress: Progress) -> Examined:
    """The app's model and its way of stepping stay as they are."""
    fixed = {name: x for name, x in twin.study.given().items() if name not in FREE_IN_AN_APP}
    limits = {name: x for name, x in settings.given().items() if name in Limits.model_fields}
    prepared = twin.prepare(twin.study)
    trainings = Trainings(twin, twin.study, prepared, Tasks(twin), progress, key)
    return trainings.examined(Assess(**fixed | limits), [])


def _has_a_rare_label(data: FederatedData) -> bool:
    """Say so only where AUROC can judge in the place of accuracy."""
    shares = np.bincount(data.labels.codes[data.public], minlength=data.classes) / len(data.public)
    held_out, metrics = np.unique(data.labels.codes[data.split.held_out]), data.records.loss.metrics
    is_rare = shares.min() < _RARE / data.classes and data.records.loss.predicts_labels
    return bool(is_rare and len(held_out) > 1 and metrics[0] == "accuracy" and "auroc" in metrics)


def _concluded(system: System, examined: Examined, settings: Assess | AssessApp) -> Assessment:
    """Hold the evidence to the user's limits, and recommend."""
    failures = [
        Failure(defense=defense, seed=settings.seed, cause=outcome.failure)
        for defense, outcome in examined.outcomes.items()
        if outcome.failure
    ]
    if not (found := [each.run for each in examined.outcomes.values() if each.run]):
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
    said = system.description(found[:1])
    limits = settings.model_dump(mode="json", include=_LIMITS) | {"max_run_gain": settings.bits}
    result = Assessment(
        **said | {"study": said["study"] | limits, "command": settings.command()},
        runs=runs,
        failures=failures,
        risks=risks,
        recommended=None,
        proved=False,
        useful=[run.defense for run in useful],
        sites=said["data"].sites,
        digests={
            "data": fingerprints.table_sha256(system.data),
            "software": fingerprints.of_software(),
        },
        date=datetime.date.today().isoformat(),
        **examined.fields,
    )
    chosen = risk_rules.best_proved(result, settings.accept)
    offered = risk_rules.best_proved(result, (*settings.accept, "make-up"))
    advice = {"recommended": chosen, "proved": chosen is not None}
    result = result.model_copy(update=advice | {"offered": None if offered == chosen else offered})
    if (system_of := examined.systems.get(chosen or "")) is None:
        return result
    return result.holding(deployment.study_file(*system_of))
