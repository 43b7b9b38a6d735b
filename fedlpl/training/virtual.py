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
from fedlpl.sharing.view import RoundView
from fedlpl.training.batching import Batching
from fedlpl.training.step import Trainer

_MAX_CHUNK = 32  # more at once fall out of the cache
_MAX_VALUES_AT_ONCE = 2**23


class Answers(NamedTuple):
    """A row for each of `who`: its message in units of a gradient, and what else is sent."""

    who: Ints
    messages: Tensor
    label_counts: Floats | Ints
    moved_statistics: Tensor | None
    other_counts: Floats | None = None  # of the labels in the rest of a sum
    lens: Projection | None = None  # given one, the `messages` are only what it shows of them

    def alike(self, messages: Tensor) -> Tensor:
        """Return other messages in the form that its own have."""
        return self.lens(messages) if self.lens else messages


class VirtualClients(Stateful):
    """Client i holds `rows[i]` of `records`, and has its own state.

    Its batches are as large and as many as those of a client with `like[i]` records.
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
        held = [len(own) for own in rows] if like is None else like
        self._sizes = [min(batching.size, n, len(own)) for n, own in zip(held, rows, strict=True)]
        self._steps = [batching.steps_for(records) for records in held]
        self.states: list[State] = [{} for _ in rows]

    def answers(
        self, view: RoundView, who: Ints, rng: np.random.Generator, lens: Projection | None = None
    ) -> Iterator[Answers]:
        """Yield their answers to the weights that this round sent out, a few at a time.

        Given a lens, it yields at once all that the lens shows of them.
        """
        if not len(who):
            return
        generator = torch.Generator(view.weights.device).manual_seed(int(rng.integers(2**62)))
        batches = self._batches(who.tolist(), rng)
        steps = [Step(self._sizes[c], 1.0, generator, self.states[c]) for c in who.tolist()]
        for each in answer(self._trainer, view, self._records, self._classes, batches, steps, lens):
            yield each._replace(who=who[each.who])

    def _batches(self, who: list[int], rng: np.random.Generator) -> list[list[Ints]]:
        rows = [self._rows[client] for client in who]
        if self._trainer.protocol.surrogate:  # it cuts its own batches
            return [[own] for own in rows]
        sizes, steps = [self._sizes[x] for x in who], [self._steps[x] for x in who]
        return self._batching.for_each(rows, sizes, steps, rng)


def answer(
    trainer: Trainer,
    view: RoundView,
    records: Records,
    classes: int,
    batches: Sequence[Sequence[Ints]],
    steps: Sequence[Step],
    lens: Projection | None = None,
    gradients: PerSampleGradients | None = None,
) -> Iterator[Answers]:
    """Yield the messages of shadows or probes, a few at a time.

    Args:
        trainer: Runs the real client's code.
        view: The round whose weights they answer.
        records: What their batches are rows of.
        classes: How many labels there are.
        batches: For each client, the batch of each local step. `who` numbers them in this order.
        steps: Each client's batch size and state, and the generator that they share.
        lens: Given one, it yields at once all that the lens shows of the messages.
        gradients: Those of the `records` at these weights, if they are at hand.
    """
    weights, statistics = view.weights, view.statistics
    counts = _label_counts(records, classes, batches)
    at_once = min(_MAX_CHUNK, max(1, _MAX_VALUES_AT_ONCE // len(view.weights)))
    # A stack is padded to its largest batch, so those of like size go together.
    order = counts.sum(axis=1).argsort(kind="stable") if lens else np.arange(len(batches))
    shown = []
    for chunk in np.array_split(order, math.ceil(len(batches) / at_once)):
        own = [batches[at] for at in chunk], [steps[at] for at in chunk]
        if lens is None:
            sent, moved = messages(trainer, weights, statistics, records, *own, gradients)
            yield Answers(chunk, sent, counts[chunk], moved)
        elif is_stacked(trainer, records):
            shown.append(trainer.readings(lens, view.weights, records, *own))
        else:
            shown.append(lens(messages(trainer, weights, statistics, records, *own, gradients)[0]))
    if lens:
        yield Answers(order, torch.cat(shown), counts[order], None, lens=lens)


def _label_counts(records: Records, classes: int, batches: Sequence[Sequence[Ints]]) -> Ints:
    owners = np.arange(len(batches)).repeat([sum(map(len, own)) for own in batches])
    labels = records.labels.cpu().numpy()[np.concatenate([rows for own in batches for rows in own])]
    return np.bincount(owners * classes + labels, None, len(batches) * classes).reshape(-1, classes)


def messages(
    trainer: Trainer,
    weights: Tensor,
    statistics: Tensor | None,
    records: Records,
    batches: Sequence[Sequence[Ints]],
    steps: Sequence[Step],
    gradients: PerSampleGradients | None,
) -> tuple[Tensor, Tensor | None]:
    """Return what `answer` sends all at once, and how each moved BatchNorm's statistics."""
    one_step = all(len(own) == 1 for own in batches)
    if gradients is not None and gradients.complete and one_step and _sums_records(trainer):
        return _mixed(trainer, gradients, [own[0] for own in batches], steps[0]), None
    if is_stacked(trainer, records):
        return trainer.messages(weights, records, batches, steps, together=True), None
    if surrogate := trainer.protocol.surrogate:
        seeds = torch.randint(2**31, (len(steps),), generator=steps[0].generator).tolist()
        replies = [
            surrogate.reply(weights, statistics, records.subset(own[0]), seed, x.state)
            for own, seed, x in zip(batches, seeds, steps, strict=True)
        ]
        updates, beside = (torch.stack(each) for each in zip(*replies, strict=True))
        return updates / trainer.protocol.scale, beside if beside.shape[1] else None
    sent, moved = [], []
    for own, step in zip(batches, steps, strict=True):
        trainer.network.load(weights, statistics)
        taken = [records.take(rows, weights.device) for rows in own]
        if trainer.protocol.sharing.split:
            sent.append(trainer.split_message(weights, taken[0], step))
        else:
            sent.append(trainer.message(weights, taken, step))
        if statistics is not None:
            moved.append(trainer.network.statistics - statistics)
    return torch.stack(sent), torch.stack(moved) if moved else None


def _sums_records(trainer: Trainer) -> bool:
    """Say whether a step is a sum over its records, each of which adds the same in any batch."""
    protocol = trainer.protocol
    if protocol.surrogate or protocol.recipe.optimizer or protocol.defense.is_stateful:
        return False
    by_record = protocol.objective is None or protocol.objective.by_record
    return by_record and not (protocol.sharing.split or len(trainer.network.statistics))


def _mixed(
    trainer: Trainer, gradients: PerSampleGradients, batches: Sequence[Ints], step: Step
) -> Tensor:
    """Mix the messages of single steps from their records' gradients, which all can share."""
    defense = trainer.protocol.defense
    uses = np.stack([np.bincount(rows, minlength=len(gradients)) for rows in batches])
    means = gradients.mix(torch.from_numpy(uses).to(gradients.scale) / step.expected_size)
    if clipping := defense.on_gradient:
        means = clipping.noised(means, step.expected_size, step.generator)
    return defense.protect(means, step.generator)


def is_stacked(trainer: Trainer, records: Records) -> bool:
    """Say whether many of them can take their steps at once."""
    protocol = trainer.protocol
    noised_at_cut = protocol.sharing.split and protocol.defense.on_message
    return not (noised_at_cut or protocol.surrogate) and trainer.stack(records) is not None
