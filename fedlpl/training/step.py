"""A client's work for one message: a pure function of weights, batches, seed and state."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common.arrays import Ints
from fedlpl.defenses.eraser import erase, moments
from fedlpl.defenses.layout import Hidden
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.errors import DivergenceError
from fedlpl.models.network import Network, Objective, Records, flatten
from fedlpl.models.stack import Stack, stack_of
from fedlpl.sharing.ways import Sharing
from fedlpl.training.surrogate import SurrogateClient

if TYPE_CHECKING:
    from fedlpl.defenses.chain import Chain

_PRIVATE = "private"
_ADAM = "adam"
_ADAM_STEPS = "adam-steps"
_ADAM_DECAYS = (0.9, 0.999)


@dataclass(frozen=True)
class Protocol:
    """How every client trains. It is public: the attacker follows it too.

    Where the clients are not ours, a `surrogate` stands in for their training.
    """

    model: nn.Sequential
    defense: "Chain"
    sharing: Sharing
    learning_rate: float
    cut: int | None = None
    objective: Objective | None = None
    erased: Sequence[Hidden] = ()
    surrogate: SurrogateClient | None = None

    @property
    def heads_shape_messages(self) -> bool:
        """Whether an attacker must train heads of its own to imitate a client."""
        return self.objective is not None and not self.sharing.activations

    @property
    def scale(self) -> float:
        """A message's size over that of the gradients in it."""
        return self.sharing.scale(self.learning_rate)

    def network(self, device: torch.device) -> Network:
        return Network(self.model, device, self.cut, self.objective)


class Trainer:
    def __init__(self, protocol: Protocol, device: torch.device, stacking: bool = True) -> None:
        """Without `stacking` it takes the plain path, which the fast one is tested against."""
        self.protocol = protocol
        self._clipping = clipping = protocol.defense.on_gradient
        self._stacking = stacking and (clipping is None or clipping.stacks)
        self.network = protocol.network(device)
        self._first_private = self.network.private.clone()
        self._step_sizes = _step_sizes(self.network)
        self._stacks: dict[torch.Size, Stack | None] = {}

    def stack(self, example: Records) -> Stack | None:
        """The way to take many clients' steps at once, if this model and defense have one."""
        if (shape := example.inputs.shape[1:]) not in self._stacks:
            self._stacks[shape] = stack_of(self.network, example) if self._stacking else None
        return self._stacks[shape]

    def messages(
        self,
        weights: Tensor,
        records: Records,
        batches: Sequence[Sequence[Ints]],
        steps: Sequence[Step],
        together: bool = False,
    ) -> Tensor:
        """[client, weight]: `message` for each client, whose batches are rows of `records`.

        Clients that are `together` share one generator and keep no account, which is quicker.
        """
        if (stack := self.stack(records)) is None:
            taken = ([records.take(rows, weights.device) for rows in own] for own in batches)
            sent = [self.message(weights, *each) for each in zip(taken, steps, strict=True)]
            return torch.stack(sent) if len(sent) > 1 else sent[0][None]
        local = (
            _side_by_side(records, rows, steps, weights.device)
            for rows in zip(*batches, strict=True)
        )
        return self._stacked(stack, weights, local, steps, together)

    def message(self, weights: Tensor, batches: Sequence[Records], step: Step) -> Tensor:
        """The defended sum of the local steps' gradients. With one batch, that is its gradient."""
        if surrogate := self.protocol.surrogate:
            seed = int(torch.randint(2**31, (), generator=step.generator))
            return surrogate.update(weights, batches[0], seed) / self.protocol.scale
        # Clipping records is far quicker in a stack, even of one.
        clips = self._clipping and all(map(len, batches))
        if clips and (stack := self.stack(batches[0])):
            local = ((b, weights.new_full((1, len(b)), 1 / step.expected_size)) for b in batches)
            return self._stacked(stack, weights, local, [step])[0]
        self._load(weights, step)
        total = self._shared(self._gradient(batches[0], step), step.state)
        for batch in batches[1:]:
            self.network.load(weights.sub(total, alpha=self.protocol.learning_rate))
            total += self._shared(self._gradient(batch, step), step.state)
        if self.protocol.sharing.activations:  # those are what the defense is for
            return total
        return self.protocol.defense.protect(total[None], step.generator)[0]

    def release(
        self, weights: Tensor, batch: Records, step: Step, eraser: Tensor | None = None
    ) -> Tensor:
        """A row for each record, after training: its activation, or its own gradient."""
        if self.protocol.sharing.activations:
            self._load(weights, step)
            features = self._predicted(batch)
            if self.protocol.erased:
                assert eraser is not None
                features = erase(features, eraser)
            return at_cut(self.protocol.defense, features, step.generator)
        singles = (batch.take(np.array([row]), weights.device) for row in range(len(batch)))
        return torch.stack(
            [
                self.message(weights, [single], Step(1, 1.0, step.generator, dict(step.state)))
                for single in singles
            ]
        )

    def moments(self, weights: Tensor, records: Records, step: Step) -> Tensor:
        """What the server fits an eraser to."""
        self._load(weights, step)
        total = torch.zeros((), dtype=torch.float64, device=weights.device)
        for batch in records.batches(weights.device):
            assert batch.secrets is not None
            total = total + moments(self._predicted(batch), batch.secrets, self.protocol.erased)
        return total

    def forward(self, weights: Tensor, batch: Records, step: Step) -> Tensor:
        """The first half of a step of split learning."""
        self._load(weights, step)
        with torch.no_grad():
            return at_cut(self.protocol.defense, self.network.encode(batch)[0], step.generator)

    def backward(self, weights: Tensor, batch: Records, error: Tensor, step: Step) -> Tensor:
        """The second half: the gradient of the client's layers, from the server's at the cut."""
        network = self.network
        self._load(weights, step)
        features, extra = network.encode(batch)
        # The noise has no gradient, so the error passes through it and meets only the clipping.
        task = (self.protocol.defense.expected(features.flatten(1)) * error.flatten(1)).sum()
        weight = network.objective.task_weight if network.objective else 1.0
        own = [*network.bottom_parameters, *network.all_parameters[len(network.parameters) :]]
        loss = weight * task + extra / step.expected_size
        gradients = torch.autograd.grad(loss, own, materialize_grads=True)
        return self._shared(flatten(gradients), step.state)

    def split_message(self, weights: Tensor, batch: Records, step: Step) -> Tensor:
        """Return the whole model's gradient, as the server has it after a split step."""
        error, top = at_the_server(self.network, self.forward(weights, batch, step), batch.labels)
        return torch.cat([self.backward(weights, batch, error, step), top])

    def private_weights(self, state: State) -> Tensor:
        return state.get(_PRIVATE, self._first_private)

    @cached_property
    def _gradient(self) -> GradientFunction:
        network = self.network
        if self._clipping:
            return self._clipping.gradient_function(network)
        return lambda batch, step: network.gradient(network.loss(batch) / step.expected_size)

    def _stacked(
        self,
        stack: Stack,
        weights: Tensor,
        local: Iterable[tuple[Records, Tensor]],
        steps: Sequence[Step],
        together: bool = False,
    ) -> Tensor:
        """`local` gives each local step's records, and their shares as [client, record]."""
        defense, clipping, total = self.protocol.defense, self._clipping, None
        for batch, shares in local:
            now = (
                weights if total is None else weights.sub(total, alpha=self.protocol.learning_rate)
            )
            means = stack.gradients(
                now, batch, shares, clipping.contributions if clipping else None
            )
            if clipping and together and len({step.expected_size for step in steps}) == 1:
                means = clipping.noised(means, steps[0].expected_size, steps[0].generator)
            elif clipping:
                for mean, step in zip(means, steps, strict=True):
                    mean.copy_(clipping.noised(mean, step.expected_size, step.generator))
                    clipping.count(step)
            total = _finite(means) if total is None else total.add_(_finite(means))
        assert total is not None
        if defense.on_message and not self.protocol.sharing.activations:
            if together:
                return defense.protect(total, steps[0].generator)
            for row, step in zip(total.split(1), steps, strict=True):
                row.copy_(defense.protect(row, step.generator))
        return total

    def _load(self, weights: Tensor, step: Step) -> None:
        self.network.load(weights)
        self.network.draw_from(step.generator)
        if len(self._first_private):
            self.network.private.copy_(self.private_weights(step.state))

    def _predicted(self, batch: Records) -> Tensor:
        with self.network.predicting():
            return self.network.encode(batch)[0].flatten(1)

    def _shared(self, gradient: Tensor, state: State) -> Tensor:
        """Spend the private part of a gradient on the private weights, and return the rest."""
        private = self.network.private
        if not len(private):
            return _finite(gradient)
        private -= self._step_sizes * _adam(_finite(gradient)[-len(private) :], state)
        state[_PRIVATE] = private.clone()
        return gradient[: -len(private)]


