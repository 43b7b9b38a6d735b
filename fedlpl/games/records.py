"""The record game: one record's secret, from its own activation or gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedlpl.attacks.attribute import (
    AttributeAttack,
    AttributeKnowledge,
    Clause,
    best_rule,
    log_frequencies,
)
from fedlpl.common.arrays import Floats, Ints
from fedlpl.core import Answer, Challenger, Game, Source
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property, parse_property, parse_secret, simple_rules
from fedlpl.defenses.layout import SimilarValues
from fedlpl.defenses.plan import Plan
from fedlpl.errors import RunError
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import some_of
from fedlpl.games.property import knowledge_in_words, secret_of
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, RecordTrials, delta_adv, utility_margin
from fedlpl.metrics.illustrations import POINTS
from fedlpl.metrics.leakage import References, Trials, group_score, leakage, too_few
from fedlpl.results.simulation import Leakage, Unscored, Witness
from fedlpl.sharing.view import RoundView, View

_SPLIT_TRIALS = 6000
_SPLIT_SHARE_OF_ROUNDS = 0.1  # the encoder drifts, so only the last rounds are attacked
_TRIALS_FOR_EACH_LABEL = 20
_MATERIAL = 0.01  # of AUC or of accuracy


@dataclass(frozen=True, eq=False, kw_only=True)
class Record(Game):
    """Guess one record's attribute, which may have many values, from its own message.

    Attributes:
        witness: Whether to search for any rule on the other columns that leaks.
        groupings: Values that some defense treats as similar, so that all runs are scored on them.
    """

    name, asks, usage, takes = "record", "attribute", ("record",), ("witness", "reuse_model")
    per_record = True

    witness: bool = False
    groupings: Sequence[SimilarValues] = ()

    @classmethod
    def read_secrets(cls, spec: str, dataset: Dataset) -> list[Property]:
        return [parse_secret(spec, dataset)]

    def threat_model(self, data: FederatedData, plan: Plan) -> Iterator[str]:
        yield "The secret is one record's attribute, to be guessed from that record's own message."
        yield from knowledge_in_words(data, "record's task label", pooled=True)

    def start(self, source: Source, attack: AttributeAttack) -> Challenger:
        return RecordChallenger(source, self, attack)


class RecordChallenger(Challenger):
    """Shows the attacker the records sent after training, or in split learning the last ones."""

    STATE = ("_attacker",)

    def __init__(self, source: Source, game: Record, attack: AttributeAttack) -> None:
        known, schedule, plan = source.knowledge, source.truth.schedule, source.knowledge.plan
        self._source, self._game, self._data = source, game, source.truth.data
        self._protocol, self.tests = known.protocol, len(game.secrets)
        if releases := source.truth.releases:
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
        own = some_of(np.arange(len(known.records)), plan.max_records, known.seed)
        self._own_rows = self._data.split.attacker[own]
        knowledge = AttributeKnowledge(
            protocol=known.protocol,
            records=known.records.subset(own),
            units=known.units[own],
            classes=known.classes,
            views=len(self._numbers),
            batch_size=plan.batch_size,
            seed=known.seed,
            device=known.device,
            effort=known.effort,
        )
        self._attacker = attack.prepare(knowledge)

    def observe(self, view: View) -> None:
        if isinstance(view, RoundView):
            if self._protocol.state_shapes_messages:
                self._attacker.train_heads(view)
        elif view.number in self._numbers:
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

    def answer(self, against: References) -> Answer:
        findings = [self._score(about, against) for about in self._game.secrets]
        return Answer(findings, [self._witness(against)] if findings and self._game.witness else [])

    def _score(self, about: Property, against: References) -> Leakage | Unscored:
        data = self._data
        secret, truth = secret_of(self._source, about, Record.name), about.codes[self._rows]
        if unscored := too_few(secret, truth, "choose a commoner property, or use more data"):
            return unscored
        # The best rule on the trials themselves, unless that could simply memorize them.
        classes, known = data.classes, self._rows
        if len(known) < _TRIALS_FOR_EACH_LABEL * classes:
            known = np.concatenate([data.split.training, data.split.held_out])
        labels = data.labels.codes
        by_label = log_frequencies(labels[known], about.codes[known], classes, about.values)
        guesses = self._attacker.guess(about.codes[self._own_rows], by_label)
        units = RecordTrials(data.units[self._rows])
        trials = Trials(
            truth, guesses.scores, by_label[labels[self._rows]], guesses.learners, units
        )
        leak = leakage(secret, trials, against)
        if guesses.on_top_of_labels and _misled(leak):
            trials = replace(trials, scores=trials.label_scores, learners=[])
            leak = _no_surer_than(leak, leakage(secret, trials, against))
        groups = [
            group_score(each.name, trials, each.size, each.groups)
            for each in self._game.groupings
            if each.rule == about.rule
        ]
        return leak.model_copy(update={"groups": groups})

    def _witness(self, against: References) -> Witness:
        """One rule is chosen on the attacker's rows, and tested once on rows that it never saw."""
        data, dataset = self._data, self._data.dataset
        own = replace(dataset, table=dataset.table.iloc[self._own_rows], images=None, signals=None)
        conditions = [
            Clause(name, rule, parse_property(rule, own).holds)
            for name in dataset.table.columns
            if name not in (*data.task, dataset.person)
            for rule in simple_rules(own.table[name])
        ]
        rule = best_rule(self._attacker.examples, conditions)
        alone = replace(against, family=TESTS_PER_ATTRIBUTE)
        scored = self._score(parse_property(rule, dataset), alone) if rule else None
        if not isinstance(scored, Leakage):
            return Witness(confirmed=False, leakage=None, delta_adv_interval=None)
        held_out = data.split.held_out
        margin = utility_margin(
            against.utility_bits,
            data.labels.codes[held_out],
            RecordTrials(data.units[held_out]),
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
