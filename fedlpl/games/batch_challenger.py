"""Scores the games whose secret is a property of one batch, or of some in a row."""

from collections.abc import Sequence

import numpy as np

from fedlpl.attacks.property import rebuilding
from fedlpl.attacks.property.inference import Guesses, PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.federation.job import Job
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.following import real_answers
from fedlpl.games.knowledge import batch_family
from fedlpl.games.questions import Episode, QuestionLog
from fedlpl.games.staging import NaturalSchedule
from fedlpl.metrics.gain import BatchTrials
from fedlpl.metrics.illustrations import detection, smoothing_for
from fedlpl.metrics.leakage import References, Trials, leakage, too_few, yes_or_no
from fedlpl.results.simulation import Timeline
from fedlpl.sharing.view import RoundView, View


class BatchChallenger(Challenger):
    """Shows the attacker each message that has a secret. A message's period is its round."""

    STATE = ("_attacker", "_rebuilt")

    def __init__(
        self, job: Job, game: Game, attack: PropertyAttack, knowledge: PropertyKnowledge
    ) -> None:
        assert isinstance(job.schedule, NaturalSchedule)
        self._job, self._game = job, game
        self._scenario, self._schedule = job.scenario, job.schedule
        self._log = QuestionLog(job.schedule, job.scenario.units)
        self._attacker = attack.prepare(knowledge, [batch_family(job)])
        self._rebuilt = None
        if knowledge.rebuilding and not attack.beside_ours:
            self._rebuilt = rebuilding.RebuiltCounts(knowledge, knowledge.rebuilding)

    def wants(self, view: View) -> bool:
        return True

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        seen = self._job.observer.see(view, self._job.protocol)
        self._attacker.begin(seen, seen.number)
        if asked := self._log.ask(seen.number, seen.clients):
            self._attacker.observe(0, real_answers(self._job, seen, asked))
            if self._rebuilt:
                self._rebuilt.observe(seen, asked)

    def skip(self, rounds: int) -> None:
        for number in range(1, rounds + 1):
            self._log.ask(number, self._schedule.present(number))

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
        episodes = [e for e in every if e.client not in watched and len(e.rounds) == span]
        remedy = "raise --clients" if watched else self._job.more_trials
        if unscored := too_few(secret, _truth(episodes), remedy):
            found.unscored.append(unscored)
        if not every or (unscored and index not in watched.values()):
            return
        followed = [episode for episode in every if episode.client in watched]
        if followed:
            found.timelines.append(self._timeline(index, followed))
        if unscored:
            return
        guesses = self._guess(index, episodes)
        # Given the secret, batches are independent and the coin is fair, so their log odds add.
        ours, theirs = (
            odds.reshape(-1, span).sum(axis=1)
            for odds in (guesses.log_odds, guesses.label_only_log_odds)
        )
        learners = guesses.learners
        if self._rebuilt:  # a sample, which is chosen before any message is seen
            margins = [self._rebuilt.margin(index, e.client, e.rounds[0]) for e in episodes]
            sampled = [place for place, margin in enumerate(margins) if margin is not None]
            if not too_few(secret, _truth(episodes)[sampled], remedy):
                ours, theirs = np.array([margins[place] for place in sampled]), theirs[sampled]
                episodes, learners = [episodes[place] for place in sampled], [rebuilding.NAME]
        truth = _truth(episodes)
        drawn = BatchTrials(truth, [self._log.drawn(index, e) for e in episodes])
        scores = truth, yes_or_no(ours), yes_or_no(theirs), learners
        trials = Trials(*scores, drawn, remedy, self._game.apart_from_labels)
        found.leakage.append(leakage(secret, trials, against))

    def _guess(self, index: int, episodes: Sequence[Episode]) -> Guesses:
        messages = [(each.client, [number]) for each in episodes for number in each.rounds]
        return self._attacker.guess(0, index, messages)

    def _timeline(self, index: int, episodes: list[Episode]) -> Timeline:
        window = self._scenario.window
        assert window is not None
        guesses = self._guess(index, episodes)
        return Timeline(
            property=self._scenario.properties[index].rule,
            client=episodes[0].client,
            window=(window[0], window[-1]),
            smoothing=smoothing_for(window),
            attack=detection(guesses.log_odds, guesses.negatives, window),
            label_only=detection(guesses.label_only_log_odds, guesses.label_only_negatives, window),
        )


def _truth(episodes: Sequence[Episode]) -> Ints:
    return np.array([episode.secret for episode in episodes], dtype=np.int64)
