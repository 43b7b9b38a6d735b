"""Scores the games whose secret is a property of a batch, or of a client's batches."""

import numpy as np

from fedlpl.attacks.property.inference import Guesses, PropertyInference
from fedlpl.common.arrays import Floats
from fedlpl.federation.job import Job
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.questions import Episode, QuestionLog
from fedlpl.games.staging import NaturalSchedule
from fedlpl.metrics.dependence import BatchTrials
from fedlpl.metrics.gain import the_better_way_round
from fedlpl.metrics.leakage import References, Trials, leakage, too_few, yes_or_no
from fedlpl.metrics.ranking import ranking
from fedlpl.metrics.timeline import detection, smoothing_for
from fedlpl.results.simulation import Timeline
from fedlpl.sharing.view import RoundView, View


class BatchChallenger(Challenger):
    STATE = ("_attacker",)

    def __init__(self, job: Job, game: Game, attacker: PropertyInference) -> None:
        assert isinstance(job.schedule, NaturalSchedule)
        self._job, self._game, self._attacker = job, game, attacker
        self._scenario, self._schedule = job.scenario, job.schedule
        self._log = QuestionLog(job.schedule, job.scenario.labels.codes, job.scenario.units)

    def wants(self, view: View) -> bool:
        return True

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        seen = self._job.observer.see(view, self._job.protocol)
        self._attacker.observe(seen, self._log.questions(seen.number, seen.clients))

    def skip(self, rounds: int) -> None:
        for number in range(1, rounds + 1):
            self._log.questions(number, self._schedule.present(number))

    def score(self, against: References) -> Findings:
        found = Findings(unscored=self._scenario.unscored)
        for index in range(len(self._scenario.properties)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        scenario, watched = self._scenario, self._schedule.watched
        about, every = scenario.properties[index], self._log.episodes(index)
        messages = scenario.plan.rounds if self._game.whole_run else self._schedule.span
        secret = secret_of(self._job, about, self._game.name, messages)
        # A watched client's secret follows the clock, not a coin, so it makes no trials.
        episodes = [e for e in every if e.client not in watched and len(e.questions) == messages]
        truth = np.array([episode.secret for episode in episodes], dtype=np.int64)
        remedy = "raise --clients" if self._game.whole_run or watched else self._job.more_trials
        unscored = too_few(secret, truth, remedy)
        if unscored:
            found.unscored.append(unscored)
        if not every or (unscored and not self._game.whole_run and index not in watched.values()):
            return
        guesses = self._attacker.guess(index)
        if followed := [episode for episode in every if episode.client in watched]:
            found.timelines.append(self._timeline(about.rule, followed, guesses))
        ours = self._combined(guesses.log_odds, episodes)
        theirs = self._combined(guesses.label_only_log_odds, episodes)
        if self._game.whole_run:
            clients, usual = [each.client for each in episodes], self._schedule.prevalence[index]
            shares = [about.holds[scenario.partitions[client]].mean() for client in clients]
            found.rankings.append(ranking(about.rule, usual, clients, shares, ours, theirs))
        if not unscored:
            if self._game.whole_run:
                theirs = the_better_way_round(truth == 1, theirs)
            drawn = BatchTrials(truth, [self._log.drawn(index, e) for e in episodes])
            trials = Trials(truth, yes_or_no(ours), yes_or_no(theirs), guesses.learners, drawn)
            found.leakage.append(leakage(secret, trials, against))

    def _combined(self, log_odds: Floats, episodes: list[Episode]) -> Floats:
        """Given the secret, rounds are independent and the coin is fair, so their log odds add."""
        sums = np.array([log_odds[episode.questions].sum() for episode in episodes])
        if not self._game.whole_run:
            return sums
        # The population is the clients together, so "more than it" is "above their average".
        sizes = [len(self._scenario.partitions[episode.client]) for episode in episodes]
        centered: Floats = (sums - np.average(sums, weights=sizes)) / self._scenario.plan.rounds
        return centered

    def _timeline(self, rule: str, episodes: list[Episode], guesses: Guesses) -> Timeline:
        window = self._scenario.window
        assert window is not None
        asked = [question for episode in episodes for question in episode.questions]
        return Timeline(
            property=rule,
            client=episodes[0].client,
            window=(window[0], window[-1]),
            smoothing=smoothing_for(window),
            attack=detection(guesses.log_odds[asked], guesses.negatives, window),
            label_only=detection(
                guesses.label_only_log_odds[asked], guesses.label_only_negatives, window
            ),
        )
