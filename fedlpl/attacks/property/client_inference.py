"""Client-level property inference: a client's share of a property, from all of its messages."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.magnitudes import pooled_magnitudes
from fedlpl.attacks.property.accumulating import AccumulatingFilter, solved
from fedlpl.attacks.property.adapter_spans import AdapterSpans
from fedlpl.attacks.property.client_ensemble import fit_clients, ridge, ridge_by_folds
from fedlpl.attacks.property.features import FOLDS, MOSTLY_NOISE, dense_extractors
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.label_only import CERTAIN
from fedlpl.attacks.property.levels import Level
from fedlpl.attacks.property.makeup import ClientPrior, Stock
from fedlpl.attacks.property.pool import Pool
from fedlpl.attacks.property.shadows import ShadowClient
from fedlpl.attacks.property.spread import Spread
from fedlpl.attacks.property.sums import Sums
from fedlpl.attacks.property.token_counts import TokenCounts
from fedlpl.attacks.property.unmixing import Unmixing
from fedlpl.attacks.property.whole_messages import kept_coordinates, mean_and_drift
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.lens import Lens
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import Answers, VirtualClients

_POOL = 3  # times the one-message attacker's, since the filter has no learner to correct it
_FOR_A_MEAN = 32  # shadows
_CROWD = 20
_FEW_OTHERS = 10  # in a larger sum, only the filter has anything to read
_EARLY = 20  # rounds; gradients say less as the model converges
_WHOLE, _MIXTURE = "ridge on whole messages", "ridge for how mixed the records are"
_TRUSTED = TokenCounts.name, AdapterSpans.name  # on texts, where the filter is weak
_UNMIXING = "regression on who took part"

# An owner of messages, and the periods whose messages count.
Stretch = tuple[int, Sequence[int]]


@dataclass(frozen=True)
class Family:
    """Clients of one kind. The attacker makes `shadows` of them, and is asked about others.

    If `thorough` there are hundreds, which share records, and can teach a learner on every weight.
    """

    prior: ClientPrior
    shadows: int
    thorough: bool = False


@dataclass(frozen=True)
class Estimates:
    """For each episode its share, by the attacker and from its labels alone; and the shadows'."""

    shares: Floats
    label_only_shares: Floats
    shadow_estimates: Floats
    shadow_shares: Floats
    learners: list[str]

    def log_odds(self, center: float | None = None) -> tuple[Floats, Floats]:
        """Return the evidence for any share at all: of the episodes, and of shadows with none."""
        has, estimates = self.shadow_shares > 0, self.shadow_estimates
        if has.all() or not has.any():
            return 0 * self.shares, np.zeros(1)
        no, yes = estimates[~has].mean(), estimates[has].mean()
        slope = max(yes - no, 0) / (np.where(has, estimates - yes, estimates - no).var() + 1e-12)
        middle = (no + yes) / 2
        ours = slope * (self.shares - (middle if center is None else center))
        return ours.clip(-CERTAIN, CERTAIN), (slope * (estimates[~has] - middle)).clip(
            -CERTAIN, CERTAIN
        )


class _Ledger(Stateful):
    """`linear` has every round's features, and `detail` those that cost more or need less noise."""

    STATE = ("linear", "detail", "whole", "level")

    def __init__(self) -> None:
        self.linear, self.detail, self.whole = Sums(), Sums(), Sums()
        self.level = Level()


class Shadows(Stateful):
    STATE = ("clients", "ledger")

    def __init__(
        self, knowledge: PropertyKnowledge, trainer: Trainer, family: Family, place: int
    ) -> None:
        own, classes = knowledge.auxiliary, knowledge.population.frequencies.shape[-1]
        stock = Stock(own.records.labels.numpy(), own.holds, own.units, classes)
        rng, every = numpy_rng(knowledge.seed, "shadow clients", place), range(len(own.holds))
        rows = [
            fold[positions]
            for fold in own.folds
            for positions in family.prior.shadows(
                stock.of(fold, every), own.records.inputs[fold], family.shadows // FOLDS, rng
            )
        ]
        self.folds = np.arange(len(rows)) * FOLDS // len(rows)
        self.shares = np.stack([own.holds[:, each].mean(axis=1) for each in rows])
        like = np.resize(rng.permutation(knowledge.sizes), len(rows)) if knowledge.sizes else None
        self.clients = VirtualClients(trainer, own.records, classes, knowledge.batching, rows, like)
        self.ledger, self.labels_differ = _Ledger(), family.prior.labels_differ
        self.thorough = family.thorough

    def for_a_mean(self) -> Bools:
        """Pick the same few in every round, so that their mean takes out the weights' drift."""
        some: Bools = np.arange(len(self.folds)) % math.ceil(len(self.folds) / _FOR_A_MEAN) == 0
        return some

    def episodes(self, lasting: Sequence[Sequence[int]]) -> tuple[list[Stretch], Ints]:
        """Return one for each shadow and each list of periods, and their owners."""
        owners = range(len(self.folds))
        made: list[Stretch] = [(owner, periods) for periods in lasting for owner in owners]
        return made, np.array([owner for owner, _ in made])


