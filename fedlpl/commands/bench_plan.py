"""Crosses a benchmark's suite into conditions, and checks them all before any long work.

A suite is a TOML file of parts. Each crosses its attacks, defenses, batch sizes and rounds.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from fedlpl.attacks.base import NEEDS, Attack
from fedlpl.attacks.registry import parse_attack
from fedlpl.config.bench import Bench
from fedlpl.config.fields import Trait, flag
from fedlpl.config.parts import OutputSettings, TrainingSettings
from fedlpl.config.study import Study, read_settings
from fedlpl.core import Game, Question, Source
from fedlpl.data import catalog
from fedlpl.data.properties import parse_property
from fedlpl.defenses.registry import joined, parse_defense
from fedlpl.errors import DefenseError, GameError, InputError
from fedlpl.games.messages import Reconstruction
from fedlpl.games.registry import GAMES, game_played_by, usages
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.architectures import AnyBatchNorm
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.secrets import kind_of
from fedlpl.results.benchmark import BatchNormMode, Condition, Skipped
from fedlpl.runtime.hangs import watched
from fedlpl.sharing.ways import Sharing, sharing_of
from fedlpl.sources.base import System
from fedlpl.sources.live import Simulation
from fedlpl.storage.output import folder_problems

_QUICK = Path(__file__).with_name("quick.toml")
_QUICK_FOR_TEXTS = _QUICK.with_name("quick_text.toml")
# On other data, a part keeps to these modalities.
_QUICK_DATA = {"adult": ("table",), "lfwa": ("image", "signal")}

_MAX_PARTS = 100
_MAX_CONDITIONS = 2000
_NO_SECRET = "it needs a secret; name one in --sensitive"
_NO_ROWS = "--rows is for attacks that rebuild the records of one message; omit it"
_NOT_COMMON = {*OutputSettings.model_fields, *Bench.having(Trait.CROSSED), *Bench.REFUSED}
_NOT_ABOUT_THE_DATA = {*TrainingSettings.model_fields, "prox", "keep_local"} - {"model", "lora"}


@dataclass(frozen=True)
class Case:
    """One attack under one condition.

    Attributes:
        study: It has one defense, and no rounds if the model is untrained.
        data: Which of the plan's data sets it is on.
        fingerprint: Of all but the attack.
    """

    condition: Condition
    question: Question
    study: Study
    data: int
    fingerprint: str


@dataclass
class BenchPlan:
    """A checked benchmark. `prepared_studies` has each data set's last case."""

    bench: Bench
    cases: list[Case] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    prepared_studies: list[PreparedStudy] = field(default_factory=list)


def question_for(system: System, attack: Attack, trials: range) -> Question:
    """Return an attack with its game: the system's own if it plays that, and else its usual one."""
    named, dataset = system.games[0], system.data.dataset
    if named.asks == attack.finds:
        return Question(replace(named, trials=trials), attack)
    kind = game_played_by(attack.finds)
    # A column can be recovered even if it is too rare to play a game for.
    rare = [parse_property(entry.property, dataset) for entry in named.unscored]
    secrets = [] if kind.usage else [*named.secrets, *rare]
    return Question(kind(secrets=secrets, trials=trials), attack)


def condition_of(
    system: System, source: Source, spec: str, attack: Attack, rounds: int
) -> Condition:
    """Return what a row of the results says of its attack, and of what that was played on."""
    plan = source.knowledge.plan
    mode = _batch_norm_mode(source)
    # Without being told, a property attacker reads any statistics that a trace's replies hold.
    unknown = attack.finds == "property" and not isinstance(system, Simulation)
    statistics = None if unknown else "statistics" in attack.told
    return Condition(
        attack=spec,
        defense=source.defense,
        data=system.data.dataset.name,
        model=str(system.settings.model),
        share=plan.sharing.share,
        layer=getattr(system.settings, "layer", None) if plan.sharing.activations else None,
        batch_size=plan.batch_size,
        records=source.knowledge.records_in_a_message,
        rounds=rounds,
        seed=system.settings.seed,
        server="malicious" if attack.malicious else "honest",
        batch_norm=mode,
        labels_given="labels" in attack.told,
        statistics_given=statistics if mode in ("training", "mixed") else False,
    )


def _batch_norm_mode(source: Source) -> BatchNormMode:
    """Return the mode in which a client's BatchNorm makes the message."""
    plan, layers = source.knowledge.plan, source.knowledge.protocol.model.modules()
    predicts, alone = plan.sharing.activations and not plan.sharing.split, plan.batch_size == 1
    training = {
        layer.training and not (predicts or (alone and isinstance(layer, AnyBatchNorm)))
        for layer in layers
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    }
    if len(training) != 1:
        return "mixed" if training else "none"
    return "training" if training.pop() else "eval"


