"""Scores the games whose secret is a property of one batch, or of some in a row."""

from collections.abc import Sequence

import numpy as np

from fedlpl.attacks.property.inference import Guesses, PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.federation.job import Job
from fedlpl.games import lasting
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.lasting import LastingEvidence
from fedlpl.games.questions import Episode, QuestionLog
from fedlpl.games.staging import NaturalSchedule
from fedlpl.metrics.dependence import BatchTrials
from fedlpl.metrics.leakage import References, Trials, leakage, too_few, yes_or_no
from fedlpl.metrics.timeline import detection, smoothing_for
from fedlpl.results.simulation import Timeline
from fedlpl.sharing.view import RoundView, View


class BatchChallenger(Challenger):
    STATE = ("_attacker", "_lasting")

    def __init__(
        self, job: Job, game: Game, attack: PropertyAttack, knowledge: PropertyKnowledge
    ) -> None:
        assert isinstance(job.schedule, NaturalSchedule)
        self._job, self._game, self._attacker = job, game, attack.prepare(knowledge)
        self._scenario, self._schedule = job.scenario, job.schedule
        self._log = QuestionLog(job.schedule, job.scenario.labels.codes, job.scenario.units)
        window, size = job.scenario.window, job.plan.batch_size
        length = smoothing_for(window) if window else job.schedule.span
        self._lasting = None
        if length >= lasting.MIN_ROUNDS:
            self._lasting = LastingEvidence(
                job, attack, knowledge.prior.planted(size) / size, length
            )

    def wants(self, view: View) -> bool:
        return True

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        seen = self._job.observer.see(view, self._job.protocol)
        self._attacker.observe(seen, questions := self._log.questions(seen.number, seen.clients))
        if self._lasting:
            self._lasting.observe(seen, questions)

    def skip(self, rounds: int) -> None:
        for number in range(1, rounds + 1):
            self._log.questions(number, self._schedule.present(number))

    def score(self, against: References) -> Findings:
        found = Findings(unscored=self._scenario.unscored)
        for index in range(len(self._scenario.properties)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        watched, span = self._schedule.watched, self._schedule.span
        about, every = self._scenario.properties[index], self._log.episodes(index)
        secret = secret_of(self._job, about, self._game.name, span)
        # A watched client's secret follows the clock, not a coin, so it makes no trials.
        episodes = [e for e in every if e.client not in watched and len(e.questions) == span]
        remedy = "raise --clients" if watched else self._job.more_trials
        if unscored := too_few(secret, _truth(episodes), remedy):
            found.unscored.append(unscored)
        if not every or (unscored and index not in watched.values()):
            return
        guesses = self._attacker.guess(index)
        if followed := [episode for episode in every if episode.client in watched]:
            found.timelines.append(self._timeline(index, followed, guesses))
        if unscored:
            return
        if guesses.rebuilt:  # a sample, which is chosen before any message is seen
            sample = [episode for episode in episodes if episode.questions[0] in guesses.rebuilt]
            if not too_few(secret, _truth(sample), remedy):
                episodes, guesses = sample, guesses.by_rebuilding()
        # Given the secret, rounds are independent and the coin is fair, so their log odds add.
        ours, theirs = (
            np.array([odds[episode.questions].sum() for episode in episodes])
            for odds in (guesses.log_odds, guesses.label_only_log_odds)
        )
        learners = guesses.learners
        if self._lasting and span > 1:
            added = self._lasting.estimate(index, [(e.client, e.first - 1) for e in episodes])
            ours, learners = (
                ours + added.log_odds(added.shares.mean())[0],
                learners + added.learners,
            )
        truth = _truth(episodes)
        drawn = BatchTrials(truth, [self._log.drawn(index, e) for e in episodes])
        scores = truth, yes_or_no(ours), yes_or_no(theirs), list(dict.fromkeys(learners))
        trials = Trials(*scores, drawn, remedy, self._game.apart_from_labels)
        found.leakage.append(leakage(secret, trials, against))

    def _timeline(self, index: int, episodes: list[Episode], guesses: Guesses) -> Timeline:
        window = self._scenario.window
        assert window is not None
        asked = [question for episode in episodes for question in episode.questions]
        added = None
        if self._lasting:
            firsts = range(len(asked) - smoothing_for(window) + 1)
            added = self._lasting.estimate(
                index, [(episodes[0].client, x) for x in firsts]
            ).log_odds()
        return Timeline(
            property=self._scenario.properties[index].rule,
            client=episodes[0].client,
            window=(window[0], window[-1]),
            smoothing=smoothing_for(window),
            attack=detection(guesses.log_odds[asked], guesses.negatives, window, added),
            label_only=detection(
                guesses.label_only_log_odds[asked], guesses.label_only_negatives, window
            ),
        )


def _truth(episodes: Sequence[Episode]) -> Ints:
    return np.array([episode.secret for episode in episodes], dtype=np.int64)
