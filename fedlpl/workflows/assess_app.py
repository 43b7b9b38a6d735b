"""`fedlpl assess FOLDER`: the four questions, put to the trace of a user's own app."""

from fedlpl.attacks.registry import parse_attack
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import AssessApp
from fedlpl.errors import InputError
from fedlpl.games.assessing import MESSAGES, strongest
from fedlpl.metrics import risks
from fedlpl.results.assessment import Assessment, Risk, RiskName
from fedlpl.results.benchmark import Pairs
from fedlpl.runtime.hangs import watched
from fedlpl.sources.base import Source
from fedlpl.storage import container
from fedlpl.workflows import attack, trace_bench
from fedlpl.workflows.assess import Assessed, concluded

_SHARE_FOR_THE_MAKE_UP = 0.5  # of the progress bar


def assess_app(settings: AssessApp, showing: attack.Showing = attack.unshown) -> Assessment:
    if faults := settings.refused(AssessApp.REFUSED, "is for fedlpl attack"):
        raise InputError(faults)
    if container.find(settings.folder)[1].origin == "simulation":
        raise InputError(
            f"{settings.folder} is a simulation's trace; give fedlpl assess that study's flags "
            "in its place, so that it can try defenses too"
        )
    source = attack.checked_trace(settings)
    with watched(settings.timeout), showing(source.steps) as progress:
        scenario = source.scenario
        result = attack.attack(source, lambda x, done: progress(x, done * _SHARE_FOR_THE_MAKE_UP))
        found, job = [], source.job(next(iter(scenario.defenses)), source.game)
        asked = strongest(source.local_steps, job.observer.sees_sums, large=False)
        for place, (name, specs) in enumerate(asked.items()):
            done = _SHARE_FOR_THE_MAKE_UP + (1 - _SHARE_FOR_THE_MAKE_UP) * place / len(asked)
            progress(f"asking about {name}", done * source.steps)
            found.append(_risk(source, settings, name, specs))
    evidence = Assessed(run=result.runs[0], risks=found, bound=None)
    return concluded(dict(result) | {"failures": []}, [evidence], settings, scenario)


def _risk(source: Source, settings: AttackSettings, name: RiskName, specs: list[str]) -> Risk:
    """Return the evidence of the first attack that can be run on this trace."""
    reasons = []
    for spec in specs:
        kind = parse_attack(spec)
        trials = min(MESSAGES.get(kind.finds, source.trials), source.trials)
        game = trace_bench.game_for(source, kind, trials)
        if reason := next(source.obstacles(game, kind), None):
            reasons.append(f"our attack cannot be run, as {reason}")
            continue
        own = settings.model_copy(update={"attack": (spec,), "trials": trials})
        found = attack.bench(source, own)
        pairs = (
            Pairs(**{x: getattr(each, x) for x in Pairs.model_fields}) for each in found.examples
        )
        risk = risks.of_entries(name, found.results)
        return risk.model_copy(update={"example": next(pairs, None) if settings.examples else None})
    why = next(iter(reasons), "fedlpl has no attack that asks this of sums of these messages")
    return risks.untested(next(iter(source.scenario.defenses)), name, why)
