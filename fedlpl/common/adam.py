"""Adam's update rule, for `--optimizer adam` and for the private heads that a client keeps."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8


def direction(
    gradient: "Tensor",
    mean: "Tensor",
    square: "Tensor",
    step: int,
    betas: tuple[float, float] = (BETA1, BETA2),
    eps: float = EPS,
) -> "Tensor":
    """Return what the weights lose for each unit of the rate, in this step, counted from 1.

    The two moments, `mean` and `square`, are updated in place.
    """
    beta1, beta2 = betas
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    first, second = 1 - beta1**step, (1 - beta2**step) ** 0.5
    # A square root of zero takes a slow path, and many gradients are zero, as a dead unit's is.
    size = square.clamp(min=1e-30).sqrt_().add_(eps * second)
    return mean.div(size).mul_(second / first)


def private_direction(
    gradient: "Tensor", state: dict[str, "Tensor"], name: str = "adam"
) -> "Tensor":
    """Return Adam's next direction, with its moments kept under `name` in a client's state.

    The state gets new tensors, since shadow clients share the old ones.
    """
    moments = state[name].clone() if name in state else gradient.new_zeros(2, len(gradient))
    step = steps_taken(state, name) + 1
    state[name], state[f"{name}-steps"] = moments, gradient.new_full((1,), step)
    return direction(gradient, moments[0], moments[1], step)


def steps_taken(state: dict[str, "Tensor"], name: str = "adam") -> int:
    """Return how many times `private_direction` has stepped under this name."""
    return int(state.get(f"{name}-steps", 0))
