"""Local DP with Gaussian noise: the whole message is clipped and noised as a single sample."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from fedlpl.defenses.base import Defense, Delta, Epsilon, Norm, Plan, Privacy, State, clipped
from fedlpl.defenses.opacus_tools import SLOW_IMPORTS, private_optimizer
from fedlpl.result import Guarantee
from fedlpl.theory import gaussian


class GaussianLdp(Defense):
    """Opacus's clipping and noise on the whole message; `epsilon` is for one message."""

    slow_imports = SLOW_IMPORTS

    epsilon: Epsilon = 2.0
    delta: Delta = 1e-5
    clip: Norm = 0.1

    @cached_property
    def separation(self) -> float:
        return gaussian.separation_for(self.epsilon, self.delta)

    @property
    def noise_multiplier(self) -> float:
        # Two clipped messages can be twice the norm apart; Opacus's own calibration assumes once.
        return 2 / self.separation

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        holder = torch.nn.Parameter(messages.new_empty(messages.shape[1]))
        optimizer = private_optimizer([holder], self.noise_multiplier, self.clip)
        optimizer.generator = generator
        released = torch.empty_like(messages)
        for row, message in enumerate(messages):
            holder.grad_sample = message[None]  # type: ignore[attr-defined]
            optimizer.pre_step()
            released[row] = holder.grad  # type: ignore[assignment]
            holder.summed_grad = None  # type: ignore[attr-defined]
        return released

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.clip)

    def message_noise(self, plan: Plan) -> float:
        return self.noise_multiplier * self.clip

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        whole_run = gaussian.epsilon_at(self.delta, self.separation * math.sqrt(plan.releases))
        guarantee = partial(Guarantee, unit=plan.unit, neighbors="replace", delta=self.delta)
        secret = "secret with that many values" if plan.game == "record" else "yes-or-no secret"
        return Privacy(
            guarantees=[
                guarantee(scope="message", epsilon=self.epsilon),
                guarantee(scope="run", epsilon=whole_run),
            ],
            gain_bound=partial(gaussian.gain_bound_bits, self.separation),
            bound_covers=f"a {secret} in one message",
        )
