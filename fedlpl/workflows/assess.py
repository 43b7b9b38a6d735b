"""`fedlpl assess`: one cached task for each defense, which asks all four questions of one run."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedlpl.common.words import counted, listed
from fedlpl.config.fields import flag
from fedlpl.config.study import Assess, Limits, Study
from fedlpl.data.dataset import Dataset
from fedlpl.errors import DivergenceError, InputError, RunError
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.scenario import Scenario
from fedlpl.games.assessing import Assessing
from fedlpl.games.base import Game
from fedlpl.games.registry import parse_game
from fedlpl.metrics import risks as risk_rules
from fedlpl.metrics.leakage import References
from fedlpl.metrics.refutation import check_rebuilt
from fedlpl.preparation import fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.own_model import version_of
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.secrets import secret_notices
from fedlpl.preparation.summary import description
from fedlpl.results.assessment import Assessment, Risk
from fedlpl.results.base import Part
from fedlpl.results.simulation import Failure, Run
from fedlpl.runtime.gauges import Gauge, gauges
from fedlpl.runtime.tasks import start_tasks
from fedlpl.sources.live import Live
from fedlpl.workflows.pipeline import Pipeline, Progress
from fedlpl.workflows.scoring import Played
from fedlpl.workflows.tasks import CachedTasks, Outcome

_OTHER_SEEDS = 3  # that a noisy training is repeated on


@dataclass(frozen=True)
class AssessPlan:
    assess: Assess
    study: Study
    scenario: Scenario


class Assessed(Part):
    """One defense's run and its evidence, before any limit is applied. `bound` is in bits."""

    run: Run
    risks: list[Risk]
    bound: float | None


def plan(assess: Assess, known_problems: Sequence[str] = ()) -> AssessPlan:
    """Raises one InputError with every fault."""
    given = assess.given()
    refused = [
        f"{flag(name)} cannot be used here: assess chooses its own games; use fedlpl simulate"
        for name in Assess.REFUSED
        if given.get(name, default := Study.model_fields[name].default) != default
    ]
    refused += ["--probes 0 leaves the make-up unasked; raise it"] * (not assess.probes)
    kept = Study.model_fields.keys() - {*Assess.REFUSED, "max_run_gain"}
    settings = {name: value for name, value in given.items() if name in kept}
    settings |= {} if assess.sharing.activations else {"game": "natural"}
    study = Study(**{"defense": "none"} | settings)
    scenario = prepare(study, [*known_problems, *refused])
    if names := scenario.dataset.possible_people:
        raise InputError(
            f"{listed(names, 3)} may say whose record a row is, and every answer about a person "
            f"depends on that; pass --group {shlex.quote(names[0])}, or --group none if each row "
            "is a different person"
        )
    if assess.defense is None:
        offered = ["dp-sgd:epsilon=1", f"distributed-dp:gain={assess.bits:g}"]
        if scenario.people is not None:
            offered.insert(1, "dp-sgd:epsilon=1,unit=person")
        tries = (study.model_copy(update={"defense": (spec,)}) for spec in offered)
        suited = [Problems().attempt(prepare, each, (), scenario.dataset) for each in tries]
        specs = ["none", *(spec for spec, fits in zip(offered, suited, strict=True) if fits)]
        study = study.model_copy(update={"defense": tuple(specs)})
        scenario = prepare(study, dataset=scenario.dataset)
    unplayed = {*secret_notices(replace(scenario, unprobed=()), parse_game(scenario.study))}
    notices = [notice for notice in scenario.dataset.notices if notice not in unplayed]
    scenario = replace(scenario, dataset=replace(scenario.dataset, notices=tuple(notices)))
    return AssessPlan(assess, study, replace(scenario, properties=[], unscored=[]))


