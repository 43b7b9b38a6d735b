"""Builds a model by name."""

import copy
import math

import torch
from torch import Tensor, nn

from fedlpl.errors import InputError
from fedlpl.models import architectures
from fedlpl.models.network import Records
from fedlpl.models.pretrained import is_pretrained, parts_of
from fedlpl.models.stages import Stage, has_hidden_layers
from fedlpl.models.vit import vit
from fedlpl.runtime.devices import narrowed

# Each model, with a step size at which plain SGD trains it.
MODELS = {
    "mlp": 0.4,
    "linear": 0.4,
    "cnn256": 0.05,
    "lenet": 0.03,
    "convnet": 0.002,
    "resnet18": 0.01,
    "resnet20": 0.05,
    "vit": 0.05,
    "tabnet": 0.1,
    "dan": 0.05,
    "signalnet": 0.05,
}
# Where plain SGD is so jumpy that its last step can leave a poor model: the share of the rounds
# whose weights are averaged.
AVERAGED = {"cnn256": 0.1}
_PRETRAINED_RATE, _ADAPTER_RATE = 0.002, 0.02
_OWN_RATE = 0.05  # low enough for a convolutional network, and enough to train an MLP
_MAX_STRETCH = 8.0  # the most that was tried
_MIN_IMAGE_SIDE = {
    "cnn256": architectures.CNN256_MIN_SIDE,
    "lenet": 1,
    "convnet": architectures.CONVNET_MIN_SIDE,
    "resnet18": architectures.RESNET18_MIN_SIDE,
    "resnet20": architectures.RESNET20_MIN_SIDE,
    "vit": 1,
}
_PLAIN = {
    "mlp": architectures.mlp,
    "linear": architectures.linear,
    "cnn256": architectures.cnn256,
    "lenet": architectures.lenet,
    "vit": vit,
    "signalnet": architectures.signalnet,
}
_WITH_BATCH_NORM = {
    "convnet": architectures.convnet,
    "resnet18": architectures.resnet18,
    "resnet20": architectures.resnet20,
    "tabnet": architectures.tabnet,
}


NO_CUT = (
    "its forward pass has no hidden layer whose one tensor carries all that the later layers need, "
    "or branches on its values; build it as nn.Sequential(encoder, head)"
)


def build_model(
    name: str,
    input_shape: tuple[int, ...],
    classes: int,
    per_record: bool,
    tokens: int | None = None,
) -> nn.Sequential:
    """Build one of our models for records of `input_shape`.

    With `per_record`, no record's output depends on another. Texts have so many `tokens`.

    >>> layer_names(build_model("cnn256", (3, 62, 47), classes=2, per_record=False))
    ('conv1', 'conv2', 'conv3', 'fc1', 'output')
    """
    if misfit := _misfit(name, input_shape, tokens):
        raise InputError(misfit)
    if tokens:
        return architectures.dan(tokens, classes)
    if name in _WITH_BATCH_NORM:
        return _WITH_BATCH_NORM[name](input_shape, classes, per_record)
    return _PLAIN[name](input_shape, classes)


def learning_rate_of(name: str, lora: int | None = None) -> float:
    """Return a step size at which plain SGD trains the model of this name."""
    if is_pretrained(name):
        return _ADAPTER_RATE if lora else _PRETRAINED_RATE
    return MODELS.get(name, _OWN_RATE)


def stretch_of(name: str, lora: int | None = None) -> float:
    """Return how much larger than the MLP's a narrow code's numbers must be for this model.

    At a lower rate the output layer's weights stay smaller, and the code must make up for them.

    >>> [stretch_of(name) for name in ("mlp", "tabnet", "cnn256", "resnet18")]
    [1.0, 4.0, 8.0, 8.0]
    """
    return min(MODELS["mlp"] / learning_rate_of(name, lora), _MAX_STRETCH)


