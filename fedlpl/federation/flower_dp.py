"""Flower's own differential privacy: its server-side wrapper and its client-side mod."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, Strategy
from torch import Tensor

from fedlpl.defenses.base import Delta, Epsilon, MessageDefense, Norm, ServerNoise
from fedlpl.federation.grid import server_identity
from fedlpl.federation.server import Aggregate, Wrapper
from fedlpl.federation.wire import ARRAYS, WEIGHTS, arrays_of, pack, vector
from fedlpl.runtime.randomness import integer_seed

_NODE = 2


class NoisedAverage(Wrapper):
    """Flower's central DP around `inner`, with noise that follows from the seed."""

    def __init__(
        self, inner: Strategy, noise: ServerNoise, learning_rate: float, seed: int
    ) -> None:
        # Flower clips the change in the weights, which is the message times the learning rate.
        clip = _divisible(learning_rate * noise.clip)
        self.flower = DifferentialPrivacyServerSideFixedClipping(
            inner, noise.multiplier, clip, noise.clients
        )
        super().__init__(self.flower)
        self._seed = seed

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies = list(replies)
        # Flower divides the noise by this, and the sum by however many replied.
        self.flower.num_sampled_clients = len(replies)
        with _numpy_for_flower(integer_seed(self._seed, "server noise", server_round)):
            return self.inner.aggregate_train(server_round, replies)


def noised_averages(noise: ServerNoise, updates: Tensor, seed: int) -> Tensor:
    """Return the model after each of many first rounds from zero.

    `updates` is [trial, client, weight].
    """
    strategy = NoisedAverage(FedAvg(), noise, learning_rate=1.0, seed=seed)
    models = []
    with server_identity():
        request = _request(updates.shape[-1])
        strategy.flower.current_arrays = arrays_of(request)
        for trial, sent in enumerate(updates):
            arrays, _ = strategy.aggregate_train(trial, [_reply(request, row) for row in sent])
            models.append(vector(cast(ArrayRecord, arrays), updates.device))
    return torch.stack(models)


class FlowerLdp(MessageDefense):
    """Flower's `LocalDpMod` on an update from zero weights, for the audit."""

    gaussian = True

    epsilon: Epsilon = 1.0
    delta: Delta = 1e-5
    clip: Norm = 1.0
    sensitivity: Norm | None = None  # by default the true one, twice the clipping norm

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        sensitivity = self.sensitivity or 2 * self.clip
        mod = LocalDpMod(_divisible(self.clip), sensitivity, self.epsilon, self.delta)
        context = Context(1, _NODE, {}, RecordDict(), {})

        def through_the_mod(update: Tensor) -> Tensor:
            reply = mod(request, context, lambda asked, _: _reply(asked, update))
            return vector(arrays_of(reply), messages.device)

        seed = int(torch.randint(2**32, (), generator=generator, device=messages.device))
        with _numpy_for_flower(seed), server_identity():
            request = _request(messages.shape[1])
            return torch.stack([through_the_mod(update) for update in messages])


def _request(size: int) -> Message:
    return Message(RecordDict({ARRAYS: pack({WEIGHTS: torch.zeros(size)})}), _NODE, "train")


def _reply(request: Message, weights: Tensor) -> Message:
    metrics = MetricRecord({"num-examples": 1})
    content = RecordDict({ARRAYS: pack({WEIGHTS: weights}), "metrics": metrics})
    return Message(content, reply_to=request)


def _divisible(clip: float) -> float:
    """Flower divides this by an update's norm, which with Python's floats fails at zero."""
    return np.float64(clip)


@contextmanager
def _numpy_for_flower(seed: int) -> Iterator[None]:
    """Flower draws its noise from NumPy's global state. Seed that, and put it back afterwards."""
    logger = logging.getLogger("flwr")
    level, state = logger.level, np.random.get_state()  # noqa: NPY002
    logger.setLevel(logging.ERROR)  # it logs every clip and every draw
    np.random.seed(seed)  # noqa: NPY002
    try:
        with np.errstate(divide="ignore"):
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
        logger.setLevel(level)
