"""Scores the holders game: real clients, ranked on all of their messages."""

from functools import partial

import numpy as np

from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.property.priors import Prior
from fedlpl.federation.job import Job
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.following import (
    above_average,
    following,
    graded_family,
    real_answers,
    with_rounds_read,
)
from fedlpl.games.knowledge import pooled_population, property_knowledge
from fedlpl.metrics.gain import BatchTrials, Drawn, the_better_way_round
from fedlpl.metrics.illustrations import ranking
from fedlpl.metrics.leakage import References, Trials, leakage, too_few, yes_or_no
from fedlpl.sharing.view import RoundView, View

_SHADOWS = 80


class HoldersChallenger(Challenger):
    STATE = ("_attacker",)

    def __init__(self, job: Job, game: Game, attack: PropertyAttack) -> None:
        self._job, self._game, self._following = job, game, following(job, 0)
        knowledge = property_knowledge(job, Prior(), pooled_population(job.scenario))
        self._attacker = attack.prepare(knowledge, [graded_family(job.scenario, _SHADOWS)])
        self._clients = [c for c in range(job.plan.clients) if c != job.schedule.attacker]

    def wants(self, view: View) -> bool:
        return view.number in self._following.real_rounds

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        seen, following = self._job.observer.see(view, self._job.protocol), self._following
        if not (present := [client for client in seen.clients if client in self._clients]):
            return
        self._attacker.begin(
            seen, 0, view.number in following.detailed, partial(following.attend, view)
        )
        self._attacker.observe(0, real_answers(self._job, seen, present), together=True)

    def score(self, against: References) -> Findings:
        found = Findings(unscored=self._job.scenario.unscored)
        for index in range(len(self._job.scenario.properties)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        job, scenario, about = self._job, self._job.scenario, self._job.scenario.properties[index]
        held = [scenario.partitions[client] for client in self._clients]
        sizes, usual = [len(rows) for rows in held], about.holds[scenario.split.training].mean()
        shares = np.array([about.holds[rows].mean() for rows in held])
        guessed = self._attacker.estimate(0, index, [(c, [0]) for c in self._clients], [[0]])
        ours, theirs = above_average(guessed, sizes)
        found.rankings.append(ranking(about.rule, usual, self._clients, shares, ours, theirs))
        secret, truth = (
            secret_of(job, about, self._game.name, job.plan.turns),
            1 * (shares > usual),
        )
        if unscored := too_few(secret, truth, "raise --clients"):
            found.unscored.append(unscored)
            return
        trials = Trials(
            truth,
            yes_or_no(ours),
            yes_or_no(the_better_way_round(truth == 1, theirs)),
            guessed.learners,
            BatchTrials(truth, [Drawn(scenario.units[rows], about.holds[rows]) for rows in held]),
            "raise --clients",
            self._game.apart_from_labels,
        )
        leak = leakage(secret, trials, against)
        found.leakage.append(
            with_rounds_read(leak, len(self._following.real_rounds), job.plan.rounds)
        )
