"""`compare`: sweeps defenses over strengths and seeds, and confirms which to ship."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedlpl.attacks.registry import own_attacker
from fedlpl.commands.cells import Cell, CellRun, Purpose, code_of, compute
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard
from fedlpl.config.fields import Given
from fedlpl.config.study import Study, Sweep
from fedlpl.data.partition import with_implied
from fedlpl.defenses.registry import DEFENSES, joined
from fedlpl.errors import InputError, RunError
from fedlpl.games.forecast import can_forecast
from fedlpl.metrics import pooling
from fedlpl.metrics.gate import gate
from fedlpl.metrics.risks import recommend
from fedlpl.metrics.shortlist import beaten, leaks_as_much, may_pass
from fedlpl.preparation import defaults, fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.reading import dataset_of
from fedlpl.preparation.secrets import kind_of
from fedlpl.preparation.summary import description
from fedlpl.results.simulation import (
    Compared,
    Comparison,
    Confirmation,
    Failure,
    Forecast,
    Gate,
    Run,
    Tuning,
)
from fedlpl.runtime.tasks import start_tasks

_FACTORS = (1.0, 1 / 3, 3.0)  # of the automatic learning rate; all that are measured try each
_WORTH_FORECASTS = 5  # configurations
_COSTS = {"training": 1, "forecast": 2, "attack": 4, "first attack": 6}  # for the progress bar
_MAX_CONFIGURATIONS = 500

_NUMBER = r"[0-9.]+(?:[eE][-+]?[0-9]+)?"
_LISTED = re.compile(rf"(?<==)({_NUMBER}(?:/{_NUMBER})+)(?=[,+]|$)")


@dataclass(frozen=True)
class SweepPlan:
    """A checked comparison: its settings, and the study that holds every configuration."""

    sweep: Sweep
    prepared: PreparedStudy


def plan(sweep: Sweep, known_problems: Sequence[str] = ()) -> SweepPlan:
    """Check a comparison and list its configurations. Raises one InputError with every fault."""
    problems = Problems(known_problems)
    if sweep.keep_trace:
        problems.add(["--keep-trace: compare keeps no trace; use fedlpl simulate"])
    if sweep.reuse_model:
        problems.add(["--reuse-model: compare caches its runs unasked; leave it out"])
    if sweep.sensitive == ("none",):
        problems.add(["--sensitive none leaves nothing to compare on; name an attribute"])
    specs, dataset = sweep.defense, None
    if specs is None and (dataset := Problems().attempt(dataset_of, sweep)):
        implied = Problems().attempt(with_implied, sweep, dataset) or sweep
        filled = Problems().attempt(defaults.with_defaults, implied, dataset)
        secrets = (filled and filled.sensitive) or ()
        hide = next((name for name in secrets if name in dataset.table.columns), None)
        records = kind_of(sweep).per_record
        specs = tuple(default_specs(records, sweep.sharing.activations, hide))
    if len(configurations := expanded(specs or ["none"])) > _MAX_CONFIGURATIONS:
        raise InputError(f"--defense names over {_MAX_CONFIGURATIONS} configurations; name fewer")
    study = sweep.model_copy(update={"defense": tuple(configurations)})
    prepared = prepare(study, problems.found, dataset)
    sizes = {"clients": prepared.plan.clients, "batch_size": prepared.plan.batch_size}
    if prepared.study.partition.startswith("by:") and prepared.data.sites:
        del sizes["clients"]  # each seed has one for every site that it leaves rows to train on
    lowered = {name: size for name, size in sizes.items() if size != getattr(sweep, name)}
    return SweepPlan(sweep.model_copy(update=lowered), prepared)


def compare(planned: SweepPlan, progress: Progress = unheard) -> Comparison:
    """Tune each configuration, measure those near the frontier, and recommend within any limit."""
    sweep, prepared = planned.sweep, planned.prepared
    with start_tasks(
        sweep.engine,
        run_workers(prepared),
        prepared.device_choice,
        prepared.data.dataset,
        sweep.ray_address,
    ) as tasks:
        stages = _Stages(planned, Runner(tasks, sweep.timeout), progress)
        stages.tune()
        stages.measure(stages.shortlist())
        recommended = stages.recommend() if sweep.has_limit else None
    if not (runs := [stages.runs[spec] for spec in prepared.defenses if spec in stages.runs]):
        first = stages.failures[0]
        raise RunError(f"no configuration finished; under {first.defense}, {first.cause}")
    if sweep.resume:
        stages.runner.note_resumed()
    return Comparison(
        **description(prepared) | {"command": sweep.command()},
        runs=runs,
        frontier=pooling.frontier(runs),
        recommended=recommended,
        confirmations=stages.confirmations,
        failures=stages.failures,
        cells_computed=stages.runner.computed,
        cells_reused=stages.runner.reused,
        forecasts=[*stages.forecasts.values()],
    )


class _Stages:
    """The stages of one comparison, which share its cache, its progress and its failures."""

    def __init__(self, planned: SweepPlan, runner: Runner, progress: Progress) -> None:
        self._sweep, self._prepared = planned.sweep, planned.prepared
        self.runner, self._progress = runner, progress
        self._keys = fingerprints.TaskKeys(self._prepared)
        self.failures: list[Failure] = []
        self.confirmations: list[Confirmation] = []
        self.forecasts: dict[str, Forecast] = {}
        self.runs: dict[str, Compared] = {}
        study, self._specs = self._prepared.study, list(self._prepared.defenses)
        self._plug_ins = {spec: code_of(self._prepared, spec) for spec in self._specs}
        self._factors = dict.fromkeys(self._specs, 1.0)
        self._tunings: dict[str, list[Tuning]] = {spec: [] for spec in self._specs}
        self._trained: dict[tuple[str, float], Run] = {}  # unstaged, on the first seed, by factor
        self._seeds = range(self._sweep.seed, self._sweep.seed + self._sweep.seeds)
        self._staged = kind_of(study).stages or self._sweep.active is not None
        self._tunes = self._sweep.learning_rate is None
        many = self._sweep.measure == "frontier" and len(self._specs) >= _WORTH_FORECASTS
        self._forecasts = (
            many and can_forecast(self._prepared.game) and not own_attacker(study.attacker)
        )
        self._to_measure = len(self._seeds) * (_COSTS["attack"] + self._staged)
        a_spec = len(_FACTORS) * self._tunes + self._to_measure
        self._done, self._planned = 0.0, a_spec * len(self._specs)

    def tune(self) -> None:
        """Forecast each configuration, and choose its learning rate.

        One that hides nothing is beaten by no defense at all, whatever its rate.
        """
        if self._forecasts:
            self._train("forecast", self._specs, _FACTORS[:1])
        plain = self.forecasts.get("none")
        others = (each for each in self.forecasts.values() if each is not plain)
        idle = [x.defense for x in others if plain and leaks_as_much(x, plain)]
        self._try_rates([spec for spec in self._alive() if spec not in idle])

    def shortlist(self) -> list[str]:
        """Return those to measure: all but any that are forecast to be beaten."""
        rows = len(self._prepared.data.attacker_folds[1])
        alive = {spec: each for spec, each in self.forecasts.items() if spec in self._alive()}
        losers = beaten(alive, _chance(max((x.merit for x in alive.values()), default=0), rows))
        self.forecasts = {
            spec: each.model_copy(update={"beaten_by": losers.get(spec)})
            for spec, each in alive.items()
        }
        self._planned -= len(losers) * self._to_measure
        return [spec for spec in self._alive() if spec not in losers]

    def measure(self, specs: Sequence[str]) -> None:
        """Attack these configurations on every seed, and pool each one's runs.

        One that fails on any seed is left out: its other seeds would flatter it.
        """
        self._try_rates(specs)
        specs = [spec for spec in specs if spec in self._alive()]
        first, count = self._seeds[0], len(self._seeds)
        cells = [
            self._cell("first attack" if seed == first else "attack", spec, seed)
            for seed in self._seeds
            for spec in specs
        ]
        had = {x: run for x in specs if (run := self._trained.get((x, self._factors[x])))}
        if self._staged:  # these are short, so they come last and fill the gaps
            cells += [
                self._cell("training", spec, seed)
                for seed in self._seeds
                for spec in specs
                if seed != first or spec not in had
            ]
        rows = len(self._prepared.data.split.held_out)
        for spec, runs in self._runs("measuring", cells).items():
            attacked = runs[:count]
            unstaged = [*filter(None, [had.get(spec)]), *runs[count:]] if self._staged else attacked
            self.runs[spec] = pooling.pooled(attacked, unstaged, self._tunings[spec], rows, first)

    def recommend(self) -> str | None:
        """Return the best configuration that is confirmed to be within the limits.

        One that was only forecast is measured first, if it may be within them and is no worse.
        """
        limits, tried = (self._sweep.max_gain, self._sweep.max_run_gain), dict[str, bool]()

        def is_confirmed(run: Run) -> bool:
            if run.defense not in tried:
                tried[run.defense] = self._confirm(run)
            return tried[run.defense]

        while True:
            best = recommend([*self.runs.values()], is_confirmed)
            least = self.forecasts[best].merit if best in self.forecasts else -math.inf
            left = [x for x in self.forecasts.values() if x.beaten_by and may_pass(x, *limits)]
            if not (left := [each for each in left if each.merit > least]):
                return best
            spec = max(left, key=lambda each: each.merit).defense
            self.forecasts[spec] = self.forecasts[spec].model_copy(update={"beaten_by": None})
            self.measure([spec])

    def _try_rates(self, specs: Sequence[str]) -> None:
        if self._tunes:
            self._train("training", specs, _FACTORS)

    def _train(self, purpose: Purpose, specs: Sequence[str], factors: Sequence[float]) -> None:
        """Train these at the rates that they have not tried, and keep each one's best."""
        cells = [
            self._cell(purpose, spec, self._seeds[0], factor)
            for spec in specs
            for factor in factors
            if all(factor != tuning.factor for tuning in self._tunings[spec])
        ]
        doing = "forecasting" if purpose == "forecast" else "tuning"
        for cell, outcome in zip(cells, self._ask(doing, cells), strict=True):
            tuning = Tuning(factor=cell.factor, validation_accuracy=None)
            if found := outcome.run:
                self._trained[cell.spec, cell.factor], tuning = found.run, found.tuning or tuning
                self.forecasts |= {cell.spec: found.forecast} if found.forecast else {}
            elif not outcome.lasts:
                self._fail(cell, str(outcome.failure))
            self._tunings[cell.spec] += [tuning] if self._tunes else []
        rows = len(self._prepared.data.attacker_folds[1])
        for spec in specs if self._tunes else ():
            best = _best_tuning(self._tunings[spec], rows)
            self._factors[spec] = best.factor
            if spec in self.forecasts:
                merit = {"merit": best.validation_metric}
                self.forecasts[spec] = self.forecasts[spec].model_copy(update=merit)

    def _alive(self) -> list[str]:
        failed = {failure.defense for failure in self.failures}
        return [spec for spec in self._specs if spec not in failed]

    def _confirm(self, run: Run) -> bool:
        """Say whether a run is within the limits, and is so again on seeds that chose nothing.

        The best of many can pass once by luck. Each second try is added to `confirmations`.
        """
        limit, run_limit = self._sweep.max_gain, self._sweep.max_run_gain
        if not gate([run], limit, run_limit).passed:
            return False
        fresh = list(range(self._seeds.stop, self._seeds.stop + len(self._seeds)))
        cells = [self._cell("attack", run.defense, seed) for seed in fresh]
        if again := self._runs(f"confirming {run.defense}", cells).get(run.defense):
            pooled = pooling.pooled(again, again, [], len(self._prepared.data.split.held_out))
            outcome, worst = gate([pooled], limit, run_limit), pooled.worst_gain_interval
        else:
            limits = {"max_gain_bits": limit, "max_run_gain_bits": run_limit}
            outcome, worst = (
                Gate(**limits, passed=False, reasons=["a fresh seed failed to run"]),
                None,
            )
        self.confirmations.append(
            Confirmation(defense=run.defense, seeds=fresh, worst_gain_interval=worst, gate=outcome)
        )
        return outcome.passed

    def _cell(self, purpose: Purpose, spec: str, seed: int, factor: float | None = None) -> Cell:
        left_out = {"seeds", "measure", "max_gain", "max_run_gain", "out", "force"}
        settings = {
            name: value for name, value in self._sweep.given().items() if name not in left_out
        }
        settings["partition"] = self._prepared.study.partition
        witness = settings.get("witness") if purpose == "first attack" else None
        study = Study(**settings | {"defense": spec, "seed": seed, "witness": witness or "skip"})
        return Cell(purpose, study, self._plug_ins[spec], factor or self._factors[spec])

    def _ask(self, doing: str, cells: list[Cell]) -> list[Outcome[CellRun]]:
        before, cost = self._done, sum(_COSTS[cell.purpose] for cell in cells)
        self._done += cost

        def report(done: float) -> None:
            self._progress(doing, min((before + cost * done / len(cells)) / self._planned, 1.0))

        def key(cell: Cell) -> str:
            of = self._keys.of_training if cell.purpose == "training" else self._keys.of
            return of(cell.study, cell.purpose, repr(cell.factor))

        jobs = [(key(cell), cell) for cell in cells]
        return self.runner.outcomes(compute, Outcome[CellRun], jobs, report) if jobs else []

    def _runs(self, doing: str, cells: list[Cell]) -> dict[str, list[Run]]:
        runs: dict[str, list[Run]] = {cell.spec: [] for cell in cells}
        failed = set()
        for cell, outcome in zip(cells, self._ask(doing, cells), strict=True):
            if outcome.run:
                runs[cell.spec].append(outcome.run.run)
            else:
                self._fail(cell, str(outcome.failure))
                failed.add(cell.spec)
        return {spec: finished for spec, finished in runs.items() if spec not in failed}

    def _fail(self, cell: Cell, cause: str) -> None:
        self.failures.append(Failure(defense=cell.spec, seed=cell.study.seed, cause=cause))


