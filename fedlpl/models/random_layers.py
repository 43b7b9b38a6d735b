"""Layers that draw random numbers, from a generator that the network hands them."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def global_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator for this thread alone, and then leave it as it was."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


class RandomLayer(nn.Module):
    """Draws from its own generator, since threads share torch's global one and engines do not."""

    generator: torch.Generator


class Dropout(RandomLayer):
    """Dropout from the network's generator, which may stay on `in_prediction`."""

    def __init__(self, rate: float, in_prediction: bool) -> None:
        super().__init__()
        self.rate = rate
        self.in_prediction = in_prediction

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training or self.in_prediction):
            return features
        coins = torch.rand(features.shape, generator=self.generator, device=features.device)
        return features * (coins >= self.rate) / (1 - self.rate)


class Sampled(RandomLayer):
    """A draw from the unit Gaussian around its input, in prediction too: the mean would leak."""

    def forward(self, means: Tensor) -> Tensor:
        return means + torch.randn(means.shape, generator=self.generator, device=means.device)


def followed_by(model: nn.Sequential, position: int, extra: nn.Module) -> nn.Sequential:
    """Return the model with `extra` at the end of one layer. Names and cuts stay as they are."""
    layers = OrderedDict(model.named_children())
    name = list(layers)[position]
    layers[name] = nn.Sequential(layers[name], extra)
    return nn.Sequential(layers)
