"""Made-up clients that answer the real weights: probes, and the pairs of a positive control."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.property.clients import Design, StagedClients, Stock, planted_pair
from fedlpl.attacks.property.features import Trial
from fedlpl.attacks.property.inference import Estimates
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Bools, Ints
from fedlpl.core import Answer, Source, Truth
from fedlpl.data.properties import Property
from fedlpl.games.computed import ComputedLeak, is_gaussian
from fedlpl.games.property import ObservedRound, Victims, in_place_of, secret_of
from fedlpl.metrics.gain import BatchTrials, Drawn
from fedlpl.metrics.judge import CONTROL_AUC, judge
from fedlpl.metrics.leakage import MIN_TRIALS, References, Trials, leakage, round_score, yes_or_no
from fedlpl.results.simulation import WholeRun
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers, VirtualClients

NAME = "whole run"
MIN_PROBES = 2 * MIN_TRIALS
_SHARE = 0.5  # of a probe's records that have the property, if any do
_MIN_SHARE = 0.1
_STAGED_SHADOWS = 32
_ENOUGH_TO_SETTLE = 40  # probes, which no luck sorts as well as `_DECIDED`
_DECIDED = 0.99  # AUC; more rounds could add less than a tenth of a bit
_LIKE_PEOPLE = (
    "the test sites all hold like people of each kind, as the quota assumes, and the real sites "
    "may not; fedlpl simulate --game holders attacks those"
)


@dataclass(frozen=True)
class StagedSet:
    """Clients with the same labels. Each has one property in half its `rows`, or in none.

    `index` is the property's place among the game's secrets. Under a quota each holds `size`
    records and keeps `rows` of them, and `shares` are the means of those without and with it.
    """

    about: Property
    index: int
    rows: list[Ints]
    secrets: Bools
    size: int | None = None
    shares: tuple[float, float] | None = None


def unstageable(truth: Truth, holds: Bools, probes: int) -> str | None:
    """Say why no probes can differ in this property alone, if none can."""
    design = _design(truth, holds, 0, probes)
    if design.coverage and design.reached[0] >= _MIN_SHARE:
        return None
    return "the labels nearly decide it, so no probes with the same labels can differ in it"


def staged(source: Source, plan: ShadowPlan, about: Property, index: int, probes: int) -> StagedSet:
    """Return a secret's probes, as large as they can be while they share next to no record.

    Each secret has its own, so that naming another makes them no smaller.
    """
    assert plan.probes is not None
    truth = source.truth
    design, budget = _design(truth, about.holds, index, probes), plan.probes
    apart = _design(truth, about.holds, index, budget.apart) if budget.apart else design
    size = max(apart.capacity(budget.most), min(budget.fewest, budget.most), 2)
    rows = [truth.probe_rows[positions] for positions in design.clients(size)]
    secrets = design.secrets[:, 0]
    if not (selection := source.knowledge.protocol.selection):
        return StagedSet(about, index, rows, secrets)
    rng = numpy_rng(truth.schedule.seed, "probes' quotas", index)
    held, kept = selection.of_made_up(rows, truth.data.records, truth.probe_rows, rng)
    shares = np.array([about.holds[own].mean() for own in held])
    means = float(shares[~secrets].mean()), float(shares[secrets].mean())
    return StagedSet(about, index, kept, secrets, size, means)


def _design(truth: Truth, holds: Bools, index: int, probes: int) -> Design:
    data, rows = truth.data, truth.probe_rows
    stock = Stock(data.labels.codes[rows], holds[None, rows], data.units[rows], data.classes)
    return Design(stock, probes, _SHARE, numpy_rng(truth.schedule.seed, "probes", index, 1))


def virtual_clients(
    source: Source, rows: Sequence[Ints], like: Sequence[int] | None = None
) -> VirtualClients:
    """Return clients that hold these rows, and train as real ones of the sizes `like` do."""
    known, records = source.knowledge, source.truth.data.records
    if known.imitates:  # it goes through its records again, to take as many steps as a real one
        rows, like = [np.resize(own, known.plan.batch_size) for own in rows], None
    trainer = Trainer(known.protocol, known.device)
    return VirtualClients(trainer, records, known.classes, known.batching, rows, like)


def estimate(
    source: Source, victims: Victims, index: int, trials: Sequence[Trial], periods: int
) -> Estimates:
    """Return the attacker's estimates of whole clients' shares, after so many periods."""
    every = range(periods)
    lasting: list[Sequence[int]] = [[x] for x in every] if source.truth.by_round else [every]
    # An imitation's faults shift all estimates alike, so only their differences count.
    return victims.attacker.estimate(
        victims.place, index, trials, lasting, source.knowledge.imitates
    )


def rounds_missed(source: Source, read: Sequence[int]) -> str | None:
    """Say why finding nothing in these rounds settles nothing, unless they are all there are."""
    if len(read) >= (rounds := source.knowledge.plan.rounds):
        return None
    return (
        f"the attacker could afford only {len(read):,} of the {rounds:,} rounds with this model; "
        "raise --effort, or use fewer probes or rounds"
    )


class MadeUpClients(Victims):
    """A staged set, each of which takes the turns of one real client and is never aggregated.

    Where they share another family's shadows, the attacker knows them as `first` and on.
    """

    STATE: ClassVar[tuple[str, ...]] = ("_clients", "_answered")

    def __init__(self, source: Source, plan: ShadowPlan, staged: StagedSet, first: int) -> None:
        assert plan.probes is not None
        self._source, self._plan, self._staged, self.rows = source, plan, staged, staged.rows
        own = StagedClients(staged.size or len(staged.rows[0]), properties=(staged.index,))
        self.family = plan.probes.family or Family(own, _STAGED_SHADOWS)
        self._first = first if plan.probes.family else 0
        self._stand_ins = np.resize(0 if plan.stand_ins is None else plan.stand_ins, len(self.rows))
        self._sizes = [source.knowledge.client_sizes[client] for client in self._stand_ins]
        self._clients = virtual_clients(source, staged.rows, self._sizes)
        self._answered = 0

    def observe(self, current: ObservedRound) -> None:
        source, view = self._source, current.view
        if current.repeated or not self._plan.answers(view.number):
            return
        self._answered += 1
        if source.knowledge.observer.sees_sums and not source.truth.knows_parts:
            for answers in self._made_up_sums(current):
                self.attacker.observe(self.place, answers, together=True)
            return
        present = np.flatnonzero(self._plan.attend(view, len(self.rows)))
        projection, draws = self.attacker.lens(self.place), self._plan.draws(view.number)
        for answers in self._clients.answers(view, present, current.rng, projection, draws):
            seen = in_place_of(source, self._stand_ins[answers.who], answers, current)
            self.attacker.observe(self.place, seen._replace(who=seen.who + self._first))

    def _made_up_sums(self, current: ObservedRound) -> Iterator[Answers]:
        """Yield the sums of made-up federations, in which the same places take part as in the real.

        No real client's part of a sum is known, so none can be replaced by a made-up one.
        """
        view, clients = current.view, self._source.knowledge.plan.clients
        order = numpy_rng(0, "federations").permutation(len(self.rows))
        for start in range(0, len(order), clients):
            who = np.resize(np.roll(order, -start), clients)[list(view.clients)]
            parts = list(self._clients.answers(view, who, current.rng))
            total = torch.cat([part.messages for part in parts]).sum(dim=0).expand(len(who), -1)
            counts = np.vstack([part.label_counts for part in parts]).astype(int)
            others = (counts.sum(axis=0) - counts).astype(float)
            yield Answers(who + self._first, total, counts, None, others)

    def _estimates(self, periods: int) -> Estimates:
        """Where records change by round, each is judged on one update, and a pair on the same."""
        trials: list[Trial] = [
            (
                self._first + at,
                [at // 2 % periods] if self._source.truth.by_round else range(periods),
            )
            for at in range(len(self.rows))
        ]
        return estimate(self._source, self, self._staged.index, trials, periods)


class ControlClients(MadeUpClients):
    """Pairs of clients as large as the real ones, which a sound attacker tells apart."""

    @cached_property
    def auc(self) -> float:
        """How well the attacker does."""
        shares = self._estimates(len(self._plan.ends)).shares
        return float(roc_auc_score(self._staged.secrets, shares))

    @property
    def doubt(self) -> str | None:
        """Why the attacker's failure on this secret would settle nothing, if it fails here."""
        if self.auc >= CONTROL_AUC:
            return None
        return f"the positive control reached only AUC {self.auc:.2f}; {self._source.advice}"


