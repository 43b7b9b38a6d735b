"""Censoring: teach the encoder to leave an attribute out, or erase it later. Nothing is proved."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm, linear

from fedlpl.common import adam
from fedlpl.common.words import counted
from fedlpl.defenses.base import Hiding, LossDefense, Role
from fedlpl.defenses.layout import Hidden, Layout
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.turn import State
from fedlpl.errors import InputError
from fedlpl.models.network import Objective, Records, Saturating, flatten
from fedlpl.models.random_layers import Sampled, followed_by
from fedlpl.runtime.randomness import torch_rng

_RADIUS, _MAX_RADIUS = 3.0, 24.0
_REACH, _USUAL_INPUTS = 4.0, 128
_SATURATED = 2.0  # here tanh has 96% of its bound, and still 7% of its slope
_STEPS_TO_HOLD = 30  # by which the MLP's output weights have grown enough to hold the code

_MAX_VALUES_REPLAYED = 2**20  # by one client

Weight = Annotated[float, Field(ge=0, le=1e3)]
Share = Annotated[float, Field(ge=0, lt=1)]

_WIDEST = 4096  # the second moments of as many numbers take 134 MB


class Narrow(LossDefense):
    """A narrow code: the cut layer gives only a few bounded numbers.

    By itself it is the control for censoring, which trains in the same way and adds an adversary.

    Attributes:
        width: How many numbers. By default one for each class, and at least 2. With 0 the whole
            layer is kept, as a convolution is unless you give a number of channels.
    """

    usual_strengths = "width=16/4/2/1"
    optimizer = "adam:beta1=0.5,weight_decay=0.0001,schedule=cosine"

    width: Annotated[int, Field(ge=0, le=65_536)] | None = None

    def code_width(self, layout: Layout) -> int:
        """Return how many of the layer's units or channels are kept, or 0 if it is left alone."""
        units, *extent = layout.shape(layout.cut)
        usual = 0 if extent else max(2, layout.label.values)
        width = usual if self.width is None else self.width
        return width if width < units else 0

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        if not (width := self.code_width(layout)):
            return model
        units, size = layout.shape(layout.cut)[0], radius(layout)
        if any(isinstance(layer, Code) for layer in model.modules()):  # by an earlier link
            return followed_by(model, layout.cut - 1, Code(torch.eye(units, width) / size, size))
        signs = 2 * torch.randint(2, (units, width), generator=torch_rng(0, "code")) - 1
        # Adam moves all the units at once, and the further the more inputs each has. Any larger,
        # and their sum saturates the tanh for good.
        damping = min(1.0, _USUAL_INPUTS / layout.width(layout.cut - 1)) ** 0.5
        scale = damping * min(_REACH / units, units**-0.5)
        return followed_by(model, layout.cut - 1, Code(scale * signs, size))


def radius(layout: Layout) -> float:
    """Return the bound of a code's numbers, at which small output weights give large enough logits.

    Any less, and the code saturates just to say how common each of many classes is.
    """
    return layout.stretch * min(_RADIUS * max(layout.label.values - 1, 1), _MAX_RADIUS)


class Code(Saturating):
    """A fixed projection and a tanh, padded with zeros so that the model keeps its weights' shapes.

    Unbounded, the encoder could outrun an adversary by growing.
    """

    def __init__(self, projection: Tensor, bound: float) -> None:
        super().__init__()
        self.bound = bound
        # Not a buffer, which would be shared as one of BatchNorm's statistics.
        self.projection = projection

    def forward(self, features: Tensor) -> Tensor:
        units, width = self.projection.shape
        code = self.bound * torch.tanh(self._projected(features))
        return nn.functional.pad(code, (0, units - width)).movedim(-1, 1)

    def excess(self, inputs: Tensor) -> Tensor:
        return (self._projected(inputs).abs() - _SATURATED).relu().square().sum()

    def _projected(self, features: Tensor) -> Tensor:
        return features.movedim(1, -1) @ self.projection.to(features)


@dataclass(frozen=True)
class AdversaryDesign:
    """An adversary's shape and training. It reads a `code` of that width, or else all `inputs`."""

    inputs: int
    code: int = 0
    radius: float = 1.0  # of the code
    depth: int = 1
    units: int = 64
    sees_label: bool = False
    rate: float = 0.01
    steps: int = 1
    memory: int = 0


