"""Reduces messages to a few numbers as the rounds go by, so that none has to be kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.magnitudes import pooled_magnitudes
from fedlpl.attacks.property.adapter_spans import AdapterSpans, adapters_of
from fedlpl.attacks.property.columns import ColumnRatio, ColumnRule, ZeroColumn
from fedlpl.attacks.property.filters import MatchedFilter
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.shadows import Sample
from fedlpl.attacks.property.spans import InputSpan
from fedlpl.attacks.property.token_counts import TokenCounts
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.models.network import Network

FOLDS = 2
_MAX_SPANS = 2
_MAX_VALUES_AT_ONCE = 2**22  # the working copies of large messages must stay small
MOSTLY_NOISE = 0.95  # of a message's length; no span is left to read then


@dataclass(frozen=True)
class Features:
    """`magnitudes` is [message, feature]; `scores` is [message, property, fold, extractor]."""

    magnitudes: Floats
    scores: Floats


def dense_extractors(
    network: Network, knowledge: PropertyKnowledge
) -> list[InputSpan | ColumnRule | TokenCounts | AdapterSpans]:
    """Return those that read one layer's gradient exactly, which much noise defeats."""
    layers, batch_size = network.dense_layers(), knowledge.batching.size
    wide = [layer for layer in layers if layer.outputs > batch_size // 4]
    records = batch_size * knowledge.batching.steps
    spans = [InputSpan(layer.name, layer.position, records) for layer in wide[:_MAX_SPANS]]
    rules = [rule(x.position) for x in layers[:1] for rule in (ZeroColumn, ColumnRatio)]
    of_texts: list[TokenCounts | AdapterSpans] = []
    takes_ids = not knowledge.auxiliary.records.blank.is_floating_point()
    if takes_ids and (at := network.embedding()) is not None:
        of_texts.append(TokenCounts(at, len(network.parameters[at])))
    if adapters := adapters_of(network):
        optimizer = knowledge.protocol.recipe.optimizer
        of_texts.append(AdapterSpans(network, adapters, bool(optimizer and optimizer.adapts)))
    return [*spans, *rules, *of_texts]


class FeatureExtractors(Stateful):
    """Each fold of the attacker's rows teaches its own extractors, and is scored by the other's."""

    STATE = ("_energy", "_values", "_filters", "_spans")

    def __init__(self, knowledge: PropertyKnowledge, network: Network) -> None:
        self._network = network
        self._energy, self._values = 0.0, 0
        self._noise = knowledge.seen_noise
        unit = 1 / knowledge.batching.size
        self._filters = [MatchedFilter(unit, self._noise) for _ in range(FOLDS)]
        self._spans = dense_extractors(network, knowledge)
        frequencies = knowledge.population.frequencies[:, 0].sum(axis=1).mean(axis=0)
        self._usual_labels = knowledge.batching.size * knowledge.batching.steps * frequencies
        self.names = [*MatchedFilter.names, *(span.name for span in self._spans)]

    @property
    def noise_share(self) -> float:
        """Of the energy of all the messages read so far."""
        return self._noise**2 * self._values / self._energy if self._energy else 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        for matched, sample in zip(self._filters, samples, strict=True):
            matched.learn(sample)
        for span in self._spans:
            span.learn(samples)

    def read(self, messages: Tensor, label_counts: Ints | Floats, other_clients: int) -> Features:
        """Each message is summed with those of `other_clients`, whose labels are unknown."""
        label_counts = label_counts + other_clients * self._usual_labels
        size = max(1, _MAX_VALUES_AT_ONCE // messages.shape[1])
        parts = [
            self._read(messages[start : start + size], label_counts[start : start + size])
            for start in range(0, len(messages), size)
        ]
        return Features(
            np.vstack([part.magnitudes for part in parts]),
            np.vstack([part.scores for part in parts]),
        )

    def _read(self, messages: Tensor, label_counts: Ints | Floats) -> Features:
        lengths = torch.linalg.vector_norm(messages, dim=1)
        self._energy += float(lengths @ lengths)
        self._values += messages.numel()
        counts = torch.from_numpy(label_counts).to(messages)
        filtered = torch.stack(
            [matched.read(messages, lengths, counts) for matched in self._filters], dim=2
        )
        spanned = filtered.new_zeros(*filtered.shape[:3], len(self._spans))
        parameters = self._network.unflatten(messages)
        typical = float(lengths.max()) / messages.shape[1] ** 0.5
        if self._noise < MOSTLY_NOISE * typical:
            for position, span in enumerate(self._spans):
                spanned[..., position] = span.read(parameters).permute(1, 2, 0)
        return Features(
            pooled_magnitudes(parameters).cpu().numpy().astype(np.float16),
            torch.cat([filtered, spanned], dim=3).cpu().numpy(),
        )
