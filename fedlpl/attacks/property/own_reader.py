"""Calls a user's own property attacker, and turns its features into scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlpl.attacks.property.features import FOLDS
from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.pool import Pool
from fedlpl.common.arrays import Floats, Ints
from fedlpl.common.state import Stateful
from fedlpl.errors import RunError
from fedlpl.models.random_layers import global_seed
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng

MAX_FEATURES = 2048
_POOL = 3  # times the shadows' pool
_CLEARLY = 3.0  # standard errors of a correlation


class OwnReader(Stateful):
    """It learns on each fold of the attacker's rows, so that shadows can be read by the other.

    What the user's code learned cannot be stored, so it is learned again after a resume.
    """

    STATE = ("_number", "_weights")

    def __init__(
        self,
        knowledge: PropertyKnowledge,
        name: str,
        learn: Callable[..., Any],
        read: Callable[[Tensor, Tensor, Any], Any],
        learner: Callable[[], Any],
    ) -> None:
        self._knowledge, self.name = knowledge, name
        self._learn, self._read, self._learner = learn, read, learner
        self._network = knowledge.protocol.network(knowledge.device)
        self._number, self._weights = 0, self._network.weights
        self._learned: dict[tuple[int, int], Any] = {}
        self._width = 0

    def turn_to(self, number: int, weights: Tensor) -> None:
        self._number, self._weights, self._learned = number, weights, {}

    def features(self, index: int, messages: Tensor, label_counts: Ints | Floats) -> Floats:
        """Return [fold, message, feature] for this property."""
        counts, found = torch.from_numpy(label_counts).to(messages), []
        for fold in range(FOLDS):
            given = messages.clone(), counts.clone(), self._learned_on(fold, index)
            found.append(self._checked(self._called("read", self._read, *given), len(messages)))
        return np.stack(found)

    def scores(
        self, shadows: Floats, shares: Floats, folds: Ints, victims: Floats
    ) -> tuple[Floats, Floats]:
        """Return the shadows' scores, each by a learner that never saw it, and the victims'."""
        if shadows.shape[1] == 1:
            own, wanted = shadows[:, 0] - shadows.mean(), shares - shares.mean()
            backwards = own @ wanted < -_CLEARLY * own.std() * wanted.std() * len(own) ** 0.5
            return (1 - 2 * backwards) * shadows[:, 0], (1 - 2 * backwards) * victims[:, 0]
        left_out, asked = np.zeros(len(shadows)), np.zeros(len(victims))
        for own in (folds == fold for fold in range(FOLDS)):

            def predicted(own: Any = own) -> Any:
                fitted = self._learner().fit(shadows[own], shares[own])
                return fitted.predict(shadows[~own]), fitted.predict(victims)

            left_out[~own], theirs = self._called("learner", predicted)
            asked += theirs / FOLDS
        return left_out, asked

    def _learned_on(self, fold: int, index: int) -> Any:
        if (fold, index) not in self._learned:
            known, number = self._knowledge, self._number
            rng = numpy_rng(known.seed, "own pool", number, fold)
            pool = Pool(known, known.auxiliary.folds[fold], _POOL * known.effort.pool_size, rng)
            self._network.load(self._weights)
            self._network.draw_from(torch_rng(known.seed, "own layers", device=known.device))
            holds = torch.from_numpy(pool.holds[index]).to(known.device)
            given = number, holds, pool.records, self._network
            self._learned[fold, index] = self._called("learn", self._learn, *given)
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
