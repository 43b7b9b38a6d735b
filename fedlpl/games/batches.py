"""The games whose secret is a property of a batch, or of a client's batches."""

import numpy as np

from fedlpl.attacks.property.inference import Guesses, PropertyInference
from fedlpl.attacks.property.priors import Holders
from fedlpl.common.arrays import Floats
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Schedule
from fedlpl.games import knowledge
from fedlpl.games.base import Challenger, Findings, secret_of
from fedlpl.games.questions import Episode, Referee
from fedlpl.metrics.dependence import BatchTrials
from fedlpl.metrics.gain import the_better_way_round
from fedlpl.metrics.leakage import References, Trials, leakage, too_few, yes_or_no
from fedlpl.metrics.timeline import detection, smoothing_for
from fedlpl.results.simulation import RankedClient, Ranking, Timeline
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol


class BatchChallenger(Challenger):
    STATE = ("_attack",)

    def __init__(
        self, scenario: Scenario, protocol: Protocol, schedule: Schedule, observer: Observer
    ) -> None:
        self._scenario = scenario
        self._protocol = protocol
        self._schedule = schedule
        self._observer = observer
        self._by_client = isinstance(scenario.game, Holders)
        self._referee = Referee(schedule, scenario.labels.codes, scenario.units)
        self._attack = PropertyInference(
            knowledge.for_batches(scenario, protocol, schedule, observer)
        )

    def wants(self, view: View) -> bool:
        return True

    def observe(self, view: View) -> None:
        assert isinstance(view, RoundView)
        seen = self._observer.see(view, self._protocol.share, self._protocol.learning_rate)
        self._attack.observe(seen, self._referee.questions(seen.number, seen.clients))

    def skip(self, rounds: int) -> None:
        for number in range(1, rounds + 1):
            self._referee.questions(number, self._schedule.present(number))

    def score(self, against: References) -> Findings:
        found = Findings()
        for index in range(len(self._scenario.properties)):
            self._score(index, against, found)
        return found

    def _score(self, index: int, against: References, found: Findings) -> None:
        scenario, watched = self._scenario, self._schedule.watched
        about, every = scenario.properties[index], self._referee.episodes(index)
        messages = scenario.plan.rounds if self._by_client else self._schedule.roles.span
        secret = secret_of(scenario, about, self._observer.name, messages)
        # A watched client's secret follows the clock, not a coin, so it makes no trials.
        episodes = [e for e in every if e.client not in watched and len(e.questions) == messages]
        truth = np.array([episode.secret for episode in episodes], dtype=np.int64)
        remedy = "raise --clients" if self._by_client or watched else "raise --rounds"
        unscored = too_few(secret, truth, remedy)
        if unscored:
            found.unscored.append(unscored)
        if not every or (unscored and not self._by_client and index not in watched.values()):
            return
        guesses = self._attack.guess(index)
        if followed := [episode for episode in every if episode.client in watched]:
            found.timelines.append(self._timeline(about.rule, followed, guesses))
        ours = self._combined(guesses.log_odds, episodes)
        theirs = self._combined(guesses.label_only_log_odds, episodes)
        if self._by_client:
            found.rankings.append(self._ranking(index, episodes, ours, theirs))
        if not unscored:
            if self._by_client:
                theirs = the_better_way_round(truth == 1, theirs)
            drawn = BatchTrials(truth, [self._referee.drawn(index, e) for e in episodes])
            trials = Trials(truth, yes_or_no(ours), yes_or_no(theirs), guesses.learners, drawn)
            found.leakage.append(leakage(secret, trials, against))

    def _combined(self, log_odds: Floats, episodes: list[Episode]) -> Floats:
        """Given the secret, rounds are independent and the coin is fair, so their log odds add."""
        sums = np.array([log_odds[episode.questions].sum() for episode in episodes])
        if not self._by_client:
            return sums
        # The population is the clients together, so "more than it" is "above their average".
        sizes = [len(self._scenario.partitions[episode.client]) for episode in episodes]
        centered: Floats = (sums - np.average(sums, weights=sizes)) / self._scenario.plan.rounds
        return centered

    def _timeline(self, rule: str, episodes: list[Episode], guesses: Guesses) -> Timeline:
        window = self._schedule.roles.window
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

    def _ranking(
        self, index: int, episodes: list[Episode], ours: Floats, theirs: Floats
    ) -> Ranking:
        about = self._scenario.properties[index]
        clients = [
            RankedClient(
                client=episode.client,
                share=float(about.holds[self._scenario.partitions[episode.client]].mean()),
                score=score,
                label_only_score=label_score,
            )
            for episode, score, label_score in zip(episodes, ours, theirs, strict=True)
        ]
        return Ranking(
            property=about.rule,
            population_share=float(self._schedule.prevalence[index]),
            clients=sorted(clients, key=lambda client: -client.score),
        )