def plan(bench: Bench) -> BenchPlan:
    """Check a benchmark and list its cases. Raises one InputError with every fault."""
    problems = Problems(bench.refusals())
    problems.add(folder_problems(bench.out, bench.force))
    planner = _Planner(bench, problems)
    parts = problems.attempt(parts_of, bench) or []
    if sum(map(_size, parts)) > _MAX_CONDITIONS:
        raise InputError(f"that crosses into over {_MAX_CONDITIONS:,} conditions; name fewer")
    for part in parts:
        with watched(part.timeout, InputError):
            problems.attempt(planner.add, part)
    planned = planner.plan
    if parts and bench.game and not any("property" in (part.attack or ()) for part in parts):
        problems.add(["--game is for --attack property; omit it"])
    if not (planned.cases or problems.found):
        problems.add(f"--attack {each.attack}: {each.reason}" for each in planned.skipped)
    if problems.found:
        raise InputError(dict.fromkeys(problems.found))
    return planned


def _is_quick(bench: Bench) -> bool:
    return bench.suite == "quick" or not (bench.suite or bench.attack)


def parts_of(bench: Bench) -> list[Bench]:
    """Flags win over a part's settings, and those over the settings at the top of the file."""
    if not (bench.suite or _is_quick(bench)):
        return [bench]
    path = (
        (_QUICK_FOR_TEXTS if bench.text else _QUICK) if _is_quick(bench) else Path(str(bench.suite))
    )
    common = read_settings(path)
    parts = common.pop("part", [{}])
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        raise InputError(f"--suite {path}: start each part with a line [[part]]")
    if len(parts) > _MAX_PARTS:
        raise InputError(f"--suite {path} has over {_MAX_PARTS} parts; split it")
    found, faults = [], []
    for number, part in enumerate(parts, start=1):
        try:
            found.append(_part(common, part, bench))
        except InputError as error:
            faults += [f"--suite {path}, part {number}: {fault}" for fault in error.problems]
    if faults:
        raise InputError(faults)
    return found


def _part(common: dict[str, Any], part: dict[str, Any], bench: Bench) -> Bench:
    own = {key.replace("-", "_"): value for key, value in part.items()}
    if len(own) < len(part):
        raise InputError("it sets one thing in two spellings; keep one")
    suites = Bench(**common | own)
    faults = suites.refusals()
    faults += [
        f"{flag(name)} is for the whole run; give it as a flag"
        for name in Bench.having(Trait.WHOLE_SUITE)
        if name in suites.model_fields_set
    ]
    if not (suites.attack or bench.attack):
        faults.append('it names no attack; add a line such as: attack = ["analytic"]')
    if faults:
        raise InputError(faults)
    stored, given = suites.given(), bench.given()
    # The quick suite keeps its data, which says whether a part is for tables or for images.
    if _is_quick(bench) and given.pop("data", suites.data) != suites.data:
        stored.pop("sensitive", None)  # other data has other columns
    return Bench(**stored | given)


def _lacks(part: Bench) -> list[str]:
    """What is missing of a data set that a suite names."""
    return catalog.status(part.data, part.data_dir).lacks if part.data in catalog.DATASETS else []


def _size(part: Bench) -> int:
    axes = part.attack, part.defense, part.batch_size, part.rounds
    return math.prod(len(values or [0]) for values in axes)


