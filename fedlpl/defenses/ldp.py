"""Local DP: each client clips and randomizes its whole message, as a single sample.

`GaussianLdp` adds Gaussian noise. The others are pure: unbiased estimates of the clipped message,
each with its exact maximal leakage.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import ClassVar

import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.defenses.base import (
    Delta,
    Epsilon,
    MessageDefense,
    Norm,
    clipped,
    clipped_projected,
)
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.proofs import Privacy, local_proof
from fedlpl.defenses.turn import State
from fedlpl.theory import gaussian, mechanisms
from fedlpl.theory.curves import ClippedGaussian, Pure

_MAX_VALUES_AT_ONCE = 2**20  # keeps the working copies small, however many rows there are

_privunit_parameters = lru_cache(maxsize=256)(mechanisms.privunit_parameters)


class GaussianLdp(MessageDefense):
    """Local DP: each client clips its whole message, and adds Gaussian noise.

    Gaussian noise has no pure ε, so its bound is for a secret with a stated number of values.

    Attributes:
        epsilon: The budget for one message against any other.
        clip: The L2 norm to which a message is clipped.
    """

    usual_strengths = "epsilon=8/4/2"
    gaussian = True

    epsilon: Epsilon = 2.0
    delta: Delta = 1e-5
    clip: Norm = 0.1

    @cached_property
    def separation(self) -> float:
        """Gaussian DP's μ for one message."""
        return gaussian.separation_for(self.epsilon, self.delta)

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over the clipping norm."""
        # Two clipped messages can be twice the norm apart; Opacus's own calibration assumes once.
        return 2 / self.separation

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        lengths = torch.linalg.vector_norm(messages, dim=1, keepdim=True)
        factors = (self.clip / (lengths + 1e-6)).clamp(max=1.0)
        noise = messages.new_empty(messages.shape)
        noise.normal_(0, self.noise_multiplier * self.clip, generator=generator)
        return noise.addcmul_(messages, factors)

    def protect_projected(
        self, projection: Projection, messages: Tensor, generator: torch.Generator, draws: int = 1
    ) -> Tensor:
        deviation = self.noise_multiplier * self.clip / math.sqrt(draws)
        noise = projection.noise(len(messages), deviation, generator)
        return noise + clipped_projected(projection, messages, self.clip)

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.clip)

    def message_noise(self, plan: Plan) -> float:
        return self.noise_multiplier * self.clip

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        def curve(messages: int) -> ClippedGaussian:
            return ClippedGaussian(self.separation * math.sqrt(messages))

        secret = "secret with that many values" if plan.per_record else "yes-or-no secret"
        covered = f"a {secret} in one message"
        return Privacy([local_proof(plan, self.epsilon, self.delta, curve, covered)])


class PureLdp(MessageDefense):
    """The base of mechanisms with a pure epsilon.

    A subclass works in the unit ball of its own norm.

    Attributes:
        epsilon: The budget for one message, with δ = 0. The bound that follows is the mechanism's
            exact maximal leakage, which covers every attribute.
    """

    delta: ClassVar[float] = 0.0
    norm_order: ClassVar[int]

    epsilon: Epsilon = 2.0
    clip: Norm

    @abstractmethod
    def leakage_bits(self, size: int) -> float:
        """Return the maximal leakage of one message of this many coordinates."""

    @abstractmethod
    def _estimates(self, directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
        """A private, unbiased estimate of each unit row times its length, which is at most 1."""

    @abstractmethod
    def _deviation(self, size: int) -> float:
        """Of one coordinate of the estimate of zero."""

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        released = torch.empty_like(messages)
        rows = max(1, _MAX_VALUES_AT_ONCE // messages.shape[1])
        for start in range(0, len(messages), rows):
            directions, norms = _polar(messages[start : start + rows], self.norm_order)
            estimates = self._estimates(directions, (norms / self.clip).clamp(max=1), generator)
            released[start : start + rows] = estimates * self.clip
        return released

    def expected(self, messages: Tensor) -> Tensor:
        return clipped(messages, self.clip, self.norm_order)

    def message_noise(self, plan: Plan) -> float:
        return self.clip * self._deviation(plan.message_size)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        curve = partial(Pure, self.epsilon, self.leakage_bits(plan.message_size))
        covered = "every attribute, from one message"
        return Privacy([local_proof(plan, self.epsilon, self.delta, curve, covered)])


class RandomizedResponse(PureLdp):
    """Pure local DP that sends one of a message's 2d signed axes, by randomized response.

    The message is clipped in the L1 norm and rounded at random to an axis first. It sends next to
    no signal until ε nears ln 2d.
    """

    norm_order = 1
    usual_strengths = "epsilon=8/4/2"

    clip: Norm = 3.0

    def leakage_bits(self, size: int) -> float:
        return mechanisms.randomized_response_leakage_bits(self.epsilon, 2 * size)

    def _estimates(self, directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
        size = directions.shape[1]
        cumulative = directions.abs().cumsum(dim=1, dtype=torch.float64)
        mark = _uniform(lengths, generator) * cumulative[:, -1:]
        true_axis = torch.searchsorted(cumulative, mark, right=True).clamp(max=size - 1)
        true_symbol = 2 * true_axis + (directions.gather(1, true_axis) < 0)
        any_symbol = (_uniform(lengths, generator) * 2 * size).long()
        # A uniform symbol has mean zero, so it serves both to round a short vector and to lie.
        honest = _uniform(lengths, generator) < lengths * self._honesty(size)
        symbol = torch.where(honest, true_symbol, any_symbol)
        value = (1 - 2 * (symbol % 2)).to(directions) / self._honesty(size)
        return torch.zeros_like(directions).scatter_(1, symbol // 2, value)

    def _deviation(self, size: int) -> float:
        return 1 / self._honesty(size) / math.sqrt(size)

    def _honesty(self, size: int) -> float:
        """The chance of keeping the symbol, rather than drawing one of all 2d afresh."""
        return -math.expm1(-self.epsilon) / (1 + (2 * size - 1) * math.exp(-self.epsilon))


class Laplace(PureLdp):
    """Pure local DP that clips the L1 norm, and adds Laplace noise to every coordinate.

    It needs a large ε on gradients, whose L1 norm is far above their L2 norm.
    """

    norm_order = 1
    usual_strengths = "epsilon=8/4/2"

    clip: Norm = 3.0

    def leakage_bits(self, size: int) -> float:
        return mechanisms.laplace_leakage_bits(self.epsilon, size)

    def _estimates(self, directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
        # Half a step off the generator's grid, so that it is symmetric and never reaches -1.
        centered = 2 * _uniform(directions, generator) - 1 + 2**-53
        noise = centered.abs().neg_().log1p_().copysign_(centered)
        return directions * lengths + noise * (2 / self.epsilon)  # the ball's diameter is 2

    def _deviation(self, size: int) -> float:
        return math.sqrt(2) * 2 / self.epsilon


class Duchi(PureLdp):
    """Pure local DP that sends a point of a sphere, more often on the message's side.

    It is by Duchi, Jordan and Wainwright, and clips the L2 norm. One message never leaks a whole
    bit, so it has almost no use for an ε above 4.
    """

    norm_order = 2
    usual_strengths = "epsilon=4/2/1"

    clip: Norm = 0.03

    def leakage_bits(self, size: int) -> float:
        return mechanisms.duchi_leakage_bits(self.epsilon)

    def _estimates(self, directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
        poles = _on_the_sphere(directions, lengths, generator)
        points = normalize(_gaussian(poles, generator), dim=1)
        is_near = (points * poles).sum(dim=1, keepdim=True) > 0
        goes_near = _uniform(lengths, generator) >= special.expit(-self.epsilon)
        radius = mechanisms.duchi_radius(self.epsilon, poles.shape[1])
        return points * torch.where(is_near == goes_near, radius, -radius)

    def _deviation(self, size: int) -> float:
        return mechanisms.duchi_radius(self.epsilon, size) / math.sqrt(size)


class PrivUnit(PureLdp):
    """Pure local DP that sends Gaussian noise, tilted along the message.

    This is PrivUnitG, by Asi, Feldman and Talwar. It clips the L2 norm.
    """

    norm_order = 2
    usual_strengths = "epsilon=8/2/1"

    clip: Norm = 0.1

    def leakage_bits(self, size: int) -> float:
        return mechanisms.privunit_leakage_bits(self.epsilon, size)

    def _estimates(self, directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
        poles = _on_the_sphere(directions, lengths, generator)
        tilt = _privunit_parameters(self.epsilon, poles.shape[1])
        along = _tilted(tilt, lengths, generator)
        noise = _gaussian(poles, generator)
        shift = along.to(poles) - (noise * poles).sum(dim=1, keepdim=True)
        return (noise + shift * poles) / tilt.mean

    def protect_projected(
        self, projection: Projection, messages: Tensor, generator: torch.Generator, draws: int = 1
    ) -> Tensor:
        norms = torch.linalg.vector_norm(messages, dim=1, keepdim=True)
        lengths = (norms.double() / self.clip).clamp(max=1).repeat(draws, 1)
        # An empty message has no pole; either way it gives noise alone.
        directions = projection(messages) / norms.where(norms > 0, 1)
        poles = _on_the_sphere(directions.repeat(draws, 1), lengths, generator)
        tilt = _privunit_parameters(self.epsilon, messages.shape[1])
        noise, along_the_pole = projection.noise_beside(poles, generator)
        shift = _tilted(tilt, lengths, generator).to(poles) - along_the_pole
        each: Tensor = (noise + shift * poles).unflatten(0, (draws, -1))
        return each.mean(dim=0) * (self.clip / tilt.mean)

    def _deviation(self, size: int) -> float:
        return math.sqrt((_privunit_parameters(self.epsilon, size).mse + 1) / size)


def _tilted(
    tilt: mechanisms.PrivUnitParameters, like: Tensor, generator: torch.Generator
) -> Tensor:
    """Draw PrivUnit's coordinate along each pole."""
    above = _uniform(like, generator) < tilt.probability
    quantiles = 1 - _uniform(like, generator)
    return torch.where(
        above, -_normal_below(-tilt.threshold, quantiles), _normal_below(tilt.threshold, quantiles)
    )


