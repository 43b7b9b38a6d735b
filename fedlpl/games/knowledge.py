"""Everything that an attacker is given. `report.threat_model` says the same in words."""

import numpy as np

from fedlpl.attacks.attribute.inference import AttributeKnowledge
from fedlpl.attacks.property.knowledge import Auxiliary, Population, PropertyKnowledge
from fedlpl.common.arrays import Ints
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Schedule
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol


def for_batches(
    scenario: Scenario, protocol: Protocol, schedule: Schedule, observer: Observer
) -> PropertyKnowledge:
    assert schedule.game is not None
    rows, plan = scenario.split.attacker, scenario.plan
    return PropertyKnowledge(
        protocol=protocol,
        game=schedule.game,
        batching=schedule.batching,
        rounds=plan.rounds,
        message_noise=protocol.defense.message_noise(plan),
        observer=observer,
        other_clients=observer.other_clients(round(plan.senders)),
        population=_population(scenario, schedule),
        auxiliary=Auxiliary(
            scenario.records.subset(rows),
            schedule.holds[:, rows],
            scenario.units[rows],
            scenario.attacker_folds,
        ),
        seed=scenario.study.seed,
        device=scenario.device,
    )


def for_records(
    scenario: Scenario, protocol: Protocol, rows: Ints, views: int
) -> AttributeKnowledge:
    return AttributeKnowledge(
        protocol=protocol,
        records=scenario.records.subset(rows),
        units=scenario.units[rows],
        classes=len(scenario.labels.classes),
        views=views,
        batch_size=scenario.plan.batch_size,
        seed=scenario.study.seed,
        device=scenario.device,
    )


def _population(scenario: Scenario, schedule: Schedule) -> Population:
    clients = np.arange(len(scenario.partitions))
    pooled = scenario.pools_clients
    strata = [scenario.split.training] if pooled else scenario.partitions
    stratum_of_client = np.zeros_like(clients) if pooled else clients
    classes = len(scenario.labels.classes)
    frequencies = [
        [
            np.bincount(holds * classes + scenario.labels.codes[rows], minlength=2 * classes)
            / len(rows)
            for holds in schedule.holds[:, rows]
        ]
        for rows in strata
    ]
    return Population(
        frequencies=np.reshape(frequencies, (len(strata), -1, 2, classes)),
        stratum_of_client=stratum_of_client,
        prevalence=schedule.prevalence,
        players=[
            stratum_of_client[[schedule.plays(client, index) for client in clients.tolist()]]
            for index in range(len(schedule.holds))
        ],
    )