def control_clients(
    source: Source, plan: ShadowPlan, secrets: Sequence[Property]
) -> list[ControlClients]:
    """Return a positive control for each secret, if the plan has them."""
    if not (plan.probes and (pairs := plan.probes.controls)):
        return []
    known, truth, controls = source.knowledge, source.truth, []
    rng, labels = numpy_rng(known.seed, "made-up clients"), truth.data.labels.codes
    for index, about in enumerate(secrets):
        rows: list[Ints] = []
        for _ in range(pairs):
            rows += planted_pair(labels, about.holds, truth.probe_rows, known.plan.batch_size, rng)
        pairs_of = StagedSet(about, index, rows, np.arange(len(rows)) % 2 == 1)
        first = known.plan.clients + index * len(rows)
        controls.append(ControlClients(source, plan, pairs_of, first))
    return controls


class ProbeClients(MadeUpClients):
    """One secret's probes. They stop answering once the attacker all but sorts them.

    `real_shares` gives the fields of its finding that are about the real clients.
    """

    STATE = (*MadeUpClients.STATE, "settled", "_computed")
    tests = 1

    def __init__(
        self,
        source: Source,
        plan: ShadowPlan,
        staged: StagedSet,
        first: int,
        control: ControlClients | None,
        real_shares: Callable[[int], dict[str, Any]],
    ) -> None:
        super().__init__(source, plan, staged, first)
        self._control, self._real_shares, self._computed = control, real_shares, None
        assert plan.probes is not None
        self._may_settle = plan.probes.family is None and len(self.rows) >= _ENOUGH_TO_SETTLE
        self._curve = plan.probes.curve
        if is_gaussian(source.knowledge):
            probes = staged.rows, self._sizes, staged.secrets
            self._computed = ComputedLeak(source, staged.about.holds, *probes, plan.real_rounds)

    def observe(self, current: ObservedRound) -> None:
        if self._computed:
            self._computed.observe(current.view)
        if self.settled:
            return
        super().observe(current)
        if self._may_settle and current.view.number == self._plan.ends[current.period]:
            shares = self._estimates(current.period + 1).shares
            self.settled = bool(roc_auc_score(self._staged.secrets, shares) >= _DECIDED)

    def answer(self, against: References) -> Answer:
        source, staged, plan = self._source, self._staged, self._plan
        truth, units, about = staged.secrets.astype(np.int64), source.truth.data.units, staged.about
        # Probes that share records share their chance differences, however many rounds there are.
        drawn = BatchTrials(truth, [Drawn(units[rows], about.holds[rows]) for rows in self.rows])
        remedy = "raise --probes" if drawn.effective > len(truth) / 2 else "use more data"

        def after(period: int) -> Trials:
            found, blind = self._estimates(period + 1), np.zeros((len(truth), 2))
            # The attacker knows that half of the probes have the property.
            ours = yes_or_no(found.shares - np.median(found.shares))
            return Trials(truth, ours, blind, found.learners, drawn, remedy)

        curve = {plan.last_answered(period): after(period) for period in self._curve}
        messages = 1 if source.truth.by_round else source.knowledge.plan.turns
        secret = replace(secret_of(source, about, NAME, messages), risk="make-up")
        leak = leakage(secret, curve[max(curve)], against)
        missed = rounds_missed(source, plan.real_rounds if source.truth.by_round else plan.covered)
        assumed = _LIKE_PEOPLE if staged.shares and not source.truth.data.iid else None
        finding = WholeRun(
            **dict(judge(leak, self._control.doubt if self._control else None, missed, assumed)),
            rounds_answered=self._answered,
            probe_records=len(self.rows[0]),
            probe_shares=staged.shares,
            by_round=[round_score(number, trials) for number, trials in curve.items()],
            **self._real_shares(staged.index),
            **self._computed.fields() if self._computed else {},
        )
        return Answer([finding])
