"""A client's work for one message: a pure function of weights, batches, seed and state."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.common import adam
from fedlpl.common.arrays import Ints
from fedlpl.defenses.eraser import erase, moments
from fedlpl.defenses.layout import Hidden
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.selection import Selection
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.errors import DivergenceError
from fedlpl.models.network import Network, Objective, Records, flatten
from fedlpl.models.stack import Stack, stack_of
from fedlpl.sharing.ways import Sharing
from fedlpl.training.recipe import LocalSteps, Recipe, padded
from fedlpl.training.surrogate import SurrogateClient

if TYPE_CHECKING:
    from fedlpl.defenses.chain import Chain

_PRIVATE = "private"


@dataclass(frozen=True)
class Protocol:
    """How every client trains. It is public: the attacker follows it too.

    Attributes:
        cut: How many layers lie below the activations that are sent or censored.
        objective: A term that clients add to the task's loss.
        erased: The secrets that an eraser takes out of the activations.
        surrogate: Stands in for the clients' training, where the clients are not ours.
        selection: How a client chooses its records for the run, unless it keeps them all.
    """

    model: nn.Sequential
    defense: "Chain"
    sharing: Sharing
    learning_rate: float
    cut: int | None = None
    objective: Objective | None = None
    erased: Sequence[Hidden] = ()
    surrogate: SurrogateClient | None = None
    recipe: Recipe = field(default_factory=Recipe)
    selection: Selection | None = None

    @property
    def state_shapes_messages(self) -> bool:
        """Whether an attacker must take a client's turns, and keep its state, to imitate it."""
        in_training = self.objective is not None or self.defense.is_stateful
        return bool(self.recipe.local) or (in_training and not self.sharing.activations)

    @property
    def step_size(self) -> float:
        """How far the weights move for each unit of a message. For SGD it is the learning rate."""
        return self.learning_rate * self.recipe.step_scale

    @property
    def scale(self) -> float:
        """A message's size over that of the gradients in it."""
        return self.sharing.scale(self.step_size)

    def network(self, device: torch.device) -> Network:
        """Return a private copy of the model, with its cut and its objective."""
        return Network(self.model, device, self.cut, self.objective)


class Uploads(NamedTuple):
    """What some clients send, a row for each: a message in units of a gradient, and the rest."""

    messages: Tensor
    moved_statistics: Tensor | None = None