def _polar(rows: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Unit directions, and a column of norms. A zero row points along the first axis."""
    rows = rows.nan_to_num()  # a NaN that came out would give its input away
    largest = rows.abs().amax(dim=1, keepdim=True)
    scaled = rows / largest.where(largest > 0, 1)  # so that no norm overflows or underflows
    scaled[:, :1] += largest == 0
    norms = torch.linalg.vector_norm(scaled, order, dim=1, keepdim=True, dtype=torch.float64)
    return scaled / norms.to(rows), norms * largest


def _on_the_sphere(directions: Tensor, lengths: Tensor, generator: torch.Generator) -> Tensor:
    """Each direction or its opposite, with the mean kept. That hides the length too."""
    return directions * torch.where(_uniform(lengths, generator) < (1 + lengths) / 2, 1, -1)


def _uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    """In double precision: single precision has no chance below e^-17."""
    return torch.rand(like.shape, generator=generator, dtype=torch.float64, device=like.device)


def _gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def _normal_below(limit: float, quantiles: Tensor) -> Tensor:
    """Quantiles of a standard normal cut off at `limit`, by logarithms since tails underflow."""
    log_chances = quantiles.log().cpu().numpy() + special.log_ndtr(limit)
    return torch.from_numpy(special.ndtri_exp(log_chances)).to(quantiles).clamp(max=limit)
