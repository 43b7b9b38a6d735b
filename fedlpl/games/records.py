"""The record game: one record's secret, from its own activation or gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedlpl.attacks.attribute import (
    AttributeAttack,
    AttributeKnowledge,
    Clause,
    best_rule,
    log_frequencies,
)
from fedlpl.common.arrays import Floats, Ints
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property, parse_property, parse_secret, simple_rules
from fedlpl.errors import RunError
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings, Game, secret_of
from fedlpl.games.threat_model import knowledge_in_words
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, RecordTrials, delta_adv, utility_margin
from fedlpl.metrics.illustrations import POINTS
from fedlpl.metrics.leakage import References, Trials, group_score, leakage, too_few
from fedlpl.results.simulation import Leakage, Unscored, Witness
from fedlpl.sharing.view import RoundView, View

_SPLIT_TRIALS = 6000
_SPLIT_SHARE_OF_ROUNDS = 0.1  # the encoder drifts, so only the last rounds are attacked
_TRIALS_FOR_EACH_LABEL = 20
_MATERIAL = 0.01  # of AUC or of accuracy


class Record(Game):
    name, asks, usage, takes = "record", "attribute", ("record",), ("witness", "reuse_model")
    per_record = True

    def secrets(self, spec: str, dataset: Dataset) -> list[Property]:
        return [parse_secret(spec, dataset)]

    def challenger(self, job: Job, attack: AttributeAttack) -> Challenger:
        return RecordChallenger(job, attack)

    def threat_model(self, scenario: Scenario) -> Iterator[str]:
        yield "The secret is one record's attribute, to be guessed from that record's own message."
        yield from knowledge_in_words(scenario, "record's task label", pooled=True)


class RecordChallenger(Challenger):
    STATE = ("_attacker",)

    def __init__(self, job: Job, attack: AttributeAttack) -> None:
        self._job, self._scenario, self._protocol = job, job.scenario, job.protocol
        scenario, schedule, plan = job.scenario, job.schedule, job.plan
        if releases := job.clients.releases:
            self._numbers = list(range(releases.parts))
            sent = [releases.of(c, part) for part in self._numbers for c in range(plan.clients)]
        else:
            wanted = min(_SPLIT_TRIALS, plan.max_records) / (plan.senders * plan.batch_size)
            last = math.ceil(min(wanted, _SPLIT_SHARE_OF_ROUNDS * plan.rounds))
            latest = range(plan.rounds - last + 1, plan.rounds + 1)
            self._numbers = [number for number in latest if schedule.present(number)]
            sent = [schedule.draw(c, n).rows for n in self._numbers for c in schedule.present(n)]
            if not sent:
                raise RunError("no client took part in the last rounds; lower --drop-out")
        self._rows = np.concatenate(sent)
        self._own_rows = scenario.at_most_records(scenario.split.attacker)
        knowledge = AttributeKnowledge(
            protocol=job.protocol,
            records=scenario.records.subset(self._own_rows),
            units=scenario.units[self._own_rows],
            classes=len(scenario.labels.classes),
            views=len(self._numbers),
            batch_size=plan.batch_size,
            seed=scenario.study.seed,
            device=scenario.device,
        )
        self._attacker = attack.prepare(knowledge)

    def wants(self, view: View) -> bool:
        if isinstance(view, RoundView):
            return self._protocol.state_shapes_messages
        return view.number in self._numbers

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView):
            self._attacker.train_heads(view)
        else:
            self._attacker.observe(view)

    def predictions(self) -> tuple[Floats, Ints] | None:
        """A head that was trained on clean activations would be no fair use of defended ones."""
        protocol = self._protocol
        altered = protocol.defense.on_message or protocol.erased
        if protocol.sharing.activations and not protocol.sharing.split and altered:
            return self._attacker.label_chances(), self._rows
        return None

    def representation(self) -> tuple[Floats, Ints] | None:
        if not self._protocol.sharing.activations:
            return None
        return self._attacker.victims(POINTS), self._rows[:POINTS]

    def score(self, against: References) -> Findings:
        scored = (self._score(about, against) for about in self._scenario.properties)
        scores = [*self._scenario.unscored, *scored]
        wanted = self._scenario.properties and self._scenario.study.witness == "search"
        return Findings(
            leakage=[score for score in scores if isinstance(score, Leakage)],
            unscored=[score for score in scores if isinstance(score, Unscored)],
            witness=self._witness(against) if wanted else None,
        )

    def _score(self, about: Property, against: References) -> Leakage | Unscored:
        scenario = self._scenario
        secret, truth = secret_of(self._job, about, Record.name), about.codes[self._rows]
        if unscored := too_few(secret, truth, "choose a commoner property, or use more data"):
            return unscored
        # The best rule on the trials themselves, unless that could simply memorize them.
        classes, known = len(scenario.labels.classes), self._rows
        if len(known) < _TRIALS_FOR_EACH_LABEL * classes:
            known = np.concatenate([scenario.split.training, scenario.split.held_out])
        labels = scenario.labels.codes
        by_label = log_frequencies(labels[known], about.codes[known], classes, about.values)
        guesses = self._attacker.guess(about.codes[self._own_rows], by_label)
        units = RecordTrials(scenario.units[self._rows])
        trials = Trials(
            truth, guesses.scores, by_label[labels[self._rows]], guesses.learners, units
        )
        leak = leakage(secret, trials, against)
        if guesses.on_top_of_labels and _misled(leak):
            trials = replace(trials, scores=trials.label_scores, learners=[])
            leak = _no_surer_than(leak, leakage(secret, trials, against))
        groups = [
            group_score(each.name, trials, each.size, each.groups)
            for each in scenario.groupings
            if each.rule == about.rule
        ]
        return leak.model_copy(update={"groups": groups})

    def _witness(self, against: References) -> Witness:
        """One rule is chosen on the attacker's rows, and tested once on rows that it never saw."""
        scenario, dataset = self._scenario, self._scenario.dataset
        own = replace(dataset, table=dataset.table.iloc[self._own_rows], images=None, signals=None)
        conditions = [
            Clause(name, rule, parse_property(rule, own).holds)
            for name in dataset.table.columns
            if name not in (*(scenario.study.task or ()), dataset.person)
            for rule in simple_rules(own.table[name])
        ]
        rule = best_rule(self._attacker.examples, conditions)
        alone = replace(against, family=TESTS_PER_ATTRIBUTE)
        scored = self._score(parse_property(rule, dataset), alone) if rule else None
        if not isinstance(scored, Leakage):
            return Witness(confirmed=False, leakage=None, delta_adv_interval=None)
        held_out = scenario.split.held_out
        margin = utility_margin(
            against.utility_bits,
            scenario.labels.codes[held_out],
            RecordTrials(scenario.units[held_out]),
        )
        low, high = (delta_adv(limit, against.utility_bits) for limit in scored.gain_interval)
        return Witness(
            confirmed=low > margin, leakage=scored, delta_adv_interval=(low - margin, high + margin)
        )


def _misled(leak: Leakage) -> bool:
    """Say whether ignoring the messages does better, as when few people validated the learners."""
    excesses = leak.auc - leak.label_only_auc, leak.attack_accuracy - leak.label_only_accuracy
    return leak.verdict != "leaks" and max(excesses) < _MATERIAL and min(excesses) < -_MATERIAL


def _no_surer_than(misled: Leakage, plain: Leakage) -> Leakage:
    """Return `plain` with intervals that cover both, since the trials chose between the two."""

    def both(name: str) -> tuple[float, float]:
        ends = (*getattr(misled, name), *getattr(plain, name))
        return min(ends), max(ends)

    intervals = {name: both(name) for name in ("gain_interval", "excess_interval")}
    higher = max(misled, plain, key=lambda x: x.gains()[-1][1][1])
    return plain.model_copy(update=intervals | {"even_odds": higher.even_odds})
