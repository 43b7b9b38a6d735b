"""The property game where the secret lies in one batch, or in a few of a client's in a row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from fedlpl.attacks.property import rebuilding
from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.property.inference import Guesses, PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.priors import PlantedPrior, Population, Prior
from fedlpl.attacks.property.shadows import Family
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.attacks.threat_model import Knowledge
from fedlpl.common.arrays import Bools, Ints
from fedlpl.common.words import listed
from fedlpl.core import Answer, Source, Truth
from fedlpl.defenses.plan import Plan
from fedlpl.errors import GameError
from fedlpl.federation.base import Federation
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import Schedule
from fedlpl.games.property import (
    ObservedRound,
    PropertyGame,
    Victims,
    batch_budget,
    frequencies,
    knowledge_in_words,
    real_answers,
    secret_of,
)
from fedlpl.games.staging import MatchedSchedule, NaturalSchedule, PlantedSchedule
from fedlpl.metrics.gain import BatchTrials, Drawn
from fedlpl.metrics.illustrations import detection, smoothing_for
from fedlpl.metrics.leakage import MIN_TRIALS, References, Trials, leakage, too_few, yes_or_no
from fedlpl.results.simulation import Leakage, Timeline, Unscored
from fedlpl.training.observers import Observer
from fedlpl.training.recipe import Recipe

_MIN_ROUNDS_HELD_STILL = 100  # each message answers one yes-or-no question, which says little
_MIN_MESSAGES_TO_REBUILD = 2000  # in a shorter run, the sample would take most of the time
_MAX_SHADOWS_A_ROUND = 30  # more from one pool would only repeat its records
_QUICK_STEPS = 25  # a shadow of more steps costs more, so there are fewer


@dataclass(frozen=True, eq=False)
class Natural(PropertyGame):
    """Nothing is staged: does an ordinary batch hold more of the property than the population?"""

    name = "natural"
    usage: ClassVar[tuple[str, ...]] = ("natural",)
    takes: ClassVar[tuple[str, ...]] = ("observer",)

    prior: Prior = field(default_factory=Prior)

    def notices(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        trials = (1 if observer.name == "participant" else plan.senders) * (
            plan.rounds // self.span
        )
        if self.stages:  # a batch is then about one secret only
            trials /= len(self.secrets)
        if trials < 2 * MIN_TRIALS:
            yield (
                f"each secret gets about {trials:.0f} trials and needs {2 * MIN_TRIALS}, so it "
                "will probably not be scored in this game; raise --rounds"
            )

    def threat_model(self, data: FederatedData, plan: Plan) -> Iterator[str]:
        yield from self._secret_in_words(plan)
        yield from knowledge_in_words(data, "batch's task labels", self._pools_clients(data))

    def staged(self, federation: Federation) -> Federation:
        if not self.secrets:
            return federation
        sums = federation.observer.sees_sums
        schedule = self._schedule(federation.data, federation.schedule, self.holds, sums)
        return super().staged(federation.with_clients(schedule=schedule))

    def turns(self, federation: Federation) -> Iterator[tuple[int, Sequence[int]]]:
        rounds = max(len(self.trials), _MIN_ROUNDS_HELD_STILL)
        return ((number, range(federation.plan.clients)) for number in range(1, rounds + 1))

    def shadow_plan(self, source: Source) -> ShadowPlan:
        """Every round is read in detail, and is a period of its own."""
        plan, (_, rounds, in_all) = source.knowledge.plan, source.truth.data.modality.shadow_budget
        stride = min(batch_budget(source, self.stages).stride, math.ceil(plan.rounds / rounds))
        affordable = in_all * stride / plan.rounds
        most = _MAX_SHADOWS_A_ROUND * min(1, max(_QUICK_STEPS / plan.steps, 0.25))
        every = range(plan.rounds + 1)
        return ShadowPlan(
            Family(None, math.ceil(min(affordable, most))), every, every, every, every
        )

    def knowledge(self, source: Source) -> PropertyKnowledge:
        known = replace(
            super().knowledge(source),
            prior=self.prior,
            population=self._population(source.truth),
            budget=batch_budget(source, self.stages),
        )
        # A staged secret is plain enough without rebuilding any record.
        if self.stages or not _can_rebuild(source.knowledge):
            return known
        return replace(known, rebuilding=source.knowledge.before_training)

    def victims(
        self, source: Source, plan: ShadowPlan, known: PropertyKnowledge, attack: PropertyAttack
    ) -> list[Victims]:
        rebuilt = None
        if known.rebuilding and not attack.beside_ours:
            rebuilt = rebuilding.RebuiltCounts(known, known.rebuilding)
        return [Batches(source, self, plan.family, rebuilt)]

    def _population(self, truth: Truth) -> Population:
        """Return how labels and properties go together: at all clients, or at each."""
        data, schedule, pooled = truth.data, truth.schedule, self._pools_clients(truth.data)
        assert isinstance(schedule, NaturalSchedule)
        clients = range(len(data.partitions))
        strata = [data.split.training] if pooled else data.partitions
        stratum_of_client = np.array([0 if pooled else client for client in clients])
        return Population(
            frequencies=np.stack([frequencies(data, self.holds, rows) for rows in strata]),
            stratum_of_client=stratum_of_client,
            prevalence=schedule.prevalence,
            players=[
                stratum_of_client[[schedule.plays(client, index) for client in clients]]
                for index in range(len(self.secrets))
            ],
        )

    def _secret_in_words(self, plan: Plan) -> Iterator[str]:
        yield "The secret is whether an ordinary batch holds more of the property than is usual."

    def _schedule(
        self, data: FederatedData, plain: Schedule, holds: Bools, one_victim: bool = False
    ) -> NaturalSchedule:
        return NaturalSchedule(**vars(plain), holds=holds, one_victim=one_victim)

    def _pools_clients(self, data: FederatedData) -> bool:
        """Whether attackers learn how labels and secrets go together overall, not by client."""
        return data.iid


@dataclass(frozen=True, eq=False)
class Planted(Natural):
    """A coin decides whether a batch holds a share of records with the property, or none.

    Attributes:
        window: Given these rounds, one client for each secret has it in just those.
    """

    name, usage = "planted", ("planted", "planted:SHARE")
    takes = ("observer", "span", "window")
    stages = True
    schedule: ClassVar[type[PlantedSchedule]] = PlantedSchedule

    prior: PlantedPrior = field(default_factory=PlantedPrior)
    window: range | None = None

    @classmethod
    def parse(cls, argument: str | None, batch_size: int | None) -> Self:
        spec = cls.name if argument is None else f"{cls.name}:{argument}"
        try:
            prior = PlantedPrior() if argument is None else PlantedPrior(float(argument))
        except ValueError:
            prior = PlantedPrior(math.nan)
        if not 0 < prior.share <= 1:
            raise GameError(f"--game {spec}: the share must be above 0 and at most 1")
        if batch_size and prior.planted(batch_size) < 1:
            raise GameError(
                f"--game {spec} plants no whole record in a batch of {batch_size}; "
                f"raise --batch-size or the share, as in {cls.name}:1.0"
            )
        return cls(prior)

    def shortage(self, truth: Truth, holds: Bools) -> str | None:
        size = truth.schedule.batching.size
        if any(self.prior.fits(*counts, size) for counts in truth.victims_counts(holds)):
            return super().shortage(truth, holds)
        return (
            f"no client has the {self.prior.planted(size)} records with it and {size} "
            "without that planting needs; lower --batch-size or --clients, or use --game natural"
        )

    def problems(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        if self.window is None or not self.secrets:
            return
        plain = Schedule(**{x: getattr(truth.schedule, x) for x in Schedule.__dataclass_fields__})
        if len(self.secrets) > 1 and observer.sees_sums:
            yield "--window follows one property at a time in a sum; name one in --sensitive"
        elif len(self._schedule(truth.data, plain, self.holds).watched) < len(self.secrets):
            yield "--window needs a client for each property; change --clients or --sensitive"

    def _secret_in_words(self, plan: Plan) -> Iterator[str]:
        yield (
            "The secret is whether a batch was staged to hold "
            f"{self.prior.planted(plan.batch_size)} records with the property, or none. "
            "A fair coin decides, and the attacker is told which property is in play."
        )
        if self.span > 1:
            span = self.span
            yield f"A secret lasts for {span} rounds, and the attacker combines their evidence."
        if window := self.window:
            first, last = window[0], window[-1]
            yield f"One client has the property in rounds {first} to {last}, and no others."

    def _schedule(
        self, data: FederatedData, plain: Schedule, holds: Bools, one_victim: bool = False
    ) -> NaturalSchedule:
        return self.schedule(
            **vars(plain),
            labels=data.labels.codes,
            holds=holds,
            one_victim=one_victim,
            span=self.span,
            prior=self.prior,
            window=self.window,
        )

    def _pools_clients(self, data: FederatedData) -> bool:
        # A planted batch comes from a few of one client's people, who may be unlike the rest.
        return data.iid and not data.by_person


class Matched(Planted):
    """As `Planted`, with the same labels on both sides, so all that is found is beyond them."""

    name, usage = "matched", ("matched", "matched:SHARE")
    schedule = MatchedSchedule

    def shortage(self, truth: Truth, holds: Bools) -> str | None:
        if reason := super().shortage(truth, holds):
            return reason
        schedule = self._schedule(truth.data, truth.schedule, holds[None])
        if any(schedule.plays(client, 0) for client in range(len(truth.data.partitions))):
            return None
        return "the labels nearly decide it, so batches with the same labels cannot differ in it"

    def notices(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        yield from super().notices(truth, plan, observer)
        data = truth.data
        tables = frequencies(data, self.holds, data.split.training)
        for about, table in zip(self.secrets, tables, strict=True):
            for side, shares in zip(("without", "with"), table, strict=True):
                lacking = np.flatnonzero((shares == 0) & table.any(axis=0))
                if names := [data.labels.classes[label] for label in lacking]:
                    yield (
                        f"no client has a record {side} {about.rule} whose label is "
                        f"{listed(names, 5)}, so batches are matched on the other labels"
                    )

    def knowledge(self, source: Source) -> PropertyKnowledge:
        known = super().knowledge(source)
        joint = known.population.frequencies
        alike = joint.sum(axis=3, keepdims=True) * joint.sum(axis=2, keepdims=True)
        population = replace(known.population, frequencies=alike)
        return replace(known, population=population, labels_matched=True)

    def _secret_in_words(self, plan: Plan) -> Iterator[str]:
        yield from super()._secret_in_words(plan)
        yield "The batch's labels are drawn before the coin is, so they say nothing of it."


@dataclass
class Episode:
    """Messages of one client that share one secret: their rounds, and the rows behind them."""

    client: int
    secret: bool
    rounds: list[int] = field(default_factory=list)
    rows: list[Ints] = field(default_factory=list)


class Batches(Victims):
    """The real clients' messages that have a secret. A message's period is its round."""

    STATE = ("_asked", "_rebuilt")

    def __init__(
        self,
        source: Source,
        game: Natural,
        family: Family,
        rebuilt: rebuilding.RebuiltCounts | None,
    ) -> None:
        assert isinstance(source.truth.schedule, NaturalSchedule)
        self._source, self._game, self._schedule = source, game, source.truth.schedule
        self.family, self.tests, self._rebuilt = family, len(game.secrets), rebuilt
        self._asked: list[Ints] = []  # each round's number, and then its clients

    def observe(self, current: ObservedRound) -> None:
        seen = current.seen
        asked = [x for x in seen.clients if self._schedule.draw(x, seen.number).secrets]
        if not asked:
            return
        self._asked.append(np.array([seen.number, *asked]))
        self.attacker.observe(self.place, real_answers(self._source, seen, asked))
        if self._rebuilt:
            self._rebuilt.observe(seen, asked)

    def answer(self, against: References) -> Answer:
        watched, findings, timelines = self._schedule.watched, [], []
        for index, episodes in enumerate(self._episodes()):
            if followed := [episode for episode in episodes if episode.client in watched]:
                timelines.append(self._timeline(index, followed))
            # A watched client's secret follows the clock, not a coin, so it makes no trials.
            whole = (episode for episode in episodes if len(episode.rounds) == self._game.span)
            findings.append(
                self._score(index, [x for x in whole if x.client not in watched], against)
            )
        return Answer(findings, timelines)

    def _episodes(self) -> list[list[Episode]]:
        """Return those of each secret."""
        episodes: list[dict[tuple[int, int], Episode]] = [{} for _ in self._game.secrets]
        for number, *clients in (asked.tolist() for asked in self._asked):
            for client in clients:
                draw = self._schedule.draw(client, number)
                key = client, self._schedule.episode(number)
                for index, secret in draw.secrets.items():
                    episode = episodes[index].setdefault(key, Episode(client, secret))
                    episode.rounds.append(number)
                    episode.rows.append(draw.rows)
        return [list(each.values()) for each in episodes]

    def _score(
        self, index: int, episodes: list[Episode], against: References
    ) -> Leakage | Unscored:
        game, units = self._game, self._source.truth.data.units
        secret = secret_of(self._source, game.secrets[index], game.name, game.span)
        remedy = "raise --clients" if self._schedule.watched else self._source.more_trials
        if unscored := too_few(secret, _truth(episodes), remedy):
            return unscored
        guesses = self._guess(index, episodes)
        # Given the secret, batches are independent and the coin is fair, so their log odds add.
        ours = guesses.log_odds.reshape(-1, game.span).sum(axis=1)
        theirs = guesses.label_only_log_odds.reshape(-1, game.span).sum(axis=1)
        learners = guesses.learners
        if self._rebuilt:  # a sample, which is chosen before any message is seen
            margins = [self._rebuilt.margin(index, x.client, x.rounds[0]) for x in episodes]
            sampled = [place for place, margin in enumerate(margins) if margin is not None]
            if not too_few(secret, _truth(episodes)[sampled], remedy):
                ours, theirs = np.array([margins[place] for place in sampled]), theirs[sampled]
                episodes, learners = [episodes[place] for place in sampled], [rebuilding.NAME]
        truth, rows = _truth(episodes), (np.concatenate(episode.rows) for episode in episodes)
        drawn = BatchTrials(truth, [Drawn(units[own], game.holds[index, own]) for own in rows])
        scores = yes_or_no(ours), yes_or_no(theirs)
        trials = Trials(truth, *scores, learners, drawn, remedy, "use --game matched")
        return leakage(secret, trials, against)

    def _guess(self, index: int, episodes: Sequence[Episode]) -> Guesses:
        messages = [(each.client, [number]) for each in episodes for number in each.rounds]
        return self.attacker.guess(self.place, index, messages)

    def _timeline(self, index: int, episodes: list[Episode]) -> Timeline:
        assert isinstance(self._schedule, PlantedSchedule)
        window, guesses = self._schedule.window, self._guess(index, episodes)
        assert window is not None
        no = ~guesses.shadow_secrets
        return Timeline(
            property=self._game.secrets[index].rule,
            client=self._source.truth.names[episodes[0].client][0],
            window=(window[0], window[-1]),
            smoothing=smoothing_for(window),
            attack=detection(guesses.log_odds, guesses.shadow_log_odds[no], window),
            label_only=detection(
                guesses.label_only_log_odds, guesses.shadow_label_only_log_odds[no], window
            ),
        )


def _truth(episodes: Sequence[Episode]) -> Ints:
    return np.array([episode.secret for episode in episodes], dtype=np.int64)


def _can_rebuild(known: Knowledge) -> bool:
    """Say whether the run is long, and its messages are plain gradients of rows of a table."""
    plan, defense = known.plan, known.protocol.defense
    altered = defense.on_message or defense.on_gradient or known.protocol.recipe != Recipe()
    if altered or plan.steps > 1 or known.observer.sees_sums:
        return False
    is_long = plan.rounds * plan.senders >= _MIN_MESSAGES_TO_REBUILD
    return is_long and not any(TabLeakPlus().unmet(known.granted))