class Adversary(nn.Module):
    """Predicts several attributes from the features, with one softmax each.

    It learns from detached features, and the encoder from its detached weights. So one summed
    loss trains both sides, and each layer is called once, as Opacus needs. One that sees the label
    adds its logits to log P(attribute | label), and so learns only what the features add.
    """

    shares: Tensor
    priors: Tensor

    def __init__(
        self, design: AdversaryDesign, attributes: Sequence[Hidden], balanced: bool
    ) -> None:
        super().__init__()
        self.design = design
        self.columns = [attribute.column for attribute in attributes]
        self.sizes = [len(attribute.frequencies) for attribute in attributes]
        priors = torch.cat([attribute.by_label.log() for attribute in attributes], dim=1)
        self.register_buffer("priors", priors if design.sees_label else torch.zeros_like(priors))
        inputs = design.inputs + len(priors) if design.sees_label else design.inputs
        widths = [inputs, *[design.units] * design.depth]
        self.layers = nn.ModuleList(map(nn.Linear, widths, [*widths[1:], sum(self.sizes)]))
        # Unbalanced, a head that is told nothing predicts the prior, not the uniform.
        weighs = balanced and not design.sees_label
        shares = [
            balancing(attribute.frequencies) if weighs else torch.ones_like(attribute.frequencies)
            for attribute in attributes
        ]
        self.register_buffer("shares", torch.cat(shares))

    def own_loss(self, features: Tensor, labels: Tensor, codes: Tensor) -> Tensor:
        """Return the loss that trains the adversary, and leaves the encoder alone."""
        return self.errors(self._logits(self._read(features.detach()), labels), codes)

    def frozen_logits(self, features: Tensor, labels: Tensor) -> Sequence[Tensor]:
        """Return its logits in a form that trains the encoder, and leaves it alone."""
        return self._logits(self._read(features), labels, frozen=True)

    def blind_logits(self, labels: Tensor) -> Sequence[Tensor]:
        """Return what it would learn to say if the features told it nothing."""
        return torch.split(self.priors[labels], self.sizes, dim=1)

    def errors(self, logits: Sequence[Tensor], codes: Tensor) -> Tensor:
        """Return the cross-entropy, summed over the records and averaged over the attributes."""
        parts = zip(logits, self.columns, self.shares.split(self.sizes), strict=True)
        return mean([cross_entropy(x, codes[:, c], w, reduction="sum") for x, c, w in parts])

    def replay(
        self, features: Tensor, labels: Tensor, codes: Tensor, state: State, name: str
    ) -> None:
        """Take its further steps, on this batch and the client's latest records before it.

        On one small batch alone it would fit noise, and lag behind the encoder.
        """
        design = self.design
        if design.steps == 1 or not len(labels):
            return
        rows = [self._read(features), labels, codes]
        if room := min(design.memory, _MAX_VALUES_REPLAYED // design.inputs):
            for place, fresh in enumerate(rows):
                key = f"{name} rows {place}"
                rows[place] = torch.cat([state[key], fresh]) if key in state else fresh
                state[key] = rows[place][-room:].clone()
        inputs, labels, codes = rows
        parameters = list(self.parameters())
        for _ in range(design.steps - 1):
            loss = self.errors(self._logits(inputs, labels), codes) / len(labels)
            gradient = flatten(torch.autograd.grad(loss, parameters))
            change = design.rate * adam.private_direction(gradient, state, f"{name} adam")
            pieces = change.split([parameter.numel() for parameter in parameters])
            for parameter, piece in zip(parameters, pieces, strict=True):
                parameter.data.sub_(piece.view_as(parameter))

    def _read(self, features: Tensor) -> Tensor:
        code = self.design.code
        return (
            features[:, :code].flatten(1) / self.design.radius if code else standardized(features)
        )

    def _logits(self, rows: Tensor, labels: Tensor, frozen: bool = False) -> Sequence[Tensor]:
        if self.design.sees_label:
            classes = torch.arange(len(self.priors), device=rows.device)
            rows = torch.cat([rows, (labels[:, None] == classes).to(rows)], dim=1)
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Linear)
            rows = rows.relu() if depth else rows
            weights = layer.weight.detach(), layer.bias.detach()
            rows = linear(rows, *weights) if frozen else layer(rows)
        return torch.split(rows + self.priors[labels], self.sizes, dim=1)


