"""Gradient matching: its losses, its optimizers, and the pooling of its restarts.

Many independent restarts run at once, along the first axis. Torch's own optimizers would share a
line search and a curvature estimate among them. Ours read no value back before the end, so a GPU
never waits.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import vmap

from fedlpl.attacks.client_model import ClientModel, Factors, MessageModel, clipping
from fedlpl.common import adam
from fedlpl.errors import DivergenceError
from fedlpl.modalities.spaces import TOLERANCE, Table, assignment

_TINY = 1e-30
_MAX_RECORDS_FOR_PRODUCTS = 128  # their cost grows with the square of it
_SIGN_SOFTNESS = 0.15  # of the gradient's root mean square

Loss = Callable[[Tensor], Tensor]

_DECAY = 0.9
_BETAS = _DECAY, 0.99
_HISTORY_SIZE = 20
_MAX_SETBACK = 3.0  # times the loss before it


class GradientMatcher:
    """How far candidate batches' gradients are from a message, for all restarts at once.

    A dense layer's gradient is a sum of outer products, one for each record. Inner products of such
    sums need only the factors, which spares building one copy of the weights for every restart.

    Scores candidates of [restart, record, ...], with targets of [restart, record, class].

    `weightings` reweigh dense layers in `cosine`: a gradient g is compared as `left.T @ g @ right`.
    A vector stands for a diagonal. They need a message that kept every coordinate's value.
    """

    def __init__(
        self,
        client: ClientModel,
        message: Tensor,
        recipe: MessageModel,
        weightings: dict[str, Factors] | None = None,
    ) -> None:
        self._client, self._recipe, self._weightings = client, recipe, weightings or {}
        self._factors = _factorable(client, recipe) and _quicker_factored(client)
        self._plain = self._factors and not (recipe.kept or recipe.signs)
        self._matrices = self._weighed(message)
        self._rest = [client.named(message)[name] for name in client.rest]
        self._message = self._by_layer(message) if self._factors or self._weightings else message
        self._square = self._message.square().sum() + _TINY
        self._sent = (self._message != 0).to(message.dtype)
        self._maps = True

    def cosine(self, records: Tensor, targets: Tensor) -> Tensor:
        """Return one minus the cosine, which no clipping of the message can change."""
        if self._plain and records.shape[1] <= _MAX_RECORDS_FOR_PRODUCTS:
            dot, square = self._restarts(self._products, records, targets).T
        else:
            ours = self._as_sent(records, targets)
            dot, square = ours @ self._message, torch.linalg.vector_norm(ours, dim=1).square()
        cosines: Tensor = dot * (square + _TINY).rsqrt() * self._square.rsqrt()
        return 1 - cosines

    def fine_cosine(self, records: Tensor, targets: Tensor) -> Tensor:
        """Return one minus the cosine as a distance, which resolves values under 1e-7 too."""
        ours = torch.nn.functional.normalize(self._as_sent(records, targets), eps=_TINY**0.5)
        return (ours - self._message * self._square.rsqrt()).square().sum(dim=1) / 2

    def squared_distance(self, records: Tensor, targets: Tensor) -> Tensor:
        """Return the squared distance over the message's square, in full to resolve tiny values."""
        ours = self._as_sent(records, targets)
        if self._recipe.signs:
            ours = ours * self._message.abs().max()
        return (ours - self._message).square().sum(dim=1) / self._square

    def _as_sent(self, records: Tensor, targets: Tensor) -> Tensor:
        recipe = self._recipe
        if self._factors:
            ours = self._restarts(self._full_gradients, records, targets)
            ours = recipe.message_clip(ours) if recipe.message_clip else ours
        else:
            ours = self._mapped(records, targets)
            ours = self._by_layer(ours) if self._weightings else ours
        if recipe.kept:
            ours = ours * self._sent
        if recipe.signs:
            length = torch.linalg.vector_norm(ours, dim=1, keepdim=True) + _TINY**0.5
            ours = torch.tanh(ours * (self._sent.sum().sqrt() / (_SIGN_SOFTNESS * length)))
        return ours

    def _weighed(self, messages: Tensor) -> list[Tensor]:
        matrices = {layer: self._client.matrix(messages, layer) for layer in self._client.dense}
        for layer, (left, right) in self._weightings.items():
            matrices[layer] = _through(_through(matrices[layer], right).mT, left).mT.contiguous()
        return list(matrices.values())

    def _by_layer(self, messages: Tensor) -> Tensor:
        """Reorder and reweigh messages as `_full_gradients` lays them out."""
        named = self._client.named(messages)
        pieces = (*self._weighed(messages), *(named[name] for name in self._client.rest))
        return torch.cat([piece.reshape(*messages.shape[:-1], -1) for piece in pieces], dim=-1)

    def _restarts(
        self, work: Callable[[Tensor, Tensor], Tensor], records: Tensor, targets: Tensor
    ) -> Tensor:
        """Run all restarts as one batch if the factors are the whole gradient, or else in turn."""
        if len(records) == 1 or not (self._client.rest or self._client.ties_records):
            return work(records, targets)
        pairs = zip(records.split(1), targets.split(1), strict=True)
        return torch.cat([work(*pair) for pair in pairs])

    def _mapped(self, records: Tensor, targets: Tensor) -> Tensor:
        one = partial(self._client.gradient, recipe=self._recipe)
        if self._maps and len(records) > 1:
            try:
                mapped: Tensor = vmap(one)(records, targets, mapped=True)
                return mapped
            except RuntimeError:  # a user's model may branch on its input, which vmap cannot
                self._maps = False
        return torch.stack([one(*restart) for restart in zip(records, targets, strict=True)])

    def _factored(self, records: Tensor, targets: Tensor) -> tuple[list[Factors], list[Tensor]]:
        factors, rest = self._client.factored(records, targets)
        if (clip := self._recipe.record_clip) is None:
            return factors, rest
        squares = [left.square().sum(dim=2) * right.square().sum(dim=2) for left, right in factors]
        scale = clipping(torch.stack(squares).sum(dim=0), clip)[..., None]
        return [(errors * scale, inputs) for errors, inputs in factors], rest

    def _full_gradients(self, records: Tensor, targets: Tensor) -> Tensor:
        factors, rest = self._factored(records, targets)
        count = records.shape[1]
        pieces = [(errors / count).mT @ inputs for errors, inputs in factors]
        pieces += [whole / count for whole in rest]
        return torch.cat([piece.flatten(1) for piece in pieces], dim=1)

    def _products(self, records: Tensor, targets: Tensor) -> Tensor:
        """Return [restart, 2]: the candidate's gradient times the message, and times itself."""
        factors, rest = self._factored(records, targets)
        terms = [
            torch.stack([(ours * theirs).sum(), ours.square().sum()])[None]
            for ours, theirs in zip(rest, self._rest, strict=True)
        ]
        dense = zip(self._client.dense, factors, self._matrices, strict=True)
        for layer, (errors, inputs), matrix in dense:
            if layer in self._weightings:
                errors, inputs = map(_through, (errors, inputs), self._weightings[layer])
            terms.append(_Products.apply(errors, inputs, matrix))  # type: ignore[no-untyped-call]
        return sum(terms[1:], terms[0])


