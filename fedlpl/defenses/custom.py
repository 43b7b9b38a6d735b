"""The bases of a user's own defense: on the message, the batch or the loss, or at the server."""

import inspect
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedlpl.defenses.base import PROBES, LossDefense, MessageDefense, ServerDefense, StepDefense
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.layout import Layout
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError
from fedlpl.models.network import Loss, Network, Objective, Records
from fedlpl.runtime.randomness import torch_rng

_PROBED_CLIENTS = 20

STATE_REMEDY = (
    "to keep something for each client, override protect_with_state(self, messages, generator, "
    "state) in place of protect, and keep tensors in the dict `state`"
)
_PLAIN = (dict, list, set, tuple, int, float, Tensor, np.ndarray)


class CustomDefense(MessageDefense):
    """The base of a user's own defense on the finished message.

    Subclass this and override `protect`, or `protect_with_state`. Annotations are its settings.

    To state a claim for `fedlpl audit`, give it an `epsilon` (nats, for one message against any
    other) and, unless that is 1e-5, a `delta`. Set `gaussian = True` if it claims the whole privacy
    curve of Gaussian noise calibrated to those two.
    """

    def problems(self, plan: Plan) -> Iterator[str]:
        try:
            released = self._probed(plan, times=1)
            yield from hidden_state(self, lambda: self._probed(plan, times=1))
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
        return torch.cat([checked_protect(self, message.clone(), rng) for rng in generators])


class CustomLoss(LossDefense):
    """The base of a user's own penalty on the clients' loss.

    Subclass this and override `penalty`. A setting `hide` names the attributes that it gets.
    """

    may_tie_records = True

    @property
    def hidden(self) -> tuple[str, ...]:
        names = getattr(self, "hide", "")
        return tuple(filter(None, names.split("/") if isinstance(names, str) else names))

    def problems(self, plan: Plan) -> Iterator[str]:
        features = torch.randn(plan.batch_size, plan.width, generator=torch_rng(0, "probe"))
        labels = torch.arange(plan.batch_size) % 2
        batch = Records(features, labels, labels[:, None])
        try:
            _Penalty(self, [0] * len(self.hidden))(features, features, batch)
        except InputError as error:
            yield from error.problems

    @abstractmethod
    def penalty(self, features: Tensor, labels: Tensor, secrets: Tensor) -> Tensor:
        """Return what to add to a batch's mean loss: one number, or one for each record.

        `features` is [record, unit] at `--layer`, and `secrets` is [record, attribute in `hide`].
        """

    def objective(self, layout: Layout) -> Objective:
        return _Penalty(self, [layout.hidden(name).column for name in self.hidden])


class _Penalty(Objective):
    """A `CustomLoss` as an objective, with its answers checked."""

    by_record = False

    def __init__(self, defense: CustomLoss, columns: list[int]) -> None:
        super().__init__()
        self._defense, self._columns = defense, columns

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        if not len(batch):
            return features.sum()
        secrets = batch.labels[:, None] if batch.secrets is None else batch.secrets
        given = features.flatten(1), batch.labels, secrets[:, self._columns]
        value = _called("penalty", self._defense.penalty, *given)
        if not isinstance(value, Tensor) or value.shape not in ((), (len(batch),)):
            raise InputError(
                f"penalty returned {_described(value)}; return one number, or one for each "
                "record, as a tensor"
            )
        return value.mean() * len(batch)


