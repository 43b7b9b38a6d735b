"""The property game where a client keeps its secret, and the attacker adds up the whole run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr

from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.property.inference import Estimates, PropertyAttack
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.layer_readers import FreeInputs
from fedlpl.attacks.property.priors import LabelOnly, Population, Prior
from fedlpl.attacks.property.shares import Measured, Shares, posterior
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.core import Answer, Source, Truth
from fedlpl.data.properties import Property
from fedlpl.defenses.plan import Plan
from fedlpl.federation.base import Federation
from fedlpl.federation.data import FederatedData
from fedlpl.games import probes
from fedlpl.games.probes import NAME, ControlClients, ProbeClients
from fedlpl.games.property import (
    ObservedRound,
    PropertyGame,
    Victims,
    in_place_of,
    knowledge_in_words,
    real_answers,
    secret_of,
)
from fedlpl.games.staging import HoldersSchedule, PlantedSchedule
from fedlpl.metrics.gain import BatchTrials, Drawn, RecordTrials, the_better_way_round
from fedlpl.metrics.illustrations import ranking
from fedlpl.metrics.judge import CONTROL_AUC, judge
from fedlpl.metrics.leakage import (
    MIN_TRIALS,
    References,
    Secret,
    Trials,
    leakage,
    too_few,
    yes_or_no,
)
from fedlpl.results.base import Part
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import ClientGuess, Leakage, Sought, Unscored
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer

_NO_TRUTH = "no --truth was given, so there is nothing to check the guesses against"
_MORE_CLIENTS = "that takes a run with more clients"
_BLIND_TO_QUOTAS = (
    "our attacker could not read the inputs that go with the secret, through which sites leak "
    "under a quota; that needs a wide dense layer and little noise"
)
_NEXT_TO_NONE = 1e-9
_AHEAD = 0.1  # in AUC
_MAX_EXACT = 500  # records; the exact rule costs their square, and the normal law is close by then


@dataclass(frozen=True, eq=False, kw_only=True)
class Probes(PropertyGame):
    """Made-up clients with the same labels answer the real weights, and are never aggregated.

    They change nothing in the training, so it can be played beside any other game.

    Attributes:
        probes: How many there are for each secret.
    """

    name, risk = NAME, "make-up"
    whole_run = True

    probes: int = 0

    @property
    def ranks_clients(self) -> bool:
        """Whether the real clients are trials too. Their shares are estimated in any case."""
        return False

    def shortage(self, truth: Truth, holds: Bools) -> str | None:
        return super().shortage(truth, holds) or probes.unstageable(truth, holds, self.probes)

    def threat_model(self, data: FederatedData, plan: Plan) -> Iterator[str]:
        sent = "gradients of the training" if plan.per_record else "messages"
        yield (
            f"For the whole run, {self.probes:,} probe clients with the same labels each stand in "
            "for a real client. Half of them have the property in half their records, and the rest "
            f"in none. The attacker adds up their {sent} over the rounds."
        )

    def shadow_plan(self, source: Source) -> ShadowPlan:
        return source.shadow_plan(self.probes, self.ranks_clients)

    def victims(
        self, source: Source, plan: ShadowPlan, known: PropertyKnowledge, attack: PropertyAttack
    ) -> list[Victims]:
        controls = probes.control_clients(source, plan, self.secrets)
        real = RealClients(source, self, plan, known.population, controls)
        if not self.probes:
            return [*controls, real]
        # Where they share the real clients' shadows, made-up clients are numbered after those.
        first = source.knowledge.plan.clients + sum(len(each.rows) for each in controls)
        made_up: list[Victims] = []
        for index, about in enumerate(self.secrets):
            if reason := probes.unstageable(source.truth, about.holds, self.probes):
                real.left_out.append((about, reason))
                continue
            control = controls[index] if controls else None
            staged = probes.staged(source, plan, about, index, self.probes)
            made_up.append(ProbeClients(source, plan, staged, first, control, real.share_fields))
            first += self.probes
        return [*made_up, *controls, real]


class Holders(Probes):
    """Nothing is staged: does a real client hold more of the property than the population?"""

    name, usage = "holders", ("holders",)

    @property
    def ranks_clients(self) -> bool:
        return True

    def shortage(self, truth: Truth, holds: Bools) -> str | None:
        return PropertyGame.shortage(self, truth, holds)

    def notices(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        for about in self.secrets:
            usual = about.holds[truth.data.split.training].mean()
            counts = truth.victims_counts(about.holds)
            above = sum(has > usual * (has + lacks) for has, lacks in counts)
            if min(above, len(counts) - above) < MIN_TRIALS:
                yield (
                    f"{about.rule} will not be scored in this game, which needs {MIN_TRIALS} "
                    "clients on each side of the population's share; raise --clients"
                )

    def threat_model(self, data: FederatedData, plan: Plan) -> Iterator[str]:
        yield "The secret is whether a client holds more of the property than the population does."
        yield from knowledge_in_words(data, "batch's task labels", pooled=True)

    def staged(self, federation: Federation) -> Federation:
        """The batches stay as they are. The schedule only tells a trace each one's secrets."""
        if not self.secrets:
            return federation
        sums = federation.observer.sees_sums
        schedule = HoldersSchedule(
            **vars(federation.schedule),
            holds=self.holds,
            one_victim=sums,
            held=federation.data.held,
        )
        return super().staged(federation.with_clients(schedule=schedule))