class _Products(torch.autograd.Function):
    """The product of a gradient dᵀa, of errors d and inputs a, with a matrix and with itself.

    Autograd's backward pass takes twice the work: it cannot see that a Gram matrix is symmetric.
    """

    @staticmethod
    def forward(context: Any, d: Tensor, a: Tensor, matrix: Tensor) -> Tensor:
        through, d_gram, a_gram = a @ matrix.T, d @ d.mT, a @ a.mT
        context.save_for_backward(d, a, matrix, through, d_gram, a_gram)
        return torch.stack([(through * d).sum(dim=(1, 2)), (d_gram * a_gram).sum(dim=(1, 2))], 1)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        d, a, matrix, through, d_gram, a_gram = context.saved_tensors
        of_dot, of_square = gradients[:, :1, None], 2 * gradients[:, 1:, None]
        for_d = (through * of_dot).baddbmm_(a_gram * of_square, d)
        return for_d, (d @ matrix).mul_(of_dot).baddbmm_(d_gram * of_square, a), None


def _through(rows: Tensor, weighting: Tensor) -> Tensor:
    return rows @ weighting if weighting.dim() == 2 else rows * weighting


def _factorable(client: ClientModel, recipe: MessageModel) -> bool:
    """Say whether the message began as one sum of each record's outer products, to scale."""
    apart = recipe.senders > 1 and (client.ties_records or recipe.message_clip is not None)
    clipped = recipe.record_clip is not None and bool(client.rest)
    return bool(client.dense) and not (recipe.steps > 1 or apart or clipped)


def _quicker_factored(client: ClientModel) -> bool:
    """Say whether factors are quicker than `vmap`. On a CPU one image keeps a core busy."""
    pair = client.pair
    return not (client.rest or client.ties_records) or (pair.is_cpu and pair.dim() > 2)


class Descent(NamedTuple):
    """Where each restart of a search ended, with its last loss and its first."""

    points: Tensor
    losses: Tensor
    first_losses: Tensor

    def sound(self) -> "Descent":
        """Return the restarts that got somewhere. With none, a low score would pass for privacy."""
        kept = self.losses.isfinite() & ~(self.losses >= self.first_losses)
        if not kept.any():
            raise DivergenceError(
                "the search diverged: no restart ended below the loss it began with"
            )
        return Descent(self.points[kept], self.losses[kept], self.first_losses[kept])

    def best(self) -> Tensor:
        """Return the point of the sound restart with the least loss."""
        sound = self.sound()
        return sound.points[sound.losses.argmin()]


def constant(progress: float) -> float:
    """A schedule that keeps the full rate."""
    return 1.0


