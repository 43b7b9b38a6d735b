"""`fedlpl assess`: five questions, put to one run under each defense, or to a recorded app."""

import datetime
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from fedlpl.commands import usefulness
from fedlpl.commands.assess_risks import Assessed, assessed, held_to
from fedlpl.commands.attack import Showing, open_trace, unshown
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard
from fedlpl.commands.search import search
from fedlpl.commands.usefulness import SitesAlone, Trained
from fedlpl.common.words import counted, listed
from fedlpl.config.fields import flag
from fedlpl.config.study import Assess, AssessApp, Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import InputError, RunError
from fedlpl.metrics import risks as risk_rules
from fedlpl.models.random_layers import global_seed
from fedlpl.preparation import deployment, fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.secrets import secret_notices
from fedlpl.results.assessment import Assessment, SiteAlone
from fedlpl.results.simulation import Failure
from fedlpl.runtime.gauges import Gauge, gauges
from fedlpl.runtime.tasks import Tasks, start_tasks
from fedlpl.sources.base import System
from fedlpl.sources.live import Simulation
from fedlpl.storage import container

_OTHER_SEEDS, _CHEAP = 3, 3e10  # a costlier training is repeated so often only if it is noisy
_RARE = 0.4  # of an even share; under it, always giving another label is accurate
_SEARCH_SHARE, _ATTACK_SHARE, _USUAL_TRAININGS = 0.3, 0.55, 50  # for the progress bar
_LIMITS = {"max_membership", "accept", "name", "min_metric"}

T = TypeVar("T", bound=BaseModel)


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
    if study.metric is None and _has_a_rare_label(prepared):
        study = Study(**study.given() | {"metric": "auroc"})
        prepared = prepare(study, dataset=prepared.data.dataset)
    of_the_batches = {*secret_notices(prepared)} - {*secret_notices(_on_the_whole_run(prepared))}
    dataset = prepared.data.dataset
    notices = tuple(notice for notice in dataset.notices if notice not in of_the_batches)
    prepared = prepared.with_data(dataset=replace(dataset, notices=notices))
    return AssessPlan(assess, study, _on_the_whole_run(prepared))


def assess(planned: AssessPlan, progress: Progress = unheard) -> Assessment:
    """Assess a study: search if it names no defense, attack, and see what the models are worth."""
    settings, prepared, dataset = planned.assess, planned.prepared, planned.prepared.data.dataset
    studies = [planned.study.model_copy(update={"defense": (spec,)}) for spec in prepared.defenses]
    # No proof covers both the training and the activations, and their task is fitted anew.
    trains, further = not prepared.plan.sharing.activations, dict[str, Any]()
    workers = run_workers(prepared)
    with start_tasks(
        settings.engine, workers, settings.device, dataset, settings.ray_address
    ) as tasks:
        work = _Work(prepared, tasks, progress)
        if trains and settings.defense is None:
            found = search(settings, planned.study, prepared, work.tuned)
            studies, further["search"] = [*studies, *found.studies], found.search
        by_spec = {study.defense[0]: study for study in studies if study.defense}
        outcomes = dict(zip(by_spec, work.attacked(studies), strict=True))
        finished = {spec: outcome.run for spec, outcome in outcomes.items() if outcome.run}
        laid_out = {spec: prepare(by_spec[spec], dataset=dataset) for spec in finished}
        if trains and finished:
            further |= {"alone": work.alone(planned.study), "usefulness": []}
            for spec, evidence in finished.items():
                run = evidence.run
                others = work.repeated(by_spec[spec], laid_out[spec], bool(run.guarantees))
                # Noise alone can point a model the right way, but not on seed after seed.
                leads = [each.score - each.guessing if each else 0.0 for each in others]
                run = run.model_copy(update={"other_leads": leads if run.guarantees else []})
                outcomes[spec] = Outcome(run=evidence.model_copy(update={"run": run}))
                if trained := [*filter(None, others)]:
                    further["usefulness"].append(usefulness.pooled(spec, run.merit(), trained))
    if settings.resume:
        work.runner.note_resumed()
    terms = {spec: deployment.terms(each, spec) for spec, each in laid_out.items()}
    further["terms"] = {spec: own for spec, own in terms.items() if own}
    result = _concluded(Simulation(prepared), outcomes, settings, **further)
    if (chosen := result.recommended) is None:
        return result
    return result.holding(deployment.study_file(by_spec[chosen], laid_out[chosen]))


