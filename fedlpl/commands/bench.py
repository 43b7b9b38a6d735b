"""`fedlpl bench`: attacks on real clients' messages, scored beside blind guesses.

`fedlpl attack --attack` puts the same questions to a trace.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from typing import Any

from fedlpl.attacks.base import Attack
from fedlpl.attacks.registry import parse_attack
from fedlpl.commands.bench_plan import BenchPlan, Case, condition_of, question_for
from fedlpl.commands.runner import Outcome, Progress, Runner, WithArrays, unheard, within
from fedlpl.common.arrays import concatenated
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import Study
from fedlpl.core import Game, Question, Source
from fedlpl.data.dataset import Dataset
from fedlpl.defenses.chain import Chain
from fedlpl.errors import InputError, RunError
from fedlpl.federation.data import FederatedData
from fedlpl.games.people import scores_of
from fedlpl.measure import measure
from fedlpl.metrics.judge import as_one, judge
from fedlpl.metrics.means import Trial, TrialLog, leakage_scores
from fedlpl.preparation import fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.summary import data_summary
from fedlpl.results.benchmark import (
    Benchmark,
    Condition,
    Entry,
    Example,
    Pairs,
    Recovered,
    Score,
    Skipped,
)
from fedlpl.results.simulation import Leakage, Unscored, WholeRun
from fedlpl.runtime.tasks import Tasks, start_tasks
from fedlpl.sources.base import System
from fedlpl.sources.live import Frozen, Simulation, Snapshot

_TRIALS_IN_A_JOB = 5  # of a search on a table; setting up would cost too much for fewer
_CHOSEN = (
    "the rows were chosen with --rows, so the scores hold for them alone; the attacker's own "
    "records lack them and any others of the same people"
)


class Attacked(WithArrays):
    """What some trials of one attack found, and the CPU `seconds` that they took."""

    scores: list[Score] = []
    log: TrialLog | None = None
    pairs: Pairs | None = None
    notices: list[str] = []
    seconds: float = 0.0


class _Sheet:
    """Gathers a benchmark's rows, examples and notices, condition by condition."""

    def __init__(self, with_examples: bool, several_models: bool = False) -> None:
        self._with_examples, self._several_models = with_examples, several_models
        self.results, self.examples, self.notices = list[Entry](), list[Example](), list[str]()
        self.arrays: list[Recovered] = []

    def add(
        self,
        condition: Condition,
        game: Game,
        data: FederatedData,
        parts: Sequence[Attacked],
        accuracy: float | None = None,
    ) -> None:
        """Join the parts of one condition's trials. `accuracy` is that of its trained model."""
        logs, scores = [part.log for part in parts if part.log], parts[0].scores
        trials = [trial for log in logs for trial in log.trials]
        if len(logs) > 1:
            doubt = next((log.doubt for log in logs if log.doubt), None)
            finished = next((log for log in logs if log.noiseless or log.bounds), logs[0])
            void = next((log.void for log in logs if log.void), None)
            joined = finished.model_copy(update={"trials": trials, "doubt": doubt, "void": void})
            scores = scores_of(joined, data)
        causes = [trial.failure for trial in trials if trial.failure]
        failed = Score(risk=game.risk, metric=game.headline(data))
        scores = scores or [judge(failed, next(iter(causes), "nothing was scored"))]
        self.results += _with_row_verdicts(
            [
                Entry(
                    **dict(score) | dict(condition),
                    headline=score.metric == scores[0].metric,
                    failed_trials=len(causes),
                    cause=causes[0] if causes else None,
                    model_accuracy=accuracy,
                    seconds=sum(part.seconds for part in parts)
                    / (len(trials) or score.trials or 1),
                )
                for score in scores
            ]
        )
        where = f"on {condition.data} through {condition.model}, " if self._several_models else ""
        self.notices += [where + notice for part in parts for notice in part.notices]
        if not self._with_examples:
            return
        if pairs := [part.pairs for part in parts if part.pairs]:
            first = reduce(Pairs.followed_by, pairs)
            self.examples.append(Example(condition=condition, **dict(first)))
        if arrays := concatenated(part.arrays for part in parts):
            self.arrays.append(Recovered(condition, **arrays))

    def benchmark(self, runner: Runner, **description: Any) -> Benchmark:
        """Return the result, given the fields that say what was studied."""
        return Benchmark(
            version=version("fedlpl"),
            **description,
            results=self.results,
            notices=list(dict.fromkeys(self.notices)),
            examples=self.examples,
            cells_computed=runner.computed,
            cells_reused=runner.reused,
        ).holding(self.arrays)


