"""A linear filter whose readings add up over the rounds, however faint each one is.

A message is about what its labels alone would give, plus a shift for each property times the
client's share of it, plus noise. So least squares over all of a client's messages estimates its
shares from two sums, whatever its number of turns and its mix of labels. A client's shares are
solved for together, since one property's shift can look much like another's.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.knowledge import PropertyKnowledge, Sample
from fedlpl.attacks.property.shares import Measured
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection

_MEMORY = 0.8
_MAX_LABELS_APART = 4  # with more labels, one direction serves them all
_LABELS_FOR_LENGTH = 16
# The records' scatter only weighs the rounds. After the first few, it drifts slowly.
_SETTLING, _RESCATTER = 12, 6
SHARE_VARIANCE = 0.06  # expected among clients
_RIDGE = 5e-4  # of a gradient's mean squared length, for each record in a sum
_TINY = 1e-30

_LEVEL_MEMORY = 0.75
_SURE = 1e3  # a level is not drawn to zero, as a share is

_ROUNDS_A_LEVEL = 12
_MAX_ENTRIES = 2 * 10**7  # rounds times clients


class _Part(NamedTuple):
    """What a round taught of some properties, for each fold."""

    projection: Projection
    means: Tensor  # [fold, label, direction]
    partial: Tensor  # [fold, property, group, property]: undoes the properties' overlaps
    alone: Tensor  # the same, as if they had none
    matrices: Tensor  # the directions' energies, covariances and signal


class AccumulatingFilter(Stateful):
    """The linear filter. A direction of it is that of one property within one group of labels.

    Each fold of the attacker's rows gives directions, and the other fold all else about them.
    """

    STATE = (
        *("_shifts", "_directions", "_overlaps", "_covariances", "_energies", "_signal", "_means"),
        *("_transfer", "_commonest", "_label_gram", "_scatter", "_rounds"),
    )

    def __init__(self, knowledge: PropertyKnowledge) -> None:
        self._knowledge, self._defense = knowledge, knowledge.protocol.defense
        classes = knowledge.classes
        self._apart, self._rounds = classes <= _MAX_LABELS_APART, 0
        groups = torch.eye(classes) if self._apart else torch.ones(classes, 1)
        self._groups = groups.to(knowledge.device)  # [label, group]
        self._shifts: Tensor | float = 0.0
        self._directions: Tensor | float = 0.0
        self._overlaps: Tensor | float = 0.0
        self._parts: dict[tuple[int, ...], _Part] = {}
        # Under no noise but the other clients' records, which lie in a few directions.
        self._whitens = knowledge.other_clients > 0 and not self._defense.on_message

    def learn(self, samples: Sequence[Sample], crowds: Sequence[Sample], lessons: int) -> None:
        """Learn from each fold's sample at one round's weights, as in so many `lessons`.

        `crowds` are larger samples, the same in every round, that say what is usual in a sum.
        """
        shifts, whitened, overlaps, usual, memory = [], [], [], [], _MEMORY**lessons
        for sample in samples:
            # [group, property, record]
            contrasts = self._groups[sample.pool.records.labels].T[:, None] * sample.contrasts
            if self._apart:  # each label's mean gradient comes with its shifts, for one more row
                rows = torch.cat([contrasts, _averaging(sample)[:, None]], dim=1)
                mixed = torch.stack([sample.gradients.mix(of_label) for of_label in rows])
                shifts.append(mixed[:, :-1].flatten(0, 1))
                usual.append(mixed[:, -1])
            else:
                shifts.append(sample.gradients.mix(contrasts[0]))
            overlaps.append(contrasts @ contrasts.mT)
            if self._whitens:
                whitened.append(self._whitened(sample, contrasts.flatten(0, 1), shifts[-1]))
        self._shifts = directions = torch.stack(shifts).add_(self._shifts, alpha=memory)
        if whitened:
            directions = torch.stack(whitened).add_(self._directions, alpha=memory)
        self._directions, self._parts = directions, {}
        self._overlaps = memory * self._overlaps + torch.stack(overlaps)
        # Against the other fold's, so that a direction's own error does not pass for signal.
        self._signal = _products(directions, reversed(self._shifts))
        if crowds and self._apart:
            usual = [
                torch.cat([*map(crowd.gradients.mix, _averaging(crowd).split(1))])
                for crowd in crowds
            ]
        others, self._rounds = (crowds or samples)[::-1], self._rounds + 1
        if not self._apart or self._rounds <= _SETTLING or self._rounds % _RESCATTER == 0:
            along = [other.gradients.dot(directions[fold]) for fold, other in enumerate(others)]
            scatter = [other.labels.centered(along[fold]) for fold, other in enumerate(others)]
            self._covariances = torch.stack([rows.T @ rows / len(rows) for rows in scatter])
            self._energies = directions @ directions.mT
        if self._apart:
            self._means = _products(reversed(usual), directions)
        else:
            means = [_averaging(other) @ along[fold] for fold, other in enumerate(others)]
            self._means = torch.stack(means)
        self._learn_scale(others[-1], usual[0] if usual else None)

    def projection(self, properties: list[int]) -> Projection:
        """Return both folds' directions for these properties, which are all that it reads."""
        return self._about(properties).projection

    def read(
        self,
        along: Tensor,
        label_counts: Tensor,
        properties: list[int],
        tilt: Tensor,
        others: Tensor,
        jointly: bool,
        draws: int = 1,
    ) -> Tensor:
        """Return [fold, message, property, 1 + property]: the normal equations' two sides.

        `along` is the messages under the properties' `projection`. `tilt` is [property, label].
        `others` is [message, label]: the records of the rest of a sum. Unless they are solved
        for `jointly`, each property is read as if no other were asked about. A message holds the
        mean of so many `draws` of the noise.
        """
        batching, part = self._knowledge.batching, self._about(properties)
        unit = self._scale(label_counts)[:, None] / batching.size
        expected = unit * label_counts
        if (records := others.sum(dim=1)).any():
            usual = others * (batching.size * batching.steps / records.clamp(min=1)[:, None])
            expected += self._scale(usual)[:, None] / batching.size * others
        surprise = along.unflatten(1, (len(part.means), -1)).transpose(0, 1) - expected @ part.means

        amounts = (unit * label_counts)[:, None] * tilt[properties] @ self._groups
        # [fold, message, property, direction]: what one unit of each share adds to this message.
        shift = (amounts[..., None] * (part.partial if jointly else part.alone)[:, None]).flatten(3)
        through = (shift.flatten(1, 2) @ part.matrices).view(-1, *shift.shape)
        energy, scatter = (through[:2] * shift).flatten(3).sum(dim=3)
        spread = unit[:, 0] ** 2 * (label_counts.sum(dim=1) + records)
        variance = self._knowledge.seen_noise**2 / draws + spread * scatter / (energy + _TINY)
        sides = torch.cat([shift @ surprise[..., None], through[2] @ shift.flip(0).mT], dim=3)
        if not jointly:
            sides[..., 1:] *= torch.eye(len(properties)).to(sides)
        return torch.nan_to_num(sides / (variance[..., None, None] + _TINY), 0, 0, 0)

    def _about(self, properties: list[int]) -> _Part:
        assert isinstance(self._directions, Tensor)
        assert isinstance(self._overlaps, Tensor)
        if (key := tuple(properties)) not in self._parts:
            _, groups, count, _ = self._overlaps.shape
            asked = torch.tensor(properties, device=self._groups.device)
            used = (count * torch.arange(groups, device=asked.device)[:, None] + asked).flatten()
            overlaps = self._overlaps.index_select(2, asked).index_select(3, asked)
            matrices = torch.stack([self._energies, self._covariances, self._signal])
            self._parts[key] = _Part(
                Projection(self._directions.index_select(1, used).flatten(0, 1)),
                self._means.index_select(2, used),
                torch.linalg.inv(overlaps + torch.eye(len(asked)).to(overlaps)).transpose(1, 2),
                torch.diag_embed(1 / (overlaps.diagonal(dim1=2, dim2=3) + 1)).transpose(1, 2),
                matrices.index_select(2, used).index_select(3, used),
            )
        return self._parts[key]

    def _whitened(self, sample: Sample, contrasts: Tensor, shifts: Tensor) -> Tensor:
        """Return directions along which a record's gradient best tells its property, by ridge."""
        knowledge, batching = self._knowledge, self._knowledge.batching
        gram = sample.labels.centered(sample.labels.centered(sample.gradients.gram()).T)
        records = batching.size * batching.steps * (1 + knowledge.other_clients)
        noise = len(gram) * (knowledge.seen_noise * batching.size) ** 2 / records
        gram.diagonal().add_(_RIDGE * records * gram.diagonal().mean() + noise + _TINY)
        directions = sample.gradients.mix(torch.linalg.solve(gram, contrasts.T).T)
        # As long as the part of the shift along it, which a matched filter's direction is too.
        return directions * ((directions * shifts).sum() / (directions.square().sum() + _TINY))

    def _learn_scale(self, sample: Sample, usual: Tensor | None) -> None:
        """Find how the defense scales a message, by its length. Clipping divides by it.

        `usual` is each label's mean gradient, if that is at hand.
        """
        gradients, counts = sample.gradients, sample.labels.counts
        self._transfer, batching = [1.0, 1.0, 0.0], self._knowledge.batching
        self._label_gram, self._scatter = None, 0.0
        if not self._defense.on_message or self._knowledge.protocol.sharing.activations:
            return
        shares = torch.zeros(1, len(gradients)).to(sample.contrasts)
        shares[0, :: max(1, len(gradients) // batching.size)] = batching.steps / batching.size
        typical = gradients.mix(shares)
        first, second = (
            float((self._defense.expected(sent) * sent).sum() / (sent.square().sum() + _TINY))
            for sent in (typical, 2 * typical)
        )
        power = math.log2(first / second) if min(first, second) > 0 else 0.0
        self._transfer = [first, float(typical.norm()), power]
        self._commonest = counts.argsort(descending=True, stable=True)[:_LABELS_FOR_LENGTH]
        if usual is None:
            means = gradients.mix(_averaging(sample)[self._commonest])
        else:
            means = usual[self._commonest]
        self._label_gram, self._scatter = means @ means.T, float(gradients.norms().square().mean())

    def _scale(self, label_counts: Tensor) -> Tensor:
        """Return the factor by which the defense scales a message with these labels."""
        factor, length, power = self._transfer
        if self._label_gram is None:
            return label_counts.new_ones(len(label_counts))
        counts = label_counts[:, self._commonest]
        scatter = label_counts.sum(dim=1) * self._scatter
        energy = ((counts @ self._label_gram) * counts).sum(dim=1) + scatter
        norms = energy.sqrt() / self._knowledge.batching.size
        scale: Tensor = (factor * (length / (norms + _TINY)) ** power).clamp(max=max(factor, 1.0))
        return scale


def _products(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    """Return [fold, row of the first, row of the second]: their inner products."""
    return torch.stack([rows @ others.T for rows, others in zip(first, second, strict=True)])


def _averaging(sample: Sample) -> Tensor:
    """Return [label, record]: the weights of a mean over the records that were drawn at random."""
    members = sample.labels.averaging.sign()
    members *= torch.from_numpy(sample.pool.random).to(members)
    return members / members.sum(dim=1, keepdim=True).clamp(min=1)


def solved(sides: Floats) -> Floats:
    """Return [client, property]: its shares less the population's, from its summed `read`."""
    signal = sides[..., 1:]
    values, vectors = np.linalg.eigh((signal + signal.mT) / 2)
    along = (vectors.mT @ sides[..., :1])[..., 0] / (values.clip(min=0) + 1 / SHARE_VARIANCE)
    shares: Floats = (vectors @ along[..., None])[..., 0]
    return shares


class Level(Stateful):
    """The filter's own drifting error: what it reads in recent sums, whoever is in them.

    Clients have their turns in different rounds, so it would pass for a difference between them.
    """

    STATE = ("_earlier", "_latest")

    def __init__(self) -> None:
        self._earlier: Floats | None = None
        self._latest: list[Floats] = []

    def next_round(self) -> None:
        """Take the latest round's readings into the level."""
        if self._latest:
            mean, self._latest = np.concatenate(self._latest).mean(axis=0), []
            self._earlier = mean if self._earlier is None else _LEVEL_MEMORY * self._earlier + mean

    def removed(self, sides: Floats) -> Floats:
        """Return [message, property, 1 + property], less the level of the rounds before."""
        self._latest.append(sides)
        if self._earlier is None:
            return sides
        left = sides.copy()
        left[..., 0] -= sides[..., 1:] @ solved(self._earlier * _SURE)
        return left


class Unmixing(Stateful):
    """A regression on who took part, which undoes a sum (after Kerkouche et al., 2023).

    A linear score of a sum is the sum of its clients' scores. So where the clients vary from round
    to round, each round is one equation in their shares.
    """

    STATE = ("_clients", "_sides")

    def __init__(self) -> None:
        self._clients: list[Ints] = []
        self._sides: list[Floats] = []

    def add(self, clients: Ints, sides: Floats) -> None:
        """Take one round: its filter's normal equations, as [property, 1 + property]."""
        self._clients.append(clients)
        self._sides.append(sides)

    def deviations(self, index: int, clients: int) -> tuple[Floats, Measured] | None:
        """Return each client's share less what its labels suggest, if who took part varied.

        It is given twice: shrunk by the ridge, and not.
        """
        varied = len({tuple(present) for present in self._clients}) > 1
        if not varied or len(self._clients) * clients > _MAX_ENTRIES:
            return None
        clients = max(clients, *(int(present.max()) + 1 for present in self._clients))
        sides = np.stack(self._sides).astype(float)
        values, vectors = np.linalg.eigh((sides[..., 1:] + sides[..., 1:].mT) / 2)
        sizes = np.array([len(present) for present in self._clients])
        prior = 1 / (SHARE_VARIANCE * sizes[:, None])
        inverse = (vectors / (values.clip(min=0) + prior)[:, None]) @ vectors.mT
        # What the round says of this property's sum, with the other properties solved for.
        weights = (1 / inverse[:, index, index] - prior[:, 0]).clip(min=1e-12)
        sums = (inverse @ sides[..., :1])[:, index, 0] / (inverse[:, index, index] * weights)
        taking_part = np.zeros((len(sums), clients))
        taking_part[np.repeat(np.arange(len(sums)), sizes), np.concatenate(self._clients)] = 1
        both = np.column_stack([taking_part, sums])
        # The filter's own error drifts slowly, so each stretch of rounds has a level of its own.
        for at in np.array_split(np.arange(len(sums)), math.ceil(len(sums) / _ROUNDS_A_LEVEL)):
            both[at] -= (
                np.outer(sizes[at], (weights * sizes)[at] @ both[at])
                / (weights * sizes**2)[at].sum()
            )
        both *= np.sqrt(weights)[:, None]
        return _ridge(both[:, :-1], both[:, -1])


def _ridge(design: Floats, target: Floats) -> tuple[Floats, Measured]:
    """Regress with the ridge that makes the target likeliest, so that noise gives next to zero.

    scikit-learn's `BayesianRidge` cannot be told the rank that taking out the levels has cost, and
    overfits where there are no more rounds than clients.
    """
    left, values, right = np.linalg.svd(design, full_matrices=False)
    along, squares = left.T @ target, values**2
    rank = len(target) - math.ceil(len(target) / _ROUNDS_A_LEVEL)

    def left_over(ridge: float) -> float:
        return max(float(target @ target - along**2 @ (squares / (squares + ridge))), 1e-30)

    def surprise(ridge: float) -> float:
        return float(rank * np.log(left_over(ridge)) + np.log1p(squares / ridge).sum())

    ridge = min((squares.mean() + 1e-30) * np.logspace(-3, 3, 25), key=surprise)
    solution: Floats = (along * values / (squares + ridge)) @ right
    kept = (squares / (squares + ridge) @ right**2).clip(1e-12, 1)  # of each client's own value
    prior = left_over(ridge) / max(rank, 1) / ridge
    return solution, Measured(solution / kept, np.sqrt(prior * (1 - kept) / kept))
