"""A user's own property attacker: its base, what it is shown, and the extractor that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.features import (
    Extractor,
    Learner,
    ShadowTrials,
    TrialFeatures,
    as_taught,
)
from fedlpl.attacks.property.inference import PropertyInference
from fedlpl.attacks.property.knowledge import FOLDS, AttackRound, Pool, PropertyKnowledge
from fedlpl.attacks.property.learners import cross_fitted
from fedlpl.attacks.property.shadows import Family
from fedlpl.common.arrays import Floats, Ints
from fedlpl.errors import RunError
from fedlpl.models.network import Network, Records
from fedlpl.models.random_layers import global_seed
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng
from fedlpl.training.virtual import Answers

MAX_FEATURES = 2048
_CLEARLY = 3.0  # standard errors of a correlation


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
        """The model, with the weights of this round."""
        return self._network.module

    @property
    def own_inputs(self) -> Tensor:
        """The inputs of the attacker's records."""
        return self._own.inputs

    @property
    def own_labels(self) -> Tensor:
        """Their labels."""
        return self._own.labels

    def gradient(self, chosen: Tensor) -> Tensor:
        """Return the mean gradient of the own records that a mask picks, flat like a message."""
        picked = {name: rows[chosen] for name, rows in self._own.tensors().items()}
        if not len(records := Records(**picked, loss=self._own.loss)):
            return self._network.weights * 0
        return self._network.gradient(self._network.loss(records) / len(records)).clone()

    def parameters(self, messages: Tensor) -> dict[str, Tensor]:
        """Cut [message, value] into [message, *shape] for each of the model's parameters."""
        names = (name for name, _ in self.model.named_parameters())
        return dict(zip(names, self._network.unflatten(messages), strict=True))


class CustomPropertyAttack(Attack):
    """The base of a user's own property attacker.

    Subclass this and override `read`. Annotated attributes are the settings. fedlpl has it read
    shadow messages too, whose secrets it knows, and so calibrates its readings.
    """

    finds, told = "property", ("labels",)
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
        """Return a fresh attacker, with this class in the place of our extractor."""
        return PropertyInference(knowledge, families, CustomExtractor(self, knowledge, families))


class CustomExtractor(Extractor):
    """The extractor that calls a user's `learn`, `read` and `learner`, and checks what they return.

    What the user's code learned cannot be stored, so it is learned again after a resume.
    """

    STATE = ("_number", "_weights")

    min_shadow_clients = 64  # a learner has nothing else to go on

    def __init__(
        self, attack: CustomPropertyAttack, knowledge: PropertyKnowledge, families: Sequence[Family]
    ) -> None:
        self._attack, self._knowledge, self.name = attack, knowledge, type(attack).__name__
        self._network = knowledge.protocol.network(knowledge.device)
        self._number, self._weights = 0, self._network.weights
        self._learned: dict[tuple[int, int], Any] = {}
        self._width = 0
        self._properties = [kind.properties(len(knowledge.auxiliary.holds)) for kind in families]

    def learn(self, round: AttackRound) -> None:
        self._number, self._weights, self._learned = round.view.number, round.view.weights, {}

    def averaged(self, family: int, answers: Answers, teacher: Ints | None) -> Floats:
        """Return each property's features, side by side."""
        read = [
            [self._features(fold, index, answers) for index in self._properties[family]]
            for fold in range(FOLDS)
        ]
        return as_taught(np.array(read).swapaxes(1, 2), teacher)

    def learners(
        self,
        family: int,
        index: int,
        shadows: ShadowTrials,
        known: TrialFeatures,
        asked: TrialFeatures,
    ) -> list[Learner]:
        """One feature is a score, which may point the wrong way. More go to the user's learner."""
        properties, shares = self._properties[family], shadows.shares
        if not known.means.shape[1]:  # no one was heard
            return [Learner(self.name, np.zeros(len(known.means)), np.zeros(len(asked.means)))]
        ours, theirs = (
            np.split(trials.means, len(properties), axis=1)[properties.index(index)]
            for trials in (known, asked)
        )
        if ours.shape[1] > 1:
            given = self._attack.learner, ours, shares, theirs, shadows.folds
            return [Learner(self.name, *self._called("learner", cross_fitted, *given))]
        scores, wanted = ours[:, 0] - ours.mean(), shares - shares.mean()
        backwards = scores @ wanted < -_CLEARLY * scores.std() * wanted.std() * len(scores) ** 0.5
        sign = -1 if backwards else 1
        return [Learner(self.name, sign * ours[:, 0], sign * theirs[:, 0])]

    def _features(self, fold: int, index: int, answers: Answers) -> Floats:
        messages = answers.messages.clone()
        counts = torch.from_numpy(answers.label_counts).to(messages, copy=True)
        learned = self._learned_on(fold, index)
        read = self._called("read", self._attack.read, messages, counts, learned)
        return self._checked(read, len(messages))

    def _learned_on(self, fold: int, index: int) -> Any:
        if (fold, index) not in self._learned:
            known, number = self._knowledge, self._number
            rng = numpy_rng(known.seed, "own pool", number, fold)
            pool = Pool(known, known.auxiliary.folds[fold], known.budget.pool_size, rng)
            self._network.load(self._weights)
            self._network.draw_from(torch_rng(known.seed, "own layers", device=known.device))
            holds = torch.from_numpy(pool.holds[index]).to(known.device)
            shown = RoundKnowledge(number, holds, pool.records, self._network)
            self._learned[fold, index] = self._called("learn", self._attack.learn, shown)
        return self._learned[fold, index]

    def _called(self, method: str, call: Callable[..., Any], *given: Any) -> Any:
        try:
            with global_seed(integer_seed(self._knowledge.seed, "own attacker", self._number)):
                return call(*given)
        except Exception as error:
            raise RunError(
                f"{self.name}.{method} raised {type(error).__name__} ({error}); fix the class"
            ) from error

    def _checked(self, read: object, messages: int) -> Floats:
        if isinstance(read, Tensor):
            read = read.detach().cpu().numpy()
        if not isinstance(read, np.ndarray) or read.shape[:1] != (messages,) or not read.size:
            what = list(read.shape) if isinstance(read, np.ndarray) else type(read).__name__
            raise RunError(
                f"{self.name}.read returned {what} for {messages} messages; return a tensor with "
                "one number, or one row of features, for each"
            )
        rows: Floats = read.reshape(messages, -1).astype(np.float32)
        self._width = self._width or rows.shape[1]
        if rows.shape[1] != self._width or self._width > MAX_FEATURES:
            raise RunError(
                f"{self.name}.read returned {rows.shape[1]:,} features; return the same number "
                f"each time, and at most {MAX_FEATURES:,}"
            )
        if not np.isfinite(rows).all():
            raise RunError(
                f"{self.name}.read returned NaN or infinity in round {self._number}; guard its "
                "divisions and logarithms"
            )
        return rows