def _best_tuning(tried: Sequence[Tuning], rows: int) -> Tuning:
    """The automatic rate keeps its place unless another beats it by more than chance would."""

    def merit(tuning: Tuning) -> float:
        if (accuracy := tuning.validation_accuracy) is None:
            return -math.inf
        score = accuracy if tuning.validation_metric is None else tuning.validation_metric
        return score + (_chance(accuracy, rows) if tuning.factor == 1 else 0.0)

    return max(tried, key=merit)


def _chance(score: float, rows: int) -> float:
    """Return the standard error of an accuracy like this score."""
    return math.sqrt(max(score * (1 - score), 0) / rows)


def default_specs(records: bool, activations: bool, hide: str | None) -> list[str]:
    """Return what is compared with no `--defense`. Censoring needs an attribute to `hide`."""
    local = ["ldp:epsilon=8/2", "privunit:epsilon=8/1"]
    if not activations:
        per_record = [] if records else ["dp-sgd:epsilon=8/1"]
        censoring = [f"maxent:hide={hide},weight=0.7"] if hide else []
        return ["none", *per_record, *local, "topk:keep=0.1/0.001", *censoring]
    censoring = [f"{name}:hide={hide}" for name in ("grad", "maxent", "leace") if hide]
    return ["none", *local, "narrow+privunit:epsilon=8/4", *censoring, "ceb"]


