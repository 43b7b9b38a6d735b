"""All that an attacker may know, whatever the game. Nothing here can reach the truth."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.client_model import ClientModel
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.april import embeddings_of
from fedlpl.attacks.reconstruction.r_gap import convolutions_of
from fedlpl.common.arrays import Ints
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.modalities.spaces import Space
from fedlpl.models.catalog import cut_shape
from fedlpl.models.network import Records, token_table, with_weights
from fedlpl.models.pretrained import parts_of
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.step import Protocol

_STEPS_FOR_LOCAL_LAYERS = 200
_FEW_LABELS = 64
_HUGE, _DROWNS = 1e9, 0.25


@dataclass(frozen=True)
class Knowledge:
    """The attacker's side of a run: how the clients train, what it sees, and its own records.

    Attributes:
        records: Its auxiliary records, none of them a client's.
        units: Each record's unit, such as its person.
        folds: Positions in `records`, which share no unit.
        modality: The name of the records' kind.
        space: Makes the space in which such records are searched for, from some of them.
        client_sizes: How many records each client holds.
        effort: What every attacker's budget is multiplied by.
        skips: Whether rounds may be skipped that add next to nothing to what our own property
            attacker finds. A user's attacker may need them.
    """

    protocol: Protocol
    plan: Plan
    batching: Batching
    observer: Observer
    records: Records
    units: Ints
    folds: list[Ints]
    classes: int
    modality: str
    space: Callable[[Records, torch.device], Space]
    client_sizes: tuple[int, ...]
    seed: int
    effort: float
    device: torch.device
    skips: bool = True

    @property
    def imitates(self) -> bool:
        """Whether the clients' training is only imitated, as a recorded app's is."""
        return self.protocol.surrogate is not None

    @property
    def senders(self) -> int:
        """How many clients lie behind one message that the server gets."""
        hidden = self.protocol.defense.at_server.hides_single_messages
        return self.plan.clients if hidden or self.observer.name == "aggregate" else 1

    @property
    def records_in_a_message(self) -> int:
        """How many records lie behind one message that the server gets."""
        return self.plan.batch_size * self.plan.steps * self.senders

    @cached_property
    def granted(self) -> frozenset[str]:
        """What an attack can count on, in the words of `Attack.needs`."""
        sharing, model = self.plan.sharing, self.protocol.model
        example = self.records.take(np.arange(1), torch.device("cpu")).inputs[0]
        numbers = example.is_floating_point()
        client = ClientModel(model, example) if numbers else None
        convolves = any(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())
        facts = {
            "activations": sharing.activations,
            "gradients": sharing.split or not sharing.activations,
            self.modality: True,
            "numbers": numbers,
            "dense input": bool(client and client.starts_dense),
            "dense layer": bool(client and client.dense and (client.starts_dense or convolves)),
            "patches": bool(client and embeddings_of(client)),
            "plain convolutions": bool(client and convolutions_of(client)),
            "one record": self.records_in_a_message == 1,
            "predicted labels": self.records.loss.predicts_labels,
            "few labels": self.classes <= _FEW_LABELS,
            "single messages": self.senders == 1,
        }
        if not numbers:
            facts |= self._of_a_text_model()
        return frozenset(need for need, holds in facts.items() if holds)

    def is_noised(self, activations: bool) -> bool:
        """Say whether noise protects the activations that it gets, or else the gradients."""
        protocol, plan = self.protocol, self.plan
        if protocol.surrogate:
            return protocol.surrogate.noise > 0
        if plan.sharing.activations and not activations:
            return protocol.defense.gradient_noise(plan) > 0
        links = protocol.defense.on_message
        if any(link.message_noise(plan) > 0 or link.relative_variance(plan) > 0 for link in links):
            return True
        return not activations and bool(protocol.defense.on_gradient or self.observer.server_noise)

    @cached_property
    def noise_over_length(self) -> float:
        """The noise on one coordinate over the greatest length of the message under it, or 0."""
        defense, plan = self.protocol.defense, self.plan
        if not (defense.on_message and defense.is_built_in) or self.imitates:
            return 0.0
        last, network = defense.on_message[-1], self.protocol.network(torch.device("cpu"))
        if plan.sharing.activations or len(network.statistics):  # those are sent without noise
            return 0.0
        longest = float(last.expected(_HUGE * torch.eye(1, plan.message_size)).norm())
        return last.message_noise(plan) / longest

    @property
    def is_drowned(self) -> bool:
        """Whether only a sum over many coordinates, in the right direction, can show anything."""
        return self.skips and self.noise_over_length > _DROWNS

    @cached_property
    def order(self) -> Ints:
        """The random order in which an attack on messages is given the `records`."""
        return numpy_rng(self.seed, "own rows").permutation(len(self.records))

    @cached_property
    def before_training(self) -> MessageKnowledge:
        """What an attack on single messages is given, at the first weights."""
        own = self.records.subset(self.order)
        return MessageKnowledge(
            protocol=self.protocol,
            space=self.space(own, self.device),
            own=own,
            classes=self.classes,
            batch_size=self.plan.batch_size,
            seed=self.seed,
            device=self.device,
            steps=self.plan.steps,
            senders=self.senders,
            client_sizes=tuple(size or self.plan.batch_size for size in self.client_sizes),
            effort=self.effort,
            noised=self.is_noised(activations=False),
            granted=self.granted,
        )

    @cached_property
    def following(self) -> MessageKnowledge:
        """The same for the attackers that follow a run, which move its network round by round."""
        return replace(self.before_training)

    def at(self, weights: Tensor, batch_norm: Tensor | None = None) -> MessageKnowledge:
        """Return the same at these weights. After the first, it fits local layers of its own."""
        first, local = replace(self.before_training), self.protocol.recipe.local
        if local and not torch.equal(weights, self.protocol.network(weights.device).weights):
            state = State()
            for turn in range(math.ceil(_STEPS_FOR_LOCAL_LAYERS / first.steps)):
                first.shadow(turn, weights=weights, state=state)
            weights = local.own(weights, state)
        model = with_weights(self.protocol.model, weights, batch_norm)
        return replace(first, protocol=replace(self.protocol, model=model))

    def _of_a_text_model(self) -> dict[str, bool]:
        protocol, model, blank = self.protocol, self.protocol.model, self.records.blank
        kept = protocol.recipe.local.weights if protocol.recipe.local else ()
        starts = itertools.accumulate((x.numel() for x in model.parameters()), initial=0)
        placed = zip(model.parameters(), starts, strict=False)
        sent = {id(weight) for weight, start in placed if start not in kept}
        (frame, blocks), table = parts_of(model), token_table(model)
        first_two = (weight for block in blocks[:2] for weight in block.parameters())
        two_sent = len(blocks) > 1 and all(id(weight) in sent for weight in first_two)
        shape: tuple[int, ...] = ()
        if protocol.sharing.activations and protocol.cut:
            shape = cut_shape(model, protocol.cut, blank)
        return {
            "trained embedding": id(table) in sent,
            "causal model": bool(frame and frame.causal and two_sent),
            "token states": table is not None and shape[:-1] == blank.shape[1:],
        }


def sized(known: MessageKnowledge, records: int, senders: int) -> MessageKnowledge:
    """Return the knowledge for an app's message, which is about all of its senders' records.

    A shadow of that size says how many times their mean gradient an update is.
    """
    size, surrogate = max(round(records / senders), 1), known.protocol.surrogate
    assert surrogate is not None
    protocol = replace(known.protocol, surrogate=replace(surrogate, stretch=1.0, noise=0.0))
    known = replace(
        known, protocol=protocol, batch_size=size, senders=senders, client_sizes=(size,)
    )
    (message, own), network = known.shadow(0), known.network
    gradient = sum(network.gradient(network.loss(x)) for x in own.batches(known.device)) / size
    assert isinstance(gradient, Tensor)
    rate = protocol.learning_rate * float(message.norm() / (gradient.norm() + 1e-30)) or 1.0
    unstretched = replace(surrogate, stretch=1.0)
    return replace(known, protocol=replace(protocol, learning_rate=rate, surrogate=unstretched))