class Trainer:
    """A client's work under a protocol: weights and batches in, messages out.

    It serves real clients, shadows, probes and controls alike. Given an app's protocol, the
    constructor returns a `SurrogateTrainer`, so that no caller need ask whose clients they are.
    """

    cuts_batches = False  # out of all a client's records, so that it is given none that are drawn

    def __new__(cls, protocol: Protocol, device: torch.device, stacking: bool = True) -> "Trainer":
        return super().__new__(SurrogateTrainer if protocol.surrogate else cls)

    def __init__(self, protocol: Protocol, device: torch.device, stacking: bool = True) -> None:
        """Without `stacking` it takes the plain path, which the fast one is tested against."""
        self.protocol = protocol
        self._clipping = clipping = protocol.defense.on_gradient
        plain_steps = not protocol.defense.on_step
        self._stacking = stacking and plain_steps and (clipping is None or clipping.stacks)
        self.network = protocol.network(device)
        self._first_private = self.network.private.clone()
        self._step_sizes = _step_sizes(self.network)
        self._stacks: dict[torch.Size, Stack | None] = {}

    @property
    def sums_records(self) -> bool:
        """Whether a step is a sum over its records, each of which adds the same in any batch."""
        protocol = self.protocol
        if protocol.recipe.optimizer or protocol.defense.is_stateful or protocol.defense.on_step:
            return False
        by_record = protocol.objective is None or protocol.objective.by_record
        return by_record and not (protocol.sharing.split or len(self.network.statistics))

    def stack(self, example: Records) -> Stack | None:
        """Return the way to take many clients' steps at once, if model and defense have one."""
        if (shape := example.inputs.shape[1:]) not in self._stacks:
            self._stacks[shape] = stack_of(self.network, example) if self._stacking else None
        return self._stacks[shape]

    def replies(
        self,
        weights: Tensor,
        statistics: Tensor | None,
        records: Records,
        batches: Sequence[Sequence[Ints]],
        steps: Sequence[Step],
    ) -> Uploads:
        """Return what some clients send, who take their turns one after another.

        Args:
            weights: Those that the server sent out.
            statistics: BatchNorm's, as they were sent out, or None to leave them unwatched.
            records: What the batches are rows of.
            batches: For each client, the batch of each local step.
            steps: Each client's batch size, generator and state.
        """
        messages, moved = [], []
        for local_batches, step in zip(batches, steps, strict=True):
            if statistics is not None:
                self.network.load(weights, statistics)
            taken = [records.take(rows, weights.device) for rows in local_batches]
            if self.protocol.sharing.split:
                messages.append(self._split_message(weights, taken[0], step))
            else:
                messages.append(self.message(weights, taken, step))
            if statistics is not None:
                moved.append(self.network.statistics - statistics)
        rows = torch.stack(messages) if len(messages) > 1 else messages[0][None]
        return Uploads(rows, torch.stack(moved) if moved else None)

    def messages(
        self,
        weights: Tensor,
        records: Records,
        batches: Sequence[Sequence[Ints]],
        steps: Sequence[Step],
        together: bool = False,
    ) -> Tensor:
        """Return [client, weight]: the messages of `replies`, stacked if the model allows.

        Clients that are `together` share one generator and keep no account, which is quicker.
        """
        if (stack := self.stack(records)) is None:
            return self.replies(weights, None, records, batches, steps).messages
        order = sorted(range(len(steps)), key=lambda client: -len(batches[client]))
        steps = [steps[client] for client in order]
        local = (
            self._side_by_side(
                records, [batches[c][at] for c in order if at < len(batches[c])], steps
            )
            for at in range(len(batches[order[0]]))
        )
        rows = self._stacked(stack, weights, local, steps, together)
        return rows if order == sorted(order) else rows[np.argsort(order).tolist()]

    def projected(
        self,
        projection: Projection,
        weights: Tensor,
        records: Records,
        batches: Sequence[Sequence[Ints]],
        steps: Sequence[Step],
        draws: int = 1,
    ) -> Tensor:
        """Return the projected `messages` of clients that are together.

        Noise that nothing follows is drawn only along the projection, which is far quicker. It is
        then the mean of so many `draws`.
        """
        defense, recipe, clipping = self.protocol.defense, self.protocol.recipe, self._clipping
        stack, generator = self.stack(records), steps[0].generator
        plain = not (recipe.local or recipe.optimizer or defense.is_stateful)
        one_step = all(len(local) == 1 for local in batches)
        if not (stack and plain and one_step) or self.protocol.sharing.activations:
            return projection(self.messages(weights, records, batches, steps, together=True))
        batch, shares = self._side_by_side(records, [local[0] for local in batches], steps)
        contributions = clipping.contributions_in(batch, shares) if clipping else None
        means = stack.gradients(weights, batch, shares, contributions)
        if clipping and clipping.is_built_in and not defense.on_message:
            return _finite(clipping.noised(means, steps, projection, draws))
        means = clipping.noised(means, steps) if clipping else means
        return defense.protect_projected(projection, _finite(means), generator, draws)

    def message(
        self, weights: Tensor, batches: Sequence[Records], step: Step, replay: bool = True
    ) -> Tensor:
        """Return the defended sum of the local steps. With one batch, that is its gradient.

        A lone step whose state is thrown away needs no `replay`, which only later ones would show.
        """
        # Clipping records is far quicker in a stack, even of one.
        clips = self._clipping and all(map(len, batches))
        if clips and (stack := self.stack(batches[0])):
            with_shares = (
                (batch, weights.new_full((1, len(batch)), 1 / step.expected_size))
                for batch in batches
            )
            return self._stacked(stack, weights, with_shares, [step])[0]
        with self._as_client(weights, step) as start:
            local = LocalSteps(self.protocol.recipe, start, self.protocol.step_size)
            for batch in batches:
                self.network.load(local.weights())
                gradient = self._gradient(batch, step)
                local.take(self._shared(gradient, step.state, batch if replay else None))
        return self._sent(start, local.total[None], [step])[0]

    def release(
        self, weights: Tensor, batch: Records, step: Step, eraser: Tensor | None = None
    ) -> Tensor:
        """Return a row for each record, after training: its activation, or its own gradient."""
        if self.protocol.sharing.activations:
            with self._as_client(weights, step):
                features = self._predicted(batch)
            if self.protocol.erased:
                assert eraser is not None
                features = erase(features, eraser)
            return at_cut(self.protocol.defense, features, step.generator, step.state)
        singles = (batch.take(np.array([row]), weights.device) for row in range(len(batch)))
        return torch.stack(
            [
                self.message(
                    weights,
                    [single],
                    Step(1, 1.0, step.generator, dict(step.state), step.site_records),
                    replay=False,
                )
                for single in singles
            ]
        )

    def moments(self, weights: Tensor, records: Records, step: Step) -> Tensor:
        """Return the moments of the activations, to which the server fits an eraser."""
        total = torch.zeros((), dtype=torch.float64, device=weights.device)
        with self._as_client(weights, step):
            for batch in records.batches(weights.device):
                assert batch.secrets is not None
                total = total + moments(self._predicted(batch), batch.secrets, self.protocol.erased)
        return total

    def forward(self, weights: Tensor, batch: Records, step: Step) -> Tensor:
        """Return the defended activations: the first half of a step of split learning."""
        with self._as_client(weights, step), torch.no_grad():
            features = self.network.encode(batch)[0]
        return at_cut(self.protocol.defense, features, step.generator, step.state)

    def backward(self, weights: Tensor, batch: Records, error: Tensor, step: Step) -> Tensor:
        """Return the gradient of the client's layers, from the server's `error` at the cut."""
        network = self.network
        with self._as_client(weights, step) as start:
            features, extra = network.encode(batch)
        # The noise has no gradient, so the error passes through it and meets only the clipping.
        task = (self.protocol.defense.expected(features.flatten(1)) * error.flatten(1)).sum()
        weight = network.objective.task_weight if network.objective else 1.0
        trained = [*network.bottom_parameters, *network.all_parameters[len(network.parameters) :]]
        loss = weight * task + extra / step.expected_size
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        shared = self._shared(flatten(gradients), step.state, batch)
        return self._sent(start, shared[None], [step])[0]

    def load_own(self, network: Network, weights: Tensor, state: State) -> Tensor:
        """Give a network these weights and a client's own, and return the model's."""
        if local := self.protocol.recipe.local:
            weights = local.own(weights, state)
        network.load(weights)
        if len(self._first_private):
            network.private.copy_(state.get(_PRIVATE, self._first_private))
        if network.objective is not None:
            network.objective.recall(state)
        return weights

    @cached_property
    def _gradient(self) -> GradientFunction:
        clipping = self._clipping
        return clipping.gradient_function(self.network) if clipping else self._unclipped

    def _unclipped(self, batch: Records, step: Step) -> Tensor:
        network, links = self.network, self.protocol.defense.on_step
        for link in links:
            batch = link.batch(network, batch, step.generator)
        gradient = network.gradient(network.loss(batch) / self._size(batch, step))
        for link in links:
            gradient = link.gradient(network, batch, gradient)
        return gradient

    def _split_message(self, weights: Tensor, batch: Records, step: Step) -> Tensor:
        """Return the whole model's gradient, as the server has it after a split step."""
        error, top = at_the_server(self.network, self.forward(weights, batch, step), batch)
        return torch.cat([self.backward(weights[: -len(top)], batch, error, step), top])

    def _stacked(
        self,
        stack: Stack,
        weights: Tensor,
        batches: Iterable[tuple[Records, Tensor]],
        steps: Sequence[Step],
        together: bool = False,
    ) -> Tensor:
        """`batches` gives each local step's records, and their shares as [client, record]."""
        recipe, clipping = self.protocol.recipe, self._clipping
        start = recipe.starts(weights, [step.state for step in steps])
        local = LocalSteps(recipe, start, self.protocol.step_size)
        for batch, shares in batches:
            means = stack.gradients(
                local.weights(len(shares)),
                batch,
                shares,
                clipping.contributions_in(batch, shares) if clipping else None,
            )
            if clipping:
                noised = clipping.noised if together else clipping.noised_and_counted
                means = noised(means, steps[: len(means)])
            local.take(_finite(means))
        return self._sent(start, local.total, steps, together)

    def _sent(
        self, start: Tensor, totals: Tensor, steps: Sequence[Step], together: bool = False
    ) -> Tensor:
        """Keep each client's local layers, and defend the rest."""
        defense, local = self.protocol.defense, self.protocol.recipe.local
        if local:
            for row, step in zip(start - self.protocol.step_size * totals, steps, strict=True):
                local.keep(row, step.state)
            local.withheld(totals)
        if not defense.on_message or self.protocol.sharing.activations:  # it is for those
            return totals
        if together and not defense.is_stateful:
            totals = defense.protect(totals, steps[0].generator)
        else:
            for row, step in zip(totals.split(1), steps, strict=True):
                row.copy_(defense.protect(row, step.generator, step.state))
        return local.withheld(totals) if local else totals

    def _side_by_side(
        self, records: Records, batches: Sequence[Ints], steps: Sequence[Step]
    ) -> tuple[Records, Tensor]:
        return padded(records, batches, [*map(self._size, batches, steps)], self.network.device)

    def _size(self, batch: Sized, step: Step) -> int:
        """Return what divides a batch's loss. A Poisson batch's own size would void its proof."""
        by_real_size = self.protocol.recipe.by_epochs and not self._clipping
        return max(len(batch), 1) if by_real_size else step.expected_size

    @contextmanager
    def _as_client(self, weights: Tensor, step: Step) -> Iterator[Tensor]:
        """Make the network this client's, and yield its weights."""
        network, local = self.network, self.protocol.recipe.local
        network.draw_from(step.generator)
        if local:
            received = network.statistics.clone()
            network.statistics.copy_(local.own_statistics(received, step.state))
        yield self.load_own(network, weights, step.state)
        if local:
            local.keep_statistics(network.statistics, received, step.state)

    def _predicted(self, batch: Records) -> Tensor:
        with self.network.predicting():
            return self.network.encode(batch)[0].flatten(1)

    def _shared(self, gradient: Tensor, state: State, replayed: Records | None) -> Tensor:
        """Spend the private part of a gradient on the private weights, and return the rest."""
        network, private = self.network, self.network.private
        if not len(private):
            return _finite(gradient)
        direction = adam.private_direction(_finite(gradient)[-len(private) :], state)
        private -= self._step_sizes * direction
        # These steps are not clipped, so they would void a proof that rests on clipping.
        if replayed is not None and network.objective is not None and not self._clipping:
            network.objective.replay(network.latest_features, replayed, state, "replay")
        state[_PRIVATE] = private.clone()
        return gradient[: -len(private)]


