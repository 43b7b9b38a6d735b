"""A model seen as a function of one flat vector of weights."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlpl.arrays import Ints

_EVALUATION_BATCH = 512


@dataclass(frozen=True)
class Records:
    """Model inputs and their task labels."""

    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Ints, device: torch.device) -> "Records":
        index = torch.from_numpy(rows)
        return Records(self.inputs[index].to(device), self.labels[index].to(device))


def seeded(build: Callable[[], nn.Sequential], seed: int) -> nn.Sequential:
    """Build a model from its own seed, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build()


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Network:
    """A private copy of a model, whose parameters are all views of `weights`."""

    def __init__(self, model: nn.Sequential, device: torch.device) -> None:
        self.device = device
        self.module = copy.deepcopy(model).to(device)
        self.parameters = list(self.module.parameters())
        self.weights = flatten(parameter.detach() for parameter in self.parameters)
        for parameter, view in zip(self.parameters, self.unflatten(self.weights), strict=True):
            parameter.data = view

    def load(self, weights: Tensor) -> None:
        self.weights.copy_(weights)

    def unflatten(self, vectors: Tensor) -> list[Tensor]:
        """Views shaped like the parameters, keeping any leading dimensions."""
        pieces = vectors.split([parameter.numel() for parameter in self.parameters], dim=-1)
        return [
            piece.unflatten(-1, parameter.shape)
            for piece, parameter in zip(pieces, self.parameters, strict=True)
        ]

    def dense_layers(self, wider_than: int) -> list[tuple[str, int]]:
        """The name and weight's position of each dense layer with a bias and enough outputs."""
        position = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        return [
            (name.split(".")[0], position[id(layer.weight)])
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.Linear)
            and layer.bias is not None
            and layer.out_features > wider_than
        ]

    def loss(self, batch: Records) -> Tensor:
        """The sum over the batch, which an empty batch also has."""
        logits = self.module(batch.inputs)
        return nn.functional.cross_entropy(logits, batch.labels, reduction="sum")

    def gradient(self, loss: Tensor) -> Tensor:
        return flatten(torch.autograd.grad(loss, self.parameters))

    @torch.no_grad()
    def evaluate(self, records: Records) -> tuple[float, float]:
        """Accuracy and mean loss."""
        self.module.eval()
        logits = torch.cat([self.module(part) for part in records.inputs.split(_EVALUATION_BATCH)])
        self.module.train()
        correct = int((logits.argmax(dim=1) == records.labels).sum())
        return correct / len(records), float(nn.functional.cross_entropy(logits, records.labels))
