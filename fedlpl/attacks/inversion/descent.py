"""Optimizers for many independent restarts at once. The first axis is the restart.

Torch's own would share a line search and a curvature estimate among the restarts. Nothing here
reads a value back before the end, so a GPU never waits.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedlpl.errors import DivergenceError

Loss = Callable[[Tensor], Tensor]

_DECAY = 0.9
_HISTORY_SIZE = 20
_MAX_SETBACK = 3.0  # times the loss before it


class Descent(NamedTuple):
    """Where each restart of a search ended, with its last loss and its first."""

    points: Tensor
    losses: Tensor
    first_losses: Tensor

    def sound(self) -> "Descent":
        """The restarts that got somewhere. With none, a low score would pass for privacy."""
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
