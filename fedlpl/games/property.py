"""The property game: do the records behind some messages hold a property?

It is one game with three settings. The victims are real clients or probes, their records are
natural or staged, and a trial spans one message, a few or the whole run. `batches.py` has the
settings in which a secret lies in single batches, and `whole_run.py` those in which it lasts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fedlpl.attacks.property.active import PropertyHead
from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.property.inference import PropertyAttack, PropertyInference
from fedlpl.attacks.property.knowledge import AttackBudget, Auxiliary, PropertyKnowledge
from fedlpl.attacks.property.priors import Population, Prior
from fedlpl.attacks.property.shadows import Family
from fedlpl.attacks.threat_model import Knowledge
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.core import Answer, Challenger, Game, Source
from fedlpl.data.properties import Property
from fedlpl.defenses.chain import Chain
from fedlpl.federation.base import Federation, MaliciousClient
from fedlpl.federation.data import FederatedData
from fedlpl.metrics.judge import judge
from fedlpl.metrics.leakage import References, Secret
from fedlpl.models.network import seeded
from fedlpl.results.simulation import Leakage
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.sharing.view import RoundView, View
from fedlpl.training.virtual import Answers

# In units of a modality's pool. Shadow clients are too few to correct the filter, so it needs more.
_BATCH_POOL, _CLIENT_POOL, _CROWD = 2, 3, 20
_SPARED = 3  # times fewer shadow rounds
_OWN_WEIGHTS = (
    "clients were sent different weights in one round, and the shadows answer only the first "
    "client's; record a run in which all get the same"
)


class ObservedRound(NamedTuple):
    """A round as the server had it, and as the observer has `seen` it.

    It is `repeated` for those of an app's clients that were sent other weights than the first.
    """

    view: RoundView
    seen: RoundView
    period: int
    repeated: bool
    rng: np.random.Generator


class Victims(Stateful, ABC):
    """Clients of one kind, real or made up, whose secrets the attacker must guess.

    Attributes:
        family: The shadows that imitate them. Several kinds may share one.
        tests: How many secrets they are scored on.
        settled: Whether they have nothing more to show, so that their shadows may rest.
        attacker: Who is shown their messages.
        place: Their family's, among the attacker's.
    """

    family: Family
    tests = 0
    settled = False
    attacker: PropertyInference
    place: int

    @abstractmethod
    def observe(self, current: ObservedRound) -> None:
        """Show the attacker their messages in a round."""

    def answer(self, against: References) -> Answer:
        """Score the attacker's guesses about them."""
        return Answer()


@dataclass(frozen=True, eq=False, kw_only=True)
class PropertyGame(Game, ABC):
    """The base of its settings.

    Attributes:
        active: The share of its loss that the attacker's own client spends on teaching the model
            the secrets, if it does.
    """

    asks = "property"

    active: float | None = None

    @abstractmethod
    def shadow_plan(self, source: Source) -> ShadowPlan:
        """Return when the attacker's shadows answer."""

    @abstractmethod
    def victims(
        self, source: Source, plan: ShadowPlan, known: PropertyKnowledge, attack: PropertyAttack
    ) -> list[Victims]:
        """Return those whom the attacker is asked about."""

    def start(self, source: Source, attack: PropertyAttack) -> Challenger:
        if attack.beside_ours:
            source = source.knowing(skips=False)
        return PropertyChallenger(source, self, attack) if self.secrets else Challenger()

    def staged(self, federation: Federation) -> Federation:
        if self.active is None or not self.secrets:
            return federation
        build = partial(PropertyHead, federation.plan.width, len(self.secrets), self.active)
        head = seeded(build, integer_seed(federation.schedule.seed, "property head"))
        protocol = replace(federation.protocol, defense=Chain(), objective=head)
        malicious = MaliciousClient(protocol, torch.from_numpy(self.holds.T))
        return federation.with_clients(malicious=malicious)

    def knowledge(self, source: Source) -> PropertyKnowledge:
        """Return what the attacker is given. `threat_model` says the same in words.

        Besides its own records, that is how labels and secrets go together at all the clients.
        """
        known, data = source.knowledge, source.truth.data
        protocol, plan, surrogate = known.protocol, known.plan, known.protocol.surrogate
        rows = data.split.training if source.truth.known else data.split.attacker
        joint, one = frequencies(data, self.holds, rows), np.zeros(1, dtype=np.int64)
        prevalence, own_holds = self.holds[:, rows].mean(axis=1), self.holds[:, data.split.attacker]
        noise = (
            surrogate.noise / protocol.scale if surrogate else protocol.defense.message_noise(plan)
        )
        return PropertyKnowledge(
            protocol=protocol,
            prior=Prior(),
            batching=known.batching,
            budget=_budget(source, _CLIENT_POOL, stride=1),
            rounds=plan.rounds,
            message_noise=noise,
            observer=known.observer,
            other_clients=known.observer.other_clients(round(plan.senders)),
            population=Population(joint[None], one, prevalence, [one for _ in joint]),
            auxiliary=Auxiliary(known.records, own_holds, known.units, known.folds),
            seed=known.seed,
            device=known.device,
            told_labels=source.truth.known,
            sizes=known.client_sizes if plan.epochs else (),
            drowned=known.is_drowned,
        )