class SurrogateTrainer(Trainer):
    """The trainer that imitates an app's clients. One batch is all of a client's records."""

    sums_records, cuts_batches = False, True

    def stack(self, example: Records) -> None:
        return None

    def replies(
        self,
        weights: Tensor,
        statistics: Tensor | None,
        records: Records,
        batches: Sequence[Sequence[Ints]],
        steps: Sequence[Step],
    ) -> Uploads:
        surrogate, seeds = self.protocol.surrogate, [*map(_seed, steps)]
        assert surrogate is not None
        clients, scale = [rows for rows, *_ in batches], self.protocol.scale
        if (updates := surrogate.side_by_side(weights, records, clients, seeds)) is not None:
            return Uploads(updates.div_(scale))
        replies = [
            surrogate.reply(weights, statistics, records.subset(rows), seed, step.state)
            for rows, seed, step in zip(clients, seeds, steps, strict=True)
        ]
        updates, beside = map(torch.stack, zip(*replies, strict=True))
        return Uploads(updates.div_(scale), beside if beside.shape[1] else None)

    def message(
        self, weights: Tensor, batches: Sequence[Records], step: Step, replay: bool = True
    ) -> Tensor:
        return self.replies(weights, None, batches[0], [[np.arange(len(batches[0]))]], [step])[0][0]


def _seed(step: Step) -> int:
    return int(torch.randint(2**31, (), generator=step.generator, device=step.generator.device))


def at_the_server(network: Network, features: Tensor, batch: Records) -> tuple[Tensor, Tensor]:
    """Return the gradient at the cut, and that of the layers past it."""
    features = features.detach().requires_grad_()
    loss = network.task_loss(features, batch) / len(batch)
    wanted = [features, *network.top.parameters()]
    error, *top = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return error, flatten(top)


def at_cut(
    defense: "Chain", features: Tensor, generator: torch.Generator, state: State | None = None
) -> Tensor:
    """Return the features as the server gets them."""
    return defense.protect(_finite(features.flatten(1)), generator, state).view(features.shape)


def _step_sizes(network: Network) -> Tensor:
    """Return the step size of each private weight."""
    if (objective := network.objective) is None or not len(network.private):
        return network.private
    return flatten(torch.full_like(p, objective.step_size(p)) for p in objective.parameters())


def _finite(values: Tensor) -> Tensor:
    """Return the values if finite. The defense could clip or round a divergence out of sight."""
    if not math.isfinite(torch.linalg.vector_norm(values)):
        raise DivergenceError(
            "its loss diverged (the values are not finite); lower --learning-rate"
        )
    return values