class _Work:
    """An assessment's trainings, each a cached task."""

    def __init__(self, prepared: PreparedStudy, tasks: Tasks, progress: Progress) -> None:
        self._prepared, self._progress = prepared, progress
        self._keys, self._tuned = fingerprints.TaskKeys(prepared), 0
        self.runner = Runner(tasks, prepared.study.timeout)

    def tuned(self, studies: Sequence[Study]) -> list[Trained | None]:
        """Return each one's scores on the tuning rows."""
        done = _SEARCH_SHARE * self._tuned / (self._tuned + _USUAL_TRAININGS / 3)
        self._progress("searching for a useful system within the limits", done)
        self._tuned += len(studies)
        jobs = [(self._keys.of(study, "tuned"), study) for study in studies]
        return self._unattacked(usefulness.on_tuning_rows, Outcome[Trained], jobs)

    def attacked(self, studies: Sequence[Study]) -> list[Outcome[Assessed]]:
        """Return the evidence on each."""
        doing = f"training and attacking under {counted(len(studies), 'configuration')}"

        def report(done: float) -> None:
            self._progress(doing, _SEARCH_SHARE + _ATTACK_SHARE * done)

        with gauges(len(studies), report) as (shares, finished):
            jobs = [(self._keys.of(x[0], "assess"), x) for x in zip(studies, shares, strict=True)]
            return self.runner.outcomes(_of_a_study, Outcome[Assessed], jobs, finished)

    def alone(self, study: Study) -> list[SiteAlone]:
        """Return what each site trains by itself, with the study's model or a linear one."""
        self._progress("training each site alone", _SEARCH_SHARE + _ATTACK_SHARE)
        plan, plain = self._prepared.plan, study.given() | {"defense": "none", "keep_local": ()}
        kinds = [Study(**plain)]
        if self._prepared.data.dataset.modality == "table" and study.model != "linear":
            sizes = {"clients": plan.clients, "batch_size": plan.batch_size}
            kinds.append(Study(**plain | sizes | {"model": "linear", "layer": None}))
        sites = usefulness.sites_to_train(self._prepared)
        jobs = [
            (self._keys.of(kind, "alone", str(some)), (kind, some))
            for kind in kinds
            for some in (sites[::2], sites[1::2])
        ]
        found = self._unattacked(usefulness.alone, Outcome[SitesAlone], jobs)
        return usefulness.best_alone([*filter(None, found)])

    def repeated(self, study: Study, prepared: PreparedStudy, noisy: bool) -> list[Trained | None]:
        """Return its scores on the held-out rows, with other seeds."""
        self._progress("training again on other seeds", (1 + _SEARCH_SHARE + _ATTACK_SHARE) / 2)
        count = _OTHER_SEEDS if noisy or usefulness.training_work(prepared) < _CHEAP else 1
        seeds = range(study.seed + 1, study.seed + 1 + count)
        jobs = [(self._keys.of(study, "repeated", str(seed)), (study, seed)) for seed in seeds]
        return self._unattacked(usefulness.on_held_out_rows, Outcome[Trained], jobs)

    def _unattacked(
        self,
        work: Callable[[Any, Any], T],
        kind: type[Outcome[T]],
        jobs: Sequence[tuple[str, Any]],
    ) -> list[T | None]:
        """A divergence is an answer. Any other failure would bend the advice, so it is raised."""
        outcomes = self.runner.outcomes(work, kind, jobs)
        if failed := next((each for each in outcomes if not each.lasts), None):
            raise RunError(f"a training with no attacker failed: {failed.failure}")
        return [outcome.run for outcome in outcomes]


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
        outcomes = runner.outcomes(assessed, Outcome[Assessed], [job])
    if settings.resume:
        runner.note_resumed()
    return _concluded(app, dict(zip(app.defenses, outcomes, strict=True)), settings)


def _on_the_whole_run(prepared: PreparedStudy) -> PreparedStudy:
    """Return the study with its secrets played for by the probes alone."""
    return replace(prepared, game=replace(prepared.game, secrets=(), unscored=()))


def _of_a_study(dataset: Dataset, job: tuple[Study, Gauge]) -> Assessed:
    study, gauge = job
    system = Simulation(_on_the_whole_run(prepare(study, dataset=dataset)))
    evidence = assessed(system, lambda number: gauge.set(number / system.rounds))
    gauge.clear()
    return evidence


def _has_a_rare_label(prepared: PreparedStudy) -> bool:
    """Say so only where AUROC can judge in the place of accuracy."""
    data = prepared.data
    shares = np.bincount(data.labels.codes[data.public], minlength=data.classes) / len(data.public)
    held_out = np.unique(data.labels.codes[data.split.held_out])
    is_rare = shares.min() < _RARE / data.classes
    return bool(is_rare and len(held_out) > 1 and prepared.study.objective == "classification")


def _concluded(
    system: System,
    outcomes: Mapping[str, Outcome[Assessed]],
    settings: Assess | AssessApp,
    **further: Any,
) -> Assessment:
    """Hold the evidence to the user's limits, and recommend."""
    failures = [
        Failure(defense=defense, seed=settings.seed, cause=outcome.failure)
        for defense, outcome in outcomes.items()
        if outcome.failure
    ]
    if not (found := [outcome.run for outcome in outcomes.values() if outcome.run]):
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
    said = system.description(found)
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
        **further,
    )
    chosen = risk_rules.best_proved(result, settings.accept)
    offered = risk_rules.best_proved(result, (*settings.accept, "make-up"))
    advice = {"recommended": chosen, "proved": chosen is not None}
    return result.model_copy(update=advice | {"offered": None if offered == chosen else offered})