class ClientTrial(NamedTuple):
    """So many `updates` of a client, which were trained on the same `rows` in these `periods`."""

    client: int
    rows: Ints
    updates: int
    periods: Sequence[int]


class ClientScores(NamedTuple):
    """For each trial, the attacker's `scores` above the average, and its estimated `shares`."""

    estimates: Estimates
    scores: Floats
    shares: Shares


class RealClients(Victims):
    """The real clients, each judged on all its messages, or on one where its records change.

    If a game stages their batches, an unstaged twin of each answers in its place.

    Attributes:
        left_out: The secrets that no probes can differ in, each with the reason.
    """

    STATE = ("_twins", "_updates", "_read")

    def __init__(
        self,
        source: Source,
        game: Probes,
        plan: ShadowPlan,
        population: Population,
        controls: Sequence[ControlClients],
    ) -> None:
        truth = source.truth
        self._source, self._truth, self._game, self._plan = source, truth, game, plan
        self.family, self._population, self._controls = plan.family, population, controls
        self.left_out: list[tuple[Property, str]] = []
        self._honest = [client for client in truth.names if client != truth.schedule.attacker]
        enough = truth.by_round or len(self._honest) >= 2 * MIN_TRIALS
        if game.ranks_clients and truth.known and enough:
            self.tests = len(game.secrets)
        self._twins = None
        if isinstance(truth.schedule, PlantedSchedule):
            self._twins = probes.virtual_clients(source, truth.data.partitions)
        self._updates = np.zeros(source.knowledge.plan.clients, dtype=np.int64)
        self._read: list[Ints] = []  # by round, the number, client and period of each update
        self._scores = cache(self._estimated)

    def observe(self, current: ObservedRound) -> None:
        source, view, attacker = self._source, current.view, self.attacker
        honest = [client for client in view.clients if client != self._truth.schedule.attacker]
        self._updates[honest] += 1
        if self._truth.by_round:
            self._read += [np.array([view.number, client, current.period]) for client in honest]
        if self._twins is None:
            attacker.observe(self.place, real_answers(source, current.seen, honest), together=True)
            return
        # Twins hold many records, so they take a batch for each round of a stretch.
        if not len(turns := np.repeat(honest, self._plan.stands_for(view.number))):
            return
        for answers in self._twins.answers(view, turns, current.rng, attacker.lens(self.place)):
            attacker.observe(self.place, in_place_of(source, answers.who, answers, current))

    def answer(self, against: References) -> Answer:
        findings: list[Finding] = [
            Unscored(
                risk="make-up", attribute=about.attribute, about=about.rule, inconclusive_reason=why
            )
            for about, why in self.left_out
        ]
        exhibits: list[Part] = [self._sought(index) for index in range(len(self._controls))]
        for index, about in enumerate(self._game.secrets if self._game.ranks_clients else ()):
            if not self._truth.known:
                findings.append(
                    Unscored(
                        attribute=about.attribute, about=about.rule, inconclusive_reason=_NO_TRUTH
                    )
                )
                continue
            trials, usual = self._trials(), float(self._population.prevalence[index])
            shares, labels = self._true_shares(index), self._truth.data.labels.codes
            odds = np.array(
                [label_only_odds(self._population, index, labels[x.rows]) for x in trials]
            )
            findings.append(self._scored(index, shares > usual, odds, against))
            if not self._truth.by_round:
                ids = [self._truth.names[trial.client][0] for trial in trials]
                scores = self._scores(index).scores
                exhibits.append(ranking(about.rule, usual, ids, shares, scores, odds))
        return Answer(findings, exhibits)

    def share_fields(self, index: int) -> dict[str, Any]:
        """Return each client's estimated share of a property, and how far off those are."""
        truth, scores = self._truth, self._scores(index)
        shares = self._by_client(index)
        if (own := truth.schedule.attacker) is not None:
            shares[own] = (self._game.holds[index, truth.data.held[own]].mean().round(4),) * 3
        fields: dict[str, Any] = {
            "shares": [shares[client][0] for client in sorted(shares)],
            "share_intervals": [shares[client][1:] for client in sorted(shares)],
            "share_error": None,
            "label_only_share_error": None,
        }
        if truth.known:
            true, (estimated, lows, highs) = self._true_shares(index), scores.shares
            fields["share_error"] = abs(estimated - true).mean()
            fields["label_only_share_error"] = abs(scores.estimates.label_only_shares - true).mean()
            fields["share_coverage"] = ((lows <= true) & (true <= highs)).mean()
        return fields

    def _by_client(self, index: int) -> dict[int, tuple[float, float, float]]:
        """Return each one's estimate and the ends of its interval, as means over its trials."""
        clients = np.array([trial.client for trial in self._trials()])
        shares = np.column_stack(self._scores(index).shares)
        return {
            client: tuple(shares[clients == client].mean(axis=0).round(4).tolist())
            for client in self._honest
        }

    def _trials(self) -> list[ClientTrial]:
        truth = self._truth
        if not truth.by_round:
            every = range(len(self._plan.ends))
            return [
                ClientTrial(
                    client, truth.data.partitions[client], int(self._updates[client]), every
                )
                for client in self._honest
            ]
        updates = sorted((client, number, period) for number, client, period in self._read)
        return [
            ClientTrial(int(client), truth.schedule.draw(client, number).rows, 1, [int(period)])
            for client, number, period in updates
        ]

    def _true_shares(self, index: int) -> Floats:
        truth = self._truth
        held = (x.rows if truth.by_round else truth.data.held[x.client] for x in self._trials())
        return np.array([self._game.holds[index, rows].mean() for rows in held])

    def _estimated(self, index: int) -> ClientScores:
        trials, known = self._trials(), self._source.knowledge
        asked = [(trial.client, trial.periods) for trial in trials]
        found = probes.estimate(self._source, self, index, asked, len(self._plan.ends))
        sizes = np.array([len(x.rows) or self._truth.size(x.client) for x in trials], dtype=float)
        values, errors = found.measured()
        turns = np.array([trial.updates for trial in trials]).clip(min=_NEXT_TO_NONE)
        errors = errors * np.sqrt(turns.mean() / turns).clip(min=1)
        if known.observer.sees_sums and found.unmixed is None:
            # A shadow has a sum of its own. Real clients share theirs, and differ only when absent.
            absent = max(1 - known.plan.senders / known.plan.clients, _NEXT_TO_NONE)
            values, errors = values / absent, errors / absent
        given = found.label_only_shares, sizes, *self._together(index, sizes.sum())
        scores = found.shares - np.average(found.shares, weights=sizes)
        return ClientScores(found, scores, posterior(Measured(values, errors), *given))

    def _together(self, index: int, records: float) -> tuple[float, float]:
        """Return the share in the honest clients' so many records, and its standard error.

        The attacker is told the population's, or else takes that of its own records.
        """
        share, truth = float(self._population.prevalence[index]), self._truth
        if not truth.known:
            return share, (share * (1 - share) / len(truth.data.split.attacker)) ** 0.5
        if (own := truth.schedule.attacker) is not None:
            share -= (self._game.holds[index, truth.data.partitions[own]] - share).sum() / records
        return share, 0.0

    def _scored(
        self, index: int, above: Bools, label_odds: Floats, against: References
    ) -> Leakage | Unscored:
        source, trials, about = self._source, self._trials(), self._game.secrets[index]
        secret = secret_of(source, about, "natural")
        if not self._truth.by_round:
            secret = secret_of(source, about, Holders.name, source.knowledge.plan.turns)
            secret = replace(secret, risk="make-up")
        scores, units = self._scores(index), self._truth.data.units
        drawn = [Drawn(units[trial.rows], about.holds[trial.rows]) for trial in trials]
        owners, learners = [trial.client for trial in trials], scores.estimates.learners
        found = ranked(secret, owners, drawn, above, scores.scores, label_odds, learners, against)
        if isinstance(found, Unscored):
            return found
        failed = self._controls[index].doubt if self._controls else None
        if source.knowledge.protocol.selection and FreeInputs.NAME not in learners:
            failed = failed or _BLIND_TO_QUOTAS
        return judge(found, probes.rounds_missed(source, self._plan.real_rounds), failed)

    def _sought(self, index: int) -> Sought:
        """Return how the positive control fared, and the guesses, the likeliest holder first."""
        control, holds, scores = self._controls[index], self._game.holds[index], self._scores(index)
        trials, shares, guesses = self._trials(), self._by_client(index), []
        for client in dict.fromkeys(trial.client for trial in trials):
            own = [place for place, trial in enumerate(trials) if trial.client == client]
            rows = np.concatenate([trials[place].rows for place in own])
            guesses.append(
                ClientGuess(
                    client=self._truth.names[client][1],
                    updates=sum(trials[place].updates for place in own),
                    score=scores.scores[own].mean(),
                    share=holds[rows].mean() if len(rows) else None,
                    estimated_share=shares[client][0],
                    interval=shares[client][1:],
                )
            )
        return Sought(
            property=self._game.secrets[index].rule,
            population_share=self._population.prevalence[index],
            control_auc=control.auc,
            control_updates=len(control.rows),
            control_passed=control.doubt is None,
            guesses=sorted(guesses, key=lambda guess: -guess.score),
        )