def _with_row_verdicts(entries: Sequence[Entry]) -> list[Entry]:
    """Give one condition's entries one verdict for each thing that they are about."""
    judged: dict[int, Entry] = {}
    for topic in {(entry.risk, entry.about) for entry in entries}:
        row = {at: x for at, x in enumerate(entries) if (x.risk, x.about) == topic}
        shown = {"shown_by": [x.metric for x in row.values() if x.verdict == "leaks"]}
        alike = (entry.model_copy(update=shown) for entry in as_one([*row.values()]))
        judged |= dict(zip(row, alike, strict=True))
    return [judged[at] for at in range(len(entries))]


def run(planned: BenchPlan, progress: Progress = unheard) -> Benchmark:
    """Run a plan as cached tasks: first the training that its cases need, and then their trials."""
    bench, cases = planned.bench, planned.cases
    data = [prepared.data for prepared in planned.prepared_studies]
    spans = [list(_spans(case.question, data[case.data].modality.heavy)) for case in cases]
    held_still = [case for case in cases if not case.question.game.follows_training]
    training = {x.fingerprint: (x.study, x.data) for x in held_still if x.condition.rounds}
    total = len(training) + sum(map(len, spans))

    # At fixed weights only a few clients answer at a time.
    trains = [planned.prepared_studies[place] for _, place in training.values()]
    workers, datasets = run_workers(*trains) if trains else bench.workers, [x.dataset for x in data]
    choices = {prepared.device_choice for prepared in planned.prepared_studies}
    device = "cpu" if choices == {"cpu"} else bench.device
    with start_tasks(bench.engine, workers, device, datasets, bench.ray_address) as tasks:
        runner, models = Runner(tasks, bench.timeout), {}
        if training:
            asked = [(f"training {key}", job) for key, job in training.items()]
            report = within(progress, "training", 0, 1 / total)
            done = runner.outcomes(_trained, Outcome[Snapshot], asked, report)
            models = dict(zip(training, done, strict=True))
        stages = [models.get(case.fingerprint, Outcome[Snapshot]()) for case in cases]
        places = [
            (at, span) for at in range(len(cases)) for span in spans[at] if not stages[at].failure
        ]
        places.sort(key=lambda place: -_effort(cases[place[0]], data))
        jobs = [_job(cases[at], span, stages[at].run) for at, span in places]
        report = within(progress, "attacking", len(training) / total, 1 / total)
        found = runner.outcomes(_on_clients, Outcome[Attacked], jobs, report)
    if bench.resume:
        runner.note_resumed()
    outcomes = dict(zip(places, found, strict=True))
    sheet = _Sheet(not bench.no_examples, several_models=len(data) > 1)
    for at, (case, stage) in enumerate(zip(cases, stages, strict=True)):
        untrained, game = (
            Outcome[Attacked](failure=f"in training, {stage.failure}"),
            case.question.game,
        )
        parts = [_or_failed(outcomes.get((at, span), untrained), game, span) for span in spans[at]]
        sheet.add(
            case.condition, game, data[case.data], parts, stage.run.accuracy if stage.run else None
        )
    conditions = [case.condition for case in cases]
    if any(getattr(case.question.game, "chosen", ()) for case in cases):
        sheet.notices.append(_CHOSEN)
    sheet.notices += _assumed(x for each in planned.prepared_studies for x in each.defenses.items())
    summaries = [data_summary(prepared) for prepared in planned.prepared_studies]
    return sheet.benchmark(
        runner,
        command=bench.command(),
        study=bench.shown(exclude=bench.REFUSED),
        data=[each for at, each in enumerate(summaries) if each not in summaries[:at]],
        threat_model=_threat_model(conditions, data, len(held_still) < len(cases)),
        skipped=planned.skipped,
    )


