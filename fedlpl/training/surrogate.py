"""A surrogate for the clients of a federation that is not ours, which train in their own way."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fedlpl.defenses.turn import State
from fedlpl.models.network import Records, flatten, seeded
from fedlpl.runtime.gauges import stepwise
from fedlpl.training.recipe import LocalSteps, Recipe

if TYPE_CHECKING:
    from fedlpl.config.optimizers import Optimizer

BATCH_SIZE = 32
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
        step_size = self.rate * self.optimizer.step_scale
        local = LocalSteps(Recipe(self.optimizer, self.prox), weights.clone(), step_size)
        for rows in itertools.islice(self._batches(records.labels), self.steps_for(len(records))):
            weights.copy_(local.weights())
            batch = records.subset(rows.numpy())
            loss = batch.loss.mean(self.outputs(model, batch.inputs), batch)
            local.take(flatten(torch.autograd.grad(loss, trained, materialize_grads=True)))
        weights.copy_(local.weights())
        return ()

    def _batches(self, labels: Tensor) -> Iterator[Tensor]:
        count = len(labels)
        chances = None if self.sampler is None else torch.tensor(self.sampler)[labels]
        while True:
            order = torch.randperm(count) if chances is None else chances.multinomial(count, True)
            # BatchNorm cannot take a last batch of a single record.
            cuts = range(self.batch_size or count, count - 1, self.batch_size or count)
            yield from order.tensor_split(list(cuts))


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
    """

    model: nn.Module
    training: Training
    shared: Sequence[str]
    statistics: Sequence[str] = ()
    local: Sequence[Mapping[str, Tensor]] = ({},)
    stretch: float = 1.0
    gain: float = 1.0
    noise: float = 0.0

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
        return seeded(lambda: self._reply(weights, statistics, records, local_state), seed)

    def updates(self, weights: Tensor, clients: Sequence[Records]) -> Tensor:
        """Return a row for each of these new clients, from the same draws whatever the training."""
        each = enumerate(stepwise(clients, len(clients), _A_TRY))
        replies = (self.reply(weights, None, records, seed) for seed, records in each)
        return torch.stack([reply.update for reply in replies])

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

    def _reply(
        self, weights: Tensor, statistics: Tensor | None, records: Records, state: State
    ) -> Reply:
        model, first = copy.deepcopy(self.model).train(), self.local[0]
        if first and not state:
            state.update(self.local[int(torch.randint(len(self.local), ()))])
        tensors = _tensors(model)
        if statistics is None:
            statistics = _joined(tensors, self.statistics)
        for names, vector in ((self.shared, weights), (self.statistics, statistics)):
            pieces = vector.split([tensors[name].numel() for name in names])
            for name, piece in zip(names, pieces, strict=False):
                tensors[name].view(-1).copy_(piece)
        for name in first:
            tensors[name].copy_(state[name])
        rows = torch.arange(round(len(records) * self.stretch)) % len(records)
        others = self.training(model, records.subset(rows.numpy()))
        tensors = _tensors(model)  # the training may have replaced some
        state.update({name: tensors[name].clone() for name in first})
        update = self.gain * (weights - _joined(tensors, self.shared))
        noise = self.noise * torch.randn_like(update) if self.noise else 0.0
        beside = flatten([_joined(tensors, self.statistics) - statistics, *others])
        return Reply((update + noise).nan_to_num(0, 0, 0), beside.float().nan_to_num(0, 0, 0))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = *model.named_parameters(), *model.named_buffers()
    return {name: tensor.data for name, tensor in named}


def _joined(tensors: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    return flatten([torch.zeros(0), *(tensors[name].cpu().float() for name in names)])
