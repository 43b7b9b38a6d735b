"""The positive control of a simulation: a short one with a planted input column and no defense.

The defense is off, so that one which works does not fail it. What can fail it is an attacker that
is blind to this model, this way of sharing or this observer.
"""

import math
from dataclasses import replace

import torch

from fedlpl.attacks.property.priors import PlantedPrior
from fedlpl.data.properties import Property
from fedlpl.defenses.chain import Chain
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Game
from fedlpl.games.batches import Matched, Natural
from fedlpl.runtime.randomness import numpy_rng

_TRIALS = 120
_ROUNDS = 10
_PROBES = 40
_MAX_ROWS = 2000  # on each side of the record game
_NAME = "a planted column"


def control_of(scenario: Scenario, game: Game, lasting: bool) -> tuple[Scenario, Game]:
    """Return it for the secret of one message, or for a `lasting` one."""
    study, plan, split = scenario.study, scenario.plan, scenario.split
    coins = numpy_rng(study.seed, "control").integers(2, size=len(scenario.units))
    inputs = scenario.modality.planted(scenario.records.inputs, torch.from_numpy(coins))
    secret = [Property((_NAME,), _NAME, coins)]
    a_round = plan.senders if study.observer == "server" else 1
    rounds = (
        _ROUNDS * math.ceil(plan.clients / plan.senders)
        if lasting
        else math.ceil(_TRIALS / a_round)
    )
    rounds = min(max(rounds, _ROUNDS), plan.rounds) if lasting else max(rounds, _ROUNDS)
    if plan.per_record and not lasting:
        split = replace(
            split, attacker=split.attacker[:_MAX_ROWS], held_out=split.held_out[:_MAX_ROWS]
        )
    plain = {
        "span": 1,
        "active": None,
        "witness": "skip",
        "reuse_model": False,
        "learning_rate": None,
    }
    control = replace(
        scenario,
        study=study.model_copy(update=plain | {"probes": _PROBES}),
        records=replace(scenario.records, inputs=inputs),
        split=split,
        properties=[] if lasting else secret,
        probed=secret if lasting else (),
        unscored=[],
        unprobed=(),
        window=None,
        defenses={"none": Chain()},
        plan=replace(plan, rounds=rounds, max_turns=None),
    )
    if lasting:
        return control, Natural()  # with no secret of its own; the probes ride along
    matched = Matched(PlantedPrior(0.5 if plan.batch_size > 1 else 1.0))
    return control, game if plan.per_record or matched.shortage(control, coins == 1) else matched