def of_trace(system: System, settings: AttackSettings, progress: Progress = unheard) -> Benchmark:
    """Attack a trace. Raises InputError, before any long work, if no attack can be run on it."""
    cases, skipped, name = (
        list[tuple[Condition, Question]](),
        list[Skipped](),
        system.data.dataset.name,
    )
    sources, attacks = [system.source(x) for x in system.defenses], attacks_of(settings)
    for (spec, named), source in itertools.product(attacks.items(), sources):
        attack = named.reading(source.knowledge.plan.sharing.activations)
        question = question_for(system, attack, range(settings.trials or system.trials))
        if reason := next(source.obstacles(question), None):
            defense = source.defense if len(sources) > 1 else None
            skipped.append(Skipped(attack=spec, defense=defense, data=name, reason=reason))
        else:
            cases.append((condition_of(system, source, spec, attack, system.rounds), question))
    if not cases:
        raise InputError(
            dict.fromkeys(f"--attack {each.attack}: {each.reason}" for each in skipped)
        )
    runner, sheet = Runner(Tasks(system), settings.timeout, ()), _Sheet(not settings.no_examples)
    identity = repr(system.identity()) + fingerprints.of_objects(settings) + str(system.device)
    for place, (condition, question) in enumerate(cases):
        doing = f"attacking with {condition.attack}"
        report = within(progress, doing, place / len(cases), 1 / len(cases))
        job = _key(identity + condition.defense, question), (condition.defense, question)
        (outcome,) = runner.outcomes(_on_a_trace, Outcome[Attacked], [job], report)
        assert outcome.run is not None
        if rounds := outcome.run.log.rounds if outcome.run.log else []:
            condition = condition.model_copy(update={"rounds": max(rounds[0] - 1, 0)})
            up_to = f" to {rounds[-1]}" if rounds[-1] > rounds[0] else ""
            sheet.notices.append(f"single messages were taken from round {rounds[0]}{up_to}")
        sheet.add(condition, question.game, system.data, [outcome.run])
    if settings.resume:
        runner.note_resumed()
    sheet.notices += _assumed((x.defense, x.knowledge.protocol.defense) for x in sources)
    games, conditions = [question.game for _, question in cases], [each for each, _ in cases]
    words = list(dict.fromkeys(line for game in games for line in system.threat_model(game)))
    of_the_run = any(game.follows_training for game in games)
    return sheet.benchmark(
        runner,
        command=settings.command(),
        study=system.description()["study"],
        data=[system.data_summary(games)],
        threat_model=words or _threat_model(conditions, [system.data], of_the_run),
        skipped=skipped,
    )


def attacks_of(settings: AttackSettings) -> dict[str, Attack]:
    """Return those that `--attack` names, or raise all their faults."""
    problems = Problems()
    attacks = problems.each(parse_attack, settings.attack)
    if problems.found:
        raise InputError(problems.found)
    return attacks


def attacked(source: Source, question: Question, started: float) -> Attacked:
    """Put one question to a source. Its work `started` at this CPU time."""
    (answer,) = measure(source, [question]).answers
    scores = leakage_scores(answer.of(Leakage) or answer.of(WholeRun)) or answer.of(Score)
    unscored = [f"{each.property} is not scored: {each.reason}" for each in answer.of(Unscored)]
    if not (scores or (answer.trials and answer.trials.trials)):
        raise RunError("; ".join(unscored) or "no message had any record to attack")
    return Attacked(
        scores=scores,
        log=answer.trials,
        pairs=next(iter(answer.of(Pairs)), None),
        arrays=dict(answer.arrays),
        notices=[*answer.notices, *unscored],
        seconds=time.process_time() - started - answer.scoring_seconds,
    )


