"""Adds up the evidence where a staged secret lasts for many rounds: `--span` and `--window`."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fedlpl.attacks.property.client_inference import Estimates, Family
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.property.makeup import StagedClients
from fedlpl.attacks.property.priors import Prior
from fedlpl.common.state import Stateful
from fedlpl.federation.job import Job
from fedlpl.games.following import MAX_RECORDS, following, real_answers
from fedlpl.games.knowledge import pooled_population, property_knowledge
from fedlpl.sharing.view import Question, RoundView

MIN_ROUNDS = 4  # over fewer, the one-message attacker throws little away

_SHADOWS = 32  # for each property
_MAX_PERIODS = 12  # of which a shadow makes episodes


class LastingEvidence(Stateful):
    """With a window, every round is a period of its own, so that any run of them can be judged."""

    STATE = ("_attacker",)

    def __init__(self, job: Job, attack: PropertyAttack, share: float, length: int) -> None:
        scenario = job.scenario
        self._job, self._length = job, length
        self._period = 1 if scenario.window else length
        self._following = following(job, _SHADOWS * len(scenario.properties), length)
        size = min(MAX_RECORDS, int(np.median([len(rows) for rows in scenario.partitions])))
        priors = (
            StagedClients(size, share, properties=(index,))
            for index in range(len(scenario.properties))
        )
        knowledge = property_knowledge(job, Prior(), pooled_population(scenario))
        self._attacker = attack.prepare_for_clients(
            knowledge, [Family(x, _SHADOWS) for x in priors]
        )

    def observe(self, seen: RoundView, questions: Sequence[Question]) -> None:
        following = self._following
        if seen.number not in following.real_rounds or not questions:
            return
        period, attend = (seen.number - 1) // self._period, partial(following.attend, seen)
        self._attacker.begin(seen, period, seen.number in following.detailed, attend)
        for index in {question.property for question in questions}:
            asked = [question.client for question in questions if question.property == index]
            self._attacker.observe(index, real_answers(self._job, seen, asked))

    def estimate(self, index: int, episodes: Sequence[tuple[int, int]]) -> Estimates:
        """Judge each client on the rounds from the given one on, counted from 0."""

        def periods(first: int) -> range:
            return range(first // self._period, (first + self._length) // self._period)

        starts = range(0, self._job.plan.rounds - self._length + 1, self._length)
        lasting = [periods(first) for first in starts[:: math.ceil(len(starts) / _MAX_PERIODS)]]
        asked = [(client, periods(first)) for client, first in episodes]
        return self._attacker.estimate(index, index, asked, lasting)
