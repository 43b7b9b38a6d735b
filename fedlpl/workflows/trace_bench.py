"""`fedlpl attack --attack NAME`: the benchmark's attacks on the rounds of a trace."""

import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from fedlpl.attacks.base import Attack
from fedlpl.attacks.registry import parse_attack
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.games.base import Game
from fedlpl.games.messages import records_in_a_message
from fedlpl.games.registry import game_played_by
from fedlpl.metrics.judge import judge
from fedlpl.preparation.problems import Problems
from fedlpl.results.benchmark import Benchmark, Condition, Entry, Example, Skipped
from fedlpl.sources.base import Source
from fedlpl.workflows.bench.plan import Case
from fedlpl.workflows.bench.run import entries
from fedlpl.workflows.bench.threat_model import threat_model
from fedlpl.workflows.bench.trials import timed
from fedlpl.workflows.pipeline import Pipeline, Progress


def attacks_of(settings: AttackSettings) -> dict[str, Attack]:
    problems = Problems()
    attacks = problems.each(parse_attack, settings.attack)
    if problems.found:
        raise InputError(problems.found)
    return attacks


def benchmark(source: Source, settings: AttackSettings, progress: Progress) -> Benchmark:
    """Raises InputError, before any long work, if none of the attacks can be run on this trace."""
    source.scenario = replace(source.scenario, probed=(), unprobed=())
    cases, skipped = list[Case](), list[Skipped]()
    for spec, attack in attacks_of(settings).items():
        game = game_for(source, attack, settings.trials)
        if reason := next(source.obstacles(game, attack), None):
            skipped.append(Skipped(attack=spec, data=source.scenario.dataset.name, reason=reason))
        else:
            cases += _cases(source, spec, attack, game)
    if not cases:
        raise InputError(f"--attack {each.attack}: {each.reason}" for each in skipped)
    results, examples, notices = list[Entry](), list[Example](), list[str]()
    for place, case in enumerate(cases):
        progress(f"attacking with {case.condition.attack}", place * source.steps / len(cases))
        pipeline = Pipeline(source, case.game, case.attack)
        found = timed(pipeline, time.process_time(), case.condition.defense)
        if found.rounds:
            first, last = found.rounds[0], found.rounds[-1]
            case = replace(
                case, condition=case.condition.model_copy(update={"rounds": max(first - 1, 0)})
            )
            notices.append(
                f"single messages were taken from round {first}" + f" to {last}" * (last > first)
            )
        results += [judge(x, *source.doubts) for x in entries(case, [found], None, source.scenario)]
        notices += found.notices
        if found.pairs and not settings.no_examples:
            examples.append(Example(condition=case.condition, **dict(found.pairs)))
    conditions, of_the_run = (
        [x.condition for x in cases],
        any(x.game.follows_training for x in cases),
    )
    own = [line for case in cases for line in source.threat_model(case.game)]
    return Benchmark(
        version=version("fedlpl"),
        command=settings.command(),
        study=source.scenario.study.shown(),
        data=[source.data()],
        threat_model=[*dict.fromkeys(own)]
        or threat_model(conditions, [source.scenario], of_the_run),
        results=results,
        skipped=skipped,
        notices=list(dict.fromkeys(notices)),
        examples=examples,
        cells_computed=len(cases),
        cells_reused=0,
    )


def game_for(source: Source, attack: Attack, trials: int | None) -> Game:
    if source.game.asks == attack.finds:
        return source.game
    kind = game_played_by(attack.finds)
    return kind(trials=range(trials or source.trials))


def _cases(source: Source, spec: str, attack: Attack, game: Game) -> Iterator[Case]:
    scenario, study = source.scenario, source.scenario.study
    for defense in scenario.defenses:
        condition = Condition(
            attack=spec,
            defense=defense,
            data=scenario.dataset.name,
            model=str(study.model),
            share=study.share,
            layer=study.layer if study.sharing.activations else None,
            batch_size=scenario.plan.batch_size,
            records=records_in_a_message(scenario),
            rounds=scenario.plan.rounds,
            seed=study.seed,
            server="honest",
        )
        yield Case(condition, study, game, attack, 0, "")
