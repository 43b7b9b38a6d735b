"""The games whose secret is a property of a batch, or of a client's batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch

from fedlpl.attacks.property.active import PropertyHead
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.priors import PlantedPrior, Prior
from fedlpl.common.arrays import Bools
from fedlpl.common.words import listed
from fedlpl.data.properties import Property
from fedlpl.defenses.chain import Chain
from fedlpl.errors import GameError
from fedlpl.federation.job import Job, MaliciousClient
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Schedule
from fedlpl.games.base import Challenger, Findings, Game, victims_counts
from fedlpl.games.batch_challenger import BatchChallenger
from fedlpl.games.holders import HoldersChallenger
from fedlpl.games.knowledge import (
    batch_budget,
    frequencies,
    population_of,
    property_knowledge,
    rebuilding_knowledge,
)
from fedlpl.games.staging import HoldersSchedule, MatchedSchedule, NaturalSchedule, PlantedSchedule
from fedlpl.games.threat_model import any_hides_messages, knowledge_in_words
from fedlpl.metrics.leakage import MIN_TRIALS
from fedlpl.models.catalog import cut_width
from fedlpl.models.network import seeded
from fedlpl.runtime.randomness import integer_seed

_MIN_ROUNDS_HELD_STILL = 100  # each message answers one yes-or-no question, which says little


@dataclass(frozen=True)
class Natural(Game):
    """Nothing is staged: does an ordinary batch hold more of the property than the population?"""

    name, asks = "natural", "property"
    usage: ClassVar[tuple[str, ...]] = ("natural",)
    takes: ClassVar[tuple[str, ...]] = ("observer",)
    apart_from_labels = "use --game matched"

    prior: Prior = field(default_factory=Prior)

    def staged(self, job: Job) -> Job:
        if not job.scenario.properties:
            return job
        schedule = self._schedule(job.scenario, job.schedule, job.observer.sees_sums)
        return job.with_clients(schedule=schedule, malicious=_malicious(job))

    def notices(self, scenario: Scenario) -> Iterator[str]:
        plan, study = scenario.plan, scenario.study
        senders = 1 if study.observer != "server" else plan.senders
        trials = senders * (plan.rounds // study.span) / (len(scenario.holds) if self.stages else 1)
        if trials < 2 * MIN_TRIALS:
            yield (
                f"each secret gets about {trials:.0f} trials and needs {2 * MIN_TRIALS}, so it "
                "will probably not be scored in this game; raise --rounds"
            )

    def turns(self, job: Job) -> Iterator[tuple[int, Sequence[int]]]:
        rounds = max(len(self.trials), _MIN_ROUNDS_HELD_STILL)
        return ((number, range(job.plan.clients)) for number in range(1, rounds + 1))

    def knowledge(self, job: Job) -> PropertyKnowledge:
        assert isinstance(job.schedule, NaturalSchedule)
        population = population_of(job.scenario, job.schedule, self._pools_clients(job.scenario))
        known = property_knowledge(job, self.prior, population, batch_budget(job))
        if self.stages:  # a staged secret is plain enough without rebuilding any record
            return known
        return replace(known, rebuilding=rebuilding_knowledge(job))

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        if not job.scenario.properties:
            return Challenger(Findings(unscored=job.scenario.unscored))
        return BatchChallenger(job, self, attack, self.knowledge(job))

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        yield from self._secret(scenario)
        yield from knowledge_in_words(
            scenario, "batch's task labels", self._pools_clients(scenario)
        )

    def _secret(self, scenario: Scenario) -> Iterator[str]:
        yield "The secret is whether an ordinary batch holds more of the property than is usual."

    def _schedule(self, scenario: Scenario, plain: Schedule, one_victim: bool) -> NaturalSchedule:
        return NaturalSchedule(**vars(plain), holds=scenario.holds, one_victim=one_victim)

    def _pools_clients(self, scenario: Scenario) -> bool:
        """Whether attackers learn how labels and secrets go together overall, not by client."""
        return scenario.iid


class Holders(Natural):
    """Nothing is staged: does a client's data hold more of the property than the population?"""

    name, usage, takes = "holders", ("holders",), ()
    whole_run = True
    apart_from_labels = "see the whole run, whose probes have the same labels"

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        if not job.scenario.properties:
            return super().challenger(job, attack)
        return HoldersChallenger(job, self, attack)

    def notices(self, scenario: Scenario) -> Iterator[str]:
        for about, holds in zip(scenario.properties, scenario.holds, strict=True):
            usual = holds[scenario.split.training].mean()
            above = [has > usual * (has + lacks) for has, lacks in victims_counts(scenario, holds)]
            if min(sum(above), len(above) - sum(above)) < MIN_TRIALS:
                yield (
                    f"{about.rule} will not be scored in this game, which needs {MIN_TRIALS} "
                    "clients on each side of the population's share; raise --clients"
                )

    def _pools_clients(self, scenario: Scenario) -> bool:
        return True  # or they would be told the secret

    def _secret(self, scenario: Scenario) -> Iterator[str]:
        yield "The secret is whether a client holds more of the property than the population does."

    def _schedule(self, scenario: Scenario, plain: Schedule, one_victim: bool) -> NaturalSchedule:
        return HoldersSchedule(**vars(plain), holds=scenario.holds, one_victim=one_victim)


