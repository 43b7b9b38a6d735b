"""All that a property attacker is given. `threat_model` says the same in words."""

import math

import numpy as np

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.property.knowledge import (
    FOLDS,
    AttackBudget,
    Auxiliary,
    PropertyKnowledge,
)
from fedlpl.attacks.property.priors import Population, Prior
from fedlpl.attacks.property.shadows import Family
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.common.arrays import Floats, Ints
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.messages import granted, message_knowledge
from fedlpl.games.staging import NaturalSchedule
from fedlpl.training.recipe import Recipe

_MIN_MESSAGES_TO_REBUILD = 2000  # in a shorter run, the sample would take most of the time
_MAX_SHADOWS_A_ROUND = 30  # more from one pool would only repeat its records
# In units of a modality's pool. Shadow clients are too few to correct the filter, so it needs more.
_BATCH_POOL, _CLIENT_POOL, _CROWD = 2, 3, 20
_QUICK_STEPS = 25  # a shadow of more steps costs more, so there are fewer


def property_knowledge(
    job: Job, prior: Prior, population: Population, budget: AttackBudget | None = None
) -> PropertyKnowledge:
    scenario, protocol, plan = job.scenario, job.protocol, job.plan
    rows, surrogate = scenario.split.attacker, protocol.surrogate
    noise = surrogate.noise / protocol.scale if surrogate else protocol.defense.message_noise(plan)
    return PropertyKnowledge(
        protocol=protocol,
        prior=prior,
        batching=job.schedule.batching,
        budget=budget or _budget(scenario, _CLIENT_POOL, 1),
        rounds=plan.rounds,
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
        sizes=tuple(map(len, scenario.partitions)) if plan.epochs else (),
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


def _budget(scenario: Scenario, pools: int, stride: int) -> AttackBudget:
    """Less effort saves on shadows alone, since a smaller pool would leave the filter blind."""
    pool_size, effort = scenario.modality.shadow_budget[0], scenario.study.effort
    if not scenario.modality.heavy:  # where memory limits it
        pool_size = round(pool_size * max(effort, 1))
    return AttackBudget(pools * pool_size, _CROWD * pool_size, stride, effort)


def batch_budget(job: Job) -> AttackBudget:
    """Return the attacker's budget where every message is a trial."""
    scenario, rounds = job.scenario, job.plan.rounds
    shadow_rounds = scenario.modality.shadow_budget[1]
    if scenario.modality.heavy:
        return _budget(scenario, 1, math.ceil(rounds / shadow_rounds))._replace(crowd_size=0)
    if job.observer.sees_sums:  # where a stale mean is wrong by as much for every client
        shadow_rounds *= 2
    return _budget(scenario, _BATCH_POOL, math.ceil(rounds / shadow_rounds))


def batch_family(job: Job) -> Family:
    """Return single batches, with as many shadows a round as the attacker can afford."""
    in_all = job.scenario.modality.shadow_budget[2]
    shadows = in_all * batch_budget(job).stride / job.plan.rounds
    most = _MAX_SHADOWS_A_ROUND * min(1, max(_QUICK_STEPS / job.plan.steps, 0.25))
    return Family(None, math.ceil(min(shadows, most)))


def pooled_population(scenario: Scenario) -> Population:
    """Return one stratum for all clients, where how they differ is the secret."""
    rows = scenario.split.training if len(scenario.split.training) else scenario.split.attacker
    joint, one = frequencies(scenario, rows), np.zeros(1, dtype=np.int64)
    return Population(joint[None], one, scenario.holds[:, rows].mean(axis=1), [one for _ in joint])


def rebuilding_knowledge(job: Job) -> MessageKnowledge | None:
    """Return what rebuilding takes, if the run is long and its messages are plain gradients."""
    plan, defense = job.plan, job.protocol.defense
    altered = defense.on_message or defense.on_gradient or job.protocol.recipe != Recipe()
    plain = plan.steps == 1 and not altered
    if not plain or job.observer.sees_sums or plan.rounds * plan.senders < _MIN_MESSAGES_TO_REBUILD:
        return None
    return None if any(TabLeakPlus().unmet(granted(job.scenario))) else message_knowledge(job)