class ClientInference(Stateful):
    """In each round call `begin`, and then `observe` for the messages. At the end, `estimate`."""

    STATE = ("_client", "_filter", "_extractors", "_shadows", "_victims", "_unmixing", "_rounds")

    def __init__(self, knowledge: PropertyKnowledge, families: Sequence[Family]) -> None:
        self._knowledge, self._client = knowledge, ShadowClient(knowledge)
        trainer = Trainer(knowledge.protocol, knowledge.device)
        self._shadows = [Shadows(knowledge, trainer, x, at) for at, x in enumerate(families)]
        self._victims = [_Ledger() for _ in families]
        self._unmixing = [Unmixing() for _ in families]
        self._filter = AccumulatingFilter(knowledge)
        self._extractors = dense_extractors(self._client.network, knowledge)
        self._usual, self._rates = knowledge.population.pooled()
        self._tilts = [self._tensor(family.prior.tilt(self._rates)) for family in families]
        self._properties = [list(x.prior.properties or range(len(self._rates))) for x in families]
        self._kept = kept_coordinates(self._client.network, numpy_rng(knowledge.seed, "kept"))
        self._rounds = 0
        # An error in a record's usual gradient counts as many times as a sum has records.
        summed = knowledge.other_clients * knowledge.batching.size * knowledge.batching.steps
        size = min(
            max(summed, _POOL * knowledge.effort.pool_size), _CROWD * knowledge.effort.pool_size
        )
        rng, folds = numpy_rng(knowledge.seed, "crowds"), knowledge.auxiliary.folds
        self._crowds = [Pool(knowledge, rows, size, rng) for rows in folds] if summed else []

    def begin(
        self,
        view: RoundView,
        period: int,
        detailed: bool,
        attend: Callable[[int], Bools],
        resting: Container[int] = (),
    ) -> None:
        """Learn at this round's weights. `attend` says which of so many clients have their turn.

        It will be asked nothing of the `resting` families.
        """
        knowledge, rng = (
            self._knowledge,
            numpy_rng(self._knowledge.seed, "shadow turns", view.number),
        )
        size, heads = _POOL * knowledge.effort.pool_size, self._shadows[0].clients.states[0]
        pools = (Pool(knowledge, rows, size, rng) for rows in knowledge.auxiliary.folds)
        samples = [self._client.sample(view.weights, pool, heads) for pool in pools]
        self._filter.learn(
            samples, [self._client.sample(view.weights, x, heads) for x in self._crowds]
        )
        self._period, self._rounds = period, self._rounds + 1
        self._others = max(len(view.clients) - 1, 0) if knowledge.observer.sees_sums else 0
        typical = float(view.messages.square().mean().sqrt()) if len(view.messages) else math.inf
        self._legible = knowledge.seen_noise < MOSTLY_NOISE * typical
        self._detailed = detailed and self._others <= _FEW_OTHERS
        for extractor in self._extractors if self._detailed and self._legible else ():
            extractor.learn(samples)
        for ledger in (*self._victims, *(shadows.ledger for shadows in self._shadows)):
            ledger.level.next_round()
        self._centers: list[Floats | None] = [None] * len(self._shadows)
        for family, shadows in enumerate(self._shadows):
            if family not in resting:
                self._shadow_round(view, family, attend(len(shadows.folds)), rng)

    def lens(self, family: int) -> Lens | None:
        """Return the lens that shows all it reads of this round's messages, if there is one."""
        whole = self._detailed or self._knowledge.observer.server_noise  # which clips them first
        return None if whole else self._filter.lens(self._properties[family])

    def observe(self, family: int, answers: Answers, together: bool = False) -> None:
        """Take messages of the round that was begun, `together` if all are in one real sum."""
        ledger, linear = self._victims[family], self._linear(family, answers, None, together)
        ledger.linear.add(answers.who, self._period, linear)
        if together and self._others:
            count = len(self._properties[family])
            sides = linear[:, len(self._usual) :].mean(axis=0).reshape(2, count, 1 + count)
            self._unmixing[family].add(answers.who, sides[0])
        if (center := self._centers[family]) is not None:
            detail = self._detail(family, answers, None) - center
            self._keep(ledger, family, answers.who, detail)

    def estimate(
        self,
        family: int,
        index: int,
        episodes: Sequence[Stretch],
        lasting: Sequence[Sequence[int]],
        relative: bool = False,
    ) -> Estimates:
        """Estimate each episode's share. A shadow makes one episode of each list in `lasting`."""
        shadows = self._shadows[family]
        made, owners = shadows.episodes(lasting)
        shares = shadows.shares[owners, index]
        known, known_blocks = self._learners(shadows.ledger, family, made, index)
        asked, asked_blocks = self._learners(
            self._victims[family], family, episodes, index, shadows.ledger.detail.width
        )
        fit, apart = (
            (ridge_by_folds, shadows.folds[owners]) if shadows.thorough else (ridge, owners)
        )
        # Shadows share texts, whose tokens this ridge would recognize in place of the property.
        if trusted := [name for name in _TRUSTED if name in known and known[name].any()]:
            fit, apart = ridge_by_folds, shadows.folds[owners]
        for name, block in known_blocks.items():
            known[name], asked[name] = fit(block, shares, apart, asked_blocks[name])
        if shadows.thorough and (width := shadows.ledger.whole.width):
            ours = self._whole(shadows.ledger, made, width)
            theirs = self._whole(self._victims[family], episodes, width)
            # BatchNorm takes out a batch's mean, and leaves only how far its records differ.
            for name, target in ((_WHOLE, shares), (_MIXTURE, shares * (1 - shares))):
                known[name], asked[name] = fit(ours, target, apart, theirs)
            if (spread := Spread(self._knowledge, self._client.network, self._kept)).applies:
                known[spread.name], asked[spread.name] = spread.read(index, ours, apart, theirs)
        if not shadows.labels_differ:  # only by chance, which would teach nothing true
            known["labels"] = np.zeros(len(made))
        names = list(known)
        fitted = fit_clients(
            np.column_stack([*known.values()]),
            shares,
            np.column_stack([asked[x] for x in names]),
            relative,
            [names.index(name) for name in trusted],
        )
        learners = [names[place] for place in fitted.chosen]
        found = Estimates(fitted.victims, asked["labels"], fitted.shadows, shares, learners)
        owners = np.array([owner for owner, _ in episodes])
        place = self._properties[family].index(index)
        if (own := self._unmixing[family].deviations(place, owners.max() + 1)) is None:
            return found
        return replace(found, shares=asked["labels"] + own[owners], learners=[_UNMIXING])

    def _shadow_round(
        self, view: RoundView, family: int, present: Bools, rng: np.random.Generator
    ) -> None:
        """In a detailed round many answer, so that their mean can take the weights' drift out."""
        shadows, details = self._shadows[family], []
        some = shadows.for_a_mean()
        who = np.flatnonzero(present | (self._detailed & (some | (not shadows.thorough))))
        for made in shadows.clients.answers(view, who, rng, self.lens(family)):
            answers, turn = in_the_real_sum(self._knowledge, view, made, rng), present[made.who]
            teacher = FOLDS - 1 - shadows.folds[answers.who]
            linear = self._linear(family, answers, teacher)
            shadows.ledger.linear.add(answers.who[turn], self._period, linear[turn])
            if self._detailed:
                details.append(self._detail(family, answers, teacher))
        if details:
            detail = np.vstack(details)
            self._centers[family] = center = np.append(0, detail[:, 1:].mean(axis=0)).astype(
                np.float32
            )
            self._keep(shadows.ledger, family, who[present[who]], (detail - center)[present[who]])

    def _keep(self, ledger: _Ledger, family: int, who: Ints, detail: Floats) -> None:
        end = detail.shape[1] - len(self._kept) * self._shadows[family].thorough
        ledger.detail.add(who, self._period, detail[:, :end])
        if self._shadows[family].thorough:
            ledger.whole.add(who, self._period, np.hstack([detail[:, :1], detail[:, end:]]))

    def _whole(self, ledger: _Ledger, episodes: Sequence[Stretch], width: int) -> Floats:
        """The labels go with them, since most of a message is theirs."""
        mean, drift = mean_and_drift(ledger.whole, episodes, width)
        counts = _widened(ledger.linear.totals(episodes), len(self._usual))[:, : len(self._usual)]
        mixes = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        return np.hstack([mean, drift, mixes])

    def _linear(
        self, family: int, answers: Answers, teacher: Ints | None, together: bool = False
    ) -> Floats:
        """[message, feature]: the label counts, and the filter's two sums, plain and early."""
        batching, counts = self._knowledge.batching, answers.label_counts
        if not self._knowledge.told_labels:
            counts = np.outer(counts.sum(axis=1), self._usual)
        others = answers.other_counts
        if others is None:
            others = np.outer([self._others * batching.size * batching.steps], self._usual)
        lens = self._filter.lens(self._properties[family])
        given = (
            answers.messages if answers.lens else lens(answers.messages),
            self._tensor(counts),
            self._properties[family],
            self._tilts[family],
            self._tensor(others),
        )
        read = _taught(self._filter.read(*given), teacher)
        if self._others and not together:
            ledger = self._victims[family] if teacher is None else self._shadows[family].ledger
            sides = read.reshape(len(read), len(self._properties[family]), -1)
            read = ledger.level.removed(sides).reshape(read.shape)
        return np.hstack([counts, read, read * _EARLY / (_EARLY + self._rounds)])

    def _detail(self, family: int, answers: Answers, teacher: Ints | None) -> Floats:
        """[message, feature]: one, the dense extractors' scores, magnitudes and statistics."""
        parameters, count = self._client.network.unflatten(answers.messages), len(answers.who)
        scores = answers.messages.new_zeros(FOLDS, count, len(self._rates), len(self._extractors))
        for place, extractor in enumerate(self._extractors if self._legible else ()):
            scores[..., place] = extractor.read(parameters)
        magnitudes = pooled_magnitudes(parameters)
        blocks = [(magnitudes + 0.02 / magnitudes.shape[1] ** 0.5).log()]
        blocks += [] if answers.moved_statistics is None else [answers.moved_statistics]
        blocks += [answers.messages[:, self._kept]] * self._shadows[family].thorough
        rest = torch.cat(blocks, dim=1).nan_to_num(0, 0, 0).cpu().numpy()
        return np.hstack([np.ones((count, 1), np.float32), _taught(scores, teacher), rest])

    def _learners(
        self,
        ledger: _Ledger,
        family: int,
        episodes: Sequence[Stretch],
        index: int,
        width: int = 0,
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return each learner's scores, and the features of those that are still to be fitted."""
        classes, properties = len(self._usual), len(self._rates)
        solving = self._properties[family]
        shape = len(episodes), 2, len(solving), 1 + len(solving)
        linear = _widened(ledger.linear.totals(episodes), classes + math.prod(shape[1:]))
        counts = linear[:, :classes] + self._usual
        plain, early = solved(linear[:, classes:].reshape(shape))[..., solving.index(index)].T
        scores = {"labels": counts @ self._rates[index] / counts.sum(axis=1)}
        scores |= {"accumulating filter": plain, "filter on the early rounds": early}
        detail, blocks = _widened(ledger.detail.totals(episodes), width), {}
        if detail.shape[1]:
            means = detail[:, 1:] / detail[:, :1].clip(min=1)
            count = len(self._extractors)
            own, rest = means[:, index * count :][:, :count], means[:, properties * count :]
            scores |= {
                each.name: column for each, column in zip(self._extractors, own.T, strict=True)
            }
            weights = self._client.network.weights[None]
            width = pooled_magnitudes(self._client.network.unflatten(weights)).shape[1]
            blocks = {
                "ridge on log magnitudes": rest[:, :width],
                "ridge on BatchNorm's statistics": rest[:, width:],
            }
        return scores, {name: block for name, block in blocks.items() if block.shape[1]}

    def _tensor(self, values: Floats | Ints) -> Tensor:
        return torch.from_numpy(values).to(self._client.network.weights)


def in_the_real_sum(
    knowledge: PropertyKnowledge, view: RoundView, answers: Answers, rng: np.random.Generator
) -> Answers:
    """Return shadows' answers as they are seen. In a sum, the real one stands in for the rest."""
    if not (observer := knowledge.observer).sees_sums:
        return answers
    count = max(len(view.clients) - 1, 0)
    others = answers.alike(view.messages[:1]) * (count / (count + 1))
    sums = observer.renoised(observer.as_summed(answers.messages) + others, rng, answers.lens)
    return answers._replace(messages=sums, moved_statistics=None)


def _taught(by_fold: Tensor, teacher: Ints | None) -> Floats:
    """Flatten [fold, message, ...]. A shadow is read by the other fold, and a victim by both."""
    values = by_fold.flatten(2).cpu().numpy()
    chosen: Floats = (
        values.mean(axis=0) if teacher is None else values[teacher, np.arange(len(teacher))]
    )
    return chosen


def _widened(totals: Floats, width: int) -> Floats:
    """Clients that were never heard have sums of zero."""
    return totals if totals.shape[1] else np.zeros((len(totals), width))
