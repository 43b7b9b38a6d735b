"""The membership game: which of some suspects are among the records behind a message."""

import math

import numpy as np

from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.attacks.membership import by_loss
from fedlpl.common.arrays import Bools, Floats
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings
from fedlpl.games.messages import MessageChallenger, MessageGame, Sent
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial
from fedlpl.metrics.membership import CHANCE, ENOUGH_OUTSIDERS, membership
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import numpy_rng

_MIN_OUTSIDERS = 500  # in a trial


class MembershipGame(MessageGame):
    name, asks = "membership", "members"
    risk = "membership"

    def challenger(self, job: Job, attack: MessageAttack) -> Challenger:
        return _MembershipChallenger(job, attack, self.trials)

    def headline(self, scenario: Scenario) -> str:
        return "tpr_at_1%_fpr"


class _MembershipChallenger(MessageChallenger):
    """One threshold serves all trials, so they are scored at the end."""

    def __init__(self, job: Job, attack: MessageAttack, trials: range) -> None:
        super().__init__(job, attack, trials)
        self._answers: list[tuple[Bools, Floats, Floats]] = []

    def score(self, against: References) -> Findings:
        if not self._answers:
            return super().score(against)
        truth, scores, losses = zip(*self._answers, strict=True)
        ours, theirs = membership(scores, truth), membership(losses, truth)
        trials = [
            Trial(scores=own, blind={"chance": CHANCE, "the model's loss": blind})
            for own, blind in zip(ours, theirs, strict=True)
        ]
        notices = [
            f"membership has too few non-members to measure {metric}; raise --trials"
            for metric in CHANCE
            if metric not in ours[0]
        ]
        return Findings(
            trials=self._scored + trials, rounds=self._rounds, notices=notices, doubt=self._doubt
        )

    def _suspects(self, sent: Sent) -> Records:
        scenario, rng = self._scenario, numpy_rng(self._known.seed, "suspects", sent.trial)
        # Non-members must be like members, so they are the same clients' other records.
        alike = scenario.iid and scenario.dataset.person is None
        held = np.concatenate([scenario.partitions[client] for client in sent.senders])
        if not len(others := np.setdiff1d(scenario.split.training if alike else held, sent.rows)):
            others = scenario.split.held_out  # a pass over a client's records leaves it no others
        wanted = max(_MIN_OUTSIDERS, math.ceil(ENOUGH_OUTSIDERS / len(self._trials)))
        rows = rng.permutation(np.union1d(sent.rows, rng.permutation(others)[:wanted]))
        self._asked = np.isin(rows, sent.rows), scenario.records.take(rows, self._known.device)
        return self._asked[1]

    def _judge(self, sent: Sent, guess: Guess) -> None:
        members, suspects = self._asked
        losses = by_loss(suspects, self._known)
        self._answers.append((members, guess.values.cpu().numpy(), losses.cpu().numpy()))
