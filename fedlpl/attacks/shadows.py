"""Shadow messages: the attacker plays the client on its own records, through the same defense."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.knowledge import Knowledge
from fedlpl.attacks.pool import Pool, ShadowBatch
from fedlpl.defenses.base import Step
from fedlpl.models.network import Network
from fedlpl.models.record_gradients import Outer, RecordGradients, record_gradients
from fedlpl.step import Trainer


class LabelMeans:
    """Averages and centers rows within each label."""

    def __init__(self, labels: Tensor, classes: int) -> None:
        self._labels = labels
        members = labels == torch.arange(classes, device=labels.device)[:, None]
        self.counts = members.sum(dim=1)
        self.averaging = members / self.counts.clamp(min=1)[:, None]

    def centered(self, rows: Tensor) -> Tensor:
        return rows - (self.averaging @ rows)[self._labels]


@dataclass(frozen=True)
class Sample:
    """A pool at one round's weights.

    `contrasts` is [property, record]: weights that compare holders with others of the same label.
    `dense_inputs` is what went into each dense layer, by the position of its weight.
    """

    pool: Pool
    weights: Tensor
    gradients: RecordGradients
    labels: LabelMeans
    contrasts: Tensor
    dense_inputs: dict[int, Tensor]


class ShadowClient:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._defense = knowledge.protocol.defense
        self._trainer = Trainer(knowledge.protocol, knowledge.device)
        self.network = Network(knowledge.protocol.model, knowledge.device)

    def sample(self, weights: Tensor, pool: Pool) -> Sample:
        self.network.load(weights)
        gradients = self._defense.contributions(record_gradients(self.network, pool.records))
        labels = LabelMeans(pool.records.labels, self._knowledge.population.frequencies.shape[-1])
        contrasts = labels.centered(torch.from_numpy(pool.holds.T).to(weights)).T
        inputs = {
            position: block.inputs
            for position, block in enumerate(gradients.blocks)
            if isinstance(block, Outer)
        }
        return Sample(pool, weights, gradients, labels, contrasts, inputs)

    def messages(
        self, sample: Sample, batches: list[ShadowBatch], generator: torch.Generator
    ) -> Tensor:
        if self._knowledge.batching.steps == 1:
            return self._mixed(sample.gradients, batches, generator)
        return torch.stack([self._replayed(sample, batch, generator) for batch in batches])

    def _mixed(
        self, gradients: RecordGradients, batches: list[ShadowBatch], generator: torch.Generator
    ) -> Tensor:
        """One step is a sum over records, so all batches can share the records' gradients."""
        uses = [np.bincount(batch.steps[0], minlength=len(gradients)) for batch in batches]
        sums = gradients.mix(torch.from_numpy(np.stack(uses)).to(gradients.scale))
        means = self._defense.noised_sums(sums, generator) / self._knowledge.batching.size
        return self._defense.protect(means, generator)

    def _replayed(self, sample: Sample, batch: ShadowBatch, generator: torch.Generator) -> Tensor:
        step = Step(self._knowledge.batching.size, 1.0, generator, {})
        records = [sample.pool.records.take(rows, self._knowledge.device) for rows in batch.steps]
        return self._trainer.message(sample.weights, records, step)
