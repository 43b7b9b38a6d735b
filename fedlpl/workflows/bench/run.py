"""Runs a plan as cached tasks: first the training that its cases need, and then their trials."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version

from fedlpl.federation.scenario import Scenario
from fedlpl.metrics.judge import judge
from fedlpl.metrics.means import Trial, leakage_scores
from fedlpl.preparation import fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.summary import data_summary
from fedlpl.results.benchmark import Benchmark, Entry, Example, Score
from fedlpl.runtime.tasks import start_tasks
from fedlpl.sources.frozen import Snapshot
from fedlpl.workflows.bench import trials
from fedlpl.workflows.bench.plan import BenchPlan, Case
from fedlpl.workflows.bench.threat_model import threat_model
from fedlpl.workflows.bench.trials import AttackTask, TimedFindings
from fedlpl.workflows.pipeline import Progress
from fedlpl.workflows.tasks import CachedTasks, Outcome

_TRIALS_IN_A_JOB = 5  # of a search on a table; setting up would cost too much for fewer


def run(planned: BenchPlan, progress: Progress = lambda doing, done: None) -> Benchmark:
    bench, cases = planned.bench, planned.cases
    datasets = [scenario.dataset for scenario in planned.scenarios]
    heavy = [planned.scenarios[case.data].modality.heavy for case in cases]
    spans = [list(_spans(*each)) for each in zip(cases, heavy, strict=True)]
    held_still = [case for case in cases if not case.game.follows_training]
    training = {x.fingerprint: (x.study, x.data) for x in held_still if x.condition.rounds}
    ticks, total = itertools.count(1), len(training) + sum(map(len, spans))

    def ticking(doing: str) -> Callable[[], None]:
        progress(doing, 0.0 if doing == "training" else len(training) / total)
        return lambda: progress(doing, next(ticks) / total)

    # At fixed weights only a few clients answer at a time.
    trains = [planned.scenarios[data] for _, data in training.values()]
    workers = run_workers(*trains) if trains else bench.workers
    with start_tasks(bench.engine, workers, bench.device, datasets, bench.ray_address) as tasks:
        store, models = CachedTasks(tasks), {}
        if training:
            asked = [(f"training {key}", job) for key, job in training.items()]
            done = store.answers(trials.trained, Outcome[Snapshot], asked, ticking("training"))
            models = dict(zip(training, done, strict=True))
        stages = [models.get(case.fingerprint) for case in cases]
        jobs = [
            (place, _job(cases[place], span, stage))
            for place, stage in enumerate(stages)
            for span in spans[place]
            if not (stage and stage.failure)
        ]
        jobs.sort(key=lambda job: -_effort(cases[job[0]], heavy[job[0]]))
        asked_for = [job for _, job in jobs]
        found = store.answers(
            trials.attacked, Outcome[TimedFindings], asked_for, ticking("attacking")
        )
    if bench.resume:
        store.note_resumed()

    results, examples, notices = [], [], []
    for place, (case, stage) in enumerate(zip(cases, stages, strict=True)):
        own = [each for (whose, _), each in zip(jobs, found, strict=True) if whose == place]
        if stage and stage.failure:
            own = [Outcome[TimedFindings](failure=f"in training, {stage.failure}")] * len(
                spans[place]
            )
        parts = _findings(own, spans[place])
        results += entries(case, parts, stage.run if stage else None, planned.scenarios[case.data])
        notices += [notice for part in parts for notice in part.notices]
        if parts[0].pairs and not bench.no_examples:
            examples.append(Example(condition=case.condition, **dict(parts[0].pairs)))
    return Benchmark(
        version=version("fedlpl"),
        command=bench.command(),
        study=bench.shown(exclude=bench.REFUSED),
        data=[data_summary(scenario) for scenario in planned.scenarios],
        threat_model=threat_model(
            [case.condition for case in cases], planned.scenarios, len(held_still) < len(cases)
        ),
        results=results,
        skipped=planned.skipped,
        notices=list(dict.fromkeys(notices)),
        examples=examples,
        cells_computed=store.computed,
        cells_reused=store.reused,
    )


def _spans(case: Case, heavy: bool) -> Iterator[range]:
    trials = case.game.trials
    few = 1 if heavy else min(_TRIALS_IN_A_JOB, math.ceil(len(trials) / 2))
    size = few if case.attack.searches else len(trials)
    return (trials[at : at + size] for at in trials[::size])


def _job(case: Case, span: range, stage: Outcome[Snapshot] | None) -> tuple[str, AttackTask]:
    attack = case.attack
    own = type(attack).__qualname__, attack.model_dump_json(), fingerprints.of_plug_ins(attack)
    key = fingerprints.digest([case.fingerprint, *own, repr(span)])
    return key, AttackTask(
        case.study, case.data, replace(case.game, trials=span), attack, stage.run if stage else None
    )


def _effort(case: Case, heavy: bool) -> int:
    """Roughly. Long jobs go first, so that short ones fill the gaps at the end."""
    return (case.condition.records + 8) * (1 + 9 * case.attack.searches) * (1 + 9 * heavy)


def _findings(
    outcomes: Sequence[Outcome[TimedFindings]], spans: list[range]
) -> list[TimedFindings]:
    """A job that failed is so many failed trials."""
    return [
        each.run or TimedFindings(trials=[Trial(failure=each.failure)] * len(span))
        for each, span in zip(outcomes, spans, strict=True)
    ]


def entries(
    case: Case, parts: Sequence[TimedFindings], model: Snapshot | None, scenario: Scenario
) -> list[Entry]:
    every = [trial for part in parts for trial in part.trials]
    causes = [trial.failure for trial in every if trial.failure]
    metric = case.game.headline(scenario)
    failed = judge(
        Score(risk=case.game.risk, metric=metric), next(iter(causes), "nothing was scored")
    )
    doubt = next((part.doubt for part in parts if part.doubt), None)
    finished = next((part for part in parts if part.noiseless or part.bounds), parts[0])
    joined = finished.model_copy(update={"trials": every, "doubt": doubt})
    scores = leakage_scores(parts[0].leakage) or joined.scores(case.game.risk) or [failed]
    return [
        Entry(
            **dict(case.condition),
            **dict(score),
            headline=score.metric == scores[0].metric,
            failed_trials=len(causes),
            cause=causes[0] if causes else None,
            model_accuracy=model.accuracy if model else None,
            seconds=sum(part.seconds for part in parts) / (len(every) or score.trials),
        )
        for score in scores
    ]
