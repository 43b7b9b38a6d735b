"""Sets up a batch game: briefs the attacker, referees each round, and scores the guesses."""

import numpy as np

from fedlpl.attacks.knowledge import Auxiliary, Knowledge, Population
from fedlpl.attacks.property_inference import PropertyInference
from fedlpl.measure.leakage import Secret, Yardsticks, leakage
from fedlpl.measure.referee import Referee
from fedlpl.result import Leakage, Unscored
from fedlpl.scenario import Scenario
from fedlpl.step import Protocol
from fedlpl.trace.truth import Schedule
from fedlpl.trace.view import RoundView

_FEWEST_TRIALS = 5  # with each outcome


class Scan:
    def __init__(self, scenario: Scenario, protocol: Protocol, schedule: Schedule) -> None:
        self._scenario = scenario
        self._referee = Referee(schedule, scenario.labels.codes, scenario.units)
        self._attack = PropertyInference(brief(scenario, protocol, schedule))

    def observe(self, view: RoundView) -> None:
        self._attack.observe(view, self._referee.questions(view))

    def score(self, index: int, against: Yardsticks) -> Leakage | Unscored:
        scenario, about = self._scenario, self._scenario.properties[index]
        truth, dependence = self._referee.answers(index)
        no, yes = np.bincount(truth, minlength=2)
        if min(no, yes) < _FEWEST_TRIALS:
            return Unscored(
                attribute=about.attribute,
                property=about.rule,
                reason=f"only {yes} trials were yes and {no} no, and a score needs "
                f"{_FEWEST_TRIALS} of each; raise --rounds",
            )
        is_input = about.attribute in scenario.inputs
        secret = Secret(about.attribute, about.rule, is_input, scenario.game.name, "server")
        return leakage(secret, truth, self._attack.guess(index), dependence, against)


def brief(scenario: Scenario, protocol: Protocol, schedule: Schedule) -> Knowledge:
    """Everything that the attacker is given. `report.threat_model` says the same in words."""
    rows = scenario.split.attacker
    return Knowledge(
        protocol=protocol,
        game=scenario.game,
        batching=schedule.batching,
        rounds=scenario.plan.rounds,
        message_noise=protocol.defense.message_noise(scenario.plan),
        population=_population(scenario, schedule),
        auxiliary=Auxiliary(
            scenario.records.take(rows, scenario.device),
            schedule.holds[:, rows],
            scenario.units[rows],
            scenario.attacker_folds,
        ),
        seed=scenario.study.seed,
        device=scenario.device,
    )


def _population(scenario: Scenario, schedule: Schedule) -> Population:
    clients = np.arange(len(scenario.partitions))
    strata = [scenario.split.training] if scenario.iid else scenario.partitions
    stratum_of_client = np.zeros_like(clients) if scenario.iid else clients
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
