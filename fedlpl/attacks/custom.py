"""The base of a user's own attack."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.batch_statistics import batch_statistics
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.models.network import Records

_MAX_OWN_VALUES = 2**25


@dataclass(frozen=True)
class ServerView:
    """What an attack is given for one trial. All tensors are on one device.

    `message` is flat, in the order of `model.parameters()`: the mean gradient of `records` records
    after the defense. For an attack that needs activations, it has a row for each record.
    """

    message: Tensor
    model: nn.Module
    records: int
    generator: torch.Generator
    _known: MessageKnowledge
    _moved_statistics: Tensor | None = None

    @property
    def own_inputs(self) -> Tensor:
        """The attacker's records, as the model takes them."""
        return self._own.inputs

    @property
    def own_labels(self) -> Tensor:
        """The labels of `own_inputs`."""
        return self._own.labels

    def labels(self) -> Tensor:
        """Return a label for each record, as the `labels` attack recovers them from a gradient."""
        return recovered_labels(self.message, self._known)

    def statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the batch's mean and variance at each BatchNorm that gives them away, by name."""
        moved = self._moved_statistics
        return {} if moved is None else batch_statistics(self._known, moved)

    def defended(self, messages: Tensor) -> Tensor:
        """Return [message, value] after what the defense does to a finished message."""
        return self._known.protocol.defense.protect(messages, self.generator)

    @cached_property
    def _own(self) -> Records:
        """Made only if asked for, since thousands of images are slow to scale."""
        return self._known.sample(_MAX_OWN_VALUES // self._known.own.inputs[0].numel())


class CustomAttack(MessageAttack):
    """The base of a user's own reconstruction attack. Subclass this and override `recover`.

    Annotated attributes are the settings. Set `needs` to a tuple of "gradients" (the default) or
    "activations", and any of "table", "text", "numbers", "dense input", "few labels" and "single
    messages". Raise `fedlpl.RunError` if the attack diverges.
    """

    searches = True
    told: ClassVar[tuple[str, ...]] = ("statistics",)

    def recover(self, view: ServerView) -> Tensor:
        """Return `view.records` records, each shaped and scaled like one of `view.own_inputs`."""
        raise NotImplementedError("override `recover`")

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        network = known.protocol.network(known.device)
        network.draw_from(seen.generator)
        view = ServerView(
            seen.message.clone(),
            network.module,
            known.records,
            seen.generator,
            known,
            seen.moved_statistics,
        )
        return Guess(self.recover(view))