def _trained(datasets: Sequence[Dataset], job: tuple[Study, int]) -> Snapshot:
    system = Simulation(prepare(job[0], dataset=datasets[job[1]]).unstaged())
    return Snapshot.of(measure(system.source(system.defenses[0]), []).source.trained)


def _on_clients(datasets: Sequence[Dataset], job: tuple[Case, Snapshot | None]) -> Attacked:
    (case, snapshot), started = job, time.process_time()
    prepared = prepare(case.study, dataset=datasets[case.data])
    if not case.question.game.follows_training:
        return attacked(Frozen(prepared, case.question, snapshot), case.question, started)
    source = Simulation(prepared.unstaged()).source(case.condition.defense)
    return attacked(source, case.question, started)


def _on_a_trace(system: System, job: tuple[str, Question]) -> Attacked:
    started = time.process_time()
    return attacked(system.source(job[0]), job[1], started)


def _spans(question: Question, heavy: bool) -> Iterator[range]:
    """Cut a search's trials into jobs, so that the workers share them."""
    trials = question.game.trials
    few = 1 if heavy else min(_TRIALS_IN_A_JOB, math.ceil(len(trials) / 2))
    size = few if question.attack.searches else len(trials)
    return (trials[at : at + size] for at in trials[::size])


def _job(
    case: Case, span: range, snapshot: Snapshot | None
) -> tuple[str, tuple[Case, Snapshot | None]]:
    question = Question(replace(case.question.game, trials=span), case.question.attack)
    return _key(case.fingerprint, question), (replace(case, question=question), snapshot)


def _key(source: str, question: Question) -> str:
    game, attack = question
    own = type(attack).__qualname__, attack.model_dump_json(), fingerprints.of_plug_ins(attack)
    return fingerprints.digest([source, *own, repr(game.trials)])


def _effort(case: Case, data: Sequence[FederatedData]) -> int:
    """Return a job's rough cost. Long ones go first, and short ones fill the gaps at the end."""
    slow = [case.question.attack.searches, data[case.data].modality.heavy]
    return int((case.condition.records + 8) * 10 ** sum(slow))


def _or_failed(outcome: Outcome[Attacked], game: Game, span: range) -> Attacked:
    """A job that failed is so many failed trials."""
    count = 1 if game.follows_training else len(span)
    failed = TrialLog(risk=game.risk, trials=[Trial(failure=outcome.failure)] * count)
    return outcome.run or Attacked(log=failed)


def _assumed(defenses: Iterable[tuple[str, Chain]]) -> list[str]:
    return [f"under {spec}, {x}" for spec, own in dict(defenses).items() for x in own.assumptions]


def _threat_model(
    conditions: Sequence[Condition], datasets: Sequence[FederatedData], of_the_run: bool = False
) -> list[str]:
    """Say what the attacker sees and knows, where some game may be one `of_the_run`."""
    lines = [
        "The attacker is the server. In each trial it gets one message that a Flower client sent "
        "after its defense, or under secure aggregation the sum of all the clients' messages.",
        "It knows the model, the encoding of its inputs, the batch size, the learning rate and the "
        "defense. It is not told the clients' noise, their private layers, or a batch's labels "
        "(but for the property attack, which is scored beyond them).",
    ]
    for data in datasets:
        lines.append(
            f"Of {data.dataset.name} it has {len(data.split.attacker):,} records of its "
            "own, none of them a client's. The blind guesses have the same."
        )
    if any(condition.server == "malicious" for condition in conditions):
        lines.append(
            "A malicious server also chooses the weights (trap-weights) or adds a layer (imprint), "
            "and the client does not check. Those results are listed apart."
        )
    if of_the_run:
        lines.append("In a game about the whole run, it gets every round of an ordinary training.")
    return list(dict.fromkeys(lines))