class CustomBatch(StepDefense):
    """The base of a user's own change to each batch before it is trained on, such as MixUp.

    Subclass this and override `transform`. Attacks are scored against the records as they were.
    """

    @abstractmethod
    def transform(
        self, inputs: Tensor, targets: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets to train on, each shaped as it came.

        `targets` is [record, output]: one-hot classes, or else the tags or numbers to predict.
        """

    def batch(self, network: Network, batch: Records, generator: torch.Generator) -> Records:
        loss, targets = batch.loss, batch.targets
        if targets is None:
            with network.predicting():
                classes = network.module(batch.inputs[:1]).shape[1]
            loss, targets = _SoftLoss(loss.weights), one_hot(batch.labels, classes).float()
        given = batch.inputs.clone(), targets.clone()
        match _called("transform", self.transform, *given, generator, noun="inputs"):
            case (Tensor() as inputs, Tensor() as soft) if all(
                (new.shape, new.dtype) == (old.shape, old.dtype)
                for new, old in zip((inputs, soft), given, strict=True)
            ):
                return replace(batch, inputs=inputs.detach(), targets=soft.detach(), loss=loss)
        raise InputError(
            "transform did not return two tensors like those that it got; return inputs, "
            f"{_described(given[0])}, and targets, {_described(given[1])}"
        )


class _SoftLoss(Loss):
    """Cross-entropy against a share of each class."""

    def total(self, outputs: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
        assert targets is not None
        return self.expected(outputs, targets)


class CustomAggregation(ServerDefense):
    """The base of a user's own way to combine a round's messages.

    Subclass this and override `aggregate`. The server sees every message before it does that.
    """

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.by_size:
            yield "aggregate is given no weights for the clients; use --weighting equal"
        shape = min(round(plan.senders), _PROBED_CLIENTS), plan.weights or plan.message_size
        try:
            checked_aggregate(
                self, torch.randn(shape, generator=torch_rng(0, "probe")), torch_rng(0, "probe")
            )
        except InputError as error:
            yield from error.problems


def checked_protect(
    defense: MessageDefense | Chain,
    messages: Tensor,
    generator: torch.Generator,
    state: State | None = None,
) -> Tensor:
    """Call `protect`, with whatever a user's code gets wrong turned into one message."""
    chain = defense if isinstance(defense, Chain) else Chain((defense,))
    shape, dtype = messages.shape, messages.dtype
    released = _called("protect", chain.protect, messages, generator, state)
    if not isinstance(released, Tensor) or (released.shape, released.dtype) != (shape, dtype):
        raise InputError(
            f"protect returned {_described(released)}; return a tensor like its input, {dtype} of "
            f"shape {list(shape)}"
        )
    return released.detach()


def checked_aggregate(
    defense: ServerDefense, messages: Tensor, generator: torch.Generator
) -> Tensor:
    """Call `aggregate`, with whatever a user's code gets wrong turned into one message."""
    step = _called("aggregate", defense.aggregate, messages, generator)
    if not isinstance(step, Tensor) or step.shape != messages.shape[1:]:
        raise InputError(
            f"aggregate returned {_described(step)}; return a tensor like one of its rows"
        )
    return step.detach().to(messages)


def _called(
    name: str, method: Callable[..., object], rows: Tensor, *others: object, noun: str = "messages"
) -> object:
    shape = list(rows.shape)
    try:
        return method(rows, *others)
    except Exception as error:
        raise InputError(
            f"{name} raised {type(error).__name__} on {noun} of shape {shape} ({error}); "
            "fix the class"
        ) from error


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return type(value).__name__


def hidden_state(defense: object, send: Callable[[], Tensor]) -> Iterator[str]:
    """Find state that a plug-in keeps by itself, where all clients would share it.

    Name what changes between two like calls that differ. Noise, or a cache, is no state.
    """
    first, before = send(), _snapshot(defense)
    if torch.equal(first, send()):
        return
    if changed := [name for name, value in _snapshot(defense).items() if before.get(name) != value]:
        yield (
            f"it keeps state in {changed[0]}, which the clients and the attacker would all share, "
            f"and which no checkpoint holds; {STATE_REMEDY}"
        )


def _snapshot(defense: object) -> dict[str, bytes]:
    reachable = {**vars(defense), **(getattr(defense, "__pydantic_private__", None) or {})}
    for kind in type(defense).__mro__:
        if kind.__module__.partition(".")[0] in ("fedlpl", "pydantic", "builtins"):
            continue
        for name, member in vars(kind).items():
            reachable[name] = member
            if inspect.isfunction(member):
                reachable |= {**member.__globals__, **inspect.getclosurevars(member).nonlocals}
                reachable[f"the defaults of {name}"] = member.__defaults__, vars(member)
    values = {}
    for name, value in reachable.items():
        if isinstance(value, _PLAIN) and not name.startswith("__"):
            with suppress(Exception):  # it is never loaded, and need not be whole
                values[name] = pickle.dumps(value)
    return values