@dataclass(frozen=True)
class Planted(Natural):
    """A coin decides whether a batch holds a share of records with the property, or none."""

    name, usage = "planted", ("planted", "planted:SHARE")
    takes = ("observer", "span", "window")
    stages = True
    schedule: ClassVar[type[PlantedSchedule]] = PlantedSchedule

    prior: PlantedPrior = field(default_factory=PlantedPrior)

    @classmethod
    def parse(cls, argument: str | None, batch_size: int | None) -> Self:
        spec = cls.name if argument is None else f"{cls.name}:{argument}"
        try:
            game = cls() if argument is None else cls(replace(cls().prior, share=float(argument)))
        except ValueError:
            game = cls(PlantedPrior(math.nan))
        if not 0 < game.prior.share <= 1:
            raise GameError(f"--game {spec}: the share must be above 0 and at most 1")
        if batch_size and game.prior.planted(batch_size) < 1:
            raise GameError(
                f"--game {spec} plants no whole record in a batch of {batch_size}; "
                f"raise --batch-size or the share, as in {cls.name}:1.0"
            )
        return game

    def shortage(self, scenario: Scenario, holds: Bools) -> str | None:
        size = scenario.plan.batch_size
        if any(self.prior.fits(*counts, size) for counts in victims_counts(scenario, holds)):
            return super().shortage(scenario, holds)
        return (
            f"no client has the {self.prior.planted(size)} records with it and {size} "
            "without that planting needs; lower --batch-size or --clients, or use --game natural"
        )

    def problems(self, scenario: Scenario) -> Iterator[str]:
        if scenario.window is None:
            return
        wanted = len(scenario.properties)
        if wanted > 1 and (scenario.study.observer != "server" or any_hides_messages(scenario)):
            yield "--window follows one property at a time in a sum; name one in --sensitive"
        elif len(self._schedule(scenario, scenario.schedule(), False).watched) < max(wanted, 1):
            yield "--window needs a client for each property; change --clients or --sensitive"

    def _secret(self, scenario: Scenario) -> Iterator[str]:
        yield (
            "The secret is whether a batch was staged to hold "
            f"{self.prior.planted(scenario.plan.batch_size)} records with the property, or none. "
            "A fair coin decides, and the attacker is told which property is in play."
        )
        if (span := scenario.study.span) > 1:
            yield f"A secret lasts for {span} rounds, and the attacker combines their evidence."
        if window := scenario.window:
            first, last = window[0], window[-1]
            yield f"One client has the property in rounds {first} to {last}, and no others."

    def _schedule(self, scenario: Scenario, plain: Schedule, one_victim: bool) -> NaturalSchedule:
        return self.schedule(
            labels=scenario.labels.codes,
            **vars(plain),
            holds=scenario.holds,
            one_victim=one_victim,
            span=scenario.study.span,
            prior=self.prior,
            window=scenario.window,
        )

    def _pools_clients(self, scenario: Scenario) -> bool:
        # A planted batch comes from a few of one client's people, who may be unlike the rest.
        return scenario.iid and not scenario.by_person


class Matched(Planted):
    """As `Planted`, with the same labels on both sides, so all that is found is beyond them."""

    name, usage = "matched", ("matched", "matched:SHARE")
    schedule = MatchedSchedule

    def shortage(self, scenario: Scenario, holds: Bools) -> str | None:
        if reason := super().shortage(scenario, holds):
            return reason
        own = replace(scenario, properties=[Property((), "", holds.astype(np.int64))])
        schedule = self._schedule(own, scenario.schedule(), False)
        if any(schedule.plays(client, 0) for client in range(scenario.plan.clients)):
            return None
        return "the labels nearly decide it, so batches with the same labels cannot differ in it"

    def notices(self, scenario: Scenario) -> Iterator[str]:
        yield from super().notices(scenario)
        names, rows = scenario.labels.classes, scenario.split.training
        for about, table in zip(scenario.properties, frequencies(scenario, rows), strict=True):
            for side, has in (("without", 0), ("with", 1)):
                if lacking := [
                    names[x] for x in np.flatnonzero((table[has] == 0) & table.any(axis=0))
                ]:
                    yield (
                        f"no client has a record {side} {about.rule} whose label is "
                        f"{listed(lacking, 5)}, so batches are matched on the other labels"
                    )

    def knowledge(self, job: Job) -> PropertyKnowledge:
        known = super().knowledge(job)
        joint = known.population.frequencies
        alike = joint.sum(axis=3, keepdims=True) * joint.sum(axis=2, keepdims=True)
        population = replace(known.population, frequencies=alike)
        return replace(known, population=population, labels_matched=True)

    def _secret(self, scenario: Scenario) -> Iterator[str]:
        yield from super()._secret(scenario)
        yield "The batch's labels are drawn before the coin is, so they say nothing of it."


def _malicious(job: Job) -> MaliciousClient | None:
    scenario = job.scenario
    if (weight := scenario.study.active) is None:
        return None
    width = cut_width(scenario.model, scenario.cut, scenario.records.blank)
    build = partial(PropertyHead, width, len(scenario.holds), weight)
    head = seeded(build, integer_seed(scenario.study.seed, "property head"))
    protocol = replace(job.protocol, defense=Chain(), objective=head)
    return MaliciousClient(protocol, torch.from_numpy(scenario.holds.T))
