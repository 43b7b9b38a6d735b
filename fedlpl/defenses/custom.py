"""The base of a user's own defense."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.defenses.base import PROBES, MessageDefense
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.errors import InputError
from fedlpl.runtime.randomness import torch_rng


class CustomDefense(MessageDefense):
    """Subclass this and override `protect`. Annotated attributes are the settings.

    To state a claim for `fedlpl audit`, give it an `epsilon` (nats, for one message against any
    other) and, unless that is 1e-5, a `delta`. Set `gaussian = True` if it claims the whole privacy
    curve of Gaussian noise calibrated to those two. No other hook is public yet.
    """

    def problems(self, plan: Plan) -> Iterator[str]:
        try:
            released = self._probed(plan, times=1)
        except InputError as error:
            yield from error.problems
        else:
            if not released.isfinite().all():
                yield "protect returned NaN or infinity for an ordinary message; fix the class"

    def message_noise(self, plan: Plan) -> float:
        """Measured, so that the step size and the attacker allow for it as they do for ours."""
        return float(self._probed(plan, PROBES).double().var(dim=0).mean().sqrt())

    def _probed(self, plan: Plan, times: int) -> Tensor:
        message = normalize(torch.randn(1, plan.message_size, generator=torch_rng(0, "probe")))
        generators = (torch_rng(0, "probe", call) for call in range(times))
        return torch.cat([checked_protect(self, message.clone(), each) for each in generators])


def checked_protect(
    defense: MessageDefense | Chain, messages: Tensor, generator: torch.Generator
) -> Tensor:
    """`protect`, with whatever a user's code gets wrong turned into one message."""
    shape, dtype = messages.shape, messages.dtype
    try:
        released: object = defense.protect(messages, generator)
    except Exception as error:
        raise InputError(
            f"protect raised {type(error).__name__} on messages of shape {list(shape)} "
            f"({error}); fix the class"
        ) from error
    if not isinstance(released, Tensor):
        found = type(released).__name__
    elif (released.shape, released.dtype) != (shape, dtype):
        found = f"{released.dtype} of shape {list(released.shape)}"
    else:
        return released.detach()
    raise InputError(
        f"protect returned {found}; return a tensor like its input, {dtype} of shape {list(shape)}"
    )
