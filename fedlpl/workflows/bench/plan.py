"""Crosses a suite into conditions, and checks them all before any long work."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from fedlpl.attacks.base import NEEDS, Attack
from fedlpl.attacks.registry import parse_attack
from fedlpl.config.bench import Bench
from fedlpl.config.fields import Trait
from fedlpl.config.parts import OutputSettings, TrainingSettings
from fedlpl.config.study import Study
from fedlpl.data import catalog
from fedlpl.defenses.registry import joined, parse_defense
from fedlpl.errors import DefenseError, GameError, InputError
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Game
from fedlpl.games.messages import granted, records_in_a_message
from fedlpl.games.registry import GAMES, kind_of, parse_game, usages
from fedlpl.modalities.registry import MODALITIES
from fedlpl.preparation import fingerprints
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.problems import Problems
from fedlpl.results.benchmark import Condition, Skipped
from fedlpl.runtime.hangs import watched
from fedlpl.sharing.ways import Sharing, sharing_of
from fedlpl.storage.output import folder_problems
from fedlpl.workflows.bench import suites

_MAX_CONDITIONS = 2000
_NO_SECRET = "it needs a secret; name one in --sensitive"
_NOT_COMMON = {*OutputSettings.model_fields, *Bench.having(Trait.CROSSED), *Bench.REFUSED}
_NOT_ABOUT_THE_DATA = {*TrainingSettings.model_fields, "prox", "keep_local"} - {"model", "lora"}


@dataclass(frozen=True)
class Case:
    """One attack under one condition. `study` has one defense, and no rounds if untrained."""

    condition: Condition
    study: Study
    game: Game
    attack: Attack
    data: int  # which of the plan's data sets
    fingerprint: str  # of all but the attack


@dataclass
class BenchPlan:
    bench: Bench
    cases: list[Case] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    scenarios: list[Scenario] = field(default_factory=list)  # each data set's last case


def plan(bench: Bench) -> BenchPlan:
    """Raises one InputError with every fault."""
    problems = Problems(bench.refusals())
    problems.add(folder_problems(bench.out, bench.force))
    planner = _Planner(bench, problems)
    parts = problems.attempt(suites.parts_of, bench) or []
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


def _lacks(part: Bench) -> list[str]:
    """What is missing of a data set that a suite names."""
    return catalog.status(part.data, part.data_dir).lacks if part.data in catalog.DATASETS else []


def _size(part: Bench) -> int:
    axes = part.attack, part.defense, part.batch_size, part.rounds
    return math.prod(len(values or [0]) for values in axes)


class _Planner:
    def __init__(self, bench: Bench, problems: Problems) -> None:
        self.plan, self._problems = BenchPlan(bench), problems
        self._places: dict[str, int] = {}
        self._added: set[tuple[str, str]] = set()

    def add(self, part: Bench) -> None:
        bench = self.plan.bench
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
        dataset = self.plan.scenarios[place].dataset
        modality = MODALITIES[dataset.modality]
        if (
            chose_data
            and suites.is_quick(bench)
            and not bench.text
            and dataset.modality not in suites.QUICK_DATA[part.data]
        ):
            return
        sizes = part.batch_size or (modality.bench_batch_size,)
        for (spec, attack), size, rounds in itertools.product(
            attacks.items(), sizes, part.rounds or (0,)
        ):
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
                self._problems.attempt(self._case, spec, attack, game, study, place, trials)

    def _data(self, common: dict[str, Any]) -> int:
        of_data = {name: value for name, value in common.items() if name not in _NOT_ABOUT_THE_DATA}
        if (key := repr(sorted(of_data.items()))) not in self._places:
            plain: dict[str, Any] = {"sensitive": "none", "game": "natural", "defense": "none"}
            # Left out, they would be fitted to a small table, with a notice that no case bears out.
            plain |= {"clients": 2, "batch_size": 32}
            self.plan.scenarios.append(prepare(Study(**plain | of_data)))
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
    ) -> None:
        dataset, defense = self.plan.scenarios[place].dataset, (study.defense or ())[0]
        try:
            scenario = prepare(study, dataset=dataset)
        except (GameError, DefenseError) as error:
            # These rule out one attack, of settings that are sound for the others.
            if not (study.sharing.activations if isinstance(error, DefenseError) else kind is None):
                raise
            self._skip(spec, dataset.name, "; ".join(error.problems), defense)
            return
        game = replace(kind() if kind else parse_game(scenario.study), trials=trials)
        needs_secret = [_NO_SECRET] * (kind is None and not scenario.properties)
        obstacles = itertools.chain(
            needs_secret, game.problems(scenario), attack.unmet(granted(scenario))
        )
        if reason := next(obstacles, None):
            self._skip(spec, dataset.name, reason, defense)
            return
        # A small table lowers these unless they were given, and a fingerprint cannot see which.
        sizes = {"clients": scenario.plan.clients, "batch_size": scenario.plan.batch_size}
        study = study.model_copy(update=sizes)
        plug_ins = fingerprints.of_plug_ins(*scenario.defenses.values())
        parts = fingerprints.of_scenario(scenario), plug_ins, fingerprints.of_study(study)
        if (spec, fingerprint := fingerprints.digest(parts)) in self._added:
            return
        self._added.add((spec, fingerprint))
        self.plan.scenarios[place] = scenario  # its data set has gathered every case's notices
        condition = Condition(
            attack=spec,
            defense=defense,
            data=dataset.name,
            model=str(scenario.study.model),
            share=study.share,
            layer=scenario.study.layer if study.sharing.activations else None,
            batch_size=scenario.plan.batch_size,
            records=records_in_a_message(scenario),
            rounds=scenario.plan.rounds if game.follows_training else study.rounds or 0,
            seed=study.seed,
            server="malicious" if attack.malicious else "honest",
        )
        self.plan.cases.append(Case(condition, study, game, attack, place, fingerprint))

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