class PropertyChallenger(Challenger):
    """Shows one attacker the messages of each kind of victim, round by round."""

    STATE = ("_attacker", "_victims", "_round", "_repeats")

    def __init__(self, source: Source, game: PropertyGame, attack: PropertyAttack) -> None:
        self._knowledge, self._plan = source.knowledge, game.shadow_plan(source)
        known = game.knowledge(source)
        self._victims = game.victims(source, self._plan, known, attack)
        self.tests = sum(victims.tests for victims in self._victims)
        families = {id(victims.family): victims.family for victims in self._victims}
        self._attacker = attack.prepare(known, list(families.values()))
        for victims in self._victims:
            victims.attacker, victims.place = (
                self._attacker,
                list(families).index(id(victims.family)),
            )
        self._round, self._repeats = -1, False

    def observe(self, view: View) -> None:
        plan, observer = self._plan, self._knowledge.observer
        if not (isinstance(view, RoundView) and plan.reads(view.number)):
            return
        if all(client == observer.own_client for client in view.clients):
            return
        seen, period = observer.see(view, self._knowledge.protocol), plan.period(view.number)
        repeated, self._round = view.number == self._round, view.number
        self._repeats |= repeated
        if not repeated:
            resting = [victims.place for victims in self._victims if victims.settled]
            self._attacker.begin(seen, plan, partial(plan.attend, view), resting)
        rng = numpy_rng(self._knowledge.seed, "probe turns", view.number)
        for victims in self._victims:
            victims.observe(ObservedRound(view, seen, period, repeated, rng))

    def answer(self, against: References) -> Answer:
        answers = [victims.answer(against) for victims in self._victims]
        doubt = _OWN_WEIGHTS if self._repeats else None
        findings = [
            judge(finding, doubt) if isinstance(finding, Leakage) else finding
            for answer in answers
            for finding in answer.findings
        ]
        return Answer(findings, [exhibit for answer in answers for exhibit in answer.exhibits])


def real_answers(source: Source, seen: RoundView, clients: Sequence[int]) -> Answers:
    """Return what the observer has of these real clients in a round, with their label counts."""
    sums = source.knowledge.observer.sees_sums
    counts = np.stack([source.truth.label_counts(seen, client) for client in clients])
    sent_by = {client: 0 if sums else row for row, client in enumerate(seen.clients)}
    rows = [sent_by[client] for client in clients]
    moved = None if seen.moved_statistics is None else seen.moved_statistics[rows]
    others = _other_counts(source, seen, clients) if sums else None
    return Answers(np.array(clients), seen.messages[rows], counts, moved, others)