def at_the_server(network: Network, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient at the cut, and that of the layers past it."""
    features = features.detach().requires_grad_()
    loss = network.task_loss(features, labels) / len(labels)
    wanted = [features, *network.top.parameters()]
    error, *top = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return error, flatten(top)


def at_cut(defense: "Chain", features: Tensor, generator: torch.Generator) -> Tensor:
    """The features as the server gets them."""
    return defense.protect(_finite(features.flatten(1)), generator).view(features.shape)


def _side_by_side(
    records: Records, batches: Sequence[Ints], steps: Sequence[Step], device: torch.device
) -> tuple[Records, Tensor]:
    """One batch for each client, padded to one size with records that have no share."""
    shape = len(batches), max(1, *map(len, batches))
    rows, shares = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.float32)
    for client, (own, step) in enumerate(zip(batches, steps, strict=True)):
        rows[client, : len(own)] = own
        shares[client, : len(own)] = 1 / step.expected_size
    return records.take(rows.reshape(-1), device), torch.from_numpy(shares).to(device)


def _step_sizes(network: Network) -> Tensor:
    """One for each private weight."""
    if (objective := network.objective) is None:
        return network.private
    return flatten(torch.full_like(p, objective.step_size(p)) for p in objective.parameters())


def _adam(gradient: Tensor, state: State) -> Tensor:
    """Adam's direction, with its memory in the client's state, where torch's would not be."""
    decays = gradient.new_tensor(_ADAM_DECAYS)[:, None]
    fresh = torch.stack([gradient, gradient.square()])
    state[_ADAM] = decays * state.get(_ADAM, 0.0) + (1 - decays) * fresh
    state[_ADAM_STEPS] = state.get(_ADAM_STEPS, gradient.new_zeros(1)) + 1
    mean, square = state[_ADAM] / (1 - decays ** state[_ADAM_STEPS])
    return torch.div(mean, square.sqrt() + 1e-8)


def _finite(values: Tensor) -> Tensor:
    """Checked before the defense, which could clip or round a divergence out of sight."""
    if not math.isfinite(torch.linalg.vector_norm(values)):
        raise DivergenceError(
            "its loss diverged (the values are not finite); lower --learning-rate"
        )
    return values
