"""Puts each risk to every attack that fits a source, and holds what they find to the limits."""

import math
from collections.abc import Iterator, Sequence

from fedlpl.attacks.registry import parse_attack
from fedlpl.commands.scoring import scored
from fedlpl.config.study import Limits
from fedlpl.core import Question, Source
from fedlpl.games.messages import Reconstruction
from fedlpl.games.registry import game_played_by
from fedlpl.measure import measure
from fedlpl.metrics import risks as risk_rules
from fedlpl.metrics.refutation import check_rebuilt
from fedlpl.results.assessment import Risk, RiskName
from fedlpl.results.benchmark import Pairs, Score
from fedlpl.results.simulation import Measured
from fedlpl.sources.base import System

MESSAGES = 8  # that records are rebuilt from one by one
# A search prepares anew at each round's weights, which many local steps make slow.
_MAX_ROUNDS, _QUICK_STEPS = 10, 25
# Each risk's attacks. The first that fits says whether a failure to find a leak means anything.
_ATTACKS: dict[RiskName, tuple[str, ...]] = {
    "make-up": ("label-rate", "absence"),
    "membership": ("person-member",),
    "reconstruction": ("best:quick=true", "rare-holder", "sratta"),
    "labels": ("person-label",),
    "attribute": ("person-attribute",),
}


class Assessed(Measured):
    """One defense's run and its evidence, before any limit is applied. The bounds are in bits."""

    risks: list[Risk]
    person_bound: float | None
    site_bound: float | None


def assessed(system: System) -> Assessed:
    """Ask about every risk in one pass over the rounds of a system with one defense."""
    source = system.source(defense := system.defenses[0])
    clear = source.knowledge.plan.sharing.unprotected
    specs = [spec for name, own in _ATTACKS.items() if name not in clear for spec in own]
    every = {spec: _question(system, source, spec) for spec in specs}
    reasons = {spec: next(_obstacles(source, each), None) for spec, each in every.items()}
    asked = {spec: question for spec, question in every.items() if reasons[spec] is None}
    measurement = measure(source, [*asked.values(), *system.questions()])
    answers = dict(zip(asked, measurement.answers, strict=False))
    scores = [
        score.model_copy(update={"attack": spec.partition(":")[0]})
        for spec, answer in answers.items()
        for score in answer.of(Score)
    ]
    check_rebuilt(scores, source.bounds.reconstruction)
    risks = []
    for name, own in _ATTACKS.items():
        if name in clear:
            risks.append(risk_rules.in_the_clear(defense, name))
        elif played := [spec for spec in own if spec in answers]:
            found = [score for score in scores if score.risk == name]
            found.sort(key=lambda score: score.attack != played[0].partition(":")[0])
            risk = risk_rules.of_scores(defense, name, found)
            examples = (pairs for spec in played for pairs in answers[spec].of(Pairs))
            example = next(examples, None) if system.settings.examples else None
            risks.append(risk.model_copy(update={"example": example}))
        else:
            why = _why_unasked(source, every[own[0]], [reasons[spec] for spec in own])
            risks.append(risk_rules.untested(defense, name, why))
    bounds = {"person_bound": source.bounds.of_person(), "site_bound": source.bounds.of_site()}
    return Assessed(**dict(scored(system, measurement)), risks=risks, **bounds)


def held_to(found: Assessed, limits: Limits) -> Iterator[Risk]:
    """Yield each risk with its status. A proof about a record covers its value and its presence."""
    for risk in found.risks:
        if risk.risk == "make-up":
            risk = risk_rules.make_up(found.run, limits.bits, risk.scores, found.site_bound)
        elif risk.risk in ("labels", "attribute"):
            risk = risk_rules.with_bound(risk, found.person_bound, limits.bits)
        else:
            risk = risk_rules.with_bound(risk, found.run.bound_on(risk.risk), limits.max_membership)
        yield risk if risk.status == "leaks" else risk.model_copy(update={"example": None})


def _question(system: System, source: Source, spec: str) -> Question:
    """Return an attack with its game, on as many messages as are affordable and distinct."""
    plan = source.knowledge.plan
    attack = parse_attack(spec).reading(plan.sharing.activations)
    rounds = _MAX_ROUNDS
    if source.local_steps > _QUICK_STEPS:
        rounds = math.ceil(MESSAGES / plan.senders)
    trials = min(MESSAGES, math.ceil(rounds * plan.senders))
    if source.knowledge.imitates:
        trials = min(trials, system.trials)
    secrets = system.games[-1].secrets if attack.finds.startswith("attributes") else ()
    return Question(game_played_by(attack.finds)(trials=range(trials), secrets=secrets), attack)


def _obstacles(source: Source, question: Question) -> Iterator[str]:
    yield from source.obstacles(question)
    if isinstance(question.game, Reconstruction) and source.knowledge.observer.sees_sums:
        yield "a search among all the records of a sum takes too long"


def _why_unasked(source: Source, question: Question, reasons: Sequence[str | None]) -> str:
    """For an app, the user can often bring what is lacking."""
    if question.game.risk == "attribute" and not question.game.secrets:
        return risk_rules.NO_SECRET
    if source.knowledge.imitates:
        return f"our attack cannot be run, as {reasons[0]}"
    sent = "messages like these"
    if source.knowledge.observer.sees_sums:
        sent = "sums of these messages"
    return f"fedlpl has no attack that asks this of {sent}"
