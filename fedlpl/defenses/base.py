"""The Defense contract. A member acts on the loss, the gradient, the message or at the server."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedlpl.defenses.layout import Columns, Layout, SimilarValues
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.projection import Projection
from fedlpl.defenses.proofs import Privacy
from fedlpl.defenses.selection import Selection
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.models.network import Network, Objective, Records
from fedlpl.models.per_sample import Contributions, PerSampleGradients
from fedlpl.runtime.randomness import torch_rng

Epsilon = Annotated[float, Field(ge=1e-3, le=1e3)]
Delta = Annotated[float, Field(ge=1e-12, le=0.1)]
Gain = Annotated[float, Field(ge=1e-3, le=0.99)]
Norm = Annotated[float, Field(ge=1e-6, le=1e6)]

PROBES = 16


class Role(IntEnum):
    """When a defense acts, which fixes its place in a chain."""

    SELECTING = 0
    TRAINING = 1
    ERASING = 2
    MESSAGE = 3
    SERVER = 4


@dataclass(frozen=True)
class ServerNoise:
    """Clipping and noise at the server.

    The server clips each message to `clip`, and adds `multiplier` times that to their sum.
    """

    clip: float
    multiplier: float
    clients: int

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on each coordinate of the sum."""
        return self.multiplier * self.clip


@dataclass(frozen=True)
class TurnRules:
    """What a proof asks of who takes part.

    No client has more than `most` turns, and no round counts with under `fewest` honest ones.
    """

    most: int
    fewest: int


class Defense(BaseModel):
    """What all defenses have. Fields are the keys of `--defense NAME:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    role: ClassVar[Role] = Role.MESSAGE
    usual_strengths: ClassVar[str] = ""  # which `compare` tries, from weak to strong
    gaussian: ClassVar[bool] = False  # it claims the whole privacy curve of Gaussian noise
    slow_imports: ClassVar[tuple[str, ...]] = ()  # loaded before the first round
    optimizer: ClassVar[str | None] = None  # what it trains with, unless the user names one

    @property
    def is_private(self) -> bool:
        """Whether it states a guarantee, which sharing BatchNorm's statistics would void."""
        return type(self).privacy is not Defense.privacy

    @property
    def is_built_in(self) -> bool:
        """What a plug-in says of its own privacy is a claim, and no proof."""
        return type(self).__module__.startswith("fedlpl.")

    @property
    def claimed_epsilon(self) -> object:
        """The epsilon claimed for one release. A user's class may have put anything there."""
        return getattr(self, "epsilon", None)

    def problems(self, plan: Plan) -> Iterator[str]:
        """Say why this defense has no meaning in this run, with the remedy."""
        yield from ()

    def calibrated(self, plan: Plan) -> Self:
        """Return a copy with whatever depends on the run worked out."""
        return self

    def under_clipping(self) -> Self:
        """Return it as it must be in a chain with DP-SGD, or raise an InputError."""
        return self

    def in_words(self) -> Iterator[str]:
        """Yield what the threat model must say of it, each to follow "Under this defense,"."""
        yield from ()

    def assumptions(self) -> Iterator[str]:
        """Yield what its effect rests on, in the same form. Every report of it says these."""
        yield from ()

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """Return what the finished run guarantees its worst-off client, given all their states."""
        return Privacy()


class NoDefense(Defense):
    """Send the message as it is."""


class LossDefense(Defense):
    """Changes the model that clients train, their loss, or which records they keep."""

    role = Role.TRAINING
    may_tie_records: ClassVar[bool] = False

    @property
    def hidden(self) -> tuple[str, ...]:
        """The attributes that it needs in `Records.secrets`."""
        return ()

    def groupings(self, columns: Columns) -> list[SimilarValues]:
        """Return the values of a secret that it treats as alike; attackers are scored on those."""
        return []

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        """Return the model that clients train. Its weights and layers' names stay as they are."""
        return model

    def objective(self, layout: Layout) -> Objective | None:
        """Return what clients add to the task's loss."""
        return None

    def selection(self, layout: Layout) -> Selection | None:
        """Return how a client chooses its records for the run, if its role is to select them."""
        return None


class StepDefense(LossDefense):
    """Changes the batch of each local step, or the gradient that it gives."""

    may_tie_records = True
    prunes: ClassVar[bool] = False  # it sets coordinates to zero, which a search can leave out

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.sharing.activations:
            yield "it changes gradients, and not the activations; use --share gradients"

    def batch(self, network: Network, batch: Records, generator: torch.Generator) -> Records:
        """Return what the client trains on in this batch's place."""
        return batch

    def gradient(self, network: Network, batch: Records, gradient: Tensor) -> Tensor:
        """Return what the client steps along, given that batch's gradient, which it may change."""
        return gradient


