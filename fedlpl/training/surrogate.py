"""A surrogate for the clients of a federation that is not ours, which train in their own way."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fedlpl.models.network import Records, flatten, seeded
from fedlpl.models.stages import Ending

BATCH_SIZE = 32

# Trains the model in place on one client's inputs and labels.
Training = Callable[[nn.Module, Tensor, Tensor], object]

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": torch.optim.SGD,
    "SGD with momentum 0.9": partial(torch.optim.SGD, momentum=0.9),
    "Adam": torch.optim.Adam,
}
_FIRST_RATE = 1e-3
_REFINEMENTS = 6
_QUIET_SHARE = 0.1
_DEVIATION_OVER_MEDIAN = 1.4826  # of a Gaussian's magnitude
_NOTICEABLE_NOISE = 0.3  # of an update's energy


@dataclass(frozen=True)
class Epoch:
    """What most clients do: one pass over their records in shuffled batches."""

    ending: Ending
    optimizer: str = "SGD"
    rate: float = _FIRST_RATE

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        optimizer = _OPTIMIZERS[self.optimizer](model.parameters(), lr=self.rate)
        # Even batches, since BatchNorm cannot take a last one of a single record.
        for batch in torch.randperm(len(labels)).tensor_split(math.ceil(len(labels) / BATCH_SIZE)):
            optimizer.zero_grad()
            logits = self.ending(model(inputs[batch]), len(batch))
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()

    def __str__(self) -> str:
        return f"one epoch of {self.optimizer} at a rate of {self.rate:.2g}"


@dataclass(frozen=True)
class SurrogateClient:
    """A client's update, old weights minus new. Each record stands for `stretch` of a client's."""

    model: nn.Module
    training: Training
    stretch: float = 1.0
    noise: float = 0.0

    def update(self, weights: Tensor, records: Records, seed: int) -> Tensor:
        def work() -> Tensor:
            model = copy.deepcopy(self.model).train()
            nn.utils.vector_to_parameters(weights.clone(), model.parameters())
            rows = torch.arange(round(len(records) * self.stretch)) % len(records)
            self.training(model, records.inputs[rows], records.labels[rows])
            moved = weights - flatten(p.detach().to(weights) for p in model.parameters())
            noise = self.noise * torch.randn_like(moved) if self.noise else 0.0
            return torch.nan_to_num(moved + noise, 0, 0, 0)

        return seeded(work, seed)

    def updates(self, weights: Tensor, clients: Sequence[Records]) -> Tensor:
        return torch.stack([self.update(weights, each, n) for n, each in enumerate(clients)])


def best_epoch(
    surrogate: SurrogateClient,
    ending: Ending,
    weights: Tensor,
    updates: Tensor,
    clients: Sequence[Records],
) -> SurrogateClient:
    """With the optimizer and rate that take `clients` nearest to where the real ones went."""
    target, tried = updates.mean(dim=0), []
    for optimizer in _OPTIMIZERS:
        rate = _FIRST_RATE
        for _ in range(_REFINEMENTS):
            candidate = replace(surrogate, training=Epoch(ending, optimizer, rate))
            ours = candidate.updates(weights, clients).mean(dim=0)
            tried.append((float((ours - target).norm()), candidate))
            factor = float(ours @ target / (ours @ ours + 1e-30))
            rate = float(f"{rate * min(max(factor, 0.1), 10):.2g}")
    return min(tried, key=lambda attempt: attempt[0])[1]


def added_noise(updates: Tensor, ours: Tensor) -> float:
    """The deviation of what the real updates have beyond ours, where training moves least.

    It is 0 if too small to matter. Half of ours find those weights, and the rest are compared.
    """
    finders, others = ours.tensor_split(2)
    quiet = finders.norm(dim=0).argsort(stable=True)[: math.ceil(_QUIET_SHARE * ours.shape[1])]
    real, own = (
        (_DEVIATION_OVER_MEDIAN * float(each[:, quiet].abs().median())) ** 2
        for each in (updates, others)
    )
    matters = real - own > max(own, _NOTICEABLE_NOISE * float(updates.square().mean()))
    return math.sqrt(real - own) if matters else 0.0
