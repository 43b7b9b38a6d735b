"""The contract that every defense keeps. Each hook does nothing until it is overridden."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedlpl.models.network import Network, Records
from fedlpl.models.record_gradients import RecordGradients
from fedlpl.result import Guarantee

Epsilon = Annotated[float, Field(ge=1e-3, le=1e3)]
Delta = Annotated[float, Field(ge=1e-12, le=0.1)]
Norm = Annotated[float, Field(ge=1e-6, le=1e6)]

# What one client remembers from round to round.
State = dict[str, Tensor]


@dataclass(frozen=True)
class Plan:
    """The public facts of a training run."""

    share: str
    clients: int
    rounds: int
    steps: int
    batch_size: int
    fewest_rows: int
    message_size: int

    @property
    def unit(self) -> Literal["message", "record"]:
        """What one row that passes through `Defense.protect` is about."""
        return "message"

    @property
    def releases(self) -> int:
        """The most rows about one unit that a client sends over the whole run."""
        return self.rounds

    @property
    def sampling_rate(self) -> float:
        """The smallest client's, with nothing staged."""
        return min(1.0, self.batch_size / self.fewest_rows)


@dataclass(frozen=True)
class Step:
    """What a client has at hand for one gradient, besides the batch."""

    expected_size: int
    sampling_rate: float
    generator: torch.Generator
    state: State


@dataclass(frozen=True)
class Privacy:
    """What is proved. `gain_bound` maps a secret's number of values to bits, for one message."""

    guarantees: Sequence[Guarantee] = ()
    unprotected: Sequence[str] = ()
    gain_bound: Callable[[int], float] | None = None
    bound_covers: str | None = None


@dataclass(frozen=True)
class ServerNoise:
    """The server clips each message to `clip`, and adds `multiplier` times that to their sum."""

    clip: float
    multiplier: float
    clients: int


GradientFunction = Callable[[Records, Step], Tensor]


class Defense(BaseModel):
    """Fields are the keys of `--defense NAME:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    poisson_batches: ClassVar[bool] = False
    slow_imports: ClassVar[tuple[str, ...]] = ()  # workers load these while they would be idle

    def problems(self, plan: Plan) -> Iterator[str]:
        """Why this defense has no meaning in this run, with the remedy."""
        yield from ()

    def calibrated(self, plan: Plan) -> Self:
        """A copy with whatever depends on the run worked out."""
        return self

    def gradient_function(self, network: Network) -> GradientFunction:
        """How a client gets one step's gradient. The network is the function's to keep."""
        return lambda batch, step: network.gradient(network.loss(batch) / step.expected_size)

    def contributions(self, gradients: RecordGradients) -> RecordGradients:
        """What each record adds to a step's sum.

        With `noised_sums`, this restates `gradient_function` so that an attacker can mix many
        shadow batches from one set of records. Override the three together.
        """
        return gradients

    def noised_sums(self, sums: Tensor, generator: torch.Generator) -> Tensor:
        return sums

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        """What leaves the client. Each row is a message of its own, with its own randomness."""
        return messages

    def message_noise(self, plan: Plan) -> float:
        """The deviation of the noise on each coordinate of a message, to size the steps by."""
        return 0.0

    def server_noise(self, plan: Plan) -> ServerNoise | None:
        """What the server does after it has seen the messages."""
        return None

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """What the finished run guarantees its worst-off client, given every client's state."""
        return Privacy()


class NoDefense(Defense):
    """Send the message as it is."""
