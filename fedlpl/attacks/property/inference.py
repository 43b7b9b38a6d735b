"""Property inference after Melis et al., by an attacker that knows the defense.

It extracts features from each message and adds them up over a trial, which is one message or all
that a client sent. It does the same for shadows, whose shares of the property it knows, and fits
one stacker on those.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.extractors import BuiltInExtractor
from fedlpl.attacks.property.features import Extractor, FeatureSums, Trial
from fedlpl.attacks.property.knowledge import FOLDS, Pool, PropertyKnowledge, Sample, Sampler
from fedlpl.attacks.property.learners import fit_likelihood_ratio, stack
from fedlpl.attacks.property.shadows import BatchShadows, ClientShadows, Family, Shadows
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.virtual import Answers


@dataclass(frozen=True)
class Estimates:
    """Each trial's share of a property, by the attacker and from its labels alone.

    The `shadow_` fields hold the same for the shadows' trials, and their true shares.
    """

    shares: Floats
    label_only_shares: Floats
    shadow_estimates: Floats
    shadow_label_only_shares: Floats
    shadow_shares: Floats
    learners: list[str]


@dataclass(frozen=True)
class Guesses:
    """Log odds that each message's secret is yes, by the attacker and from its labels alone.

    The negatives are the log odds of shadows whose secret was no, in order of time.
    """

    log_odds: Floats
    label_only_log_odds: Floats
    learners: list[str]
    negatives: Floats
    label_only_negatives: Floats


def _everyone(count: int) -> Bools:
    return np.ones(count, dtype=bool)


class PropertyInference(Stateful):
    """The property attacker. In each round call `begin`, and then `observe` for the messages.

    At the end, `estimate` gives shares, and `guess` the odds of batches' secrets.
    """

    STATE = ("_sampler", "_extractor", "_shadows", "_known", "_asked", "_centers", "_rounds")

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
        self._known = [FeatureSums(len(self._usual)) for _ in families]  # of the shadows
        self._asked = [FeatureSums(len(self._usual)) for _ in families]  # of the victims
        self._centers: list[Floats | float | None] = [None for _ in families]
        self._rounds = 0

    def begin(
        self,
        view: RoundView,
        period: int,
        detailed: bool = True,
        attend: Callable[[int], Bools] = _everyone,
        resting: Container[int] = (),
    ) -> None:
        """Learn at this round's weights, and have the shadows answer them.

        Args:
            view: What the observer sees of the round.
            period: Trials are made of whole periods, and this round belongs to this one.
            detailed: Whether the costly features can be afforded in this round.
            attend: Says which of so many shadow clients have their turn.
            resting: The families that it will not be asked about in this round.
        """
        knowledge, budget = self._knowledge, self._knowledge.budget
        self._period, self._rounds = period, self._rounds + 1
        rng = numpy_rng(knowledge.seed, "shadow turns", view.number)
        sample = partial(self._sampler.sample, view.weights, state=self._shadows[0].state)

        @cache
        def samples() -> list[Sample]:
            folds = knowledge.auxiliary.folds
            return [sample(Pool(knowledge, rows, budget.pool_size, rng)) for rows in folds]

        self._extractor.begin(view, detailed)
        if (self._rounds - 1) % budget.stride == 0:
            # Where victims meet what was learned some rounds ago, shadows must not meet better.
            learns_first = budget.stride == 1 or self._rounds == 1
            if learns_first:
                self._extractor.learn(view, samples, sample)
            for family in range(len(self._shadows)):
                if family not in resting:
                    self._read_shadows(view, family, samples, detailed, attend, rng)
            if not learns_first:
                self._extractor.learn(view, samples, sample)
        for shadows in self._shadows:
            shadows.keep_up(view)

    def lens(self, family: int) -> Projection | None:
        """Return the lens that shows all it reads of this round's messages, if there is one."""
        return self._extractor.lens(family)

    def observe(self, family: int, answers: Answers, together: bool = False) -> None:
        """Take messages of the round that was begun, `together` if all are in one real sum."""
        answers, sums = self._as_told(answers), self._asked[family]
        summed = self._extractor.summed(family, answers, None, together)
        sums.add(answers.who, self._period, answers.label_counts, summed)
        if self._extractor.detailed and (center := self._centers[family]) is not None:
            averaged = self._extractor.averaged(family, answers, None)
            sums.add_averaged(answers.who, self._period, averaged - center)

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
        by_labels, label_only = (self._by_labels(index, x.label_counts) for x in (known, asked))
        if not shadows.labels_differ:  # only by chance, which would teach nothing true
            by_labels = np.zeros(len(by_labels))
        stacked = stack(
            np.column_stack([by_labels, *(learner.shadows for learner in learners)]),
            made.shares,
            np.column_stack([label_only, *(learner.victims for learner in learners)]),
            relative,
            [place for place, learner in enumerate(learners, start=1) if learner.trusted],
            made.worth,
        )
        names = [learners[place - 1].name for place in stacked.chosen]
        found = Estimates(
            stacked.victims, label_only, stacked.shadows, by_labels, made.shares, names
        )
        if unmixed := self._extractor.unmixed(family, index, trials):
            return replace(found, shares=label_only + unmixed.victims, learners=[unmixed.name])
        return found

    def guess(self, family: int, index: int, messages: Sequence[Trial]) -> Guesses:
        """Guess the secrets of batches: their labels' log odds, plus what the messages add."""
        shadows = self._shadows[family]
        assert isinstance(shadows, BatchShadows)
        estimates, made = self.estimate(family, index, messages), shadows.trials(index)
        secrets, shadow_odds = shadows.secrets(index), shadows.label_only_log_odds(index)
        counts = self._asked[family].label_counts(messages).round().astype(np.int64)
        strata = self._knowledge.population.stratum_of_client[[owner for owner, _ in messages]]
        odds = np.array(
            [shadows.log_odds(x, index, own) for x, own in zip(strata, counts, strict=True)]
        )
        known = estimates.shadow_estimates, estimates.shadow_label_only_shares, shadow_odds
        ratio = fit_likelihood_ratio(*known, secrets, made.worth)
        return Guesses(
            log_odds=ratio.log_odds(estimates.shares, estimates.label_only_shares, odds),
            label_only_log_odds=odds,
            learners=estimates.learners,
            negatives=ratio.log_odds(*known)[~secrets],
            label_only_negatives=shadow_odds[~secrets],
        )

    def _read_shadows(
        self,
        view: RoundView,
        family: int,
        samples: Callable[[], list[Sample]],
        detailed: bool,
        attend: Callable[[int], Bools],
        rng: np.random.Generator,
    ) -> None:
        shadows, sums, extractor = self._shadows[family], self._known[family], self._extractor
        owners, turns, rows = list[Ints](), list[Bools](), list[Floats]()
        every = shadows.answers(view, samples, attend, detailed, rng, self.lens(family))
        for made, turn in every:
            answers = self._as_told(_as_seen(self._knowledge, view, made, rng))
            teacher = FOLDS - 1 - shadows.folds[answers.who]
            summed = extractor.summed(family, answers, teacher)
            sums.add(answers.who[turn], self._period, answers.label_counts[turn], summed[turn])
            if extractor.detailed:
                owners.append(answers.who)
                turns.append(turn)
                rows.append(extractor.averaged(family, answers, teacher))
        if rows:
            averaged, turn = np.vstack(rows), np.concatenate(turns)
            self._centers[family] = center = shadows.center(averaged)
            sums.add_averaged(np.concatenate(owners)[turn], self._period, (averaged - center)[turn])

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


def _as_seen(
    knowledge: PropertyKnowledge, view: RoundView, answers: Answers, rng: np.random.Generator
) -> Answers:
    """Return shadows' answers as they are seen. In a sum, the real one stands in for the rest."""
    if not (observer := knowledge.observer).sees_sums:
        return answers
    count = max(len(view.clients) - 1, 0)
    others = answers.alike(view.messages[:1]) * (count / (count + 1))
    sums = observer.renoised(observer.as_summed(answers.messages) + others, rng, answers.lens)
    return answers._replace(messages=sums, moved_statistics=None)


class PropertyAttack(Attack):
    """The attacker of `fedlpl simulate`, which follows the rounds."""

    finds = "property"

    def prepare(
        self, knowledge: PropertyKnowledge, families: Sequence[Family]
    ) -> PropertyInference:
        return PropertyInference(knowledge, families, BuiltInExtractor(knowledge, families))
