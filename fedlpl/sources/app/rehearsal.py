"""Sets each recorded message beside those that a client would send under the declared defense."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Floats, Ints
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.turn import Step
from fedlpl.federation.data import FederatedData
from fedlpl.models.grad_samplers import contributed
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sources.app.declared import Declared
from fedlpl.sources.app.federation import Draws
from fedlpl.sources.app.model import AppModel
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import AppRun
from fedlpl.training.recipe import LocalSteps, Recipe

_MAX_VALUES = 2**23  # that are kept of all the messages
_MIN_SIDE, _MAX_SIDE = 8, 256  # of what is kept of a tensor
_MAX_STAND_INS = 4096  # records for a guess at the mean gradient
_IN_A_GRADIENT = 256


class Rehearsed(NamedTuple):
    """A message with the noise left out: a `guess` at it, and one that might have been sent.

    Attributes:
        deviation: Of the noise that its steps add up to.
        last: The same of the last step alone, which no later step can train away.
        noise: What the noise does to the `bare` message, where it takes several steps.
    """

    guess: Floats
    bare: Floats
    noise: Floats
    deviation: float
    last: float


@dataclass(frozen=True)
class Compared:
    """One message or sum that the server got, at the weights that are kept."""

    sender: str
    number: int
    sent: Floats
    rehearsed: Rehearsed


class Rehearsal:
    """Trains on the clients' own records if `--truth` has them, and else on those of `--data`.

    `shapes` are those of the matrices that are kept of each tensor, and `cuts` lie between them.
    """

    def __init__(
        self, declared: Declared, model: AppModel, rounds: Rounds, data: FederatedData, seed: int
    ) -> None:
        self._declared, self._model, self._rounds, self._data = declared, model, rounds, data
        self._rng = numpy_rng(seed, "rehearsal")
        shapes = {name: model.raw.get_parameter(name).shape for name in rounds.shared}
        most = _MAX_VALUES // (len(declared.sizes) * len(shapes))
        kept = dict(_kept(shapes, most, self._rng))
        self.shapes = {name: (len(places), places.shape[1]) for name, places in kept.items()}
        self.cuts = np.cumsum([places.size for places in kept.values()])[:-1]
        self._kept = torch.from_numpy(np.concatenate([x.ravel() for x in kept.values()]))
        self._stand_ins: dict[int, Ints] = {}

    def compared(self, run: AppRun, draws: Draws) -> Iterator[Compared]:
        """Yield every message, or every sum, in the order of the rounds."""
        data = self._data
        usual = fmean({client: x.examples or 1 for (_, client), x in run.replies.items()}.values())
        has_inputs = len(data.split.training) and len(data.records) == len(data.units)
        for sent in self._rounds:
            self._network, self._start = self._model.network(sent), sent.weights
            self._usual: Tensor | None = None
            known = draws.get(sent.number, {}) if has_inputs else {}
            rows = [known[client].rows if client in known else None for client in sent.clients]
            # A secure mean weighs each client by its num-examples.
            weights = [(run.replies[sent.number, x].examples or 1) / usual for x in sent.clients]
            each = [
                self._of_a_client(self._declared.sizes[sent.number, client], own, client, weight)
                for client, own, weight in zip(sent.clients, rows, weights, strict=True)
            ]
            updates = sent.updates[:, self._kept].numpy()
            if run.secure == "mean":
                yield Compared("the sum", sent.number, updates[0], _mean(each, weights))
                continue
            for client, update, rehearsed in zip(sent.clients, updates, each, strict=True):
                yield Compared(
                    f"the message of client {run.names[client]}", sent.number, update, rehearsed
                )

    def _of_a_client(self, size: int, own: Ints | None, client: int, weight: float) -> Rehearsed:
        declared, mechanism = self._declared, self._declared.mechanism
        rows = self._standing_in(client, size) if own is None else own
        nothing = np.zeros(len(self._kept), dtype=np.float32)
        if not isinstance(mechanism, DpSgd):
            # How it trains is not part of this claim, so its message may be as long as the clip.
            some = self._data.records.subset(self._rng.permutation(rows)[:_IN_A_GRADIENT])
            gradient = self._network.gradient(self._network.loss(some))
            longest = self._keep(gradient * mechanism.clip / (gradient.norm() + 1e-30))
            deviation = mechanism.message_noise(declared.plan)
            return Rehearsed(nothing, longest, nothing, deviation, deviation)
        batching = declared.batching
        steps, chance = batching.steps_for(size), batching.rate_at(size)
        # Where sites share the noise, each divides so that all records count alike in the mean.
        divisor = chance * (weight * declared.mean_size if mechanism.pools else size)
        each = mechanism.deviation(Step(1, chance, torch.Generator, {}, size)) / divisor
        impulses = self._stepped(steps)
        deviations = each * float(impulses.norm()), each * float(impulses[-1])
        batches = self._batches(rows, chance, steps)
        bare = self._trained(batches, divisor)
        if steps > 1:
            others = self._data.split.attacker if own is None else own
            guess = self._trained(
                self._batches(others, chance * size / len(others), steps), divisor
            )
            return Rehearsed(guess, bare, self._trained(batches, divisor, each) - bare, *deviations)
        if own is not None and chance == 1:
            return Rehearsed(bare, bare, nothing, *deviations)
        total = self._usual_gradient() * size if own is None else self._clipped_sum(own)
        guess = self._keep(total * chance / divisor * float(impulses[0]))
        return Rehearsed(guess, bare, nothing, *deviations)

    def _standing_in(self, client: int, size: int) -> Ints:
        """Return records for a client, the same in every round, that no guess is made from."""
        if len(self._stand_ins.get(client, ())) != size:
            self._stand_ins[client] = self._rng.choice(self._data.split.held_out, size)
        return self._stand_ins[client]

    def _usual_gradient(self) -> Tensor:
        if self._usual is None:
            rows = self._data.split.attacker[:_MAX_STAND_INS]
            self._usual = self._clipped_sum(rows) / len(rows)
        return self._usual

    def _batches(self, rows: Ints, chance: float, steps: int) -> list[Ints]:
        if chance > 1:  # stand-ins may be fewer than a batch
            return [self._rng.choice(rows, round(chance * len(rows))) for _ in range(steps)]
        return [rows[self._rng.random(len(rows)) < chance] for _ in range(steps)]

    def _clipped_sum(self, rows: Ints) -> Tensor:
        mechanism = self._declared.mechanism
        assert isinstance(mechanism, DpSgd)
        return contributed(self._network, self._data.records.subset(rows), mechanism.contributions)

    def _local(self, start: Tensor) -> tuple[LocalSteps, float]:
        declared = self._declared
        step_size = (declared.rate or 1.0) * declared.optimizer.step_scale
        return LocalSteps(Recipe(declared.optimizer, declared.prox), start, step_size), step_size

    def _stepped(self, steps: int) -> Tensor:
        """Return how much of each step's gradient ends up in the message."""
        local, step_size = self._local(torch.zeros(steps))
        for step in range(steps):
            local.weights()
            local.take((torch.arange(steps) == step).float())
        return local.total * step_size

    def _trained(self, batches: Sequence[Ints], divisor: float, noise: float = 0.0) -> Floats:
        local, step_size = self._local(self._start)
        for rows in batches:
            self._network.load(local.weights())
            gradient = self._clipped_sum(rows) / divisor
            if noise:
                gradient += noise * torch.from_numpy(self._rng.standard_normal(len(gradient), "f"))
            local.take(gradient)
        self._network.load(self._start)
        return self._keep(local.total * step_size)

    def _keep(self, update: Tensor) -> Floats:
        return update.detach()[self._kept].numpy()


def _mean(each: Sequence[Rehearsed], weights: Sequence[float]) -> Rehearsed:
    shares = np.array(weights, dtype=np.float32) / np.float32(sum(weights))
    guess, bare, noise, deviation, last = map(np.array, zip(*each, strict=True))
    deviations = (float(np.linalg.norm(shares * x)) for x in (deviation, last))
    return Rehearsed(shares @ guess, shares @ bare, shares @ noise, *deviations)


def _kept(
    shapes: Mapping[str, Sequence[int]], most: int, rng: np.random.Generator
) -> Iterator[tuple[str, Ints]]:
    """Yield the places of some rows and columns of each tensor, among all the weights."""
    start = 0
    for name, shape in shapes.items():
        rows = shape[0] if len(shape) > 1 else 1
        columns = math.prod(shape) // rows
        down = min(rows, max(math.isqrt(most), _MIN_SIDE), _MAX_SIDE)
        across = min(columns, max(most // down, _MIN_SIDE), _MAX_SIDE)
        row, column = (
            np.sort(rng.permutation(n)[:k]) for n, k in [(rows, down), (columns, across)]
        )
        yield name, start + row[:, None] * columns + column
        start += rows * columns
