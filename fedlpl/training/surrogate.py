"""A surrogate for the clients of a federation that is not ours, which train in their own way."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.defenses.turn import State
from fedlpl.models.copies import copy_of
from fedlpl.models.network import Records, flatten, seeded
from fedlpl.models.per_sample import TOLERANCE
from fedlpl.models.stack import Stack
from fedlpl.runtime.devices import CPU
from fedlpl.runtime.gauges import stepwise
from fedlpl.training.recipe import padded

if TYPE_CHECKING:
    from fedlpl.config.optimizers import Optimizer

BATCH_SIZE = 32
_MAX_STACKED = 1024  # records in a batch
_A_TRY = 0.1  # of what is left of a search for the recipe, for the progress bar

# Trains the model in place on one client's records, and returns whatever else the client sends.
Training = Callable[[nn.Module, Records], Sequence[Tensor]]


@dataclass(frozen=True)
class LocalTraining:
    """What most clients do: passes over their records, or so many `steps`, in random batches.

    `sampler` weighs each label's chance to be drawn; without one, a pass takes each record once.
    Without a `batch_size`, a batch is all of the records.
    """

    outputs: Callable[[nn.Module, Tensor], Tensor]
    optimizer: "Optimizer"
    rate: float
    epochs: int = 1
    steps: int | None = None
    batch_size: int | None = BATCH_SIZE
    sampler: tuple[float, ...] | None = None
    prox: float = 0.0

    def steps_for(self, records: int) -> int:
        """Return the local steps of a client with so many records."""
        return self.steps or self.epochs * math.ceil(records / (self.batch_size or records))

    def __call__(self, model: nn.Module, records: Records) -> Sequence[Tensor]:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        weights = flatten(weight.detach() for weight in trained)
        nn.utils.vector_to_parameters(weights, trained)
        start, memory = weights.clone() if self.prox else None, State()
        gradient = torch.empty_like(weights)
        for step, rows in enumerate(self._batches(records.labels), start=1):
            batch = records.subset(rows)
            loss = batch.loss.mean(self.outputs(model, batch.inputs), batch)
            parts = torch.autograd.grad(loss, trained, materialize_grads=True)
            torch.cat([part.reshape(-1) for part in parts], out=gradient)
            self._step(weights, start, gradient, memory, step)
        return ()

    def side_by_side(
        self,
        stack: Stack,
        start: Tensor,
        records: Records,
        clients: Sequence[Ints],
        draws: Sequence[Generator],
    ) -> Tensor:
        """Return [client, weight]: where the clients with these rows end, all trained at once."""
        batches = [
            [rows[some] for some in self._batches(records.labels[rows], generator)]
            for rows, generator in zip(clients, draws, strict=True)
        ]
        order = np.argsort([-len(own) for own in batches], kind="stable")
        weights, memory = start.repeat(len(clients), 1), State()
        for step in range(len(batches[order[0]])):
            taken = [batches[at][step] for at in order if step < len(batches[at])]
            batch, shares = padded(records, taken, [*map(len, taken)], start.device)
            busy = weights[: len(taken)]
            self._step(busy, start, stack.gradients(busy, batch, shares, None), memory, step + 1)
        return weights[np.argsort(order)]

    def _step(
        self, weights: Tensor, start: Tensor | None, gradient: Tensor, memory: State, step: int
    ) -> None:
        """Step in place, since a copy of a large model costs more than its arithmetic."""
        if self.prox and start is not None:
            gradient.add_(weights - start, alpha=self.prox)
        weights.sub_(self.optimizer.direction(gradient, weights, memory, step), alpha=self.rate)

    def _batches(self, labels: Tensor, generator: Generator | None = None) -> Iterator[Ints]:
        count, size = len(labels), self.batch_size or len(labels)
        chances = None if self.sampler is None else torch.tensor(self.sampler)[labels.cpu()]
        # BatchNorm cannot take a last batch of a single record.
        cuts = [*itertools.pairwise([0, *range(size, count - 1, size), count])]
        for step in range(self.steps_for(count)):
            if not (place := step % len(cuts)):
                order = (
                    torch.randperm(count, generator=generator)
                    if chances is None
                    else chances.multinomial(count, True, generator=generator)
                ).numpy()
            yield order[slice(*cuts[place])]


class Reply(NamedTuple):
    """What a surrogate client sends.

    Old weights minus new; and how the statistics moved, followed by whatever else is sent.
    """

    update: Tensor
    beside: Tensor


@dataclass(frozen=True)
class SurrogateClient:
    """A client that imitates those of a user's app.

    It sends the `shared` parameters and the `statistics`. A record stands for `stretch` of them.

    The rest of what training changes stays in its state, and starts as one of `local`. `gain` is
    how many times its update it sends, and `noise` the deviation of what it adds.

    It trains on its `device`, and replies on that of the weights that it is given. On the CPU,
    given a `stack` of its model, many train at once.
    """

    model: nn.Module
    training: Training
    shared: Sequence[str]
    statistics: Sequence[str] = ()
    local: Sequence[Mapping[str, Tensor]] = ({},)
    stretch: float = 1.0
    gain: float = 1.0
    noise: float = 0.0
    device: torch.device = CPU
    frozen: Sequence[str] = ()  # the parameters that nothing writes to, which its copies share
    stack: Stack | None = None

    def reply(
        self,
        weights: Tensor,
        statistics: Tensor | None,
        records: Records,
        seed: int,
        state: State | None = None,
    ) -> Reply:
        """Train a copy of the model from these weights, and return what the client sends."""
        local_state = {} if state is None else state
        work = partial(self._reply, weights.to(self.device), statistics, records, local_state)
        return Reply(*(part.to(weights.device) for part in seeded(work, seed, self.device)))

    def updates(self, weights: Tensor, clients: Sequence[Records]) -> Tensor:
        """Return a row for each of these new clients, from the same draws whatever the training."""
        if self.stack:
            tensors, ends = [own.tensors() for own in clients], np.cumsum([*map(len, clients)])
            joined = {name: torch.cat([own[name] for own in tensors]) for name in tensors[0]}
            given = (
                Records(**joined, loss=clients[0].loss),
                np.split(np.arange(ends[-1]), ends[:-1]),
            )
            if (rows := self.side_by_side(weights, *given, range(len(clients)))) is not None:
                return rows
        rows = weights.new_empty(len(clients), len(weights))
        for seed, records in enumerate(stepwise(clients, len(clients), _A_TRY)):
            rows[seed] = self.reply(weights, None, records, seed).update
        return rows

    def side_by_side(
        self, weights: Tensor, records: Records, clients: Sequence[Ints], seeds: Sequence[int]
    ) -> Tensor | None:
        """Return the update in each one's `reply`, if a `stack` can train them all at once."""
        if not (self.stack and isinstance(training := self.training, LocalTraining)):
            return None
        clients = [rows[self._stretched(len(rows))] for rows in clients]
        if (training.batch_size or max(map(len, clients))) > _MAX_STACKED:
            return None
        draws = [Generator().manual_seed(seed) for seed in seeds]
        ends = training.side_by_side(self.stack, weights, records, clients, draws)
        updates = self.gain * (weights - ends)
        for row, generator in zip(updates, draws, strict=True) if self.noise else ():
            row += self.noise * torch.randn(len(row), generator=generator)
        return updates.nan_to_num_(0, 0, 0)

    def stacked(self, stack: Stack | None, weights: Tensor, trial: Sequence[Records]) -> Self:
        """Return it with this `stack`, if that trains the `trial` clients as it does itself."""
        if stack is None or self.statistics or self.local[0] or self.device != CPU:
            return self
        quick = replace(self, stack=stack)
        ours, plain = quick.updates(weights, trial), self.updates(weights, trial)
        return quick if (ours - plain).norm() <= TOLERANCE * plain.norm() else self

    def steps_for(self, records: int) -> int:
        """Return its local steps on so many records. The user's training is taken for a pass."""
        records = round(records * self.stretch)
        if isinstance(self.training, LocalTraining):
            return self.training.steps_for(records)
        return math.ceil(records / BATCH_SIZE)

    def trained_by(self, **changes: object) -> "SurrogateClient":
        """Return a copy with these fields of its `LocalTraining` changed."""
        assert isinstance(self.training, LocalTraining)
        return replace(self, training=replace(self.training, **changes))  # type: ignore[arg-type]

    def _stretched(self, count: int) -> Ints:
        return np.arange(round(count * self.stretch)) % count

    def _reply(
        self, weights: Tensor, statistics: Tensor | None, records: Records, state: State
    ) -> Reply:
        device, first = self.device, self.local[0]
        model = copy_of(self.model, device, map(self.model.get_parameter, self.frozen)).train()
        if first and not state:
            state.update(self.local[int(torch.randint(len(self.local), ()))])
        tensors = _tensors(model)

        def joined(names: Sequence[str]) -> Tensor:
            return flatten([weights[:0], *(tensors[name].to(device).float() for name in names)])

        statistics = (joined(self.statistics) if statistics is None else statistics).to(device)
        for names, vector in ((self.shared, weights), (self.statistics, statistics)):
            pieces = vector.split([tensors[name].numel() for name in names])
            for name, piece in zip(names, pieces, strict=False):
                tensors[name].view(-1).copy_(piece)
        for name in first:
            tensors[name].copy_(state[name])
        others = self.training(model, records.subset(self._stretched(len(records))).to(device))
        tensors = _tensors(model)  # the training may have replaced some
        state.update({name: tensors[name].to(CPU, copy=True) for name in first})
        update = joined(self.shared).sub_(weights).mul_(-self.gain)
        if self.noise:
            update += self.noise * torch.randn_like(update)
        beside = flatten([joined(self.statistics) - statistics, *(x.to(device) for x in others)])
        return Reply(update.nan_to_num_(0, 0, 0), beside.float().nan_to_num(0, 0, 0))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = *model.named_parameters(), *model.named_buffers()
    return {name: tensor.data for name, tensor in named}
