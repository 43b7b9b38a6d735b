"""All that a property attacker is given. `threat_model` says the same in words."""

import math

import numpy as np

from fedlpl.attacks.property.features import FOLDS
from fedlpl.attacks.property.knowledge import Auxiliary, Effort, Population, PropertyKnowledge
from fedlpl.attacks.property.priors import Prior
from fedlpl.common.arrays import Floats, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.staging import NaturalSchedule

_MAX_SHADOWS_A_ROUND = 30  # more from one pool would only repeat its records


def property_knowledge(
    job: Job, prior: Prior, population: Population, effort: Effort | None = None
) -> PropertyKnowledge:
    scenario, protocol, plan = job.scenario, job.protocol, job.plan
    rows, surrogate = scenario.split.attacker, protocol.surrogate
    noise = surrogate.noise / protocol.scale if surrogate else protocol.defense.message_noise(plan)
    return PropertyKnowledge(
        protocol=protocol,
        prior=prior,
        batching=job.schedule.batching,
        effort=effort or _effort(job),
        message_noise=noise,
        observer=job.observer,
        other_clients=job.observer.other_clients(round(plan.senders)),
        population=population,
        auxiliary=Auxiliary(
            scenario.records.subset(rows),
            scenario.holds[:, rows],
            scenario.units[rows],
            scenario.attacker_folds[:FOLDS],
        ),
        seed=scenario.study.seed,
        device=scenario.device,
    )


def frequencies(scenario: Scenario, rows: Ints) -> Floats:
    """Return these rows' shares, as [property, has it, label]."""
    classes, labels = len(scenario.labels.classes), scenario.labels.codes[rows]
    counts = [
        np.bincount(x * classes + labels, minlength=2 * classes) for x in scenario.holds[:, rows]
    ]
    return np.reshape(counts, (-1, 2, classes)) / len(rows)


def population_of(scenario: Scenario, schedule: NaturalSchedule, pooled: bool) -> Population:
    """Return how labels and properties go together: at all clients if `pooled`, or at each."""
    clients = np.arange(len(scenario.partitions))
    strata = [scenario.split.training] if pooled else scenario.partitions
    stratum_of_client = np.zeros_like(clients) if pooled else clients
    return Population(
        frequencies=np.stack([frequencies(scenario, rows) for rows in strata]),
        stratum_of_client=stratum_of_client,
        prevalence=schedule.prevalence,
        players=[
            stratum_of_client[[schedule.plays(client, index) for client in clients.tolist()]]
            for index in range(len(schedule.holds))
        ],
    )


def _effort(job: Job) -> Effort:
    pool_size, shadow_rounds, in_all = job.scenario.modality.shadow_budget
    stride = math.ceil(job.plan.rounds / shadow_rounds)
    shadows = math.ceil(in_all * stride / job.plan.rounds)
    return Effort(pool_size, stride, min(shadows, _MAX_SHADOWS_A_ROUND))
