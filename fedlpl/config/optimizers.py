"""What `--optimizer` and `--strategy` name: how a client steps, and how the server does.

Each works on a vector of weights, or on a row for each client, and keeps what it must in `memory`.
"""

import math
import re
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedlpl.common import adam
from fedlpl.config.specs import configured
from fedlpl.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Memory = dict[str, "Tensor"]
Decay = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1e3)]

_ADAM_STEP_SCALE = 100.0  # about one over a gradient's typical coordinate
_RISING_ROUNDS = 20  # Adam's first steps move all weights at once, which can saturate a layer


class _Spec(BaseModel):
    """The frozen, validated keys of a `NAME:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Optimizer(_Spec):
    """Plain SGD. Like its subclasses, it follows the formulas of `torch.optim`."""

    adapts: ClassVar[bool] = False  # it scales each coordinate by its own size

    weight_decay: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    schedule: Literal["constant", "cosine"] = "constant"

    def rate_factor(self, number: int, rounds: int) -> float:
        """Return the share of its step that a round takes. `cosine` rises to 1, then falls to 0.

        >>> cosine = Optimizer(schedule="cosine")
        >>> [round(cosine.rate_factor(n, 300), 2) for n in (1, 20, 151, 300)]
        [0.05, 0.99, 0.5, 0.0]
        """
        if self.schedule == "constant":
            return 1.0
        rise = min(1.0, number / min(_RISING_ROUNDS, rounds / 5))
        return rise * (1 + math.cos(math.pi * (number - 1) / rounds)) / 2

    @property
    def step_scale(self) -> float:
        """About how many times as far as SGD it steps, which divides the default rate."""
        return 1.0

    def noise(self, in_a_gradient: float) -> float:
        """Return what that much noise on a coordinate leaves in a direction, over `step_scale`."""
        return 1 / self.step_scale if self.adapts else in_a_gradient

    def direction(
        self, gradient: "Tensor", weights: "Tensor", memory: Memory, step: int
    ) -> "Tensor":
        """Return what the weights lose in this step, counted from 1, for each unit of the rate."""
        return gradient.add(weights, alpha=self.weight_decay) if self.weight_decay else gradient


class Momentum(Optimizer):
    """SGD with heavy-ball momentum."""

    momentum: Decay = 0.9

    @property
    def step_scale(self) -> float:
        return 1 / (1 - self.momentum)

    def direction(
        self, gradient: "Tensor", weights: "Tensor", memory: Memory, step: int
    ) -> "Tensor":
        gradient = super().direction(gradient, weights, memory, step)
        return _held(memory, "velocity", gradient).mul_(self.momentum).add_(gradient)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with any weight decay added to the gradient."""

    adapts = True

    beta1: Decay = adam.BETA1
    beta2: Decay = adam.BETA2
    eps: Rate = adam.EPS

    @property
    def step_scale(self) -> float:
        return _ADAM_STEP_SCALE

    def direction(
        self, gradient: "Tensor", weights: "Tensor", memory: Memory, step: int
    ) -> "Tensor":
        return self._scaled(super().direction(gradient, weights, memory, step), memory, step)

    def _scaled(self, gradient: "Tensor", memory: Memory, step: int) -> "Tensor":
        mean, square = _held(memory, "mean", gradient), _held(memory, "square", gradient)
        return adam.direction(gradient, mean, square, step, (self.beta1, self.beta2), self.eps)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: Annotated[float, Field(ge=0, le=1e3)] = 0.01

    def direction(
        self, gradient: "Tensor", weights: "Tensor", memory: Memory, step: int
    ) -> "Tensor":
        return self._scaled(gradient, memory, step).add_(weights, alpha=self.weight_decay)


class Strategy(_Spec):
    """FedAvg. Like its subclasses, it follows the formulas of Flower's strategies."""

    def step(self, change: "Tensor", memory: Memory, round_number: int) -> "Tensor":
        """Return what the weights lose, given what the clients' average lost."""
        return change


class FedAvgM(Strategy):
    """FedAvg with momentum at the server (Hsu et al., 2019)."""

    rate: Rate = 0.5
    momentum: Decay = 0.7

    def step(self, change: "Tensor", memory: Memory, round_number: int) -> "Tensor":
        return _held(memory, "server velocity", change).mul_(self.momentum).add_(change) * self.rate


class FedYogi(Strategy):
    """Yogi at the server, on the clients' mean change (Reddi et al., 2021)."""

    rate: Rate = 0.02
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    tau: Rate = 1e-3

    def step(self, change: "Tensor", memory: Memory, round_number: int) -> "Tensor":
        mean = _held(memory, "server mean", change).lerp_(change, 1 - self.beta1)
        square = _held(memory, "server square", change)
        square -= (1 - self.beta2) * self._excess(square, change.square())
        return mean * self._rate(round_number) / (square.sqrt() + self.tau)

    def _excess(self, square: "Tensor", fresh: "Tensor") -> "Tensor":
        return fresh * (square - fresh).sign()

    def _rate(self, round_number: int) -> float:
        return self.rate


class FedAdam(FedYogi):
    """Adam at the server, on the clients' mean change (Reddi et al., 2021)."""

    def _excess(self, square: "Tensor", fresh: "Tensor") -> "Tensor":
        return square - fresh

    def _rate(self, round_number: int) -> float:
        after = round_number + 1  # as Flower counts
        return float(self.rate * (1 - self.beta2**after) ** 0.5 / (1 - self.beta1**after))


OPTIMIZERS = {"sgd": Optimizer, "momentum": Momentum, "adam": Adam, "adamw": AdamW}
STRATEGIES = {"fedavg": Strategy, "fedavgm": FedAvgM, "fedadam": FedAdam, "fedyogi": FedYogi}


def parse_optimizer(spec: str | None) -> Optimizer:
    """Return the optimizer that `--optimizer` names, by default SGD.

    >>> parse_optimizer("adamw:weight-decay=0.1").weight_decay
    0.1
    """
    spec = "sgd" if spec is None else spec
    try:
        if re.search(r"[:,]\s*(lr|rate|learning.rate)\s*=", spec):
            raise InputError("its rate is not among its settings; pass --learning-rate")
        return configured(_spelled(spec), "optimizer", OPTIMIZERS)
    except InputError as error:
        raise InputError(f"--optimizer {spec}: {fault}" for fault in error.problems) from None


def optimizer_name(optimizer: Optimizer) -> str:
    """Return what `--optimizer` calls it.

    >>> optimizer_name(Optimizer()), optimizer_name(AdamW())
    ('sgd', 'adamw')
    """
    return next(name for name, kind in OPTIMIZERS.items() if type(optimizer) is kind)


def parse_strategy(spec: str) -> Strategy:
    """Return the server's strategy that `--strategy` names."""
    try:
        return configured(_spelled(spec), "strategy", STRATEGIES)
    except InputError as error:
        raise InputError(f"--strategy {spec}: {fault}" for fault in error.problems) from None


def _spelled(spec: str) -> str:
    return spec.lower().replace("weight-decay", "weight_decay")


def _held(memory: Memory, name: str, like: "Tensor") -> "Tensor":
    """Return what is remembered, at first zero. Clients at the end may have run out of steps."""
    if name not in memory:
        memory[name] = like.new_zeros(like.shape)
    return memory[name][: len(like)]
