"""The games whose secret is a property of a batch, or of a client's batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import torch

from fedlpl.attacks.property.active import PropertyHead
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.priors import PlantedPrior, Prior
from fedlpl.common.arrays import Bools
from fedlpl.defenses.chain import Chain
from fedlpl.errors import GameError
from fedlpl.federation.job import Job, MaliciousClient
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Schedule
from fedlpl.games.base import Challenger, Game, victims_counts
from fedlpl.games.batch_challenger import BatchChallenger
from fedlpl.games.knowledge import population_of, property_knowledge
from fedlpl.games.staging import HoldersSchedule, NaturalSchedule, PlantedSchedule
from fedlpl.games.threat_model import any_hides_messages, knowledge_in_words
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

    prior: Prior = field(default_factory=Prior)

    def staged(self, job: Job) -> Job:
        if not job.scenario.properties:
            return job
        schedule = self._schedule(job.scenario, job.schedule, job.observer.sees_sums)
        return job.with_clients(schedule=schedule, malicious=_malicious(job))

    def turns(self, job: Job) -> Iterator[tuple[int, Sequence[int]]]:
        rounds = max(len(self.trials), _MIN_ROUNDS_HELD_STILL)
        return ((number, range(job.plan.clients)) for number in range(1, rounds + 1))

    def knowledge(self, job: Job) -> PropertyKnowledge:
        assert isinstance(job.schedule, NaturalSchedule)
        population = population_of(job.scenario, job.schedule, self._pools_clients(job.scenario))
        return property_knowledge(job, self.prior, population)

    def challenger(self, job: Job, attack: PropertyAttack) -> Challenger:
        if not job.scenario.properties:
            return Challenger()
        return BatchChallenger(job, self, attack.prepare(self.knowledge(job)))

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

    def _secret(self, scenario: Scenario) -> Iterator[str]:
        yield "The secret is whether a client holds more of the property than the population does."

    def _schedule(self, scenario: Scenario, plain: Schedule, one_victim: bool) -> NaturalSchedule:
        return HoldersSchedule(**vars(plain), holds=scenario.holds, one_victim=one_victim)

    def _pools_clients(self, scenario: Scenario) -> bool:
        return True  # or they would be told the secret


@dataclass(frozen=True)
class Planted(Natural):
    """A coin decides whether a batch holds a share of records with the property, or none."""

    name, usage = "planted", ("planted", "planted:SHARE")
    takes = ("observer", "span", "window")
    stages = True

    prior: PlantedPrior = field(default_factory=PlantedPrior)

    @classmethod
    def parse(cls, argument: str | None, batch_size: int) -> Self:
        spec = cls.name if argument is None else f"{cls.name}:{argument}"
        try:
            game = cls() if argument is None else cls(replace(cls().prior, share=float(argument)))
        except ValueError:
            game = cls(PlantedPrior(math.nan))
        if not 0 < game.prior.share <= 1:
            raise GameError(f"--game {spec}: the share must be above 0 and at most 1")
        if game.prior.planted(batch_size) < 1:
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
        return PlantedSchedule(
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


def _malicious(job: Job) -> MaliciousClient | None:
    scenario = job.scenario
    if (weight := scenario.study.active) is None:
        return None
    width = cut_width(scenario.model, scenario.cut, scenario.records.inputs.shape[1:])
    build = partial(PropertyHead, width, len(scenario.holds), weight)
    head = seeded(build, integer_seed(scenario.study.seed, "property head"))
    protocol = replace(job.protocol, defense=Chain(), objective=head)
    return MaliciousClient(protocol, torch.from_numpy(scenario.holds.T))
