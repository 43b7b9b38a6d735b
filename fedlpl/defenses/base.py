"""The contract that every defense keeps. Each hook does nothing until it is overridden."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedlpl.defenses.layout import Columns, Grouping, Layout
from fedlpl.defenses.turn import GradientFunction, State, Step
from fedlpl.models.network import Network, Objective
from fedlpl.models.per_sample import PerSampleGradients
from fedlpl.results.simulation import Guarantee
from fedlpl.runtime.randomness import torch_rng

Epsilon = Annotated[float, Field(ge=1e-3, le=1e3)]
Delta = Annotated[float, Field(ge=1e-12, le=0.1)]
Norm = Annotated[float, Field(ge=1e-6, le=1e6)]

PROBES = 16
_MAX_RECORDS = 20_000
_MAX_VALUES_KEPT = 2**27


class Role(IntEnum):
    """When a defense acts, which fixes its place in a chain."""

    TRAINING = 1
    ERASING = 2
    MESSAGE = 3
    SERVER = 4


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
    game: str = "planted"
    split: bool = False
    # The most rows about one unit that a client sent, where that is not one a round.
    counted_releases: int | None = None
    # About how long an undefended message is when training starts.
    message_norm: float = 1.0
    # Where not every client takes part in every round: the mean who do, and one's most rounds.
    mean_senders: float | None = None
    most_turns: int | None = None

    @property
    def senders(self) -> float:
        """How many messages a round averages."""
        return max(self.mean_senders or self.clients, 1)

    @property
    def turns(self) -> int:
        """The most rounds that any one client takes part in."""
        return min(self.most_turns or self.rounds, self.rounds)

    @property
    def unit(self) -> Literal["message", "record"]:
        """What one row that passes through `Defense.protect` is about."""
        return "record" if self.share == "activations" else "message"

    @property
    def releases(self) -> int:
        """The most rows about one unit that a client sends over the whole run."""
        return self.counted_releases or self.turns

    @property
    def most_records(self) -> int:
        """How many of the attacker's records the record game keeps, and of the victims'."""
        kept = self.message_size if self.share == "activations" else 0  # gradients are pooled
        return min(_MAX_RECORDS, _MAX_VALUES_KEPT // max(kept, 1))

    @property
    def sampling_rate(self) -> float:
        """The smallest client's, with nothing staged."""
        return min(1.0, self.batch_size / self.fewest_rows)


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


class Defense(BaseModel):
    """Fields are the keys of `--defense NAME:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    stage: ClassVar[Role] = Role.MESSAGE
    poisson_batches: ClassVar[bool] = False
    slow_imports: ClassVar[tuple[str, ...]] = ()  # loaded before the first round

    @property
    def alters_rows(self) -> bool:
        return type(self).protect is not Defense.protect

    @property
    def is_private(self) -> bool:
        """Whether it states a guarantee, which sharing BatchNorm's statistics would void."""
        return type(self).privacy is not Defense.privacy

    @property
    def sums_records(self) -> bool:
        """Whether `contributions`, `noised` and `count` together do all that its step does."""
        return type(self).gradient_function is Defense.gradient_function

    @property
    def hides_single_messages(self) -> bool:
        return False

    @property
    def hidden(self) -> tuple[str, ...]:
        """The attributes that it needs in `Records.secrets`."""
        return ()

    @property
    def erased(self) -> tuple[str, ...]:
        """Those of them that an eraser, fitted after training, takes out of the activations."""
        return ()

    def problems(self, plan: Plan) -> Iterator[str]:
        """Why this defense has no meaning in this run, with the remedy."""
        yield from ()

    def calibrated(self, plan: Plan) -> Self:
        """A copy with whatever depends on the run worked out."""
        return self

    def groupings(self, columns: Columns) -> list[Grouping]:
        """The values of a secret that it treats as alike, on which attackers are scored too."""
        return []

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        """The model that clients train. Its weights and its layers' names stay as they are."""
        return model

    def objective(self, layout: Layout) -> Objective | None:
        """What clients add to the task's loss."""
        return None

    def gradient_function(self, network: Network) -> GradientFunction:
        """How a client gets one step's gradient. The network is the function's to keep."""
        return lambda batch, step: network.gradient(network.loss(batch) / step.expected_size)

    def contributions(self, gradients: PerSampleGradients) -> PerSampleGradients:
        """What each record adds to a step's sum.

        With `noised` and `count`, this restates `gradient_function`, so that clients can be
        stacked and an attacker can mix many shadow batches from one set of records. It may only
        change each record's scale. Override them together.
        """
        return gradients

    def noised(self, means: Tensor, batch_size: int, generator: torch.Generator) -> Tensor:
        return means

    def count(self, step: Step) -> None:
        """Note one more step in the client's state."""

    def protect(self, messages: Tensor, generator: torch.Generator) -> Tensor:
        """What leaves the client. Each row is a message of its own, with its own randomness."""
        return messages

    def expected(self, messages: Tensor) -> Tensor:
        """The mean of `protect`, differentiably: split learning trains through it."""
        return messages

    def message_noise(self, plan: Plan) -> float:
        """The deviation of the noise on each coordinate of a message, to size the steps by."""
        return 0.0

    def gradient_noise(self, plan: Plan) -> float:
        """The same for what the weights are trained on, which activations are not."""
        return 0.0 if plan.share == "activations" else self.message_noise(plan)

    def relative_variance(self, plan: Plan) -> float:
        """Of noise that grows with the message: its squared length over the message's."""
        return 0.0

    def server_noise(self, plan: Plan) -> ServerNoise | None:
        """What the server does after it has seen the messages."""
        return None

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        """What the finished run guarantees its worst-off client, given every client's state."""
        return Privacy()


def clipped(rows: Tensor, norm: float, order: int = 2) -> Tensor:
    lengths: Tensor = rows.norm(order, dim=1, keepdim=True)
    return rows * norm / lengths.clamp(min=norm)


def probed_noise(defense: Defense, plan: Plan, already: float = 0.0) -> float:
    """The deviation that `protect` leaves on a typical message with `already` that much noise."""
    generator = torch_rng(0, "probe")
    message = plan.message_norm * normalize(torch.randn(1, plan.message_size, generator=generator))
    noisy = (
        message + already * torch.randn(message.shape, generator=generator) for _ in range(PROBES)
    )
    released = torch.cat([defense.protect(each, generator) for each in noisy])
    return float(released.double().var(dim=0).mean().sqrt())


class Hiding(Defense):
    """A defense against the attributes in `hide`."""

    stage = Role.TRAINING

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


class NoDefense(Defense):
    """Send the message as it is."""
