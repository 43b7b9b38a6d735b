"""Local DP with Gaussian noise: the whole message is clipped and noised as a single sample."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedlpl.defenses.base import (
    Delta,
    Epsilon,
    MessageDefense,
    Norm,
    clipped,
    clipped_through,
)
from fedlpl.defenses.lens import Lens
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.proofs import Privacy, local_proof
from fedlpl.defenses.turn import State
from fedlpl.theory import gaussian
from fedlpl.theory.curves import Gaussian


class GaussianLdp(MessageDefense):
    """Clips and noises the whole message, as Opacus does a sample; `epsilon` is for one message."""

    usual_strengths = "epsilon=8/4/2"
    gaussian = True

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
        lengths = torch.linalg.vector_norm(messages, dim=1, keepdim=True)
        factors = (self.clip / (lengths + 1e-6)).clamp(max=1.0)
        noise = messages.new_empty(messages.shape)
        noise.normal_(0, self.noise_multiplier * self.clip, generator=generator)
        return noise.addcmul_(messages, factors)

    def protect_through(self, lens: Lens, messages: Tensor, generator: torch.Generator) -> Tensor:
        noise = lens.noise(len(messages), self.noise_multiplier * self.clip, generator)
        return noise + clipped_through(lens, messages, self.clip)

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.clip)

    def message_noise(self, plan: Plan) -> float:
        return self.noise_multiplier * self.clip

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        def curve(messages: int) -> Gaussian:
            return Gaussian(self.separation * math.sqrt(messages))

        secret = "secret with that many values" if plan.per_record else "yes-or-no secret"
        covered = f"a {secret} in one message"
        return Privacy([local_proof(plan, self.epsilon, self.delta, curve, covered)])
