"""Shadow messages: the attacker plays the client on its own records, through the same defense."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.pool import Pool, ShadowBatch
from fedlpl.common.state import Stateful
from fedlpl.defenses.turn import State, Step
from fedlpl.models.layer_gradients import per_sample_gradients
from fedlpl.models.per_sample import Outer, PerSampleGradients
from fedlpl.runtime.randomness import torch_rng
from fedlpl.training.step import Trainer

_MAX_VALUES_AT_ONCE = 2**24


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
    gradients: PerSampleGradients
    labels: LabelMeans
    contrasts: Tensor
    dense_inputs: dict[int, Tensor]


class ShadowClient(Stateful):
    STATE = ("_state", "_generator")

    def __init__(self, knowledge: PropertyKnowledge) -> None:
        self._knowledge = knowledge
        self._defense = knowledge.protocol.defense
        self._trainer = Trainer(knowledge.protocol, knowledge.device)
        self.network = knowledge.protocol.network(knowledge.device)
        self._generator = torch_rng(knowledge.seed, "shadow layers", device=knowledge.device)
        self.network.draw_from(self._generator)
        self._state: State = {}
        self.at_once = max(1, _MAX_VALUES_AT_ONCE // len(self.network.weights))
        # Fresh memory of this size costs more than the arithmetic that fills it.
        self._scratch = self.network.weights.new_empty(self.at_once, len(self.network.weights))

    def train_heads(
        self, weights: Tensor, pool: Pool, batch: ShadowBatch, generator: torch.Generator
    ) -> None:
        """Take a client's turn, so that its own state keeps up with the clients'."""
        step = Step(self._knowledge.batching.size, 1.0, generator, self._state)
        records = [pool.records.take(rows, self._knowledge.device) for rows in batch.steps]
        self._trainer.message(weights, records, step)

    def sample(self, weights: Tensor, pool: Pool, state: State | None = None) -> Sample:
        self._trainer.load_own(self.network, weights, state or self._state)
        gradients = per_sample_gradients(self.network, pool.records)
        if clipping := self._defense.on_gradient:
            gradients = clipping.contributions(gradients)
        labels = LabelMeans(pool.records.labels, self._knowledge.population.frequencies.shape[-1])
        contrasts = labels.centered(torch.from_numpy(pool.holds.T).to(weights)).T
        inputs = {
            position: block.inputs
            for position, block in enumerate(gradients.blocks)
            if isinstance(block, Outer)
        }
        if local := self._knowledge.protocol.recipe.local:
            gradients = gradients.without(local.weights)
        return Sample(pool, weights, gradients, labels, contrasts, inputs)

    def messages(
        self, sample: Sample, batches: list[ShadowBatch], generator: torch.Generator
    ) -> Tensor:
        """At most `at_once` of them, which the next call may overwrite."""
        protocol, batching = self._knowledge.protocol, self._knowledge.batching
        plain = not (protocol.surrogate or protocol.recipe.optimizer or self._defense.is_stateful)
        plain &= protocol.objective is None or protocol.objective.by_record
        if batching.steps == 1 and plain and sample.gradients.complete:
            return self._mixed(sample.gradients, batches, generator)
        steps = [Step(batching.size, 1.0, generator, dict(self._state)) for _ in batches]
        rows = [batch.steps for batch in batches]
        return self._trainer.messages(sample.weights, sample.pool.records, rows, steps, True)

    def other_clients(
        self, sample: Sample, others: int, generator: torch.Generator
    ) -> Tensor | None:
        """The sum of what so many other clients might have sent, if the observer sees only sums."""
        knowledge = self._knowledge
        total = None
        for start in range(0, others, self.at_once):
            count = min(self.at_once, others - start)
            sent = self.messages(sample, [sample.pool.ordinary() for _ in range(count)], generator)
            part = knowledge.observer.as_summed(sent).sum(dim=0)
            total = part if total is None else total + part
        return total

    def as_seen(
        self, messages: Tensor, others: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        observer = self._knowledge.observer
        seen = observer.as_summed(messages)
        if noise := observer.server_noise:
            deviation = noise.multiplier * noise.clip
            seen = seen + torch.empty_like(seen).normal_(0, deviation, generator=generator)
        return seen if others is None else seen + others

    def _mixed(
        self, gradients: PerSampleGradients, batches: list[ShadowBatch], generator: torch.Generator
    ) -> Tensor:
        """One step is a sum over records, so all batches can share the records' gradients."""
        size = self._knowledge.batching.size
        uses = [np.bincount(batch.steps[0], minlength=len(gradients)) for batch in batches]
        shares = torch.from_numpy(np.stack(uses)).to(gradients.scale) / size
        means = gradients.mix(shares, self._scratch[: len(batches)])
        if clipping := self._defense.on_gradient:
            means = clipping.noised(means, size, generator)
        return self._defense.protect(means, generator)
