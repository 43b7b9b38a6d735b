"""A forecast of what a run would leak, from made-up clients that answer an ordinary training.

The attacker's shadows stand in for the victims: each is read by what was learned on the other fold
of its records, so they score about as real clients would. A forecast has no verdict.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from fedlpl.attacks.property.inference import Guesses, PropertyAttack
from fedlpl.core import Answer, Challenger, Game, Source
from fedlpl.games import probes
from fedlpl.games.batches import Planted
from fedlpl.games.computed import ComputedLeak, is_gaussian
from fedlpl.games.whole_run import Probes
from fedlpl.metrics.leakage import References
from fedlpl.results.simulation import ForecastLeak
from fedlpl.sharing.view import RoundView, View
from fedlpl.theory import gaussian

_ROUNDS, _SHADOWS = 20, 10  # the latter in a round, for each secret and fold


def can_forecast(game: Game) -> bool:
    """Say whether this game's victims are single batches that shadows can stand in for."""
    plain = isinstance(game, Planted) and game.window is None and game.active is None
    return plain and game.span == 1 and bool(game.secrets)


@dataclass(frozen=True, eq=False)
class Forecasting(Game):
    """Forecasts a `game` and its `probes` as they would go on a `source` that stages them."""

    game: Planted
    probes: Probes
    source: Source

    def start(self, source: Source, attack: PropertyAttack) -> Challenger:
        return _Forecaster(source, self, attack)


class _Forecaster(Challenger):
    def __init__(self, training: Source, asked: Forecasting, attack: PropertyAttack) -> None:
        self._source, self._game = source, game = asked.source, asked.game
        known, rounds = game.knowledge(source), source.knowledge.plan.rounds
        self._plan, self._every = game.shadow_plan(source), math.ceil(rounds / _ROUNDS)
        family = replace(self._plan.family, shadows=_SHADOWS)
        known = replace(known, budget=known.budget._replace(stride=1))
        self._attacker = attack.prepare(known, [family])
        self._computed: list[ComputedLeak] = []
        if asked.probes.secrets and is_gaussian(source.knowledge):
            plan, count = asked.probes.shadow_plan(source), asked.probes.probes
            size = int(np.median(source.knowledge.client_sizes))
            for index, about in enumerate(asked.probes.secrets):
                if not probes.unstageable(source.truth, about.holds, count):
                    made = probes.staged(source, plan, about, index, count)
                    given = made.rows, [size] * count, made.secrets, plan.real_rounds
                    self._computed.append(ComputedLeak(training, about.holds, *given))

    def observe(self, view: View) -> None:
        known = self._source.knowledge
        if not isinstance(view, RoundView) or set(view.clients) <= {known.observer.own_client}:
            return
        for computed in self._computed:
            computed.observe(view)
        if view.number % self._every == self._every // 2:
            seen = known.observer.see(view, known.protocol)
            self._attacker.begin(seen, self._plan, partial(self._plan.attend, view), ())

    def answer(self, against: References) -> Answer:
        gains = {
            about.rule: _gain_bits(self._attacker.guess(0, index, [(0, ())]))
            for index, about in enumerate(self._game.secrets)
        }
        aucs = [each.fields().get("computed_auc", math.nan) for each in self._computed]
        separation = math.sqrt(2) * ndtri(min(np.max(aucs or math.nan), 1 - 1e-12))
        whole = None if math.isnan(separation) else gaussian.gain_bound_bits(separation)
        return Answer([], [ForecastLeak(gain_bits=gains, run_gain_bits=whole)])


def _gain_bits(guesses: Guesses) -> float:
    """Return what the shadows' messages add to their labels. A tie is half a right guess."""
    signs = np.where(guesses.shadow_secrets, 1, -1)
    ours, theirs = (
        (1 + np.sign(odds) @ signs / len(signs)) / 2
        for odds in (guesses.shadow_log_odds, guesses.shadow_label_only_log_odds)
    )
    return math.log2(max(ours / max(theirs, 0.5), 1))