def ranked(
    secret: Secret,
    owners: Sequence[int],
    drawn: Sequence[Drawn],
    above: Bools,
    scores: Floats,
    label_odds: Floats,
    learners: list[str],
    against: References,
) -> Leakage | Unscored:
    """Score the attacker's order of real clients' trials, against the order by their labels.

    Each trial has one of the `owners`, its `drawn` records, and whether those are `above` the
    population's share.
    """
    secrets, clients = above.astype(np.int64), len(set(owners))
    if unscored := too_few(secret, secrets, _MORE_CLIENTS):
        return unscored
    # A client's trials may be on the same records under other numbers, so it is their unit.
    repeats = clients < len(owners)
    dependence = RecordTrials(np.array(owners)) if repeats else BatchTrials(secrets, drawn)
    both = yes_or_no(scores), yes_or_no(the_better_way_round(above, label_odds))
    apart = "see the whole run, whose probes have the same labels"
    leak = leakage(
        secret, Trials(secrets, *both, learners, dependence, _MORE_CLIENTS, apart), against
    )
    if leak.auc < max(CONTROL_AUC, leak.label_only_auc + _AHEAD):
        return leak
    why = f"the attacker is well ahead, but {clients:,} clients are too few to rule out luck"
    return judge(leak, f"{why}; {_MORE_CLIENTS}, or see the verdict of --probes")


def label_only_odds(population: Population, index: int, labels: Ints) -> float:
    """Return Bayes' log odds that records with these labels hold more than the population."""
    size, counts = len(labels), np.bincount(labels, minlength=population.frequencies.shape[-1])
    if size <= _MAX_EXACT:
        return LabelOnly(Prior(), Batching(size), population).log_odds(0, index, counts)
    table = population.frequencies[0, index]
    rates = table[1] / np.maximum(table.sum(axis=0), 1e-300)
    threshold = np.floor(population.prevalence[index] * size) + 0.5
    margin = (counts @ rates - threshold) / np.sqrt(counts @ (rates * (1 - rates)) + 1e-9)
    return float(log_ndtr(margin) - log_ndtr(-margin))