class _Planner:
    """Gathers the cases of a suite's parts, and what must be skipped."""

    def __init__(self, bench: Bench, problems: Problems) -> None:
        self.plan, self._problems = BenchPlan(bench), problems
        self._places: dict[str, int] = {}
        self._added: set[tuple[str, str]] = set()

    def add(self, part: Bench) -> None:
        bench = self.plan.bench
        if bench.rows and bench.trials:
            raise InputError("--rows sets the number of trials; omit --trials")
        attacks = self._problems.each(parse_attack, part.attack)
        defenses = joined(part.defense or ("none",))
        self._problems.each(parse_defense, defenses)  # or a misspelled one could pass as not run
        kept = Study.model_fields.keys() - _NOT_COMMON
        common = {name: value for name, value in part.given().items() if name in kept}
        common |= {"probes": 0, "examples": bench.examples}
        chose_data = "data" in bench.given()
        if chose_data:
            common["data"] = bench.data
        elif lacks := _lacks(part):
            for spec in attacks:
                self._skip(spec, part.data, f"it is not here (see `fedlpl data`): {lacks[0]}")
            return
        place = self._data(common)
        dataset = self.plan.prepared_studies[place].data.dataset
        modality = MODALITIES[dataset.modality]
        if (
            chose_data
            and _is_quick(bench)
            and not bench.text
            and dataset.modality not in _QUICK_DATA[part.data]
        ):
            return
        sizes = part.batch_size or (modality.bench_batch_size,)
        sends_activations = part.share == "activations" or part.setting == "split"
        for (spec, named), size, rounds in itertools.product(
            attacks.items(), sizes, part.rounds or (0,)
        ):
            attack = named.reading(sends_activations)
            own = next(need for need in attack.needs if need in ("gradients", "activations"))
            share = part.share or ("activations" if part.setting == "split" else own)
            settings = common | {"share": share, "rounds": rounds or None}
            settings |= {"batch_size": size} if size else {}
            sharing = sharing_of(share, part.setting)
            if (own == "activations") != sharing.activations and not sharing.split:
                self._skip(spec, dataset.name, NEEDS[own])
                continue
            game, for_game = _games(part, attack, sharing)
            trials = range(part.trials or modality.bench_trials)
            for defense in defenses:
                study = Study(**settings | for_game, defense=defense)
                self._problems.attempt(
                    self._case, spec, attack, game, study, place, trials, part.rows
                )

    def _data(self, common: dict[str, Any]) -> int:
        of_data = {name: value for name, value in common.items() if name not in _NOT_ABOUT_THE_DATA}
        if (key := repr(sorted(of_data.items()))) not in self._places:
            plain: dict[str, Any] = {"sensitive": "none", "game": "natural", "defense": "none"}
            # Left out, they would be fitted to a small table, with a notice that no case bears out.
            plain |= {"clients": 2, "batch_size": 32}
            self.plan.prepared_studies.append(prepare(Study(**plain | of_data)))
            self._places[key] = len(self._places)
        return self._places[key]

    def _case(
        self,
        spec: str,
        attack: Attack,
        kind: type[Game] | None,
        study: Study,
        place: int,
        trials: range,
        rows: tuple[int, ...] | None,
    ) -> None:
        dataset, defense = self.plan.prepared_studies[place].data.dataset, (study.defense or ())[0]
        try:
            prepared = prepare(study, dataset=dataset)
        except (GameError, DefenseError) as error:
            # These rule out one attack, of settings that are sound for the others.
            if not (study.sharing.activations if isinstance(error, DefenseError) else kind is None):
                raise
            self._skip(spec, dataset.name, "; ".join(error.problems), defense)
            return
        system = Simulation(prepared)
        question, source = question_for(system, attack, trials), system.source(defense)
        lacks_secret = kind is None and not prepared.game.secrets
        if reason := _NO_SECRET if lacks_secret else next(source.obstacles(question), None):
            self._skip(spec, dataset.name, reason, defense)
            return
        if rows:
            if not isinstance(question.game, Reconstruction):
                self._skip(spec, dataset.name, _NO_ROWS)
                return
            trials = range(len(rows) // source.knowledge.records_in_a_message)
            question = Question(replace(question.game, chosen=rows, trials=trials), attack)
            question.game.staged(source.federation)  # it raises the rows' faults
        # A small table lowers these unless they were given, and a fingerprint cannot see which.
        sizes = {"clients": prepared.plan.clients, "batch_size": prepared.plan.batch_size}
        study = study.model_copy(update=sizes)
        fingerprint = fingerprints.TaskKeys(prepared).of(study, repr(rows))
        if (spec, fingerprint) in self._added:
            return
        self._added.add((spec, fingerprint))
        self.plan.prepared_studies[place] = (
            prepared  # its data set has gathered every case's notices
        )
        rounds = prepared.plan.rounds if question.game.follows_training else study.rounds or 0
        condition = condition_of(system, source, spec, attack, rounds)
        self.plan.cases.append(Case(condition, question, study, place, fingerprint))

    def _skip(self, attack: str, data: str, reason: str, defense: str | None = None) -> None:
        skipped = Skipped(attack=attack, defense=defense, data=data, reason=reason)
        if skipped not in self.plan.skipped:
            self.plan.skipped.append(skipped)


def _games(
    part: Bench, attack: Attack, sharing: Sharing
) -> tuple[type[Game] | None, dict[str, Any]]:
    """Return the game that the attack plays, unless --game chooses it, and the settings for it."""
    played = [game for game in GAMES.values() if game.asks == attack.finds]
    if not (chosen := [game for game in played if game.usage and not game.whole_run]):
        unstaged = None if sharing.activations else "natural"
        return played[0], {"game": unstaged, "sensitive": part.sensitive or "none"}
    if kind_of(Study(game=part.game)) not in chosen:
        raise InputError(f"--game is {part.game!r}; choose {usages(chosen)}")
    return None, {"game": part.game}