class GradientDefense(Defense):
    """Clips per-sample gradients to `clip` and noises their mean, on Poisson batches.

    `contributions`, `noised` and `count` restate `gradient_function`, so that clients can be
    stacked and an attacker can mix many shadow batches from one set of records.
    """

    role = Role.TRAINING
    pools: ClassVar[bool] = False  # all clients draw at one rate, and divide by the mean batch

    if TYPE_CHECKING:
        clip: float

    @property
    @abstractmethod
    def stacks(self) -> bool:
        """Whether that restatement holds."""

    @abstractmethod
    def gradient_function(self, network: Network) -> GradientFunction:
        """Return how a client gets one step's gradient. The network is the function's to keep."""

    @abstractmethod
    def contributions(self, gradients: PerSampleGradients) -> PerSampleGradients:
        """Return what each record adds to a step's sum. Only its scale may change."""

    @property
    def by_person(self) -> bool:
        """Whether a batch is drawn by people, each with all their records."""
        return False

    def contributions_in(self, batch: Records, shares: Tensor) -> Contributions:
        """Return `contributions` for stacked batches, whose `shares` are [client, record]."""
        return self.contributions

    @abstractmethod
    def deviation(self, step: Step) -> float:
        """Return the standard deviation of the noise on each coordinate of a step's mean."""

    def noised(
        self,
        means: Tensor,
        steps: Sequence[Step],
        projection: Projection | None = None,
        draws: int = 1,
    ) -> Tensor:
        """Return rows of mean contributions with their steps' noise, drawn by the first one.

        One step may stand for all. Given a `projection`, the noise is drawn only along it, and is
        the mean of so many `draws`.
        """
        generator = steps[0].generator
        deviations = means.new_tensor([self.deviation(step) for step in steps])[:, None]
        if projection:
            noise = projection.noise(len(means), draws**-0.5, generator)
            return projection(means) + deviations * noise
        return torch.empty_like(means).normal_(generator=generator).mul_(deviations).add_(means)

    def noised_and_counted(self, means: Tensor, steps: Sequence[Step]) -> Tensor:
        """Return the same for real clients, of which each draws for itself and keeps account."""
        noise = torch.empty_like(means)
        for row, step in zip(noise, steps, strict=True):
            row.normal_(generator=step.generator)
            self.count(step)
        deviations = means.new_tensor([self.deviation(step) for step in steps])[:, None]
        return noise.mul_(deviations).add_(means)

    @abstractmethod
    def count(self, step: Step) -> None:
        """Note one more step in the client's state."""

    @abstractmethod
    def message_noise(self, plan: Plan) -> float:
        """Return the standard deviation on each coordinate of a round's sum of gradients."""


class MessageDefense(Defense):
    """Changes the finished message, as it leaves the client."""

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        """Return what is sent. Each row is a message of its own, with its own randomness."""
        return messages

    def protect_projected(
        self, projection: Projection, messages: Tensor, generator: torch.Generator, draws: int = 1
    ) -> Tensor:
        """Return the projection of `protect`, by any way that gives the same distribution.

        It is the mean of so many `draws` of the noise.
        """
        total = self.protect(messages, generator)
        for _ in range(draws - 1):
            total = total + self.protect(messages, generator)
        return projection(total) / draws

    def protect_with_state(
        self, messages: Tensor, generator: torch.Generator, state: State
    ) -> Tensor:
        """Override this in place of `protect` to remember something from round to round.

        The rows are one client's, and `state` is that client's own dict of tensors, at first empty.
        """
        return self.protect(messages, generator)

    def expected(self, messages: Tensor) -> Tensor:
        """Return the mean of `protect`, differentiably: split learning trains through it."""
        return messages

    def message_noise(self, plan: Plan) -> float:
        """Return the standard deviation on each coordinate of a message, to size the steps by."""
        return 0.0

    def relative_variance(self, plan: Plan) -> float:
        """Return, of noise that grows with the message, its squared length over the message's."""
        return 0.0


class ServerDefense(Defense):
    """Changes what the server sees of the messages, or what it makes of them."""

    role = Role.SERVER
    hides_single_messages: ClassVar[bool] = False

    def server_noise(self, plan: Plan) -> ServerNoise | None:
        """Return what the server does after it has seen the messages."""
        return None

    def turn_rules(self) -> TurnRules | None:
        """Return what its proof asks of who takes part."""
        return None

    def aggregate(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        """Return what the server steps along, from a row for each client."""
        return messages.mean(dim=0)

    @property
    def averages(self) -> bool:
        """Whether `aggregate` is the plain mean."""
        return type(self).aggregate is ServerDefense.aggregate


def unequal_weights(plan: Plan) -> Iterator[str]:
    """Say why noise on a sum cannot be sized for this plan, if so."""
    if plan.by_size:
        yield (
            "--weighting size lets a large client move the sum by more than the noise is sized "
            "for; use --weighting equal"
        )


def clipped(rows: Tensor, norm: float, order: int = 2) -> Tensor:
    """Return the rows, each scaled down to at most this norm."""
    lengths: Tensor = rows.norm(order, dim=1, keepdim=True)
    return rows * norm / lengths.clamp(min=norm)


def clipped_projected(projection: Projection, rows: Tensor, norm: float) -> Tensor:
    """Return the projection of the clipped rows, without forming those."""
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return projection(rows) * (norm / lengths.clamp(min=norm))


def probed_noise(
    protect: Callable[[Tensor, torch.Generator], Tensor], plan: Plan, already: float = 0.0
) -> float:
    """Measure the noise that `protect` leaves on a typical message with `already` that much."""
    generator = torch_rng(0, "probe")
    message = plan.message_norm * normalize(torch.randn(1, plan.message_size, generator=generator))
    noisy = (
        message + already * torch.randn(message.shape, generator=generator) for _ in range(PROBES)
    )
    released = torch.cat([protect(rows, generator) for rows in noisy])
    return float(released.double().var(dim=0).mean().sqrt())


class Hiding(LossDefense):
    """A defense against the attributes in `hide`."""

    hide: tuple[str, ...]

    @field_validator("hide", mode="before")
    @classmethod
    def _split_at_slashes(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        names = tuple(dict.fromkeys(name.strip() for name in value.split("/")))
        if not all(names):
            raise ValueError("should name attributes, as in hide=sex or hide=sex/race")
        return names

    @property
    def hidden(self) -> tuple[str, ...]:
        return self.hide
