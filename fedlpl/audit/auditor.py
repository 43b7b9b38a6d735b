"""Runs an audit. Everything is chosen on one set of trials, and only fresh ones count.

A first set of trials learns where two neighbors' outputs differ most for their noise. A second
chooses the pair, the score and the threshold. A third counts how often that one test fires on each
input, within Clopper-Pearson limits. The error rate is divided among the tests counted.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from numbers import Real
from typing import Literal

import numpy as np

from fedlpl.audit.distinguisher import Bound, Scorer, best_rule, epsilon_lower, separation_lower
from fedlpl.audit.games import (
    CanaryGame,
    average_games,
    message_games,
    record_games,
    sum_games,
)
from fedlpl.config.commands import AuditSettings
from fedlpl.defenses.base import Defense, Role
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import DEFENSES, parse_defense
from fedlpl.errors import InputError
from fedlpl.federation.flower_dp import FlowerLdp
from fedlpl.results.audit import Audit, Evidence
from fedlpl.results.guarantees import MODEL_ONLY
from fedlpl.runtime.gauges import stepwise
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.runtime.threads import single_threaded
from fedlpl.sharing.ways import Gradients
from fedlpl.theory import gaussian

_DEFAULT_DELTA = 1e-5

AUDITABLE: dict[str, type[Defense]] = {**DEFENSES, "flower-ldp": FlowerLdp}

# One point of a curve shows only in rare outputs. A whole curve shows in common ones too.
_TRIALS_FOR_A_POINT = 200_000
_TRIALS_FOR_A_CURVE = 10_000
_TRIALS_FOR_A_ROUND = 3_000  # a step or an aggregation costs far more than a message
_TRIALS_ALONE = 1_000
_MAX_DEFAULT_VALUES = 8_000_000  # in one side's trials
_MIN_TRIALS = 100
_SITES = 3  # so that noise is still shared when one is curious
# Short messages allow many trials, but a fault may begin only at a real model's size.
_SHORT, _LONG = 32, 20_000
_CHOOSING_ERROR = 1e-3  # strict, so that a lucky run in a far tail is seldom chosen

Quantity = Literal["epsilon", "separation"]


@dataclass(frozen=True)
class Claim:
    """The privacy that an audit tests.

    `separation` is set where the claim is a whole Gaussian curve, not only one point.

    Only if the noise is `known_gaussian` does a lower bound on the separation give one on epsilon.
    """

    epsilon: float
    delta: float
    separation: float | None
    known_gaussian: bool


def claim_of(chain: Chain, epsilon: float | None, delta: float | None) -> Claim:
    """Return the defense's own claim, except for whichever of `epsilon` and `delta` is given."""
    claiming = [link for link in chain.links if hasattr(link, "epsilon")]
    if len(claiming) > 1:
        raise InputError("several of its links claim an epsilon; audit each of them alone")
    defense = claiming[0] if claiming else chain.links[0]
    own_delta = _number("delta", getattr(defense, "delta", None), below=1)
    if delta is None:
        delta = _DEFAULT_DELTA if own_delta is None else own_delta
    if epsilon is None:
        epsilon = _number("epsilon", defense.claimed_epsilon, below=math.inf)
    if epsilon is None:
        raise InputError("it claims no epsilon; add --claim EPSILON to say what to test")
    has_curve = delta > 0 and bool(defense.gaussian)
    separation = gaussian.separation_for(epsilon, delta) if has_curve else None
    # Other links, or a user's subclass, keep the claim but perhaps not the shape of the noise.
    ours = len(chain.links) == 1 and defense.is_built_in
    return Claim(epsilon, delta, separation, has_curve and ours)


def _number(name: str, value: object, below: float) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise InputError(f"its {name} is {value!r}; make it a number from 0 to below {below}")
    return float(value)