def assess(planned: AssessPlan, progress: Progress = lambda doing, done: None) -> Assessment:
    settings, scenario, specs = planned.assess, planned.scenario, list(planned.scenario.defenses)
    shared = fingerprints.of_scenario(scenario), version_of(planned.study.model)
    studies = [planned.study.model_copy(update={"defense": (spec,)}) for spec in specs]
    keys = (
        fingerprints.digest(
            ["assess", *shared, fingerprints.of_plug_ins(defense), fingerprints.of_study(study)]
        )
        for defense, study in zip(scenario.defenses.values(), studies, strict=True)
    )
    doing = f"training and attacking under {counted(len(specs), 'configuration')}"
    start = start_tasks(
        settings.engine,
        run_workers(scenario),
        settings.device,
        scenario.dataset,
        settings.ray_address,
    )
    with start as tasks, gauges(len(specs), partial(progress, doing)) as (shares, finished):
        store, jobs = (
            CachedTasks(tasks),
            list(zip(keys, zip(studies, shares, strict=True), strict=True)),
        )
        # The defended ones take longest, so they start first.
        outcomes = store.answers(assessed, Outcome[Assessed], jobs[::-1], finished)[::-1]
    if settings.resume:
        store.note_resumed()
    failures = [
        Failure(defense=spec, seed=settings.seed, cause=each.failure)
        for spec, each in zip(specs, outcomes, strict=True)
        if each.failure
    ]
    if not (found := [each.run for each in outcomes if each.run]):
        raise RunError(f"no configuration finished; under {specs[0]}, {failures[0].cause}")
    said = description(scenario, Game()) | {"command": settings.command(), "failures": failures}
    return concluded(said, found, settings, scenario)


def concluded(
    said: dict[str, Any], found: Sequence[Assessed], limits: Limits, scenario: Scenario
) -> Assessment:
    """Judge the evidence by the limits. `said` has the fields that describe the system."""
    runs, risks = [each.run for each in found], [x for each in found for x in _risks(each, limits)]
    useful = [run for run in runs if risk_rules.beats_guessing(run, len(scenario.split.held_out))]
    recommended = risk_rules.recommendation(useful, risks)
    study = said["study"] | limits.model_dump(include=set(Limits.model_fields))
    return Assessment(
        **said | {"study": study | {"max_run_gain": limits.bits}, "runs": runs},
        risks=risks,
        recommended=recommended,
        proved=recommended is not None,
        useful=[run.defense for run in useful],
        sites=said["data"].sites,
        digests={
            "data": fingerprints.table_sha256(scenario),
            "software": fingerprints.of_software(),
        },
    )


def assessed(dataset: Dataset, task: tuple[Study, Gauge]) -> Assessed:
    study, gauge = task
    source = Live(replace(prepare(study, dataset=dataset), properties=[], unscored=[]))
    plain = Pipeline.of(source)
    game = Assessing(plain.game)

    def finish(played: Played) -> Assessed:
        job, risks, bounds = played.job, [], Bounds(played.job)
        for name, asked in game.asked.items():
            if name in job.plan.sharing.unprotected:
                risks.append(risk_rules.in_the_clear(job.spec, name))
            elif isinstance(asked, str):
                risks.append(risk_rules.untested(job.spec, name, asked))
            else:
                found = asked[1].score(References())
                check_rebuilt(scores := found.scores(name), bounds.membership)
                risk = risk_rules.of_scores(job.spec, name, asked[0], scores)
                example = found.pairs if study.examples else None
                risks.append(risk.model_copy(update={"example": example}))
        return Assessed(run=played.score()[0], risks=risks, bound=bounds.of_labels())

    rounds = source.scenario.plan.rounds
    result = replace(plain, game=game).play(finish, None, lambda number: gauge.set(number / rounds))
    run = plain.controlled(result.run)
    # Noise alone can point a model the right way, but not on seed after seed.
    if run.guarantees and risk_rules.beats_guessing(run, len(source.scenario.split.held_out)):
        seeds = range(study.seed + 1, study.seed + 1 + _OTHER_SEEDS)
        run = run.model_copy(update={"other_leads": [_lead(dataset, study, x) for x in seeds]})
    gauge.clear()
    return result.model_copy(update={"run": run})


def _lead(dataset: Dataset, study: Study, seed: int) -> float:
    """Return the model's lead over guessing on another seed, with nobody attacking."""
    unasked = study.model_copy(update={"seed": seed, "sensitive": ("none",)})
    try:
        source = Live(prepare(unasked, dataset=dataset))
        return Pipeline.of(source).play(lambda played: played.score()[0].lead())
    except (InputError, DivergenceError):  # this split left a site no rows, or the like
        return 0.0


def _risks(found: Assessed, settings: Limits) -> Iterator[Risk]:
    """A proof about a whole record covers its value as well as its presence."""
    yield risk_rules.make_up(found.run, settings.bits)
    for risk in found.risks:
        if risk.risk == "labels":
            risk = risk_rules.with_bound(risk, found.bound, settings.bits)
        else:
            risk = risk_rules.with_bound(risk, found.run.membership_bound, settings.max_membership)
        yield risk if risk.status == "leaks" else risk.model_copy(update={"example": None})
