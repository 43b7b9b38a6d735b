"""Property inference after Melis et al., by an attacker that knows the defense.

It extracts features from each message and adds them up over a trial, which is one message or all
that a client sent. It does the same for shadows, whose shares of the property it knows, and fits
one stacker on those.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.budget import ShadowPlan
from fedlpl.attacks.property.extractors import BuiltInExtractor
from fedlpl.attacks.property.features import Extractor, FeatureSums, Trial
from fedlpl.attacks.property.knowledge import (
    FOLDS,
    AttackRound,
    PropertyKnowledge,
    Sampler,
)
from fedlpl.attacks.property.learners import fit_likelihood_ratio, stack
from fedlpl.attacks.property.priors import LabelOnly
from fedlpl.attacks.property.shadows import BatchShadows, ClientShadows, Family, Shadows
from fedlpl.attacks.property.shares import Measured, Reading, calibrated, combined
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.virtual import Answers


@dataclass(frozen=True)
class Estimates:
    """Each trial's share of a property, by the attacker and from its labels alone.

    The `shadow_` fields hold the same for the shadows' trials, and their true shares. A `finer`
    reading and what was `unmixed` from sums serve only to measure real clients.
    """

    shares: Floats
    label_only_shares: Floats
    shadow_estimates: Floats
    shadow_label_only_shares: Floats
    shadow_shares: Floats
    learners: list[str]
    finer: Reading | None = None
    unmixed: Measured | None = None

    def measured(self) -> Measured:
        """Return the trials' shares less their labels', with the errors that the shadows show."""
        if self.unmixed:
            return self.unmixed
        stacked = Reading(self.shadow_estimates, self.shares, fitted=len(self.learners))
        known = self.shadow_shares, self.shadow_label_only_shares, self.label_only_shares
        return combined([calibrated(each, *known) for each in (stacked, self.finer) if each])


@dataclass(frozen=True)
class Guesses:
    """Log odds that each message's secret is yes, by the attacker and from its labels alone.

    The `shadow_` fields hold the same for the shadows, in order of time, and their secrets.
    """

    log_odds: Floats
    label_only_log_odds: Floats
    learners: list[str]
    shadow_log_odds: Floats
    shadow_label_only_log_odds: Floats
    shadow_secrets: Bools


class PropertyInference(Stateful):
    """The property attacker. In each round call `begin`, and then `observe` for the messages.

    At the end, `estimate` gives shares, and `guess` the odds of batches' secrets.
    """

    STATE = (
        *("_sampler", "_extractor", "_shadows", "_known", "_asked", "_centers", "_rounds"),
        *("_known_counts", "_asked_counts"),
    )

    def __init__(
        self, knowledge: PropertyKnowledge, families: Sequence[Family], extractor: Extractor
    ) -> None:
        self._knowledge, self._extractor, self._sampler = knowledge, extractor, Sampler(knowledge)
        self._shadows: list[Shadows] = [
            ClientShadows(knowledge, family, place, extractor.min_shadow_clients)
            if family.prior
            else BatchShadows(knowledge, family)
            for place, family in enumerate(families)
        ]
        self._usual, self._rates = knowledge.population.pooled()
        self._label_only = LabelOnly(knowledge.prior, knowledge.batching, knowledge.population)
        self._known = [FeatureSums(len(self._usual)) for _ in families]  # of the shadows
        self._asked = [FeatureSums(len(self._usual)) for _ in families]  # of the victims
        self._known_counts = [FeatureSums(len(self._usual)) for _ in families]
        self._asked_counts = [FeatureSums(len(self._usual)) for _ in families]
        self._centers: list[Floats | float | None] = [None for _ in families]
        self._rounds = 0

    def begin(
        self,
        view: RoundView,
        plan: ShadowPlan,
        attend: Callable[[int], Bools],
        resting: Container[int],
    ) -> None:
        """Learn at this round's weights, and have the shadows answer them, as far as planned.

        Args:
            view: What the observer sees of the round.
            plan: Says what can be afforded in it, and which period of the trials it belongs to.
            attend: Says which of so many shadow clients have their turn.
            resting: The families that it will not be asked about in this round.
        """
        knowledge, stride, number = self._knowledge, self._knowledge.budget.stride, view.number
        self._period, self._rounds = plan.period(number), self._rounds + 1
        rng = numpy_rng(knowledge.seed, "shadow turns", number)
        sample = partial(self._sampler.sample, view.weights, state=self._shadows[0].state)
        stretch = plan.stands_for(number), plan.draws(number)
        round = AttackRound(knowledge, view, number in plan.detailed, attend, sample, rng, *stretch)
        self._extractor.begin(round)
        if (self._rounds - 1) % stride == 0 and round.stands_for:
            # Where victims meet what was learned some rounds ago, shadows must not meet better.
            learns_first = stride == 1 or self._rounds == 1
            if learns_first:
                self._extractor.learn(round)
            for family in range(len(self._shadows)):
                if family not in resting:
                    self._read_shadows(round, family)
            if not learns_first:
                self._extractor.learn(round)
        for shadows in self._shadows:
            shadows.keep_up(view)

    def lens(self, family: int) -> Projection | None:
        """Return the projection that keeps all it reads of this round's messages, if any does."""
        return self._extractor.projection(family)

    def observe(self, family: int, answers: Answers, together: bool = False) -> None:
        """Take messages of the round that was begun, `together` if all are in one real sum."""
        answers, sums = self._as_told(answers), self._asked[family]
        summed = self._extractor.summed(family, answers, None, together)
        sums.add(answers.who, self._period, answers.label_counts, summed)
        if (counted := self._extractor.counted(family, answers, None)) is not None:
            self._asked_counts[family].add(answers.who, self._period, answers.label_counts, counted)
        if self._extractor.detailed and (center := self._centers[family]) is not None:
            averaged = self._extractor.averaged(family, answers, None)
            residuals = self._extractor.of_residuals(family, averaged - center)
            sums.add_averaged(answers.who, self._period, residuals)

    def estimate(
        self,
        family: int,
        index: int,
        trials: Sequence[Trial],
        lasting: Sequence[Sequence[int]] = (),
        relative: bool = False,
    ) -> Estimates:
        """Estimate each trial's share of property `index`.

        A shadow client makes one trial of each list of periods in `lasting`. If `relative`, only
        the differences between the victims count.
        """
        shadows = self._shadows[family]
        made = shadows.trials(index, lasting)
        known = self._known[family].totals(made.trials, self._asked[family])
        asked = self._asked[family].totals(trials, self._known[family])
        learners = self._extractor.learners(family, index, made, known, asked)
        by_labels = self._by_labels(index, known.label_counts)
        label_only = self._by_labels(index, asked.label_counts)
        if not shadows.labels_differ:  # only by chance, which would teach nothing true
            by_labels = np.zeros(len(by_labels))
        stacked = stack(
            np.column_stack([by_labels, *(learner.shadows for learner in learners)]),
            made.shares,
            np.column_stack([label_only, *(learner.victims for learner in learners)]),
            relative,
            [place for place, learner in enumerate(learners, start=1) if learner.trusted],
            made.worth,
            [place for place, learner in enumerate(learners, start=1) if learner.is_variant],
        )
        names = [learners[place - 1].name for place in stacked.chosen]
        shares, measured = stacked.victims, None
        if unmixed := self._extractor.unmixed(family, index, trials):
            shares, names, measured = label_only + unmixed.victims, [unmixed.name], unmixed.measured
        ours, theirs = self._known_counts[family], self._asked_counts[family]
        counts = ours.totals(made.trials, theirs).sums, theirs.totals(trials, ours).sums
        finer = self._extractor.reading(index, *counts) if counts[0].size else None
        of_shadows = stacked.shadows, by_labels, made.shares
        return Estimates(shares, label_only, *of_shadows, names, finer, measured)

    def guess(self, family: int, index: int, messages: Sequence[Trial]) -> Guesses:
        """Guess the secrets of batches: their labels' log odds, plus what the messages add."""
        shadows = self._shadows[family]
        assert isinstance(shadows, BatchShadows)
        estimates, made = self.estimate(family, index, messages), shadows.trials(index)
        secrets, shadow_strata = shadows.secrets_and_strata(index)
        strata = self._knowledge.population.stratum_of_client[[owner for owner, _ in messages]]
        odds = self._label_odds(index, strata, self._asked[family].label_counts(messages))
        shadow_counts = self._known[family].label_counts(made.trials)
        shadow_odds = self._label_odds(index, shadow_strata, shadow_counts)
        known = estimates.shadow_estimates, estimates.shadow_label_only_shares, shadow_odds
        ratio = fit_likelihood_ratio(*known, secrets, made.worth)
        return Guesses(
            log_odds=ratio.log_odds(estimates.shares, estimates.label_only_shares, odds),
            label_only_log_odds=odds,
            learners=estimates.learners,
            shadow_log_odds=ratio.log_odds(*known),
            shadow_label_only_log_odds=shadow_odds,
            shadow_secrets=secrets,
        )

    def _read_shadows(self, round: AttackRound, family: int) -> None:
        shadows, sums, extractor = self._shadows[family], self._known[family], self._extractor
        owners, turns, rows = list[Ints](), list[Bools](), list[Floats]()
        for sent, turn in shadows.answers(round, extractor.projection(family)):
            answers = self._as_told(self._knowledge.observer.in_sum(sent, round.view, round.rng))
            teacher = FOLDS - 1 - shadows.folds[answers.who]
            summed = extractor.summed(family, answers, teacher)
            sums.add(answers.who[turn], self._period, answers.label_counts[turn], summed[turn])
            if (counted := extractor.counted(family, answers, teacher)) is not None:
                heard = answers.who[turn], self._period, answers.label_counts[turn], counted[turn]
                self._known_counts[family].add(*heard)
            if extractor.detailed:
                owners.append(answers.who)
                turns.append(turn)
                rows.append(extractor.averaged(family, answers, teacher))
        if rows:
            averaged, turn = np.vstack(rows), np.concatenate(turns)
            self._centers[family] = center = shadows.center(averaged)
            residuals = extractor.of_residuals(family, averaged - center)
            sums.add_averaged(np.concatenate(owners)[turn], self._period, residuals[turn])

    def _as_told(self, answers: Answers) -> Answers:
        """An attacker that is not told the labels expects the usual mix of so many records."""
        if self._knowledge.told_labels:
            return answers
        usual = np.outer(answers.label_counts.sum(axis=1), self._usual)
        return answers._replace(label_counts=usual)

    def _by_labels(self, index: int, label_counts: Floats) -> Floats:
        counts = label_counts + self._usual
        shares: Floats = counts @ self._rates[index] / counts.sum(axis=1)
        return shares

    def _label_odds(self, index: int, strata: Ints, label_counts: Floats) -> Floats:
        """Return the log odds of batches' secrets, from their labels alone."""
        if self._knowledge.labels_matched:
            return np.zeros(len(strata))
        batches = zip(strata, label_counts.round().astype(np.int64), strict=True)
        return np.array(
            [self._label_only.log_odds(stratum, index, counts) for stratum, counts in batches]
        )


class PropertyAttack(Attack):
    """The attacker of `fedlpl simulate`, which follows the rounds."""

    finds, told = "property", ("labels",)

    def prepare(
        self, knowledge: PropertyKnowledge, families: Sequence[Family]
    ) -> PropertyInference:
        """Return a fresh attacker, to be asked about these families of victims."""
        return PropertyInference(knowledge, families, BuiltInExtractor(knowledge, families))
