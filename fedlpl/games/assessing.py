"""The four questions of an assessment, put to one ordinary training."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedlpl.attacks.base import Attack
from fedlpl.attacks.registry import parse_attack
from fedlpl.federation.job import Job
from fedlpl.games.base import Challenger, Findings, Game, Together
from fedlpl.games.messages import granted, records_in_a_message
from fedlpl.games.reconstruction import MAX_RECORDS
from fedlpl.games.registry import game_played_by
from fedlpl.metrics.leakage import References
from fedlpl.results.assessment import RiskName
from fedlpl.sharing.view import RecordView, RoundView, View

MESSAGES = {"records": 8, "labels": 30}  # that are attacked one by one
_QUICK_STEPS = 25
_MAX_ROUNDS = 10
_FEW = 8


@dataclass(frozen=True)
class Assessing(Game):
    """Rides on the `ordinary` game, and leaves in `asked` each risk's attack and its challenger.

    A risk that no attack of ours fits has the reason in their place.
    """

    name, asks = "assessment", "property"

    ordinary: Game
    asked: dict[RiskName, tuple[str, Challenger] | str] = field(default_factory=dict)

    def challenger(self, job: Job, attack: Any) -> Challenger:
        others, large = [], records_in_a_message(job.scenario) > MAX_RECORDS
        for risk, specs in strongest(job.plan.steps, job.observer.sees_sums, large).items():
            attacks = {spec: parse_attack(spec) for spec in specs}
            fitting = (
                spec for spec, each in attacks.items() if not any(each.unmet(granted(job.scenario)))
            )
            if (spec := next(fitting, None)) is None:
                sent = "sums of these messages" if job.observer.sees_sums else "messages like these"
                self.asked[risk] = f"fedlpl has no attack that asks this of {sent}"
                continue
            challenger = _challenger(job, attacks[spec])
            self.asked[risk] = spec.partition(":")[0], challenger
            others.append(_Unscored(challenger))
        return Together(self.ordinary.challenger(job, attack), *others)


def strongest(steps: int, sums: bool, large: bool) -> dict[RiskName, list[str]]:
    """Return, for each risk, the attacks that may fit messages like these, the strongest first."""
    rebuilding = ["tableak-plus:steps=200,restarts=6", "inverting-gradients", "decoder"]
    if sums or large:
        rebuilding = ["sratta"]
    elif steps > 1:
        rebuilding = ["sme", "sratta"]
    rebuilding += ["hidden-states", "tokens", "dager"] * (not (sums or large))
    return {
        "membership": ["fedmia"],
        "reconstruction": rebuilding,
        "labels": [] if sums else ["labels"],
    }


def _challenger(job: Job, attack: Attack) -> Challenger:
    kind = game_played_by(attack.finds)
    if kind.follows_training:
        return kind().challenger(job, attack)
    messages = MESSAGES[attack.finds]
    return _Sample(job, kind(trials=range(messages)).challenger(job, attack), messages)


class _Sample(Challenger):
    """Shows a challenger a few clients' messages, from the first round to the last."""

    def __init__(self, job: Job, challenger: Challenger, messages: int) -> None:
        self._challenger, plan = challenger, job.plan
        # The attacks expect a full batch.
        self._able = {
            c for c, rows in enumerate(job.scenario.partitions) if len(rows) >= plan.batch_size
        }
        # An attack prepares anew at each round's weights, which many local steps make slow.
        count = min(max(math.ceil(messages / plan.senders), 2), _MAX_ROUNDS)
        count = count if plan.steps <= _QUICK_STEPS else math.ceil(_FEW / plan.senders)
        self._rounds = set(np.linspace(1, plan.rounds, count).round().astype(int).tolist())
        self._each = math.ceil(messages / len(self._rounds))

    def wants(self, view: View) -> bool:
        chosen = isinstance(view, RecordView) or view.number in self._rounds
        return chosen and self._challenger.wants(view)

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView) and (
            rows := [at for at, c in enumerate(view.clients) if c in self._able]
        ):
            view = replace(
                view, clients=tuple(view.clients[at] for at in rows), messages=view.messages[rows]
            )
        for _ in range(min(self._each, len(view.clients))):
            self._challenger.observe(view)

    def score(self, against: References) -> Findings:
        return self._challenger.score(against)


class _Unscored(Challenger):
    """Passes views on, and leaves the scoring to whoever holds the challenger."""

    def __init__(self, challenger: Challenger) -> None:
        super().__init__()
        self._challenger = challenger

    def wants(self, view: View) -> bool:
        return self._challenger.wants(view)

    def observe(self, view: View) -> None:
        self._challenger.observe(view)