def standardized(features: Tensor) -> Tensor:
    """Standardize each record, so that the encoder cannot win by growing or by shrinking."""
    rows = features.flatten(1)
    return layer_norm(rows, rows.shape[1:], eps=1e-3)


def balancing(frequencies: Tensor) -> Tensor:
    """Return weights with a mean of one, under which every value that occurs counts the same."""
    occurs = frequencies > 0
    return (frequencies * occurs.sum()).reciprocal().where(occurs, 0)


def divergence(logits: Tensor, target: Tensor | None = None) -> Tensor:
    """Return the KL divergence between two softmaxes, summed over the records.

    Both are given as logits. The default `target` is uniform.
    """
    logs = logits.log_softmax(dim=1)
    aim = -math.log(logits.shape[1]) if target is None else target.log_softmax(dim=1)
    return (logs.exp() * (logs - aim)).sum()


def mean(terms: Sequence[Tensor]) -> Tensor:
    """Return the mean of some losses."""
    return torch.stack(list(terms)).mean()


class Adversarial(Hiding, Narrow):
    """Censoring against an adversary that each client keeps to itself.

    Attributes:
        hide: The columns or rules to hide, as in `sex/race`. A number is cut at its median.
        weight: The weight w of the adversary's term.
        label: Whether the adversary sees the task's label, as the attacker does. The papers'
            adversaries do not.
        depth, units: The number and the width of the adversary's hidden layers.
        steps, rate: The adversary's Adam steps for each of the encoder's, and their size. Under
            `dp-sgd` it takes one, since only that one is clipped.
        memory: How many of the client's latest codes are replayed in all but the first step.
        warmup: The share of a client's steps over which the weight rises from 0. Unless it is
            given, a restrained code gets at least 30 steps times `--code-stretch`.
    """

    weight: float
    label: bool = True
    depth: Annotated[int, Field(ge=0, le=8)] = 2
    units: Annotated[int, Field(ge=1, le=1024)] = 64
    rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    steps: Annotated[int, Field(ge=1, le=100)] = 3
    memory: Annotated[int, Field(ge=0, le=100_000)] = 224
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.2

    def under_clipping(self) -> Self:
        if self.steps > 1 and "steps" in self.model_fields_set:
            raise InputError(
                "an adversary's further steps are neither clipped nor noised, which would void the "
                "guarantee of DP-SGD; leave out steps"
            )
        return self.model_copy(update={"steps": 1, "memory": 0})

    def in_words(self) -> Iterator[str]:
        yield (
            f"each client keeps an adversary of its own, which takes {counted(self.steps, 'step')} "
            "for each of the encoder's, and nothing is sent for it. It shapes the gradients of "
            "the training, which the server sees"
        )

    def warmup_steps(self, layout: Layout) -> float:
        """Return the steps over which its weight rises. By default a restrained code gets longer.

        The task holds the code through a few output weights, which may start near 0. At a lower
        rate they take longer to grow.
        """
        steps = self.warmup * layout.steps
        if "warmup" in self.model_fields_set or not (layout.restraint and self.code_width(layout)):
            return steps
        return max(steps, min(_STEPS_TO_HOLD * layout.stretch, layout.steps))

    def design(self, layout: Layout) -> AdversaryDesign:
        """Return the shape and the training of its adversary, for this model."""
        code, (units, *extent) = self.code_width(layout), layout.shape(layout.cut)
        training = self.model_dump(include={"depth", "units", "rate", "steps", "memory"})
        inputs = (code or units) * math.prod(extent)
        return AdversaryDesign(inputs, code, radius(layout), sees_label=self.label, **training)


class AdversarialObjective(Objective):
    """What the objectives with an `adversary` for the secrets share: its steps and the warm-up.

    The quickest way to beat an adversary is to move all codes into the same corner. There the task
    has no gradient to bring them back, so the `restraint` grows with the adversary's weight.
    """

    adversary: Adversary

    def __init__(self, layout: Layout, defense: Adversarial) -> None:
        super().__init__()
        self._full_weight, self._warmup = defense.weight, defense.warmup_steps(layout)
        self._restraint = layout.restraint
        self.recall({})

    def step_size(self, parameter: nn.Parameter) -> float:
        return self.adversary.design.rate

    def recall(self, state: State) -> None:
        warmed = adam.steps_taken(state) / self._warmup if self._warmup >= 1 else 1.0
        self.weight = self._full_weight * min(warmed, 1.0)
        self.restraint = self._restraint * self.weight

    def replay(self, features: Tensor, batch: Records, state: State, name: str) -> None:
        assert batch.secrets is not None
        self.adversary.replay(features, batch.labels, batch.secrets, state, name)


