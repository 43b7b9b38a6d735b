"""Shadow clients for a federation that is not ours, whose clients train in a way of their own."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.stats import betabinom
from torch import Tensor, nn

from fedlpl.attacks.property.knowledge import PropertyKnowledge
from fedlpl.attacks.property.pool import ShadowBatch
from fedlpl.attacks.property.priors import Batching, Natural
from fedlpl.attacks.property.shadows import Sample, ShadowClient
from fedlpl.common.arrays import Floats, Ints
from fedlpl.models.network import Records, flatten, seeded
from fedlpl.models.own.stages import Ending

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
_CONCENTRATION = 6.0  # of a shadow's share: a third, say, give or take 0.18
_QUIET_SHARE = 0.1
_DEVIATION_OVER_MEDIAN = 1.4826  # of a Gaussian's magnitude
_NOTICEABLE_NOISE = 0.3  # of an update's energy


@dataclass(frozen=True)
class Skewed(Natural):
    """Clients of these `sizes` differ widely in their shares, which teaches a learner the most."""

    sizes: tuple[int, ...] = (BATCH_SIZE,)

    def joint(self, records: int, batching: Batching, local: float, overall: float) -> Floats:
        holders = np.arange(records + 1)
        above = holders > overall * records
        return np.where(
            [~above, above], betabinom.logpmf(holders, records, *_prior(local)), -np.inf
        )

    def shadow(
        self, batching: Batching, local: float, overall: float, rng: np.random.Generator
    ) -> tuple[bool, Ints]:
        size = int(rng.choice(self.sizes))
        holders = int(rng.binomial(size, rng.beta(*_prior(local))))
        return bool(holders > overall * size), np.array([[size - holders, holders]])


def _prior(share: float) -> tuple[float, float]:
    share = min(max(share, 1e-3), 1 - 1e-3)
    return _CONCENTRATION * share, _CONCENTRATION * (1 - share)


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
    imitation: SurrogateClient,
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
            candidate = replace(imitation, training=Epoch(ending, optimizer, rate))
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


class Imitator(ShadowClient):
    """Its messages are updates over `scale`, which puts them in units of a gradient."""

    def __init__(
        self, knowledge: PropertyKnowledge, imitation: SurrogateClient, scale: float
    ) -> None:
        super().__init__(knowledge)
        self._imitation, self._scale = imitation, scale

    def messages(
        self, sample: Sample, batches: list[ShadowBatch], generator: torch.Generator
    ) -> Tensor:
        seeds = torch.randint(2**31, (len(batches),), generator=generator).tolist()
        updates = [
            self._imitation.update(sample.weights, sample.pool.records.subset(batch.steps[0]), seed)
            for batch, seed in zip(batches, seeds, strict=True)
        ]
        return torch.stack(updates) / self._scale