def restraint_of(name: str, lora: int | None = None) -> float:
    """Return the weight of the penalty on a saturated code, beside the adversary's, for this model.

    Below the MLP's rate, the output layer grows too slowly for the task to hold the code in range.

    >>> [restraint_of(name) for name in ("mlp", "tabnet", "cnn256")]
    [0.0, 1.0, 1.0]
    """
    return float(learning_rate_of(name, lora) < MODELS["mlp"])


def weights_used(model: nn.Module, records: Records) -> int:
    """Count the weights that a record meets. A transformer's, frozen or not, meet every token."""
    frame, blocks = parts_of(model)
    if frame is None:
        return sum(parameter.numel() for parameter in model.parameters())
    tokens = float((records.inputs != frame.padding).sum(dim=1).float().mean())
    return round(tokens * sum(x.numel() for block in blocks for x in block.state_dict().values()))


def device_choice(choice: str, model: nn.Module, records: Records, heavy: bool) -> str:
    """Return the value of --device for this model, whose frozen weights count too."""
    held = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    return narrowed(choice, max(held, weights_used(model, records)), heavy)


def layer_names(model: nn.Sequential) -> tuple[str, ...]:
    """Return the layers' names in order, ending with the last hidden layer and `output`."""
    return tuple(name for name, _ in model.named_children())


def _misfit(name: str, input_shape: tuple[int, ...], tokens: int | None) -> str | None:
    if name not in MODELS:
        return (
            f"--model: no model is called {name!r}; choose from {', '.join(MODELS)}, or write "
            "FILE.py:function or hf:NAME"
        )
    if tokens and name != "dan":
        return f"--model {name} takes numbers, but the data is texts; use dan or hf:NAME"
    if name == "dan" and not tokens:
        return "--model dan takes texts; name their column with --text"
    if name == "tabnet" and len(input_shape) != 1:
        return (
            "--model tabnet takes a table, but the data is images or signals; use cnn256, "
            "resnet18, signalnet or mlp"
        )
    if side := _MIN_IMAGE_SIDE.get(name):
        if len(input_shape) == 1:
            return f"--model {name} takes images, but the data is a table; use mlp or tabnet"
        if len(input_shape) != 3:
            return f"--model {name} takes images, but the data is signals; use signalnet or mlp"
        if min(input_shape[1:]) < side:
            return (
                f"--model {name} needs images of at least {side} × {side} pixels, and these are "
                f"{input_shape[1]} × {input_shape[2]}; use mlp"
            )
    return None


def cut_after(model: nn.Sequential, layer: str | None, trained_apart: bool) -> int:
    """Return how many layers lie on the client's side. By default, all the hidden ones."""
    hidden = layer_names(model)[:-1]
    if layer is None:
        return len(hidden)
    if not has_hidden_layers(model):
        raise InputError(f"--layer: the model cannot be cut: {NO_CUT}")
    if (typed := layer.replace(".", "_")) in hidden:
        layer = typed
    else:  # a user's module may end where another does
        stages = ((name, x) for name, x in model.named_children() if isinstance(x, Stage))
        layer = next((name for name, stage in stages if typed in stage.aliases), layer)
    if layer not in hidden:
        raise InputError(
            f"--layer: the model has no hidden layer {layer!r}; choose from {', '.join(hidden)}"
        )
    cut = hidden.index(layer) + 1
    if trained_apart and set(model[:cut].parameters()) & set(model[cut:].parameters()):
        raise InputError(
            f"--layer {layer}: layers on both sides of it share weights, so split learning cannot "
            f"cut there; use --layer {hidden[-1]}"
        )
    return cut


def cut_width(model: nn.Sequential, cut: int, blank: Tensor) -> int:
    """Return how many numbers one record's activation has."""
    return math.prod(cut_shape(model, cut, blank))


def cut_shape(model: nn.Sequential, cut: int, blank: Tensor) -> tuple[int, ...]:
    """Return the shape of one record's activation after `cut` layers."""
    with torch.no_grad():
        features = copy.deepcopy(model[:cut]).eval()(blank)
    return tuple(features.shape[1:]) or (1,)