def in_place_of(source: Source, clients: Ints, answers: Answers, current: ObservedRound) -> Answers:
    """Return made-up answers as they are seen: in a sum, each in the place of a real client's."""
    observer, view = source.knowledge.observer, current.view
    if not observer.sees_sums:
        return answers
    summed = observer.in_sum(answers, view, current.rng, clients, source.knowledge.protocol.scale)
    return summed._replace(other_counts=_other_counts(source, view, clients.tolist()))


def _other_counts(source: Source, view: RoundView, clients: Sequence[int]) -> Floats:
    """Count, for each of these clients, the labels in the rest of the sum, as they are weighed."""
    known = source.knowledge
    honest = [client for client in view.clients if client != known.observer.own_client]
    counts = np.stack([source.truth.label_counts(view, client) for client in honest]).astype(float)
    if known.plan.by_size:
        sizes = np.array(known.client_sizes)
        counts *= sizes[honest, None] / sizes[list(view.clients)].mean()
    others: Floats = counts.sum(axis=0) - counts[np.searchsorted(honest, clients)]
    return others


def frequencies(data: FederatedData, holds: Bools, rows: Ints) -> Floats:
    """Return these rows' shares, as [property, has it, label]."""
    labels, classes = data.labels.codes[rows], data.classes
    counts = [np.bincount(has * classes + labels, minlength=2 * classes) for has in holds[:, rows]]
    return np.reshape(counts, (-1, 2, classes)) / len(rows)


def batch_budget(source: Source, staged: bool) -> AttackBudget:
    """Return the attacker's budget where every message is a trial, `staged` or not."""
    modality, rounds = source.truth.data.modality, source.knowledge.plan.rounds
    shadow_rounds = modality.shadow_budget[1]
    if modality.heavy:
        return _budget(source, 1, math.ceil(rounds / shadow_rounds))._replace(crowd_size=0)
    if source.knowledge.observer.sees_sums:  # a stale mean is then wrong by as much for each client
        shadow_rounds *= 2
    elif _keeps_well(source.knowledge, staged):
        shadow_rounds //= _SPARED
    return _budget(source, _BATCH_POOL, math.ceil(rounds / shadow_rounds))


def _keeps_well(known: Knowledge, staged: bool) -> bool:
    """Say whether an attacker loses nothing by learning in fewer rounds.

    A staged secret is plain in bare messages, and next to invisible in those that are drowned.
    """
    is_bare = known.protocol.defense == Chain() and not known.protocol.objective
    return known.skips and ((staged and is_bare) or known.noise_over_length > 1)


def _budget(source: Source, pools: int, stride: int) -> AttackBudget:
    """Less effort saves on shadows alone, since a smaller pool would leave the filter blind."""
    modality, effort = source.truth.data.modality, source.knowledge.effort
    pool_size = modality.shadow_budget[0]
    if not modality.heavy:  # where memory limits it
        pool_size = round(pool_size * max(effort, 1))
    return AttackBudget(pools * pool_size, _CROWD * pool_size, stride, effort)


def secret_of(source: Source, about: Property, game: str, messages: int = 1) -> Secret:
    """Return the fields of a finding that say what was asked."""
    is_input = any(column in source.truth.data.inputs for column in about.columns)
    observer = source.knowledge.observer.name
    return Secret(about.attribute, about.rule, is_input, game, observer, messages)


def knowledge_in_words(data: FederatedData, each: str, pooled: bool) -> Iterator[str]:
    """Say what the attacker knows. It is told `each`, and the frequencies `pooled` or by client."""
    if data.dataset.person is None:
        overlap = "none of them a client's"
    elif data.by_person:
        overlap = "all of other people"
    else:
        overlap = "which may be other records of the clients' people"
    yield (
        "The attacker knows the model, the encoding of its inputs and the defense, but not the "
        f"clients' noise. It has {len(data.split.attacker):,} records of its own from the same "
        f"population, {overlap}."
    )
    where = "the population" if pooled else "each client's data"
    yield (
        f"It is also told each {each}, and how labels and secrets go together in {where}. The "
        "label-only attacker makes the best guess from that alone; a leak is only what the "
        "message adds."
    )
