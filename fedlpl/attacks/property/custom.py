"""The base of a user's own property attacker, and what it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.custom_extractor import CustomExtractor
from fedlpl.attacks.property.inference import PropertyInference
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.shadows import Family
from fedlpl.models.network import Network, Records


@dataclass(frozen=True)
class RoundKnowledge:
    """What the server has in one round, for one secret. `model` holds the weights that it sent.

    The own records are a sample of the attacker's, and `own_holds` says which have the property.
    """

    round: int
    own_holds: Tensor
    _own: Records
    _network: Network

    @property
    def model(self) -> nn.Module:
        return self._network.module

    @property
    def own_inputs(self) -> Tensor:
        return self._own.inputs

    @property
    def own_labels(self) -> Tensor:
        return self._own.labels

    def gradient(self, chosen: Tensor) -> Tensor:
        """Return the mean gradient of the own records that a mask picks, flat like a message."""
        picked = {name: each[chosen] for name, each in self._own.tensors().items()}
        if not len(records := Records(**picked, loss=self._own.loss)):
            return self._network.weights * 0
        return self._network.gradient(self._network.loss(records) / len(records)).clone()

    def parameters(self, messages: Tensor) -> dict[str, Tensor]:
        """Cut [message, value] into [message, *shape] for each of the model's parameters."""
        names = (name for name, _ in self.model.named_parameters())
        return dict(zip(names, self._network.unflatten(messages), strict=True))


class CustomPropertyAttack(Attack):
    """Subclass this and override `read`. Annotated attributes are the settings.

    fedlpl has it read shadow messages too, whose secrets it knows, and so calibrates its readings.
    """

    finds = "property"
    beside_ours = True

    def learn(self, known: RoundKnowledge) -> Any:
        """Return what `read` gets as `learned`, for this round and secret."""
        return known

    def read(self, messages: Tensor, label_counts: Tensor, learned: Any) -> Tensor:
        """Return a score for each message, or a row of features for `learner`.

        `messages` is [message, value], after the defense, and `label_counts` is [message, label].
        """
        raise NotImplementedError("override `read`")

    def learner(self) -> Any:
        """Return a scikit-learn regressor, to be fitted from features to the property's share."""
        return make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 4, 6)))

    def prepare(
        self, knowledge: PropertyKnowledge, families: Sequence[Family]
    ) -> PropertyInference:
        def learn(*known: Any) -> Any:
            return self.learn(RoundKnowledge(*known))

        name = type(self).__name__
        extractor = CustomExtractor(knowledge, families, name, learn, self.read, self.learner)
        return PropertyInference(knowledge, families, extractor)
