"""A client's message as a differentiable function of its records."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedlpl.models.copies import copy_of
from fedlpl.models.network import Loss, flatten
from fedlpl.models.random_layers import RandomLayer
from fedlpl.models.recurrence import RECURRENT
from fedlpl.models.stages import Seeder, irregular_parameters, stages_of

M = TypeVar("M", bound=nn.Module)
Weights = dict[str, Tensor]
Factors = tuple[Tensor, Tensor]  # [restart, record, unit]: the errors, and the inputs and a 1

_gated = torch.ops.aten.threshold_backward  # the first argument, where the second is above 0


@dataclass(frozen=True)
class MessageModel:
    """How a message was made. It is the mean over `senders`, and over each one's local `steps`.

    `kept` says that small coordinates were dropped, and `signs` that only signs were sent.
    """

    senders: int = 1
    steps: int = 1
    learning_rate: float = 0.0
    record_clip: float | None = None
    message_clip: Callable[[Tensor], Tensor] | None = None
    kept: bool = False
    signs: bool = False


class ClientModel:
    """A frozen copy of the model. Targets are one-hot, or any distribution over the classes.

    `dense` names the layers whose gradient is one outer product a record, in the order they run,
    and `rest` holds all the other weights.
    """

    def __init__(self, model: nn.Module, example: Tensor, loss: Loss | None = None) -> None:
        self._loss = loss or Loss()
        self.model = without_draws(model).requires_grad_(False).train()
        stages, irregular = stages_of(self.model), irregular_parameters(self.model)
        self.ties_records = any(stage.mixes for stage in stages)
        self._users = bool(stages)
        for layer in self.model.modules():
            if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
                layer.dropout = 0.0
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                layer.track_running_stats, self.ties_records = False, True
        self.weights: Weights = dict(self.model.named_parameters())
        self._calls: list[tuple[str, Tensor, Tensor]] = []
        self._overwritten: set[str] = set()
        uses = Counter(id(w) for _, w in self.model.named_parameters(remove_duplicate=False))
        for name, layer in self.model.named_modules():
            weight_ids = [id(weight) for weight in layer.parameters(recurse=False)]
            unshared = [uses[weight_id] for weight_id in weight_ids] == [1, 1]
            if type(layer) is nn.Linear and unshared and irregular.isdisjoint(weight_ids):
                layer.register_forward_hook(partial(self._remember, name))
        other = -example if example.is_floating_point() else example
        self._run(self.model, pair := torch.stack([example, other]))
        calls = Counter(name for name, _, _ in self._calls)
        one_row_a_record = [name for name, inputs, _ in self._calls if inputs.shape[:-1] == (2,)]
        self.dense = [name for name in one_row_a_record if calls[name] == 1]
        self.rest = {
            name: weight
            for name, weight in self.weights.items()
            if name.rpartition(".")[0] not in self.dense
        }
        self._overwritten = {name for name, _, output in self._calls if output._version}
        self._first_input = self.layer_inputs(pair)[self.dense[0]] if self.dense else None
        self.pair = pair
        self._mlp: list[tuple[Tensor, Tensor]] | None = None
        if self._loss.is_plain:
            self._mlp = layers_of(self.model) or self._layers_by_trial()

    @property
    def starts_dense(self) -> bool:
        """Whether the first of `dense` takes the record as it is."""
        first = self._first_input
        return first is not None and torch.equal(first, self.pair.flatten(1))

    def layer_inputs(self, records: Tensor) -> Weights:
        """Return what each dense layer is given for these records, by its name."""
        self._run(self.model, records)
        return {name: inputs for name, inputs, _ in self._calls}

    def named(self, messages: Tensor) -> Weights:
        """Return views of messages, shaped like the weights and keeping any leading dimensions."""
        pieces = messages.split([weight.numel() for weight in self.weights.values()], dim=-1)
        shapes = zip(self.weights.items(), pieces, strict=True)
        return {name: flat.view(*flat.shape[:-1], *weight.shape) for (name, weight), flat in shapes}

    def matrix(self, messages: Tensor, layer: str) -> Tensor:
        """Return [..., output, input] of one dense layer, with the bias as a last input."""
        named = self.named(messages)
        return torch.cat([named[f"{layer}.weight"], named[f"{layer}.bias"][..., None]], dim=-1)

    def factored(self, records: Tensor, targets: Tensor) -> tuple[list[Factors], list[Tensor]]:
        """Return the summed loss's gradient: the factors of `dense`, and that of `rest` in full.

        All of [restart, record, ...] run as one batch, so only the factors tell restarts apart.
        """
        flat, shape = records.flatten(0, 1), (*records.shape[:2], -1)
        if layers := self._mlp:
            given = flat.flatten(1), targets.flatten(0, 1), layers
            tensors = MlpFactors.apply(*given)  # type: ignore[no-untyped-call]
            pairs = zip(tensors[: len(layers)], tensors[len(layers) :], strict=True)
            return [(errors.reshape(shape), inputs.view(shape)) for errors, inputs in pairs], []
        flat = flat if flat.requires_grad else flat.detach().requires_grad_()
        rest = {name: weight.detach().requires_grad_() for name, weight in self.rest.items()}
        model = partial(functional_call, self.model, rest) if rest else self.model
        logits = self._run(model, flat)
        calls = [call for call in self._calls if call[0] in self.dense]
        gradients = torch.autograd.grad(
            logits,
            [*(output for _, _, output in calls), *rest.values()],
            self._errors(logits, targets.flatten(0, 1)),
            create_graph=True,
            materialize_grads=True,
        )
        factors = [
            (errors.view(shape), torch.cat([x, x.new_ones(len(x), 1)], dim=1).view(shape))
            for errors, (_, x, _) in zip(gradients, calls, strict=False)
        ]
        return factors, [gradient[None] for gradient in gradients[len(calls) :]]

    def gradient(
        self, records: Tensor, targets: Tensor, recipe: MessageModel, mapped: bool = False
    ) -> Tensor:
        """Return one restart's message, before noise or compression. `mapped`: under `vmap`."""
        sent = []
        for of_sender in _interleaved(records, targets, recipe.senders):
            weights, steps = self.weights, list[Tensor]()
            for batch in _interleaved(*of_sender, recipe.steps):
                if steps:
                    last = self.named(steps[-1] * recipe.learning_rate)
                    weights = {name: weight - last[name] for name, weight in weights.items()}
                steps.append(self._step(weights, *batch, recipe.record_clip, mapped))
            total = sum(steps[1:], steps[0])
            sent.append(recipe.message_clip(total[None])[0] if recipe.message_clip else total)
        return sum(sent[1:], sent[0]) / (recipe.senders * recipe.steps)

    def _step(
        self, weights: Weights, records: Tensor, targets: Tensor, clip: float | None, mapped: bool
    ) -> Tensor:
        def loss(weights: Weights, records: Tensor, targets: Tensor) -> Tensor:
            with PlainLayers() if self._mlp is None else nullcontext():
                logits = self._run(partial(functional_call, self.model, weights), records)
            return self._loss.expected(logits, targets)

        def summed(records: Tensor, targets: Tensor) -> Tensor:
            return flatten(grad(loss)(weights, records, targets).values())

        if clip is None and not mapped:  # quicker, and open to any model
            weights = {
                name: weight if weight.grad_fn else weight.detach().requires_grad_()
                for name, weight in weights.items()
            }
            mean, wanted = loss(weights, records, targets) / len(records), [*weights.values()]
            gradients = torch.autograd.grad(mean, wanted, create_graph=True, materialize_grads=True)
            return flatten(gradients)
        if clip is None:
            return summed(records, targets) / len(records)
        per_record: Tensor = vmap(summed)(records[:, None], targets[:, None])
        return clipping(per_record.square().sum(dim=1), clip) @ per_record / len(records)

    def _layers_by_trial(self) -> list[tuple[Tensor, Tensor]] | None:
        """Return `layers_of` a user's model, if it acts as a ReLU MLP even on far-out records."""
        if self.rest or self.ties_records or not (self._users and self.starts_dense):
            return None
        draws = torch.randn(64, *self.pair.shape[1:], generator=torch.Generator().manual_seed(0))
        records = torch.cat([self.pair, *(size * draws.to(self.pair) for size in (1, 30))])
        chain = [x for name in self.dense for x in (self.model.get_submodule(name), nn.ReLU())]
        plain = nn.Sequential(*chain[:-1])
        try:
            alike = torch.equal(self._run(self.model, records), plain(records.flatten(1)))
        except Exception:  # its layers do not follow one another, or it refuses such records
            return None
        return layers_of(plain) if alike else None

    def _errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._loss.is_plain:
            return _softmax(logits) - targets
        loss = self._loss.expected(logits, targets)
        return torch.autograd.grad(loss, logits, create_graph=True)[0]

    def _run(self, model: Callable[[Tensor], Tensor], records: Tensor) -> Tensor:
        self._calls = []
        if not self._users:
            return model(records)
        with PlainLayers(), sdpa_kernel(SDPBackend.MATH):  # no other has a second derivative
            return model(records)

    def _remember(self, name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        self._calls.append((name, inputs[0], output))
        return output.clone() if name in self._overwritten else output


def without_draws(model: M) -> M:
    """Return a copy whose random layers pass their input on: the mean of the client's draws."""
    model = copy_of(model)
    for layer in list(model.modules()):
        for name, child in layer.named_children():
            if isinstance(child, RandomLayer) and not isinstance(child, Seeder):
                setattr(layer, name, nn.Identity())
    return model


def clipping(squared_norms: Tensor, clip: float) -> Tensor:
    """Return the factors that clip vectors of these squared norms to the length `clip`."""
    return clip * squared_norms.clamp(min=clip**2).rsqrt()


def _softmax(logits: Tensor) -> Tensor:
    """Softmax of each row. Over a few classes, torch's is much faster along the first axis."""
    return logits.T.softmax(dim=0).T


def _interleaved(records: Tensor, targets: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Split the records in turn, so that if sorted by label every part has its share of each."""
    return [(records[start::count], targets[start::count]) for start in range(count)]


def layers_of(model: nn.Module) -> list[tuple[Tensor, Tensor]] | None:
    """For a ReLU MLP, return each layer's weights, and the same with its bias, passing a 1 on."""
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    leaves = [
        layer for layer in modules if type(layer) not in (nn.Sequential, nn.Flatten, nn.Identity)
    ]
    dense = [
        layer for layer in leaves[::2] if isinstance(layer, nn.Linear) and layer.bias is not None
    ]
    kinds = [nn.Linear, nn.ReLU] * len(dense)
    if not dense or [type(layer) for layer in leaves] != kinds[:-1] or len(set(dense)) < len(dense):
        return None
    layers = []
    for layer in dense:
        matrix = torch.cat([layer.weight, layer.bias[:, None]], dim=1)
        carry = nn.functional.pad(matrix.new_ones(1, 1), (layer.in_features, 0))
        layers.append(
            (layer.weight.data, matrix if layer is dense[-1] else torch.cat([matrix, carry]))
        )
    return layers


class MlpFactors(torch.autograd.Function):
    """The factors of a plain ReLU network's gradient, with their own gradients written out.

    Autograd gives the same for any model by differentiating twice, which takes about twice as long.

    Maps [record, feature] and targets to every layer's errors, and then every layer's inputs.
    """

    @staticmethod
    def forward(
        context: Any, records: Tensor, targets: Tensor, layers: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, ...]:
        inputs = [torch.cat([records, records.new_ones(len(records), 1)], dim=1)]
        for _, carrying in layers[:-1]:
            inputs.append((inputs[-1] @ carrying.T).relu_())
        chances = (layers[-1][1] @ inputs[-1].T).softmax(dim=0).T
        errors = [chances - targets]
        for (weight, _), active in zip(layers[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, _gated(errors[0] @ weight, active[:, :-1], 0))
        context.save_for_backward(chances, *inputs)
        context.layers = layers
        return *errors, *inputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (chances, *inputs), layers = context.saved_tensors, context.layers
        of_errors, of_inputs = gradients[: len(layers)], gradients[len(layers) :]
        up = of_errors[0]
        for (weight, _), active, direct in zip(layers[1:], inputs[1:], of_errors[1:], strict=True):
            up = direct.addmm(_gated(up, active[:, :-1], 0), weight.T)
        down = chances * (up - (chances * up).sum(dim=1, keepdim=True))
        for place in reversed(range(len(layers))):
            down = of_inputs[place].addmm(down, layers[place][1])
            down = _gated(down, inputs[place], 0) if place else down
        return down[:, :-1], -up, None


class PlainLayers(TorchFunctionMode):
    """Stand-ins for some of torch's functions, however a model calls them.

    Normalization is written out, since under `vmap` torch's own has wrong second derivatives, and
    so are recurrent layers. Dropout passes its input on: the client's draws are unknown, and that
    is their mean.

    A mode in which the stand-ins run, and running statistics are left as they are.
    """

    def __torch_function__(
        self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        chosen: Callable[..., Any] = _PLAIN.get(called) or called
        return chosen(*args, **kwargs or {})


def _layer(
    inputs: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    variance, mean = torch.var_mean(inputs, axes, correction=0, keepdim=True)
    return _affine((inputs - mean) * (variance + eps).rsqrt(), weight, bias)


def _by_channel(over_records: bool, flag: str) -> Callable[..., Tensor]:
    """`flag` is the argument that asks for the inputs' own statistics."""

    def normalized(
        inputs: Tensor, running_mean: Any = None, running_var: Any = None, **given: Any
    ) -> Tensor:
        def wide(values: Any) -> Any:
            return None if values is None else values.view(-1, *[1] * (inputs.dim() - 2))

        variance, mean = wide(running_var), wide(running_mean)
        if given[flag]:
            axes = ([0] if over_records else []) + list(range(2, inputs.dim()))
            variance, mean = torch.var_mean(inputs, axes, correction=0, keepdim=True)
        scaled = (inputs - mean) * (variance + given["eps"]).rsqrt()
        return _affine(scaled, wide(given["weight"]), wide(given["bias"]))

    return normalized


def _affine(scaled: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = scaled if weight is None else scaled * weight
    return scaled if bias is None else scaled + bias


def _passed_on(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return inputs


_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.alpha_dropout,
)
_PLAIN: dict[Callable[..., Any], Callable[..., Tensor]] = {
    **RECURRENT,
    **dict.fromkeys(_DROPOUTS, _passed_on),
    functional.layer_norm: _layer,
    functional.batch_norm: _by_channel(True, "training"),
    functional.instance_norm: _by_channel(False, "use_input_stats"),
}
