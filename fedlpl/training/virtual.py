"""Clients that answer the real weights through the real client's code, and are never aggregated."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.turn import State, Step
from fedlpl.models.network import Records
from fedlpl.models.per_sample import PerSampleGradients
from fedlpl.runtime.gauges import stepwise
from fedlpl.sharing.view import RoundView
from fedlpl.training.batching import Batching
from fedlpl.training.step import Trainer, Uploads

_MAX_CHUNK = 32  # more at once fall out of the cache
_MAX_VALUES_AT_ONCE = 2**23


class Answers(NamedTuple):
    """Some clients' messages in units of a gradient, with a row for each of `who`."""

    who: Ints
    messages: Tensor
    label_counts: Floats | Ints
    moved_statistics: Tensor | None
    other_counts: Floats | None = None  # of the labels in the rest of a sum
    lens: Projection | None = None  # given one, the `messages` are projected by it
    draws: int = 1  # of the defense's noise, whose mean each message holds

    def alike(self, messages: Tensor) -> Tensor:
        """Return other messages in the form that its own have."""
        return self.lens(messages) if self.lens else messages


class VirtualClients(Stateful):
    """Shadows or probes that keep their records and their state throughout a run.

    Client i holds `rows[i]` of `records`. Its batches are as large and as many as those of a client
    with `like[i]` records.
    """

    STATE = ("states",)

    def __init__(
        self,
        trainer: Trainer,
        records: Records,
        classes: int,
        batching: Batching,
        rows: Sequence[Ints],
        like: Sequence[int] | Ints | None = None,
    ) -> None:
        self._trainer, self._records, self._classes = trainer, records, classes
        self._batching, self._rows = batching, rows
        held = [*map(len, rows)]
        imitated = held if like is None else like
        self._sizes = [min(batching.size, *sizes) for sizes in zip(imitated, held, strict=True)]
        self._imitated = [(int(size), batching.expected_size(int(size))) for size in imitated]
        self._steps = [batching.steps_for(size) for size in imitated]
        self.states: list[State] = [{} for _ in rows]

    def answers(
        self,
        view: RoundView,
        who: Ints,
        rng: np.random.Generator,
        lens: Projection | None = None,
        draws: int = 1,
    ) -> Iterator[Answers]:
        """Yield their answers to the weights that this round sent out, a few at a time.

        Given a projection as `lens`, it yields all of them at once, projected, and with the mean of
        so many `draws` of the noise.
        """
        if not len(who):
            return
        generator = torch.Generator(view.weights.device).manual_seed(int(rng.integers(2**62)))
        batches = self._batches(who.tolist(), rng)
        steps = [
            Step(self._sizes[c], 1.0, generator, self.states[c], *self._imitated[c])
            for c in who.tolist()
        ]
        given = self._trainer, view, self._records, self._classes, batches, steps, lens
        for answers in answer(*given, draws=draws):
            yield answers._replace(who=who[answers.who])

    def _batches(self, who: list[int], rng: np.random.Generator) -> list[list[Ints]]:
        rows = [self._rows[client] for client in who]
        if self._trainer.cuts_batches:
            return [[held] for held in rows]
        sizes = [self._sizes[client] for client in who]
        return self._batching.for_each(rows, sizes, [self._steps[client] for client in who], rng)


def answer(
    trainer: Trainer,
    view: RoundView,
    records: Records,
    classes: int,
    batches: Sequence[Sequence[Ints]],
    steps: Sequence[Step],
    projection: Projection | None = None,
    gradients: PerSampleGradients | None = None,
    draws: int = 1,
) -> Iterator[Answers]:
    """Yield the messages of shadows or probes, a few at a time.

    Args:
        trainer: Runs the real client's code.
        view: The round whose weights they answer.
        records: What their batches are rows of.
        classes: How many labels there are.
        batches: For each client, the batch of each local step. `who` numbers them in this order.
        steps: Each client's batch size and state, and the generator that they share.
        projection: Given one, it yields all of the messages at once, projected.
        gradients: Those of the `records` at these weights, if they are at hand.
        draws: Of the noise on a projected message, which holds their mean.
    """
    counts = _label_counts(records, classes, batches)
    at_once = clients_at_once(len(view.weights))
    # A stack is padded to its largest batch, so those of like size go together.
    order = counts.sum(axis=1).argsort(kind="stable") if projection else np.arange(len(batches))
    projected = []
    count = math.ceil(len(batches) / at_once)
    for chunk in stepwise(np.array_split(order, count), count):
        turns = [batches[at] for at in chunk], [steps[at] for at in chunk]
        if projection and is_stacked(trainer, records):
            projected.append(trainer.projected(projection, view.weights, records, *turns, draws))
            continue
        sent = messages(trainer, view.weights, view.statistics, records, *turns, gradients)
        if projection:
            projected.append(projection(sent.messages))
        else:
            yield Answers(chunk, sent.messages, counts[chunk], sent.moved_statistics)
    if projection:
        yield Answers(order, torch.cat(projected), counts[order], None, None, projection, draws)


def clients_at_once(weights: int) -> int:
    """Return how many made-up clients answer together, where a model has so many weights."""
    return min(_MAX_CHUNK, max(1, _MAX_VALUES_AT_ONCE // weights))


def _label_counts(records: Records, classes: int, batches: Sequence[Sequence[Ints]]) -> Ints:
    sizes = [sum(map(len, local)) for local in batches]
    rows = np.concatenate([batch for local in batches for batch in local])
    cells = np.arange(len(batches)).repeat(sizes) * classes + records.labels.cpu().numpy()[rows]
    return np.bincount(cells, minlength=len(batches) * classes).reshape(-1, classes)


def messages(
    trainer: Trainer,
    weights: Tensor,
    statistics: Tensor | None,
    records: Records,
    batches: Sequence[Sequence[Ints]],
    steps: Sequence[Step],
    gradients: PerSampleGradients | None,
) -> Uploads:
    """Return the trainer's `replies` for clients that share a generator, by the quickest way."""
    one_step = all(len(local) == 1 for local in batches)
    if gradients is not None and gradients.complete and one_step and trainer.sums_records:
        return Uploads(_mixed(trainer, gradients, [local[0] for local in batches], steps[0]))
    if is_stacked(trainer, records):
        return Uploads(trainer.messages(weights, records, batches, steps, together=True))
    return trainer.replies(weights, statistics, records, batches, steps)


def _mixed(
    trainer: Trainer, gradients: PerSampleGradients, batches: Sequence[Ints], step: Step
) -> Tensor:
    """Mix the messages of single steps from their records' gradients, which all can share."""
    defense = trainer.protocol.defense
    uses = np.stack([np.bincount(rows, minlength=len(gradients)) for rows in batches])
    means = gradients.mix(torch.from_numpy(uses).to(gradients.scale) / step.expected_size)
    if clipping := defense.on_gradient:
        means = clipping.noised(means, [step])
    return defense.protect(means, step.generator)


def is_stacked(trainer: Trainer, records: Records) -> bool:
    """Say whether many shadows or probes can take their steps at once."""
    protocol = trainer.protocol
    noised_at_cut = protocol.sharing.split and protocol.defense.on_message
    return not noised_at_cut and trainer.stack(records) is not None
