"""A linear filter whose readings add up over the rounds, however faint each one is.

A message is about what its labels alone would give, plus a shift for each property times the
client's share of it, plus noise. So least squares over all of a client's messages estimates its
shares from two sums, whatever its number of turns and its mix of labels. The shares are solved for
together, since one property's shift can look much like another's.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.shadows import Sample
from fedlpl.common.arrays import Floats
from fedlpl.common.state import Stateful
from fedlpl.models.per_sample import PerSampleGradients

_MEMORY = 0.8
_MAX_LABELS_APART = 4  # with more labels, one direction serves them all
_LABELS_FOR_LENGTH = 16
SHARE_VARIANCE = 0.06  # expected among clients
_RIDGE = 5e-4  # of a gradient's mean squared length, for each record in a sum
_TINY = 1e-30


class AccumulatingFilter(Stateful):
    """Each fold of the attacker's rows gives directions, and the other fold all else about them.

    A direction is that of one property within one group of labels.
    """

    STATE = ("_shifts", "_directions", "_overlaps")

    def __init__(self, knowledge: PropertyKnowledge) -> None:
        self._knowledge, self._defense = knowledge, knowledge.protocol.defense
        classes = knowledge.population.frequencies.shape[-1]
        groups = torch.eye(classes) if classes <= _MAX_LABELS_APART else torch.ones(classes, 1)
        self._groups = groups.to(knowledge.device)  # [label, group]
        self._shifts: Tensor | float = 0.0
        self._directions: Tensor | float = 0.0
        self._overlaps: Tensor | float = 0.0
        # Under no noise but the other clients' records, which lie in a few directions.
        self._whitens = knowledge.other_clients > 0 and not self._defense.on_message

    def learn(self, samples: Sequence[Sample], crowds: Sequence[Sample] = ()) -> None:
        """`crowds` are larger samples, the same in every round, that say what is usual in a sum."""
        shifts, whitened, overlaps = [], [], []
        for each in samples:
            # [group, property, record]
            contrasts = self._groups[each.pool.records.labels].T[:, None] * each.contrasts
            shifts.append(each.gradients.mix(contrasts.flatten(0, 1)))
            overlaps.append(contrasts @ contrasts.mT)
            if self._whitens:
                whitened.append(self._whitened(each, contrasts.flatten(0, 1), shifts[-1]))
        self._shifts = plain = _MEMORY * self._shifts + torch.stack(shifts)
        self._directions = every = (
            _MEMORY * self._directions + torch.stack(whitened) if whitened else plain
        )
        self._overlaps = _MEMORY * self._overlaps + torch.stack(overlaps)
        # Against the other fold's, so that a direction's own error does not pass for signal.
        self._grams = every @ every.mT, every @ plain.flip(0).mT
        means, covariances = [], []
        for directions, other in zip(every, reversed(crowds or samples), strict=True):
            averaging = other.labels.averaging.sign() * torch.from_numpy(other.pool.random).to(
                every
            )
            averaging /= averaging.sum(dim=1, keepdim=True).clamp(min=1)
            along = other.gradients.dot(directions)
            apart = other.labels.centered(along)
            means.append(averaging @ along)
            covariances.append(apart.T @ apart / len(apart))
        self._means, self._covariances = torch.stack(means), torch.stack(covariances)
        self._learn_scale(other.gradients, averaging, other.labels.counts)

    def read(
        self,
        messages: Tensor,
        label_counts: Tensor,
        properties: list[int],
        tilt: Tensor,
        others: Tensor,
    ) -> Tensor:
        """Return [fold, message, property, 1 + property]: the normal equations' two sides.

        `tilt` is [property, label]. `others` is [message, label]: the records of the rest of a sum.
        """
        assert isinstance(self._directions, Tensor)
        assert isinstance(self._overlaps, Tensor)
        batching, (folds, groups, count, _) = self._knowledge.batching, self._overlaps.shape
        used = [group * count + index for group in range(groups) for index in properties]
        unit = self._scale(label_counts)[:, None] / batching.size
        expected = unit * label_counts
        if (records := others.sum(dim=1)).any():
            usual = others * (batching.size * batching.steps / records.clamp(min=1)[:, None])
            expected += self._scale(usual)[:, None] / batching.size * others
        along = (messages @ self._directions[:, used].flatten(0, 1).T).unflatten(1, (folds, -1))
        surprise = along.transpose(0, 1) - expected @ self._means[:, :, used]

        overlaps = self._overlaps[:, :, properties][:, :, :, properties]
        partial = torch.linalg.inv(overlaps + torch.eye(len(properties)).to(overlaps))
        amounts = (unit * label_counts)[:, None] * tilt[properties] @ self._groups
        # [fold, message, property, direction]: what one unit of each share adds to this message.
        shift = (amounts[..., None] * partial.transpose(1, 2)[:, None]).flatten(3)

        def between(matrices: Tensor, right: Tensor = shift) -> Tensor:
            return torch.matmul(shift @ matrices[:, None, used][..., used], right.mT)

        energy, scatter = (
            between(x).diagonal(dim1=2, dim2=3).sum(2) for x in (self._grams[0], self._covariances)
        )
        spread = unit[:, 0] ** 2 * (label_counts.sum(dim=1) + records)
        variance = self._knowledge.seen_noise**2 + spread * scatter / (energy + _TINY)
        sides = torch.cat(
            [shift @ surprise[..., None], between(self._grams[1], shift.flip(0))], dim=3
        )
        return (sides / (variance[..., None, None] + _TINY)).nan_to_num(0, 0, 0)

    def _whitened(self, sample: Sample, contrasts: Tensor, shifts: Tensor) -> Tensor:
        """Return directions along which a record's gradient best tells its property, by ridge."""
        knowledge, batching = self._knowledge, self._knowledge.batching
        gram = sample.labels.centered(sample.labels.centered(sample.gradients.gram()).T)
        records = batching.size * batching.steps * (1 + knowledge.other_clients)
        noise = len(gram) * (knowledge.seen_noise * batching.size) ** 2 / records
        gram.diagonal().add_(_RIDGE * records * gram.diagonal().mean() + noise + _TINY)
        found = sample.gradients.mix(torch.linalg.solve(gram, contrasts.T).T)
        # As long as the part of the shift along it, which a matched filter's direction is too.
        return found * ((found * shifts).sum() / (found.square().sum() + _TINY))

    def _learn_scale(
        self, gradients: PerSampleGradients, averaging: Tensor, counts: Tensor
    ) -> None:
        """Find how the defense scales a message, by its length. Clipping divides by it."""
        self._transfer, batching = (1.0, 1.0, 0.0), self._knowledge.batching
        self._label_gram, self._scatter = None, 0.0
        if not self._defense.on_message or self._knowledge.protocol.sharing.activations:
            return
        shares = torch.zeros(1, len(gradients)).to(averaging)
        shares[0, :: max(1, len(gradients) // batching.size)] = batching.steps / batching.size
        typical = gradients.mix(shares)
        first, second = (
            float((self._defense.expected(x) * x).sum() / (x.square().sum() + _TINY))
            for x in (typical, 2 * typical)
        )
        power = math.log2(first / second) if min(first, second) > 0 else 0.0
        self._transfer = first, float(typical.norm()), power
        self._commonest = counts.argsort(descending=True, stable=True)[:_LABELS_FOR_LENGTH]
        means = gradients.mix(averaging[self._commonest])
        self._label_gram, self._scatter = means @ means.T, float(gradients.norms().square().mean())

    def _scale(self, label_counts: Tensor) -> Tensor:
        factor, length, power = self._transfer
        if self._label_gram is None:
            return label_counts.new_ones(len(label_counts))
        counts = label_counts[:, self._commonest]
        energy = ((counts @ self._label_gram) * counts).sum(dim=1) + label_counts.sum(
            dim=1
        ) * self._scatter
        own = energy.sqrt() / self._knowledge.batching.size
        scale: Tensor = (factor * (length / (own + _TINY)) ** power).clamp(max=max(factor, 1.0))
        return scale


def solved(sides: Floats) -> Floats:
    """Return [client, property]: its shares less the population's, from its summed `read`."""
    signal = sides[..., 1:]
    values, vectors = np.linalg.eigh((signal + signal.mT) / 2)
    along = (vectors.mT @ sides[..., :1])[..., 0] / (values.clip(min=0) + 1 / SHARE_VARIANCE)
    shares: Floats = (vectors @ along[..., None])[..., 0]
    return shares
