"""`compare`: sweeps defenses over strengths and seeds, and confirms which to ship."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedlpl.commands.cells import Cell, Purpose, code_of, compute
from fedlpl.commands.runner import Outcome, Progress, Runner, unheard
from fedlpl.config.fields import Given
from fedlpl.config.study import Study, Sweep
from fedlpl.data.partition import with_implied
from fedlpl.defenses.registry import DEFENSES, joined
from fedlpl.errors import InputError, RunError
from fedlpl.metrics import pooling
from fedlpl.metrics.gate import gate
from fedlpl.metrics.risks import recommend
from fedlpl.preparation import defaults, fingerprints
from fedlpl.preparation.memory import run_workers
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.reading import dataset_of
from fedlpl.preparation.secrets import kind_of
from fedlpl.preparation.summary import description
from fedlpl.results.simulation import Compared, Comparison, Confirmation, Failure, Gate, Run, Tuning
from fedlpl.runtime.tasks import start_tasks

_FACTORS = (1.0, 1 / 3, 3.0)  # of the automatic learning rate; every defense gets all three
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
    """Tune and measure every configuration, and recommend one if a limit was given."""
    sweep, prepared = planned.sweep, planned.prepared
    with start_tasks(
        sweep.engine,
        run_workers(prepared),
        prepared.device_choice,
        prepared.data.dataset,
        sweep.ray_address,
    ) as tasks:
        stages = _Stages(planned, Runner(tasks, sweep.timeout), progress)
        runs = stages.measure(stages.tune())
        if not runs:
            first = stages.failures[0]
            raise RunError(f"no configuration finished; under {first.defense}, {first.cause}")
        recommended = recommend(runs, stages.confirm) if sweep.has_limit else None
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
    )


class _Stages:
    """The stages of one comparison, which share its cache, its progress and its failures."""

    def __init__(self, planned: SweepPlan, runner: Runner, progress: Progress) -> None:
        self._sweep, self._prepared = planned.sweep, planned.prepared
        self.runner, self._progress = runner, progress
        self._keys = fingerprints.TaskKeys(self._prepared)
        self.failures: list[Failure] = []
        self.confirmations: list[Confirmation] = []
        defenses = self._prepared.defenses
        self._plug_ins = {spec: code_of(self._prepared, spec) for spec in defenses}
        self._factors = dict.fromkeys(defenses, 1.0)
        self._seeds = range(self._sweep.seed, self._sweep.seed + self._sweep.seeds)
        self._staged = kind_of(self._prepared.study).stages or self._sweep.active is not None
        self._tunes = self._sweep.learning_rate is None
        tunings = len(_FACTORS) if self._tunes else 0
        runs_a_seed = 2 if self._staged else 1
        self._done, self._planned = 0, (tunings + runs_a_seed * len(self._seeds)) * len(defenses)

    def tune(self) -> dict[str, list[Tuning]]:
        """Choose each configuration's learning rate, and return what was tried."""
        specs = list(self._prepared.defenses)
        if not self._tunes:
            return {spec: [] for spec in specs}
        first = self._seeds[0]
        cells = [self._cell("tuning", spec, first, f) for spec in specs for f in _FACTORS]
        tried: dict[str, list[Tuning]] = {spec: [] for spec in specs}
        for cell, outcome in zip(cells, self._ask("tuning", cells), strict=True):
            if outcome.failure and not outcome.lasts:
                self._fail(cell, outcome.failure)
            accuracy, merit = (run.accuracy, run.merit()) if (run := outcome.run) else (None, None)
            tried[cell.spec].append(
                Tuning(factor=cell.factor, validation_accuracy=accuracy, validation_metric=merit)
            )
        rows = len(self._prepared.data.attacker_folds[1])
        self._factors = {spec: _best_factor(tunings, rows) for spec, tunings in tried.items()}
        failed = {failure.defense for failure in self.failures}
        return {spec: tunings for spec, tunings in tried.items() if spec not in failed}

    def measure(self, tunings: dict[str, list[Tuning]]) -> list[Compared]:
        """Attack each configuration on every seed, and pool its runs.

        One that fails on any seed is left out: its other seeds would flatter it.
        """
        first = self._seeds[0]
        cells = [
            self._cell("first attack" if seed == first else "attack", spec, seed)
            for seed in self._seeds
            for spec in tunings
        ]
        if self._staged:  # these are short, so they come last and fill the gaps
            cells += [self._cell("accuracy", s, seed) for seed in self._seeds for s in tunings]
        finished = self._runs("measuring", cells)
        count, rows = len(self._seeds), len(self._prepared.data.split.held_out)
        return [
            pooling.pooled(runs[:count], runs[-count:], tunings[spec], rows, first)
            for spec, runs in finished.items()
        ]

    def confirm(self, run: Run) -> bool:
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
        left_out = {"seeds", "max_gain", "max_run_gain", "out", "force"}
        settings = {
            name: value for name, value in self._sweep.given().items() if name not in left_out
        }
        settings["partition"] = self._prepared.study.partition
        witness = settings.get("witness") if purpose == "first attack" else None
        study = Study(**settings | {"defense": spec, "seed": seed, "witness": witness or "skip"})
        return Cell(purpose, study, self._plug_ins[spec], factor or self._factors[spec])

    def _ask(self, doing: str, cells: list[Cell]) -> list[Outcome[Run]]:
        def report(done: float) -> None:
            self._progress(doing, min((before + done) / self._planned, 1.0))

        before, self._done = self._done, self._done + len(cells)
        jobs = [(self._keys.of(x.study, x.purpose, repr(x.factor)), x) for x in cells]
        return self.runner.outcomes(compute, Outcome[Run], jobs, report)

    def _runs(self, doing: str, cells: list[Cell]) -> dict[str, list[Run]]:
        runs: dict[str, list[Run]] = {cell.spec: [] for cell in cells}
        failed = set()
        for cell, outcome in zip(cells, self._ask(doing, cells), strict=True):
            if outcome.run:
                runs[cell.spec].append(outcome.run)
            else:
                self._fail(cell, str(outcome.failure))
                failed.add(cell.spec)
        return {spec: finished for spec, finished in runs.items() if spec not in failed}

    def _fail(self, cell: Cell, cause: str) -> None:
        self.failures.append(Failure(defense=cell.spec, seed=cell.study.seed, cause=cause))


def _best_factor(tried: Sequence[Tuning], rows: int) -> float:
    """The automatic rate keeps its place unless another beats it by more than chance would."""

    def merit(tuning: Tuning) -> float:
        if (accuracy := tuning.validation_accuracy) is None:
            return -math.inf
        score = accuracy if tuning.validation_metric is None else tuning.validation_metric
        head_start = math.sqrt(accuracy * (1 - accuracy) / rows) if tuning.factor == 1 else 0.0
        return score + head_start

    return max(tried, key=merit).factor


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