def stepped(progress: float) -> float:
    """A schedule that cuts the rate to a tenth at 3/8, 5/8 and 7/8 (Geiping et al., 2020)."""
    return 0.1 ** sum(progress >= eighths / 8 for eighths in (3, 5, 7))


def annealed(progress: float) -> float:
    """A schedule that falls from 1 to 0 along a cosine."""
    return (1 + math.cos(math.pi * progress)) / 2


def signed_adam(
    loss: Loss,
    start: Tensor,
    steps: int,
    rate: float,
    bounds: tuple[Any, Any],
    schedule: Callable[[float], float] = constant,
    keep_best: bool = False,
) -> Descent:
    """Adam on the sign of the gradient, clamped after every step to two numbers or tensors.

    Every sign has the square 1, so Adam's second moment is 1 and only its momentum is left.
    """
    points, mean = start, torch.zeros_like(start)
    losses, gradients = _evaluated(loss, points)
    best = Descent(points, losses, losses)
    for step in range(1, steps + 1):
        signs = gradients.sign().add_(gradients, alpha=0)  # a sign alone hides a NaN
        mean.lerp_(signs, 1 - _DECAY)
        size = rate * schedule((step - 1) / steps) / (1 - _DECAY**step)
        points = points.sub(mean, alpha=size).clamp_(*bounds)
        losses, gradients = _evaluated(loss, points)
        best = _better(best, points, losses) if keep_best else best
    if keep_best:  # what came before a blow-up is no measure of the attack
        return best._replace(losses=best.losses.where(losses.isfinite(), math.nan))
    return best._replace(points=points, losses=losses)


def annealed_adam(loss: Loss, start: Tensor, steps: int, rate: float) -> Descent:
    """Adam at a rate that falls along a cosine, with no bounds."""
    points, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
    first_losses, gradients = _evaluated(loss, points)
    for step in range(1, steps + 1):
        move = adam.direction(gradients, mean, square, step, _BETAS)
        points = points.sub(move, alpha=rate * annealed((step - 1) / steps))
        losses, gradients = _evaluated(loss, points)
    return Descent(points, losses, first_losses)


def lbfgs(loss: Loss, start: Tensor, steps: int) -> Descent:
    """L-BFGS over [restart, value] with steps of 1, halved after one that blows the loss up."""
    points = start
    losses, gradients = _evaluated(loss, points)
    best = Descent(points, losses, losses)
    scale = 1 / gradients.norm(dim=1, keepdim=True).clamp(min=1e-12)
    size = torch.ones_like(scale)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)
    for _ in range(steps):
        direction, shares = gradients, []
        for move, change, inverse in reversed(history):
            shares.append(inverse * _dot(move, direction))
            direction = direction.addcmul(shares[-1], change, value=-1)
        direction = direction * scale
        for (move, change, inverse), share in zip(history, reversed(shares), strict=True):
            direction = direction.addcmul(share - inverse * _dot(change, direction), move)
        tried, new_gradients = _evaluated(loss, points - size * direction)
        taken = (tried <= _MAX_SETBACK * losses)[:, None]
        move = (-size * direction).where(taken, 0)
        change = (new_gradients - gradients).where(taken, 0)
        curved = (curvature := _dot(move, change)) > 1e-20
        history.append((move, change, (1 / curvature).where(curved, 0)))
        scale = (curvature / _dot(change, change)).where(curved, scale)
        points, gradients = points + move, gradients + change
        losses = tried.where(taken[:, 0], losses)
        size = (size / 2).where(~taken, 1)
        best = _better(best, points, losses)
    return best


def _evaluated(loss: Loss, points: Tensor) -> tuple[Tensor, Tensor]:
    points = points.detach().requires_grad_()
    losses = loss(points)
    return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]


def _better(best: Descent, points: Tensor, losses: Tensor) -> Descent:
    lower = losses < best.losses
    chosen = points.where(lower.view(-1, *[1] * (points.dim() - 1)), best.points)
    return best._replace(points=chosen, losses=losses.where(lower, best.losses))


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(dim=1, keepdim=True)


def aligned(table: Table, restarts: Tensor, reference: int) -> Tensor:
    """Reorder each restart's records to pair with those of the `reference` restart."""
    orders = [assignment(table.costs(restarts[reference], rows))[1] for rows in restarts]
    return torch.stack([rows[order] for rows, order in zip(restarts, orders, strict=True)])


def pooled(table: Table, restarts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median of aligned restarts, as TabLeak does, and each cell's confidence.

    That falls from 1 to 0 as a category's mean softmax gains entropy, or a number variance.
    The two scales differ, so rank the two kinds apart.
    """
    mean = restarts.mean(dim=0)
    entropy = -torch.xlogy(mean, mean).where(~table.numeric, 0) @ table.members
    certainty = 1 - entropy / table.members.sum(dim=0).clamp(min=2).log()
    spread = table.cells(restarts).std(dim=0, correction=0)
    confidence = (1 / (1 + spread / TOLERANCE)).where(table.numeric_columns, certainty)
    return table.nearest(restarts.quantile(0.5, dim=0)), confidence.clamp(0, 1)