def expanded(specs: Sequence[str]) -> list[str]:
    """Return every single configuration that the specs stand for.

    >>> expanded(["none", "ldp", "maxent:hide=sex/race,weight=0.1/0.5", "+dp-sgd:noise=1"])
    ... # doctest: +NORMALIZE_WHITESPACE
    ['none', 'ldp:epsilon=8', 'ldp:epsilon=4', 'ldp:epsilon=2',
     'maxent:hide=sex/race,weight=0.1+dp-sgd:noise=1',
     'maxent:hide=sex/race,weight=0.5+dp-sgd:noise=1']
    """
    by_spec = (
        [spec] if isinstance(spec, Given) else _combinations(_with_strengths(spec.strip()))
        for spec in joined(specs)
    )
    return list(dict.fromkeys(itertools.chain.from_iterable(by_spec)))


def _with_strengths(spec: str) -> str:
    name, _, arguments = spec.partition(":")
    usual = DEFENSES[name].usual_strengths if name in DEFENSES else ""
    if not usual or "+" in spec:
        return spec
    keys = {argument.partition("=")[0].strip() for argument in arguments.split(",")}
    if keys & {usual.partition("=")[0], "noise", "gain", "std"}:
        return spec
    return f"{name}:{','.join(filter(None, [arguments, usual]))}"


def _combinations(spec: str) -> list[str]:
    pieces = _LISTED.split(spec)  # text, a list, text, a list, ...
    options = [piece.split("/") if place % 2 else [piece] for place, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*options)]
