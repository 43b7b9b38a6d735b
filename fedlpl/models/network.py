"""A model seen as a function of one flat vector of weights, with its records and its loss."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedlpl.common.arrays import Ints
from fedlpl.models.copies import copy_of
from fedlpl.models.random_layers import RandomLayer, global_seed
from fedlpl.models.stages import (
    constant_buffers,
    irregular_parameters,
    sequence_parameters,
    stages_of,
)

_PRIVATE_STEP_SIZE = 0.01
_VALUES_IN_A_BATCH = 2**18  # for evaluation; larger batches of images fall out of the cache

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    """The loss of `--objective classification`, and the base of the others: cross-entropy.

    With `weights`, each record's is multiplied by its class's. Under every loss, a record also has
    one label.
    """

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced-accuracy", "auroc", "f1")
    of_classes: ClassVar[bool] = True  # the model has an output for each label
    predicts_labels: ClassVar[bool] = True  # or else its metrics say nothing of the model

    weights: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is unweighted cross-entropy, which the fast paths assume."""
        return self.of_classes and self.weights is None

    @property
    def takes_softmax(self) -> bool:
        """Whether the outputs are logits of classes that exclude one another."""
        return self.of_classes

    def per_record(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        """Return every record's loss."""
        return cross_entropy(outputs, labels, self._weights(outputs), reduction="none")

    def total(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        """Return the sum of the records' losses."""
        if self.is_plain:
            return cross_entropy(outputs, labels, reduction="sum")
        return self.per_record(outputs, labels, targets).sum()

    def mean(self, outputs: Tensor, batch: "Records") -> Tensor:
        """Return a batch's loss as apps take it, by PyTorch's defaults."""
        return batch.losses(outputs).mean()

    def outputs_held(self) -> int:
        """Return how many outputs a record has, where they may outnumber its inputs."""
        return 1

    def condensed(self, outputs: Tensor, batch: "Records") -> Tensor:
        """Return what `labels` and `per_record` need of a batch's outputs."""
        return outputs

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        """Return the total for an attacker that knows only each record's chance of each label."""
        weights = self._weights(outputs)
        return -((chances if weights is None else chances * weights) * outputs.log_softmax(1)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        """Return the labels that these outputs predict, or -1 where no record has that one."""
        return outputs.argmax(dim=1)

    def outputs(self, chances: Tensor) -> Tensor:
        """Return the outputs of a model that gives the labels these chances."""
        return chances.clamp(min=1e-30).log()

    def _weights(self, like: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights.to(like)


@dataclass(frozen=True, kw_only=True)
class TagLoss(Loss):
    """The loss of `--objective multilabel`: the mean over tags of a binary cross-entropy.

    `patterns` is [label, tag]. `weights` are for the records that have a tag.
    """

    metrics = ("auroc", "accuracy", "balanced-accuracy", "f1")
    of_classes = False

    patterns: Tensor

    def per_record(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return binary_cross_entropy_with_logits(
            outputs, targets, pos_weight=self._weights(outputs), reduction="none"
        ).mean(dim=1)

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return self.per_record(outputs, chances, chances @ self.patterns.to(outputs)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        signs = 2 * self.patterns.to(outputs) - 1
        agreement, labels = ((2 * (outputs > 0).to(outputs) - 1) @ signs.T).max(dim=1)
        return labels.where(agreement == outputs.shape[1], -1)

    def outputs(self, chances: Tensor) -> Tensor:
        return (chances @ self.patterns.to(chances)).logit(1e-6)


@dataclass(frozen=True, kw_only=True)
class SquaredLoss(Loss):
    """The loss of `--objective regression`: half the squared error of a standardized target.

    A label is the bin between two `cuts`, and `means` is each bin's mean target or targets.
    """

    metrics = ("r2", "accuracy", "balanced-accuracy")
    of_classes = False

    cuts: Tensor
    means: Tensor

    def per_record(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return (outputs - targets).square().sum(dim=1) / 2

    def mean(self, outputs: Tensor, batch: "Records") -> Tensor:
        return batch.losses(outputs).mean() * (2 / outputs.shape[1])

    def expected(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return self.per_record(outputs, chances, self.outputs(chances)).sum()

    def labels(self, outputs: Tensor) -> Tensor:
        return torch.bucketize(outputs[:, 0].contiguous(), self.cuts.to(outputs))

    def outputs(self, chances: Tensor) -> Tensor:
        return chances @ self.means.to(chances).reshape(len(self.means), -1)


LOSSES: dict[str, type[Loss]] = {
    "classification": Loss,
    "regression": SquaredLoss,
    "multilabel": TagLoss,
}


@dataclass(frozen=True)
class Records:
    """Model inputs, task labels, and any secrets that a defense needs, as [record, secret].

    Images stay as bytes, a quarter of the size, until a batch is taken. `targets` are what the
    `loss` holds the outputs to, where that is more than the label.
    `people` is [record, 2]: whose each record is, and how many that person has at its client.
    """

    inputs: Tensor
    labels: Tensor
    secrets: Tensor | None = None
    targets: Tensor | None = None
    loss: Loss = field(default_factory=Loss)
    people: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        # As an array, the inputs are shared between Ray's workers instead of copied to each.
        rest = self.labels, self.secrets, self.targets, self.loss, self.people
        return _shared_records, (self.inputs.numpy(), *rest)

    def tensors(self) -> dict[str, Tensor]:
        """Return those fields that have a row for each record."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def blank(self) -> Tensor:
        """A batch of one record of zeros, of the type that the model takes."""
        kind = torch.float32 if self.inputs.dtype == torch.uint8 else self.inputs.dtype
        return torch.zeros(1, *self.inputs.shape[1:], dtype=kind)

    def subset(self, rows: Ints) -> "Records":
        """Return these rows as they are stored."""
        index = torch.from_numpy(rows)
        return Records(**{n: x[index] for n, x in self.tensors().items()}, loss=self.loss)

    def take(self, rows: Ints, device: torch.device) -> "Records":
        """Return these rows on the device, as the model takes them."""
        index = torch.from_numpy(rows)
        taken = {name: _rows(tensor, index).to(device) for name, tensor in self.tensors().items()}
        if (inputs := taken["inputs"]).dtype == torch.uint8:
            # Centered pixels let plain SGD learn; this layout makes convolutions much faster.
            taken["inputs"] = inputs.to(torch.float32, memory_format=torch.channels_last) / 64 - 2
        return Records(**taken, loss=self.loss)

    def to(self, device: torch.device) -> "Records":
        """Return them on the device, as they are stored."""
        return Records(**{n: x.to(device) for n, x in self.tensors().items()}, loss=self.loss)

    def batches(self, device: torch.device) -> Iterator["Records"]:
        """Yield all the records, ready for the model, in parts that fit the cache."""
        size = max(1, _VALUES_IN_A_BATCH // max(self.inputs[0].numel(), self.loss.outputs_held()))
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))), device)

    def losses(self, outputs: Tensor) -> Tensor:
        """Return each record's loss under these outputs."""
        return self.loss.per_record(outputs, self.labels, self.targets)


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    """`index_select` is three times as quick on a table, and would lose an image's layout."""
    return tensor.index_select(0, index.to(tensor.device)) if tensor.dim() < 3 else tensor[index]


def _shared_records(inputs: NDArray[Any], *rest: Any) -> Records:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the array is read-only; nothing writes to it
        return Records(torch.from_numpy(inputs), *rest)


class Saturating(nn.Module):
    """A layer with a bounded output, which passes no gradient once its input is large."""

    def excess(self, inputs: Tensor) -> Tensor:
        """Return a loss, summed over the records, that is 0 until it is nearly saturated."""
        raise NotImplementedError


class Objective(nn.Module):
    """A term that a client adds to the task's loss. Its parameters never leave the client."""

    task_weight = 1.0
    by_record = True  # it is a sum over the records, so each has a gradient of its own
    restraint = 0.0  # the weight in the loss of a `Saturating` layer's excess

    def step_size(self, parameter: nn.Parameter) -> float:
        """Return Adam's step size for one of its parameters."""
        return _PRIVATE_STEP_SIZE

    def recall(self, state: dict[str, Tensor]) -> None:
        """Take up whatever depends on a client's state, before that client's turn."""

    def replay(self, features: Tensor, batch: Records, state: dict[str, Tensor], name: str) -> None:
        """Train its own parameters further after a step. Its keys in `state` start with `name`."""

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        """Return its sum over the batch. `below` went into the cut layer, and `features` left."""
        raise NotImplementedError


def seeded(build: Callable[[], T], seed: int, device: torch.device | None = None) -> T:
    """Build a module from its own seed, and leave the caller's random state as it was."""
    with global_seed(seed, device):
        return build()


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _backing(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """One vector that the tensors become views of."""
    vector = flatten([torch.empty(0, device=device), *(tensor.detach() for tensor in tensors)])
    for tensor, piece in zip(tensors, vector.split([t.numel() for t in tensors]), strict=False):
        tensor.data = piece.view_as(tensor)
    return vector


class Network:
    """A private copy of a model, cut after `cut` layers: by default before the output layer.

    `weights` are shared with the server, as are BatchNorm's `statistics`; `private` are the
    objective's own. A gradient covers the weights and then the private ones.
    """

    latest_features: Tensor  # that the objective was given

    def __init__(
        self,
        model: nn.Sequential,
        device: torch.device,
        cut: int | None = None,
        objective: Objective | None = None,
    ) -> None:
        self.device = device
        self.module = copy_of(model, device)
        self.objective = copy.deepcopy(objective).to(device) if objective else None
        self.trainable = nn.ModuleList(filter(None, [self.module, self.objective]))
        self.parameters = list(self.module.parameters())
        self.all_parameters = list(self.trainable.parameters())
        self.weights = _backing(self.parameters, device)
        self.private = _backing(self.all_parameters[len(self.parameters) :], device)
        constant = constant_buffers(self.module)
        self.buffers = [
            x for x in self.module.buffers() if x.is_floating_point() and id(x) not in constant
        ]
        self.statistics = _backing(self.buffers, device)
        cut = len(model) - 1 if cut is None else cut
        self._trunk, self._cut_layer = self.module[: cut - 1], self.module[cut - 1]
        self.top = self.module[cut:]
        self.bottom_parameters = list(self.module[:cut].parameters())
        self._random_layers = [x for x in self.trainable.modules() if isinstance(x, RandomLayer)]
        self.is_custom = bool(stages_of(self.module))

    def draw_from(self, generator: torch.Generator) -> None:
        """Give the random layers their generator, which they need before the model is run."""
        for layer in self._random_layers:
            layer.generator = generator

    def load(self, weights: Tensor, statistics: Tensor | None = None) -> None:
        """Set the weights. A shorter vector sets only the first layers."""
        self.weights[: len(weights)] = weights
        if statistics is not None:
            self.statistics.copy_(statistics)

    def unflatten(self, vectors: Tensor) -> list[Tensor]:
        """Return views shaped like the parameters, after any leading axes. A scalar has one."""
        pieces = vectors.split([parameter.numel() for parameter in self.parameters], dim=-1)
        return [
            piece.unflatten(-1, parameter.shape or (1,))
            for piece, parameter in zip(pieces, self.parameters, strict=True)
        ]

    def dense_layers(self) -> list["DenseLayer"]:
        """Return the linear layers that have a bias and are applied once to each record."""
        position = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        irregular = irregular_parameters(self.module) | sequence_parameters(self.module)
        return [
            DenseLayer(name.split(".")[0], position[id(layer.weight)], layer.out_features)
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.Linear)
            and position.get(id(layer.bias)) == position.get(id(layer.weight), -2) + 1
            and irregular.isdisjoint((id(layer.weight), id(layer.bias)))
        ]

    def embedding(self) -> int | None:
        """Return the position of the tokens' embedding among the parameters, if it is one."""
        table = token_table(self.module)
        return next((at for at, weight in enumerate(self.parameters) if weight is table), None)

    def encode(self, batch: Records) -> tuple[Tensor, Tensor | float]:
        """Return the cut layer's output, and the objective's term."""
        below = self._trunk(batch.inputs)
        if self.objective is None or not self.module.training:
            return self._cut_layer(below), 0.0
        features, excess = _with_excess(self._cut_layer, below)
        self.latest_features = features.detach()
        return features, self.objective(below, features, batch) + self.objective.restraint * excess

    def task_loss(self, features: Tensor, batch: Records) -> Tensor:
        """Return the loss summed over the batch, which may be empty."""
        return batch.loss.total(self.top(features), batch.labels, batch.targets)

    def loss(self, batch: Records) -> Tensor:
        """Return a batch's summed loss, with the objective's term."""
        features, extra = self.encode(batch)
        task = self.task_loss(features, batch)
        return self.objective.task_weight * task + extra if self.objective else task

    def gradient(self, loss: Tensor) -> Tensor:
        """Return a loss's gradient as one vector: the weights', and then the private ones'."""
        return flatten(torch.autograd.grad(loss, self.all_parameters, materialize_grads=True))

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Run the block in eval mode, and without gradients."""
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.module.train()

    def outputs(self, records: Records, at_cut: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return its predictions on the CPU, with the features passed through `at_cut`."""
        with self.predicting():
            kept = []
            for part in records.batches(self.device):
                features = self.encode(part)[0]
                outputs = self.top(at_cut(features) if at_cut else features)
                kept.append(part.loss.condensed(outputs, part))
            return torch.cat(kept).cpu()

    def evaluate(self, records: Records) -> tuple[float, float]:
        """Return its accuracy and its mean loss on the records."""
        return accuracy_and_loss(self.outputs(records), records)


def _with_excess(layer: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return a layer's output, and the excess of its saturating parts."""
    if type(layer) is not nn.Sequential:
        return layer(inputs), layer.excess(inputs) if isinstance(layer, Saturating) else 0.0
    total: Tensor | float = 0.0
    for part in layer:
        inputs, excess = _with_excess(part, inputs)
        total = total + excess
    return inputs, total


class DenseLayer(NamedTuple):
    """Where a linear layer lies in a network."""

    name: str
    position: int  # of its weight among the parameters; the bias is next
    outputs: int


def token_table(model: nn.Module) -> Tensor | None:
    """Return the embedding with the most rows, trained or frozen. The others are for positions."""
    layers = (x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    return max((layer.weight for layer in layers), key=len, default=None)


def with_weights(model: nn.Sequential, weights: Tensor, statistics: Tensor | None) -> nn.Sequential:
    """Return a copy of the model with these weights, on the CPU."""
    network = Network(model, torch.device("cpu"))
    network.load(weights.cpu(), statistics)
    return network.module


def accuracy_and_loss(outputs: Tensor, records: Records) -> tuple[float, float]:
    """Return the share of labels that the outputs get right, and their mean loss."""
    correct = int((records.loss.labels(outputs) == records.labels).sum())
    total = records.loss.total(outputs, records.labels, records.targets)
    return correct / len(records), float(total / len(records))
