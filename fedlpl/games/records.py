"""The record game: one record's secret, from its own activation or gradient."""

import math
from dataclasses import replace

import numpy as np

from fedlpl.attacks.attribute.classifiers import log_frequencies
from fedlpl.attacks.attribute.inference import AttributeInference
from fedlpl.attacks.attribute.witness import Clause, best_rule
from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.properties import Property, parse_property, simple_rules
from fedlpl.errors import RunError
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Schedule
from fedlpl.games import knowledge as briefing
from fedlpl.games.base import Challenger, Findings, secret_of
from fedlpl.metrics.dependence import RecordTrials
from fedlpl.metrics.embedding import POINTS
from fedlpl.metrics.gain import utility_margin
from fedlpl.metrics.leakage import References, Trials, group_score, leakage, too_few
from fedlpl.results.simulation import Leakage, Unscored, Witness
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.step import Protocol

_SPLIT_TRIALS = 6000
_SPLIT_SHARE_OF_ROUNDS = 0.1  # the encoder drifts, so only the last rounds are attacked
_TRIALS_FOR_EACH_LABEL = 20


class RecordChallenger(Challenger):
    STATE = ("_attack",)

    def __init__(self, scenario: Scenario, protocol: Protocol, schedule: Schedule) -> None:
        self._scenario = scenario
        self._protocol = protocol
        plan = scenario.plan
        if releases := scenario.releases:
            self._numbers = list(range(releases.parts))
            sent = [releases.of(c, part) for part in self._numbers for c in range(plan.clients)]
        else:
            wanted = min(_SPLIT_TRIALS, plan.most_records) / (plan.senders * plan.batch_size)
            last = math.ceil(min(wanted, _SPLIT_SHARE_OF_ROUNDS * plan.rounds))
            latest = range(plan.rounds - last + 1, plan.rounds + 1)
            self._numbers = [number for number in latest if schedule.present(number)]
            sent = [schedule.draw(c, n).rows for n in self._numbers for c in schedule.present(n)]
            if not sent:
                raise RunError("no client took part in the last rounds; lower --drop-out")
        self._rows = np.concatenate(sent)
        self._own_rows = scenario.at_most_records(scenario.split.attacker)
        knowledge = briefing.for_records(scenario, protocol, self._own_rows, len(self._numbers))
        self._attack = AttributeInference(knowledge)

    def wants(self, view: View) -> bool:
        if isinstance(view, RoundView):
            return self._protocol.heads_shape_messages
        return view.number in self._numbers

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView):
            self._attack.train_heads(view)
        else:
            self._attack.observe(view)

    def accuracy(self, of_the_model: float) -> float:
        """A head that was trained on clean activations would be no fair use of defended ones."""
        protocol = self._protocol
        altered = protocol.defense.alters_rows or protocol.erased
        if protocol.share == "activations" and not protocol.split and altered:
            labels = self._scenario.labels.codes[self._rows]
            return float((self._attack.predict_labels() == labels).mean())
        return of_the_model

    def representation(self) -> tuple[Floats, Ints] | None:
        if self._protocol.share != "activations":
            return None
        return self._attack.victims(POINTS), self._rows[:POINTS]

    def score(self, against: References) -> Findings:
        scores = [self._score(about, against) for about in self._scenario.properties]
        wanted = self._scenario.properties and self._scenario.study.witness == "search"
        return Findings(
            leakage=[score for score in scores if isinstance(score, Leakage)],
            unscored=[score for score in scores if isinstance(score, Unscored)],
            witness=self._witness(against) if wanted else None,
        )

    def _score(self, about: Property, against: References) -> Leakage | Unscored:
        scenario = self._scenario
        secret, truth = secret_of(scenario, about, "server"), about.codes[self._rows]
        if unscored := too_few(secret, truth, "choose a commoner property, or use more data"):
            return unscored
        # The best rule on the trials themselves, unless that could simply memorize them.
        classes, known = len(scenario.labels.classes), self._rows
        if len(known) < _TRIALS_FOR_EACH_LABEL * classes:
            known = np.concatenate([scenario.split.training, scenario.split.held_out])
        labels = scenario.labels.codes
        by_label = log_frequencies(labels[known], about.codes[known], classes, about.values)
        own = about.codes[self._own_rows]
        if scenario.study.attacker == "forest":
            guesses = self._attack.guess_as_published(own, about.values)
        else:
            guesses = self._attack.guess(own, by_label)
        units = RecordTrials(scenario.units[self._rows])
        trials = Trials(
            truth, guesses.scores, by_label[labels[self._rows]], guesses.learners, units
        )
        groups = [
            group_score(each.name, trials, each.size, each.groups)
            for each in scenario.groupings
            if each.rule == about.rule
        ]
        return leakage(secret, trials, against).model_copy(update={"groups": groups})

    def _witness(self, against: References) -> Witness:
        """One rule is chosen on the attacker's rows, and tested once on rows that it never saw."""
        scenario, dataset = self._scenario, self._scenario.dataset
        own = replace(dataset, table=dataset.table.iloc[self._own_rows], images=None)
        conditions = [
            Clause(name, rule, parse_property(rule, own).holds)
            for name in dataset.table.columns
            if name not in (*(scenario.study.task or ()), dataset.person)
            for rule in simple_rules(own.table[name])
        ]
        rule = best_rule(self._attack.examples, conditions)
        alone = replace(against, family=1)
        scored = self._score(parse_property(rule, dataset), alone) if rule else None
        if not isinstance(scored, Leakage):
            return Witness(confirmed=False, leakage=None, delta_adv_interval=None)
        held_out = scenario.split.held_out
        margin = utility_margin(
            against.utility_bits,
            scenario.labels.codes[held_out],
            RecordTrials(scenario.units[held_out]),
        )
        low, high = (limit - against.utility_bits for limit in scored.gain_interval)
        return Witness(
            confirmed=low > margin, leakage=scored, delta_adv_interval=(low - margin, high + margin)
        )