@dataclass(frozen=True)
class _Contest:
    """Some games that compete for a budget of trials.

    The best of the `games` is played `trials` times, or up to `most_trials` if that pays.
    """

    games: list[CanaryGame]
    trials: int
    most_trials: int


def audit(spec: str, settings: AuditSettings) -> Audit:
    """Test a defense's claim against its real output, and bound its epsilon from below."""
    defense = parse_defense(spec, AUDITABLE)
    try:
        with single_threaded():
            return _audit(spec, defense, settings)
    except InputError as error:
        raise InputError(f"--defense {spec}: {fault}" for fault in error.problems) from error


def _audit(spec: str, defense: Chain, settings: AuditSettings) -> Audit:
    # One round with no sampling, so that an epsilon for the whole run is that of one release.
    plan = Plan(
        sharing=Gradients(),
        clients=max(
            _SITES if defense.on_gradient else 2, getattr(defense.at_server, "honest", None) or 0
        ),
        rounds=1,
        steps=1,
        batch_size=1,
        min_rows=1,
        message_size=settings.size or _SHORT,
        records_a_person=1.0,
    )
    if faults := list(_unauditable(defense)) or defense.problems(plan):
        raise InputError(faults)
    defense = defense.calibrated(plan)
    claim = claim_of(defense, settings.claim, settings.delta)
    central = defense.at_server.server_noise(plan) is not None
    contests = _contests(defense, plan, claim, settings)

    quantities: list[Quantity] = ["epsilon", "separation"] if claim.separation else ["epsilon"]
    error = (1 - settings.confidence) / (len(contests) * len(quantities))
    rng = numpy_rng(settings.seed, "audit")
    evidence = []
    for contest in stepwise(contests, len(contests), 0.95):
        evidence += _play(contest, quantities, claim, error, rng)
    unassuming, separation = _highest(evidence, "epsilon"), _highest(evidence, "separation")
    lower = _implied(claim, unassuming, separation)
    most = max(item.trials for item in evidence)
    flawless = {kind: _lower(kind, claim, error, most, 0, most) for kind in quantities}

    at_server = None
    if central:
        trials = settings.trials or _affordable(_TRIALS_FOR_A_POINT, plan.message_size)
        raw = _Contest(message_games(defense, plan.message_size, False), trials, trials)
        at_server = _play(raw, ["epsilon"], claim, 1 - settings.confidence, rng)[0].lower
    return Audit(
        version=version("fedlpl"),
        defense=spec,
        unit=_unit(defense, central),
        against=MODEL_ONLY if central else "server",
        seed=settings.seed,
        confidence=settings.confidence,
        epsilon_claimed=claim.epsilon,
        delta=claim.delta,
        epsilon_lower=lower,
        assumes_gaussian=lower > unassuming,
        epsilon_lower_without_assumption=unassuming,
        epsilon_reach=_implied(claim, flawless["epsilon"], flawless.get("separation", 0.0)),
        separation_claimed=claim.separation,
        separation_lower=separation if claim.separation else None,
        server_epsilon_lower=at_server,
        violated=lower > claim.epsilon or separation > (claim.separation or np.inf),
        evidence=evidence,
    )


def _unit(defense: Chain, central: bool) -> Literal["message", "record", "person", "client"]:
    if defense.on_gradient:
        return "person" if defense.on_gradient.by_person else "record"
    return "client" if central or defense.at_server.turn_rules() else "message"


def _unauditable(defense: Chain) -> Iterator[str]:
    if defense.on_loss:
        yield (
            "censoring, dropout and the like change the training and claim no epsilon; audit a "
            "private defense alone, and measure these with fedlpl simulate"
        )
    elif len(defense.links) > 1 and defense.links[-1].role == Role.SERVER:
        yield "an audit of a chain ends at the client; audit each private link alone"


