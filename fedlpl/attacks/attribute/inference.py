"""Guesses one record's secret from its own activation or gradient, and its label."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor

from fedlpl.attacks.attribute.classifiers import (
    Examples,
    Whitening,
    evidence,
    log_frequencies,
    probabilities,
)
from fedlpl.attacks.base import Attack
from fedlpl.attacks.magnitudes import pooled_magnitudes
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.defenses.turn import State, Step
from fedlpl.models.network import Records
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng
from fedlpl.sharing.view import RecordView, RoundView
from fedlpl.training.step import Protocol, Trainer

_MAX_VALUES_AT_ONCE = 2**24
_MAX_LAYERS_DIVIDED_OUT = 3


@dataclass(frozen=True)
class AttributeKnowledge:
    """What an attribute attacker is given besides the messages.

    The attacker's records, in `views` shares: one for each view that it will be shown.
    """

    protocol: Protocol
    records: Records
    units: Ints
    classes: int
    views: int
    batch_size: int
    seed: int
    device: torch.device


@dataclass(frozen=True)
class AttributeGuesses:
    """An attribute attacker's scores for each value of a secret.

    [trial, value]: log probabilities, up to a constant for each trial.

    If they are `on_top_of_labels`, the attacker holds the labels' own guess too.
    """

    scores: Floats
    learners: list[str]
    on_top_of_labels: bool = False


class AttributeInference(Stateful):
    """An attribute attacker. Call `observe` for every view, then `guess` for each secret."""

    STATE = ("_state", "_shadows", "_victims", "_labels")

    def __init__(self, knowledge: AttributeKnowledge) -> None:
        self.knowledge = knowledge
        self._trainer = Trainer(knowledge.protocol, knowledge.device)
        self._state: State = {}
        self._shares = np.array_split(np.arange(len(knowledge.records)), knowledge.views)
        self._shadows: list[Floats] = []
        self._victims: list[Floats] = []
        self._labels: list[Ints] = []

    def train_heads(self, view: RoundView) -> None:
        """Take a client's turn, so that its own state keeps up with the clients'."""
        knowledge = self.knowledge
        rng = numpy_rng(knowledge.seed, "shadow heads", view.number)
        rows = rng.permutation(len(knowledge.records))[: knowledge.batch_size]
        generator = torch_rng(knowledge.seed, "shadow heads", view.number, device=knowledge.device)
        step = Step(len(rows), 1.0, generator, self._state)
        self._trainer.message(view.weights, [knowledge.records.take(rows, knowledge.device)], step)

    def observe(self, view: RecordView) -> None:
        """Keep the features of a view's messages, and of as many shadow messages.

        The encoder may still be changing, so shadows are made at each view's own weights.
        """
        knowledge, trainer = self.knowledge, self._trainer
        self._victims.append(self._features(view.messages))
        self._labels.append(view.labels.cpu().numpy())
        trainer.network.load(view.weights, view.statistics)
        generator = torch_rng(knowledge.seed, "shadow noise", view.number, device=knowledge.device)
        step = Step(1, 1.0, generator, self._state)
        rows = self._shares[len(self._victims) - 1]
        at_once = min(max(1, _MAX_VALUES_AT_ONCE // view.messages.shape[1]), 256)
        for start in range(0, len(rows), at_once):
            batch = knowledge.records.take(rows[start : start + at_once], knowledge.device)
            if knowledge.protocol.sharing.split:
                sent = trainer.forward(view.weights, batch, step)
            else:
                sent = trainer.release(view.weights, batch, step, view.eraser)
            self._shadows.append(self._features(sent.flatten(1)))

    @cached_property
    def examples(self) -> Examples:
        """The whitened features of all the shadows and victims so far."""
        whitening = Whitening(self._shadows, integer_seed(self.knowledge.seed, "whitening"))
        examples = Examples.of(
            whitening(self._shadows),
            self.knowledge.records.labels.numpy(),
            self.knowledge.units,
            whitening(self._victims),
            np.concatenate(self._labels),
            self.knowledge.classes,
            numpy_rng(self.knowledge.seed, "validation"),
        )
        return replace(examples, spreads=whitening.spreads)

    def victims(self, count: int) -> Floats:
        """The first messages that it saw."""
        return np.array(list(itertools.islice(itertools.chain(*self._victims), count)))

    def guess(self, own_secrets: Ints, by_label: Floats) -> AttributeGuesses:
        """Score each victim's secret, having learned from the attacker's `own_secrets`.

        `by_label` is the granted log P(secret | label), which learners can only add to.
        """
        seed = integer_seed(self.knowledge.seed, "learners")
        added, learners = evidence(self.examples, own_secrets, by_label, seed)
        return AttributeGuesses(by_label[self.examples.victim_labels] + added, learners, True)

    def label_chances(self) -> Floats:
        """The task, as a server would do it that refits its head to the defended messages."""
        examples = self.examples.without_labels()
        labels, classes, fitting = self.examples.labels, self.knowledge.classes, examples.fitting
        prior = log_frequencies(examples.labels[fitting], labels[fitting], 1, classes)
        added, _ = evidence(examples, labels, prior, integer_seed(self.knowledge.seed, "head"))
        chances: Floats = softmax(np.log(np.bincount(labels, minlength=classes) + 0.5) + added, 1)
        return chances

    def _features(self, messages: Tensor) -> Floats:
        if self.knowledge.protocol.sharing.activations:
            return messages.cpu().numpy()
        # One record's weight gradient is its bias gradient times the layer's input, so that
        # dividing the one by the other gives the input itself.
        network = self._trainer.network
        parameters = network.unflatten(messages)
        features = [pooled_magnitudes(parameters)]
        for layer in network.dense_layers()[:_MAX_LAYERS_DIVIDED_OUT]:
            weight, bias = parameters[layer.position], parameters[layer.position + 1].double()
            inverse = bias / bias.square().sum(dim=1, keepdim=True).clamp(min=1e-60)
            features.append((inverse.to(weight)[:, None] @ weight)[:, 0])
        return torch.cat(features, dim=1).nan_to_num(0, 0, 0).cpu().numpy()


class _Forest(AttributeInference):
    """The attacker of `ForestAttack`."""

    def guess(self, own_secrets: Ints, by_label: Floats) -> AttributeGuesses:
        forest = RandomForestClassifier(50, random_state=integer_seed(self.knowledge.seed, "trees"))
        forest.fit(_beside(self._shadows, [self.knowledge.records.labels.numpy()]), own_secrets)
        chances = probabilities(forest, _beside(self._victims, self._labels), by_label.shape[1])
        return AttributeGuesses(np.log(chances + 1e-6), ["forest of 50 trees"])


class AttributeAttack(Attack):
    """The attack on one record's secret by our ensemble of learners."""

    finds = "attribute"
    in_bench = False

    def prepare(self, knowledge: AttributeKnowledge) -> AttributeInference:
        """Return a fresh attacker that has observed nothing."""
        return AttributeInference(knowledge)


class ForestAttack(AttributeAttack):
    """The attacker of Stadler et al.: a forest of 50 trees on the message and the label."""

    def prepare(self, knowledge: AttributeKnowledge) -> AttributeInference:
        return _Forest(knowledge)


def _beside(features: Sequence[Floats], labels: Sequence[Ints]) -> Floats:
    return np.column_stack([np.vstack(features), np.concatenate(labels).astype(np.float32)])
