"""What a property attacker has besides the messages, and each round's sample of its records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.property.priors import Population, Prior
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.turn import State
from fedlpl.models.grad_samplers import per_sample_gradients
from fedlpl.models.network import Records
from fedlpl.models.per_sample import Outer, PerSampleGradients
from fedlpl.runtime.randomness import torch_rng
from fedlpl.sharing.view import RoundView
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol, Trainer

FOLDS = 2  # of the attacker's records
_MAX_LESSONS = 4


@dataclass(frozen=True)
class Auxiliary:
    """The attacker's own records. `holds` is [property, record]; a unit is, say, one person.

    The `folds` share no unit, so that what is learned on one can be judged on the other.
    """

    records: Records
    holds: Bools
    units: Ints
    folds: list[Ints]


class AttackBudget(NamedTuple):
    """How much of its own records the attacker runs through the model.

    Attributes:
        pool_size: Records that it samples from each fold, whenever it learns.
        crowd_size: The most records of a fold that tell it what is usual in a sum.
        stride: It learns, and its shadows answer, in one of so many rounds.
        effort: What its usual number of shadows is multiplied by.
    """

    pool_size: int
    crowd_size: int
    stride: int
    effort: float


@dataclass(frozen=True)
class PropertyKnowledge:
    """All that the threat model grants a property attacker, besides the messages.

    Attributes:
        prior: The rule by which a batch's secret is drawn.
        message_noise: The deviation of the defense's noise on each coordinate of a message.
        other_clients: How many other clients' messages are summed with the victim's.
    """

    protocol: Protocol
    prior: Prior
    batching: Batching
    budget: AttackBudget
    rounds: int
    message_noise: float
    observer: Observer
    other_clients: int
    population: Population
    auxiliary: Auxiliary
    seed: int
    device: torch.device
    told_labels: bool = True  # otherwise it knows only how many records a message is about
    labels_matched: bool = False  # to be alike on both sides of the secret
    sizes: tuple[int, ...] = ()  # of the real clients, where those decide their steps
    drowned: bool = False  # in so much noise that only the filter can read anything
    rebuilding: MessageKnowledge | None = None  # given, it may rebuild the records of a sample

    @property
    def classes(self) -> int:
        """How many labels there are."""
        return int(self.population.frequencies.shape[-1])

    @cached_property
    def trainer(self) -> Trainer:
        """The clients' own training code, which makes all the shadow messages."""
        return Trainer(self.protocol, self.device)

    @property
    def seen_noise(self) -> float:
        """The deviation of the noise on each coordinate of what the observer sees."""
        return self.observer.seen_noise(self.message_noise, self.other_clients)


@dataclass(frozen=True)
class ShadowBatch:
    """One shadow's records: `steps` holds their positions in the pool, for each local step.

    A `share` of them have property `index`, and their labels are like those of `stratum`.
    """

    index: int
    stratum: int
    secret: bool
    share: float
    steps: list[Ints]