class Opposed(AdversarialObjective):
    """The objective of plain adversarial censoring.

    The adversary learns the secrets, and the encoder makes it wrong, or else unsure.
    """

    def __init__(
        self, layout: Layout, defense: Adversarial, task_weight: float, unsure: bool
    ) -> None:
        super().__init__(layout, defense)
        attributes = [layout.hidden(name) for name in defense.hide]
        self.adversary = Adversary(defense.design(layout), attributes, balanced=unsure)
        self.task_weight, self.unsure = task_weight, unsure

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        assert batch.secrets is not None
        adversary, labels = self.adversary, batch.labels
        logits = adversary.frozen_logits(features, labels)
        if self.unsure:
            term = mean(list(map(divergence, logits, adversary.blind_logits(labels))))
        else:
            term = -adversary.errors(logits, batch.secrets)
        return self.weight * term + adversary.own_loss(features, labels, batch.secrets)


class GradientReversal(Adversarial):
    """Gradient reversal (Raff and Sylvester): the task's loss, less w times the adversary's."""

    usual_strengths = "weight=0/1/10/100"

    weight: Weight = 1.0

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, task_weight=1.0, unsure=False)


class MlArl(Adversarial):
    """Censoring that makes an adversary wrong (Xie et al.).

    The loss is 1 − w times the task's, less w times the adversary's, for a w below 1.
    """

    usual_strengths = "weight=0/0.5/0.9/0.99"

    weight: Share = 0.5

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, 1 - self.weight, unsure=False)


class MaxEnt(Adversarial):
    """Censoring that makes an adversary unsure (Roy and Boddeti).

    The loss is 1 − w times the task's, plus w times the KL divergence of the adversary's prediction
    from the secret's frequencies for that label, for a w below 1.
    """

    usual_strengths = "weight=0/0.7/0.9/0.99"

    weight: Share = 0.7

    def objective(self, layout: Layout) -> Objective:
        return Opposed(layout, self, 1 - self.weight, unsure=True)


class Bottleneck(Objective):
    """The divergence of each record's Gaussian from its label's, whose mean the client learns."""

    def __init__(self, width: int, classes: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.means = nn.Linear(classes, width, bias=False)
        nn.init.zeros_(self.means.weight)

    def forward(self, below: Tensor, features: Tensor, batch: Records) -> Tensor:
        labels = torch.arange(self.means.in_features, device=features.device)
        centers: Tensor = self.means((batch.labels[:, None] == labels).to(features))
        # The features are a sample, whose own noise adds one to each square on average.
        return self.weight * ((features.flatten(1) - centers).square() - 1).sum() / 2


class Ceb(LossDefense):
    """Fischer's conditional entropy bottleneck: squeeze out all that the label does not need.

    It needs no secret, and always sends a sample, never the mean.

    Attributes:
        weight: Multiplies the KL divergence of N(code, I) from N(the label's mean, I).
    """

    usual_strengths = "weight=0/0.02/0.1/0.5"

    weight: Weight = 0.0005

    def adapted(self, model: nn.Sequential, layout: Layout) -> nn.Sequential:
        return followed_by(model, layout.cut - 1, Sampled())

    def objective(self, layout: Layout) -> Objective:
        return Bottleneck(layout.width(layout.cut), layout.label.values, self.weight)


class Leace(Hiding):
    """LEACE (Belrose et al.): the least affine edit that leaves no linear trace of an attribute.

    It is for activations that are sent after training, from a layer up to 4,096 wide. It is fitted
    on moments that the clients send unprotected, and stops only linear attackers that lack the
    label.

    Attributes:
        hide: The attributes to erase.
    """

    role = Role.ERASING

    def problems(self, plan: Plan) -> Iterator[str]:
        if not plan.sharing.activations or plan.sharing.split:
            yield (
                "leace is fitted after training, and does nothing for what is sent before; "
                "use --share activations with --setting inference, or censor with maxent"
            )
        elif plan.message_size > _WIDEST:
            yield (
                f"leace needs the covariance of the layer's {plan.message_size:,} numbers, and "
                f"takes at most {_WIDEST:,}; choose a narrower --layer"
            )
