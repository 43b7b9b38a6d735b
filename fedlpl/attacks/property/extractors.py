"""The features that our own attacker reads, and the learners that it makes of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from fedlpl.attacks.property.clients import GradedClients, StagedClients
from fedlpl.attacks.property.features import (
    Extractor,
    Learner,
    ShadowTrials,
    Trial,
    TrialFeatures,
    Unmixed,
    as_taught,
    pooled_magnitudes,
)
from fedlpl.attacks.property.filter import AccumulatingFilter, Level, Unmixing, solved
from fedlpl.attacks.property.input_means import InputMeans
from fedlpl.attacks.property.knowledge import FOLDS, AttackRound, Pool, PropertyKnowledge
from fedlpl.attacks.property.layer_readers import (
    FreeInputs,
    LayerReader,
    layer_readers,
    varies_within,
)
from fedlpl.attacks.property.learners import Spread, cross_fitted, ridge_by_folds, ridge_by_trials
from fedlpl.attacks.property.persistence import Persistence
from fedlpl.attacks.property.shadows import Family
from fedlpl.attacks.property.shares import Measured, Reading
from fedlpl.common.arrays import Floats, Ints
from fedlpl.defenses.projection import Projection
from fedlpl.models.network import Network
from fedlpl.runtime.randomness import integer_seed, numpy_rng
from fedlpl.training.virtual import Answers

_MAX_KEPT = 4096  # coordinates of a message, for a learner on every weight
_MOSTLY_NOISE = 0.95  # of a message's length; no single layer can be read then
_FEW_OTHERS = 10  # in a larger sum, only the filter has anything to read of a client
_MAX_COUNTED = 10_000  # of the real clients' messages in a run
_EARLY = 20  # rounds; gradients say less as the model converges
# Each weighs a round by this power of how early it is.
_FILTERS = {
    "accumulating filter": 0,
    "filter on the early rounds": 1,
    "filter on the first rounds": 4,
}


class BuiltInExtractor(Extractor):
    """Our extractor. It sums the filter's readings, and averages those of layers and magnitudes."""

    STATE = (
        *("_filter", "_readers", "_persistence", "_levels", "_unmixing", "_rounds", "_legible"),
        "_ever_legible",
    )

    def __init__(self, knowledge: PropertyKnowledge, families: Sequence[Family]) -> None:
        self._knowledge, self._families = knowledge, families
        self._network = network = knowledge.protocol.network(knowledge.device)
        self._filter = AccumulatingFilter(knowledge)
        self._readers = layer_readers(network, knowledge)
        self._like_real = [isinstance(family.prior, GradedClients) for family in families]
        # It goes by a client's number of records, which only staged shadows share with victims.
        self._staged = [isinstance(family.prior, StagedClients) for family in families]
        reads = any(self._staged) and network.dense_layers()
        self._persistence = Persistence(network) if reads else None
        self._input_means = None
        apart = any(self._like_real) and not knowledge.observer.sees_sums
        if apart and InputMeans.suits(network, knowledge.auxiliary):
            self._input_means = InputMeans(knowledge.auxiliary, knowledge.device)
        self._usual, rates = knowledge.population.pooled()
        self._count = len(rates)
        self._tilts = [self._tensor(family.tilt(rates)) for family in families]
        self._properties = [family.properties(self._count) for family in families]
        self._levels = [[Level(), Level()] for _ in families]  # the victims', and the shadows'
        self._unmixing = [Unmixing() for _ in families]
        self._kept = _kept_coordinates(network, numpy_rng(knowledge.seed, "kept"))
        self._magnitudes = pooled_magnitudes(network.unflatten(network.weights[None])).shape[1]
        self._rounds, self._legible, self._ever_legible = 0, False, False
        # An error in a record's usual gradient counts as many times as a sum has records.
        summed = knowledge.other_clients * knowledge.batching.size * knowledge.batching.steps
        size = min(max(summed, knowledge.budget.pool_size), knowledge.budget.crowd_size)
        rng, folds = numpy_rng(knowledge.seed, "crowds"), knowledge.auxiliary.folds
        self._crowds = (
            [Pool(knowledge, rows, size, rng) for rows in folds] if summed and size else []
        )

    def begin(self, round: AttackRound) -> None:
        self._rounds += 1
        in_sum = self._knowledge.observer.sees_sums
        self._others = max(len(round.view.clients) - 1, 0) if in_sum else 0
        of_batches = not self._families[0].prior
        readable = not self._knowledge.drowned and (of_batches or self._others <= _FEW_OTHERS)
        self.detailed = round.detailed and readable
        stride = math.ceil(self._knowledge.rounds * len(round.view.clients) / _MAX_COUNTED)
        self._affordable = self.detailed or self._rounds % max(stride, 1) == 0
        for levels in self._levels:
            for level in levels:
                level.next_round()

    def learn(self, round: AttackRound) -> None:
        crowds = [round.sample(crowd) for crowd in self._crowds]
        self._filter.learn(round.samples, crowds, round.lessons)
        messages = round.view.messages
        typical = float(messages.square().mean().sqrt()) if len(messages) else math.inf
        self._legible = self._knowledge.seen_noise < _MOSTLY_NOISE * typical
        if self.detailed and self._legible:
            self._ever_legible = True
            for reader in self._readers:
                reader.learn(round.samples)
            if self._persistence:
                self._persistence.learn(round.samples)

    def projection(self, family: int) -> Projection | None:
        whole = self.detailed or self._knowledge.observer.server_noise  # which clips them first
        if whole or self._counts(family):
            return None
        return self._filter.projection(self._properties[family])

    def summed(
        self, family: int, answers: Answers, teacher: Ints | None, together: bool = False
    ) -> Floats:
        """Return the two sides of the filter's normal equations, under each weighing of rounds."""
        batching, properties = self._knowledge.batching, self._properties[family]
        others = answers.other_counts
        if others is None:
            others = np.outer([self._others * batching.size * batching.steps], self._usual)
        of_clients = self._families[family].prior is not None
        projected = answers.messages
        if not answers.lens:
            projected = self._filter.projection(properties)(projected)
        by_fold = self._filter.read(
            projected,
            self._tensor(answers.label_counts),
            properties,
            self._tilts[family],
            self._tensor(others),
            jointly=of_clients,
            draws=answers.draws,
        )
        read = as_taught(by_fold.cpu().numpy(), teacher)
        if self._others and of_clients:
            sides = read.reshape(len(read), len(properties), -1)
            if together:
                self._unmixing[family].add(answers.who, sides.mean(axis=0))
            else:
                read = self._levels[family][teacher is not None].removed(sides).reshape(read.shape)
        early = _EARLY / (_EARLY + self._rounds)
        return np.hstack([read * early**power for power in _FILTERS.values()])

    def averaged(self, family: int, answers: Answers, teacher: Ints | None) -> Floats:
        """Return the layer readers' scores, log magnitudes, statistics and some coordinates."""
        parameters = self._network.unflatten(answers.messages)
        shape = FOLDS, len(answers.who), self._count, len(self._readers)
        scores = answers.messages.new_zeros(shape)
        if self._legible:
            for place, reader in enumerate(self._readers):
                scores[..., place] = reader.read(parameters)
        floor = 0.02 / self._magnitudes**0.5  # a fiftieth of a typical magnitude
        blocks = [(pooled_magnitudes(parameters) + floor).log()]
        if answers.moved_statistics is not None:
            blocks.append(answers.moved_statistics)
        if self._families[family].thorough:
            blocks.append(answers.messages[:, self._kept])
        if self._persistence and self._staged[family]:
            blocks.append(self._persistence.read(parameters, self._properties[family][0]))
        rest = torch.cat(blocks, dim=1).nan_to_num(0, 0, 0).cpu().numpy()
        return np.hstack([as_taught(scores.cpu().numpy(), teacher), rest])

    def of_residuals(self, family: int, residuals: Floats) -> Floats:
        if self._persistence and self._staged[family]:
            return self._persistence.with_squares(residuals)
        return residuals

    def learners(
        self,
        family: int,
        index: int,
        shadows: ShadowTrials,
        known: TrialFeatures,
        asked: TrialFeatures,
    ) -> list[Learner]:
        ours, theirs = (self._filtered(family, index, sums) for sums in (known.sums, asked.sums))
        learners = [
            Learner(name, ours[:, at], theirs[:, at], is_variant=at > 0)
            for at, name in enumerate(_FILTERS)
        ]
        if not known.means.shape[1]:
            return learners
        for column, reader in enumerate(self._readers, start=index * len(self._readers)):
            scores = known.means[:, column], asked.means[:, column]
            trusted = reader.trusted or self._is_the_only_way(reader, family, index)
            learners.append(Learner(reader.name, *scores, trusted and bool(scores[0].any())))
        if (lasting := self._persistence) and self._staged[family]:
            ours, theirs = (lasting.scores(each.means, each.messages) for each in (known, asked))
            learners.append(Learner(lasting.name, ours, theirs))
            known, asked = (replace(x, means=x.means[:, : -lasting.width]) for x in (known, asked))
        kind, trusted = self._families[family], any(learner.trusted for learner in learners)
        learners += self._fitted(kind, index, shadows, known.means, asked.means, trusted)
        if kind.thorough:
            learners += self._on_whole_messages(index, shadows, known, asked)
        return learners

    def counted(self, family: int, answers: Answers, teacher: Ints | None) -> Floats | None:
        if not (self._input_means and self._counts(family)):
            return None
        weight, bias, *_ = self._network.unflatten(answers.messages)
        return self._input_means.read(weight, bias, teacher)

    def reading(self, index: int, known: Floats, asked: Floats) -> Reading | None:
        return self._input_means.reading(index, known, asked) if self._input_means else None

    def unmixed(self, family: int, index: int, trials: Sequence[Trial]) -> Unmixed | None:
        owners = np.array([owner for owner, _ in trials])
        place = self._properties[family].index(index)
        if (deviations := self._unmixing[family].deviations(place, owners.max() + 1)) is None:
            return None
        shrunk, (values, errors) = deviations
        measured = Measured(values[owners], errors[owners])
        return Unmixed("regression on who took part", shrunk[owners], measured)

    def _is_the_only_way(self, reader: LayerReader, family: int, index: int) -> bool:
        """A quota blinds the filter to what it hides, and no shadow differs as real sites do."""
        selection, own = self._knowledge.protocol.selection, self._knowledge.auxiliary
        if not (selection and isinstance(reader, FreeInputs) and self._like_real[family]):
            return False
        cells, holds = map(torch.from_numpy, (selection.cells(own.records), own.holds[index]))
        return not varies_within(cells, holds[:, None].float()).item()

    def _counts(self, family: int) -> bool:
        """Say whether it reads this family's mean inputs in this round."""
        wanted = self._input_means is not None and self._like_real[family]
        return wanted and self._legible and self._affordable

    def _filtered(self, family: int, index: int, sums: Floats) -> Floats:
        """Return [trial, filter]: the share less the population's, by the filter."""
        properties = self._properties[family]
        if not sums.shape[1]:  # no one was heard
            return np.zeros((len(sums), len(_FILTERS)))
        sides = sums.reshape(len(sums), len(_FILTERS), len(properties), 1 + len(properties))
        return solved(sides)[..., properties.index(index)]

    def _fitted(
        self,
        family: Family,
        index: int,
        shadows: ShadowTrials,
        known: Floats,
        asked: Floats,
        of_texts: bool,
    ) -> list[Learner]:
        """Return the learners that are fitted on the shadows' magnitudes and statistics."""
        start = self._count * len(self._readers)
        magnitudes = slice(start, start + self._magnitudes)
        end = known.shape[1] - (len(self._kept) if family.thorough else 0)
        blocks = {"log magnitudes": magnitudes}
        if end > magnitudes.stop:
            blocks["BatchNorm's statistics"] = slice(magnitudes.stop, end)
        # Trials that share records must be left out together, or a learner recognizes those in
        # place of the property. Texts are recognized by their tokens, however few are shared.
        repeated = len({owner for owner, _ in shadows.trials}) < len(shadows.trials)
        by_folds = family.thorough or repeated or of_texts
        learners = []
        for name, block in blocks.items():
            given = known[:, block], shadows.shares, asked[:, block]
            if family.prior is None:  # victims are scored as shadows are, for the odds' threshold
                scores = cross_fitted(
                    partial(_ridge, block.stop - block.start), *given, shadows.folds
                )
            elif by_folds:
                scores = ridge_by_folds(*given, shadows.folds)
            else:
                scores = ridge_by_trials(*given)
            learners.append(Learner(f"ridge on {name}", *scores))
        if family.prior is None and self._ever_legible:  # noise drowns single features
            forest = partial(_forest, integer_seed(self._knowledge.seed, "learners", index))
            given = known[:, magnitudes], shadows.shares, asked[:, magnitudes]
            scores = cross_fitted(forest, *given, shadows.folds)
            learners.append(Learner("forest on magnitudes", *scores))
        return learners

    def _on_whole_messages(
        self, index: int, shadows: ShadowTrials, known: TrialFeatures, asked: TrialFeatures
    ) -> list[Learner]:
        """Return the learners that assume nothing of the model or its loss."""
        ours, theirs, shares = self._whole(known), self._whole(asked), shadows.shares
        # BatchNorm takes out a batch's mean, and leaves only how far its records differ.
        targets = {
            "ridge on whole messages": shares,
            "ridge for how mixed the records are": shares * (1 - shares),
        }
        learners = [
            Learner(name, *ridge_by_folds(ours, target, theirs, shadows.folds))
            for name, target in targets.items()
        ]
        if (spread := Spread(self._knowledge, self._network, self._kept)).applies:
            learners.append(Learner(spread.name, *spread.read(index, ours, shadows.folds, theirs)))
        return learners

    def _whole(self, features: TrialFeatures) -> Floats:
        """Return each trial's mean message, that less its first, and its mix of labels.

        A client that trains on the same records again meets the same luck of their labels, so how
        its messages differ from its first shows the inputs alone.
        """
        mean, first = features.means[:, -len(self._kept) :], features.first()[:, -len(self._kept) :]
        counts = features.label_counts
        return np.hstack([mean, mean - first, counts / counts.sum(axis=1)[:, None].clip(min=1)])

    def _tensor(self, values: Floats | Ints) -> Tensor:
        return torch.from_numpy(values).to(self._network.weights)


def _ridge(features: int) -> Pipeline:
    return make_pipeline(StandardScaler(), RidgeCV(features * np.array([0.1, 1.0, 10.0])))


def _forest(seed: int) -> RandomForestRegressor:
    return RandomForestRegressor(50, min_samples_leaf=5, max_features="sqrt", random_state=seed)


def _kept_coordinates(network: Network, rng: np.random.Generator) -> Tensor:
    """Return all of the small tensors' places, and equally many at random from each large one."""
    sizes = np.array([parameter.numel() for parameter in network.parameters])
    most = next(n for n in range(_MAX_KEPT, -1, -1) if np.minimum(sizes, n).sum() <= _MAX_KEPT)
    places = [
        start + np.sort(rng.choice(size, min(size, max(most, 1)), replace=False))
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True)
    ]
    return torch.from_numpy(np.concatenate(places))