class Pool:
    """A random sample of the attacker's `rows`, topped up with any property that is rare."""

    def __init__(
        self, knowledge: PropertyKnowledge, rows: Ints, size: int, rng: np.random.Generator
    ) -> None:
        self._knowledge = knowledge
        self._rng = rng
        auxiliary = knowledge.auxiliary
        shuffled = rng.permutation(rows)
        chosen, batch = np.arange(len(rows)) < size, knowledge.batching.size
        holders = max(knowledge.prior.planted(batch), size // 5)
        for holds in auxiliary.holds.take(shuffled, axis=1):  # top up the rare sides
            chosen[holds.nonzero()[0][:holders]] = chosen[(~holds).nonzero()[0][:batch]] = True
        # In the labels' order, so that a sum over one label's records is over a slice.
        places = chosen.nonzero()[0]
        places = places[auxiliary.records.labels.numpy()[shuffled[places]].argsort(kind="stable")]
        rows, self.random = shuffled[places], places < size  # and not among the top-ups
        self.records = auxiliary.records.take(rows, knowledge.device)
        self.holds = auxiliary.holds[:, rows]
        self._labels = self.records.labels.cpu().numpy()
        self._by_label: dict[tuple[int, int], tuple[Ints, list[Ints]]] = {}

    def ordinary(self) -> ShadowBatch:
        """Return a batch of any client, with nothing staged."""
        stratum = self._rng.choice(self._knowledge.population.stratum_of_client)
        return self.draw(0, stratum, Prior())

    def draw(self, index: int, stratum: int, prior: Prior) -> ShadowBatch:
        """Return a batch as a client of this stratum would draw it, with the same mix of labels."""
        population = self._knowledge.population
        table = population.frequencies[stratum, index]
        secret, sizes = prior.shadow(
            self._knowledge.batching, table[1].sum(), population.prevalence[index], self._rng
        )
        steps = [
            np.concatenate([self._pick(index, has, table[has], step[has]) for has in (0, 1)])
            for step in sizes
        ]
        share = sizes[:, 1].sum() / max(sizes.sum(), 1)
        return ShadowBatch(index, stratum, secret, share, steps)

    def _pick(self, index: int, has: int, frequencies: Floats, count: int) -> Ints:
        if count == 0:
            return self._labels[:0]
        if (index, has) not in self._by_label:
            eligible = np.flatnonzero(self.holds[index] == has)
            labels = self._labels[eligible]
            present: Ints = np.bincount(labels).nonzero()[0]
            self._by_label[index, has] = present, [eligible[labels == y] for y in present]
        present, groups = self._by_label[index, has]
        chances = frequencies[present] + 1e-12
        wanted = self._rng.multinomial(count, chances / chances.sum()).tolist()
        # A record repeats only when the pool is short of its kind.
        return np.concatenate(
            [
                self._rng.permutation(group).take(np.arange(many), mode="wrap")
                for group, many in zip(groups, wanted, strict=True)
                if many
            ]
        )


class LabelMeans:
    """The means of rows within each label."""

    def __init__(self, labels: Tensor, classes: int) -> None:
        self._labels = labels
        members = labels == torch.arange(classes, device=labels.device)[:, None]
        self.counts = members.sum(dim=1)
        self.averaging = members / self.counts.clamp(min=1)[:, None]

    def centered(self, rows: Tensor) -> Tensor:
        """Return each row less the mean of its label's."""
        return rows - (self.averaging @ rows)[self._labels]


@dataclass(frozen=True)
class Sample:
    """A pool at one round's weights.

    `contrasts` is [property, record]: weights that compare holders with others of the same label.
    `dense_inputs` is what went into each dense layer, by the position of its weight.
    """

    pool: Pool
    gradients: PerSampleGradients
    labels: LabelMeans
    contrasts: Tensor
    dense_inputs: dict[int, Tensor]


class Sampler(Stateful):
    """The maker of samples: each record's gradient, as a client with some `state` would take it."""

    STATE = ("_generator",)

    def __init__(self, knowledge: PropertyKnowledge) -> None:
        self._knowledge = knowledge
        self._network = knowledge.protocol.network(knowledge.device)
        self._generator = torch_rng(knowledge.seed, "shadow layers", device=knowledge.device)

    def sample(self, weights: Tensor, pool: Pool, state: State) -> Sample:
        """Return the pool at these weights, after any clipping by the defense."""
        self._knowledge.trainer.load_own(self._network, weights, state)
        # Anew each time, since a checkpoint holds the generator and not what layers drew from it.
        self._network.draw_from(self._generator)
        gradients = per_sample_gradients(self._network, pool.records)
        if clipping := self._knowledge.protocol.defense.on_gradient:
            gradients = clipping.contributions(gradients)
        labels = LabelMeans(pool.records.labels, self._knowledge.classes)
        contrasts = labels.centered(torch.from_numpy(pool.holds.T).to(weights)).T
        inputs = {
            position: block.inputs
            for position, block in enumerate(gradients.blocks)
            if isinstance(block, Outer)
        }
        if local := self._knowledge.protocol.recipe.local:
            gradients = gradients.without(local.weights)
        return Sample(pool, gradients, labels, contrasts, inputs)


@dataclass(frozen=True)
class AttackRound:
    """One round as the attacker works through it.

    Attributes:
        view: What the observer sees of the round.
        detailed: Whether the costly features can be afforded in it.
        attend: Says which of so many shadow clients have their turn.
        sample: Takes the gradients of a pool at its weights.
        stands_for: How many rounds of a stretch it ends.
        draws: Of the noise on a shadow client's projected answer, which holds their mean.
    """

    knowledge: PropertyKnowledge
    view: RoundView
    detailed: bool
    attend: Callable[[int], Bools]
    sample: Callable[[Pool], Sample]
    rng: np.random.Generator
    stands_for: int = 1
    draws: int = 1

    @property
    def lessons(self) -> int:
        """How many rounds' worth it learns at once. Under noise, a stale direction costs signal."""
        return min(self.draws, _MAX_LESSONS)

    @cached_property
    def samples(self) -> list[Sample]:
        """A fresh sample of each fold of the attacker's records."""
        folds, size = self.knowledge.auxiliary.folds, self.knowledge.budget.pool_size * self.lessons
        return [self.sample(Pool(self.knowledge, rows, size, self.rng)) for rows in folds]