def _contests(defense: Chain, plan: Plan, claim: Claim, settings: AuditSettings) -> list[_Contest]:
    size = plan.message_size
    if noise := defense.at_server.server_noise(plan):
        trials = settings.trials or _affordable(_TRIALS_FOR_A_ROUND, size)
        return [_Contest(average_games(noise, size), trials, trials)]
    if defense.on_gradient:
        trials = settings.trials or _TRIALS_FOR_A_ROUND
        return [_Contest(record_games(defense, settings.seed), trials, trials)]
    if rules := defense.at_server.turn_rules():
        trials = settings.trials or _affordable(
            _TRIALS_FOR_A_CURVE, size * rules.most * rules.fewest // 8
        )
        return [_Contest(sum_games(defense, rules, size), trials, trials)]
    wanted = _TRIALS_FOR_A_CURVE if claim.separation else _TRIALS_FOR_A_POINT
    trials = settings.trials or _affordable(wanted, size)
    tenth = max(_MIN_TRIALS, trials // 10)
    contests = [
        _Contest(message_games(defense, size, alone=False), trials, trials),
        _Contest(message_games(defense, size, alone=True), min(_TRIALS_ALONE, tenth), tenth),
    ]
    if settings.size is None:
        few = _affordable(tenth, _LONG)
        contests.append(_Contest(message_games(defense, _LONG, alone=False), few, few))
    return contests


def _affordable(trials: int, size: int) -> int:
    return max(_MIN_TRIALS, min(trials, _MAX_DEFAULT_VALUES // size))


def _play(
    contest: _Contest,
    quantities: Sequence[Quantity],
    claim: Claim,
    error: float,
    rng: np.random.Generator,
) -> list[Evidence]:
    """Pick a game by the last quantity, then a rule for each, then count on fresh trials."""
    forecasts = {kind: _bound(kind, claim, _CHOOSING_ERROR) for kind in quantities}
    scorers = [Scorer(game, contest.trials // 20, rng) for game in contest.games]
    few, forecast = max(contest.trials // 8, _MIN_TRIALS // 2), forecasts[quantities[-1]]
    heats = {rival: rival.play(few, rng) for rival in stepwise(scorers, len(scorers), 0.3)}
    scorer = max(heats, key=lambda rival: best_rule(heats[rival], forecast).promise)
    practice = np.concatenate([heats[scorer], scorer.play(contest.trials // 4, rng)], axis=1)
    rules = {kind: best_rule(practice, forecasts[kind]) for kind in quantities}

    trials = contest.trials
    # A test that never errs is held back only by the number of trials.
    if rules["epsilon"].hits(practice) == (practice.shape[1], 0):
        flawless = _lower("epsilon", claim, error, trials, 0, trials)
        trials = trials if flawless > claim.epsilon else contest.most_trials
    scores = scorer.play(trials, rng)
    return [
        Evidence(
            bounds=kind,
            canary=scorer.game.canary,
            size=len(scorer.game.direction),
            score=rule.score_name,
            trials=trials,
            hits=hits,
            false_hits=false_hits,
            lower=_lower(kind, claim, error, hits, false_hits, trials),
        )
        for kind, rule in rules.items()
        for hits, false_hits in [rule.hits(scores)]
    ]


def _bound(kind: Quantity, claim: Claim, error: float) -> Bound:
    if kind == "epsilon":
        return partial(epsilon_lower, error=error, delta=claim.delta)
    return partial(separation_lower, error=error)


def _lower(
    kind: Quantity, claim: Claim, error: float, hits: int, false_hits: int, trials: int
) -> float:
    return max(0.0, float(_bound(kind, claim, error)(np.array(hits), np.array(false_hits), trials)))


def _highest(evidence: Sequence[Evidence], kind: Quantity) -> float:
    return max((item.lower for item in evidence if item.bounds == kind), default=0.0)


def _implied(claim: Claim, epsilon: float, separation: float) -> float:
    if claim.known_gaussian and separation > 0:
        return max(epsilon, gaussian.epsilon_at(claim.delta, separation))
    return epsilon
