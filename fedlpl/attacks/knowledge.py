"""All that an attack on one message is given besides the message."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.attacks.client_model import ClientModel, MessageModel, without_draws
from fedlpl.attacks.matching import GradientMatcher
from fedlpl.common.arrays import Ints
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.turn import State, Step
from fedlpl.modalities.spaces import Space
from fedlpl.models.network import Network, Records
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.training.step import Protocol, Trainer
from fedlpl.training.virtual import clients_at_once, is_stacked

T = TypeVar("T")

_SHADOWS_FOR_NOISE = 4
_DRAWN_ON = 4  # records
_NEARLY_ALL = 0.9
_MAX_PRECISE_MISFIT = 0.01


@dataclass(frozen=True)
class MessageKnowledge:
    """What an attack on one message knows: the protocol, and some auxiliary records.

    Attributes:
        protocol: Its `model` holds the weights that the clients got.
        space: The valid records, and how to search among them.
        own: The attacker's records, in a random order.
        senders: How many clients' messages are averaged in the one that it sees.
        client_sizes: How many records each client holds.
        noised: Whether noise protects the gradients.
        granted: What an attack can count on, in the words of `Attack.needs`.
    """

    protocol: Protocol
    space: Space
    own: Records
    classes: int
    batch_size: int
    seed: int
    device: torch.device
    steps: int = 1
    senders: int = 1
    client_sizes: tuple[int, ...] = (1,)
    eraser: Tensor | None = None
    effort: float = 1.0
    noised: bool = False
    granted: frozenset[str] = frozenset()
    _remembered: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def records(self) -> int:
        """How many records lie behind one message; under Poisson sampling, on average."""
        return self.batch_size * self.steps * self.senders

    @property
    def local_steps(self) -> int:
        """How many steps a client takes for a message. An app's `steps` are 1, whatever it does."""
        surrogate = self.protocol.surrogate
        return surrogate.steps_for(self.batch_size) if surrogate else self.steps

    @property
    def client_records(self) -> int:
        """How many records a typical client holds."""
        return int(statistics.median(self.client_sizes))

    @property
    def sends_all(self) -> bool:
        """Whether a message is about nearly all the records of a typical client."""
        return self.batch_size * self.steps >= _NEARLY_ALL * self.client_records

    @cached_property
    def one_of_each_label(self) -> Ints:
        """Places among its own records, about in the order of how common their labels are."""
        return np.sort(np.unique(self.own.labels.numpy(), return_index=True)[1])

    @cached_property
    def network(self) -> Network:
        """The model as the attacker runs it, with no random layers.

        Draws of the attacker's own would only add to the client's noise.
        """
        protocol = replace(self.protocol, model=without_draws(self.protocol.model))
        network = protocol.network(self.device)
        network.draw_from(self.generator("random layers"))
        return network

    @property
    def model(self) -> nn.Module:
        """The module of `network`."""
        return self.network.module

    @cached_property
    def client(self) -> ClientModel:
        """The model in the form that gradient matching differentiates."""
        return ClientModel(self.model, self.sample(1).inputs[0], self.own.loss)

    @cached_property
    def recipe(self) -> MessageModel:
        """How a message is made, as far as gradient matching can follow it."""
        # In split learning, a defense is for the activations, and the gradients go as they are.
        defense = Chain() if self.protocol.sharing.split else self.protocol.defense
        kept, signs, clips_message = self._distortions(defense)
        kept = kept or any(link.prunes for link in defense.on_step)
        alone = self.senders == 1  # a sum shows neither which coordinates were kept nor the signs
        return MessageModel(
            self.senders,
            self.steps,
            self.protocol.step_size,
            record_clip=defense.on_gradient.clip if defense.on_gradient else None,
            message_clip=defense.expected if clips_message and not (kept or signs) else None,
            kept=(kept and alone) or bool(self.protocol.recipe.local),
            signs=signs and alone,
        )

    @cached_property
    def misfit(self) -> float:
        """One minus the cosine between a message and its true records' gradient: its noise."""
        recipe, losses = replace(self.recipe, senders=1), []
        for number in range(_SHADOWS_FOR_NOISE):
            message, records = self.shadow(number)
            order = torch.arange(len(records), device=self.device).view(self.steps, -1).T.flatten()
            targets = self.targets(records.labels[order])
            matcher = GradientMatcher(self.client, message, recipe)
            losses.append(matcher.cosine(records.inputs[order][None], targets).detach())
        return float(torch.cat(losses).mean().clamp(min=0))

    @property
    def precise(self) -> bool:
        """Whether the small coordinates of a message can be trusted as much as the large."""
        altered = self.recipe.kept or self.recipe.signs
        return not altered and self.misfit < _MAX_PRECISE_MISFIT

    @cached_property
    def unimitated(self) -> str | None:
        """What the clients do to a gradient that a search does not, in words, if anything."""
        if self.protocol.objective is not None:
            return "private loss"
        if self.protocol.defense.on_step:
            return "change to each batch or its gradient"
        # Running it twice finds the draws of a user's model too, however it makes them.
        network, inputs = self.protocol.network(self.device), self.sample(_DRAWN_ON).inputs
        network.draw_from(self.generator("draws"))
        with torch.no_grad():
            first, second = (network.module(inputs) for _ in range(2))
        return None if torch.allclose(first, second, atol=1e-6) else "dropout or other draws"

    def affordable(self, usual: int) -> int:
        """Return how many shadows or steps the attacker's effort buys, where `usual` are usual."""
        return math.ceil(usual * self.effort)

    def once(self, build: Callable[["MessageKnowledge"], T]) -> T:
        """Return what `build` makes of this knowledge, made once for all its trials."""
        if build not in self._remembered:
            self._remembered[build] = build(self)
        built: T = self._remembered[build]
        return built

    def generator(self, purpose: str) -> torch.Generator:
        """Return a generator seeded for this purpose, the same at every call."""
        return torch_rng(self.seed, f"attacker's {purpose}", device=self.device)

    def sample(self, most: int) -> Records:
        """Return the first of the attacker's records, which are in a random order, as a batch."""
        return self.own.take(np.arange(min(most, len(self.own))), self.device)

    def other_records(self) -> Tensor:
        """Return as many of the attacker's own inputs as a message has records: a blind guess."""
        return self.own.take(np.arange(self.records) % len(self.own), self.device).inputs

    def targets(self, labels: Tensor, restarts: int = 1) -> Tensor:
        """Return labels as gradient matching takes them: one-hot, as [restart, record, class]."""
        return nn.functional.one_hot(labels, self.classes).float().expand(restarts, -1, -1)

    def shadow(
        self,
        number: int,
        rows: range | Ints | None = None,
        weights: Tensor | None = None,
        state: State | None = None,
    ) -> tuple[Tensor, Records]:
        """Return a client's defended message about the attacker's records, and those records.

        Args:
            number: Which shadow it is. One number always gives the same draws.
            rows: Those of the attacker's records that it may draw; by default all.
            weights: Those that it answers; by default the model's.
            state: What it keeps between its turns; by default it is a new client.
        """
        batches, step = self._turn(number, rows, state)
        start = self.network.weights if weights is None else weights
        sent = self.trainer.replies(start, None, self.own, [batches], [step])
        return sent.messages[0] / self.steps, self.own.take(np.concatenate(batches), self.device)

    def shadows(self, numbers: Sequence[int]) -> Iterator[tuple[Tensor, Records]]:
        """Yield the `shadow` of each number, made a few at a time where that is quicker."""
        weights, trainer = self.network.weights, self.trainer
        at_once = clients_at_once(len(weights))
        for start in range(0, len(numbers), at_once):
            turns = (self._turn(number, None, None) for number in numbers[start : start + at_once])
            batches, steps = zip(*turns, strict=True)
            if is_stacked(trainer, self.own) and not self.protocol.sharing.split:
                sent = trainer.messages(weights, self.own, batches, steps)
            else:
                sent = trainer.replies(weights, None, self.own, batches, steps).messages
            for message, own in zip(sent, batches, strict=True):
                yield message / self.steps, self.own.take(np.concatenate(own), self.device)

    def shadow_sum(self, number: int, rows: range) -> tuple[Tensor, list[Records]]:
        """Return the mean message of as many shadows as there are senders, and their records."""
        numbers = range(number * self.senders, (number + 1) * self.senders)
        messages, records = zip(*(self.shadow(shadow, rows) for shadow in numbers), strict=True)
        return sum(messages[1:], messages[0]) / self.senders, list(records)

    def shadow_statistics(self, number: int, rows: range) -> Tensor | None:
        """Return how that shadow's reply moves BatchNorm's statistics, if the model has any."""
        if not len(sent_out := self.network.statistics):
            return None
        batches, step = self._turn(number, rows, None)
        sent = self.trainer.replies(self.network.weights, sent_out, self.own, [batches], [step])
        return None if sent.moved_statistics is None else sent.moved_statistics[0]

    @cached_property
    def trainer(self) -> Trainer:
        """The clients' own training code, which makes the shadow messages."""
        return Trainer(self.protocol, self.device)

    def _turn(
        self, number: int, rows: range | Ints | None, state: State | None
    ) -> tuple[list[Ints], Step]:
        rng = numpy_rng(self.seed, "shadow", number)
        pool = np.arange(len(self.own)) if rows is None or not len(rows) else np.array(rows)
        short = len(pool) < self.batch_size
        batches = [rng.choice(pool, self.batch_size, replace=short) for _ in range(self.steps)]
        noise = torch_rng(self.seed, "shadow noise", number, device=self.device)
        return batches, Step(self.batch_size, 1.0, noise, {} if state is None else state)

    def _distortions(self, defense: Chain) -> tuple[bool, bool, bool]:
        """Say whether it drops coordinates, sends signs, and clips. A probe covers plug-ins too."""
        generator = self.generator("probe")
        probe = torch.randn(1, len(self.network.weights), generator=generator, device=self.device)
        probe = probe.where(probe != 0, 1.0)  # a million draws do hold zeros
        sent = defense.protect(probe.clone(), generator)
        sizes, ratios = sent[sent != 0].abs(), (sent / probe)[sent != 0]
        faithful = len(ratios) > 1 and bool((ratios > 0).all())
        signs = faithful and torch.allclose(sizes, sizes[0], rtol=1e-4, atol=0)
        scaled = faithful and torch.allclose(ratios, ratios[0], rtol=1e-4, atol=0)
        random = not torch.equal(sent, defense.protect(probe.clone(), generator))
        signs = signs and not random  # qsgd's values are alike too, but it is unbiased
        kept = len(sizes) < probe.numel() and (signs or scaled)
        return kept, signs, not torch.equal(defense.expected(probe), probe)
