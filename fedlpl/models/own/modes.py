"""Keeps the layers that a user froze in eval mode, whatever mode the model is put in."""

import copy
from contextlib import suppress
from functools import partial

from torch import Tensor, nn

from fedlpl.models.random_layers import global_seed

# Those of torch's layers that do something else in training.
_NORMS = nn.modules.batchnorm._NormBase
_DRAWING = nn.modules.dropout._DropoutNd, nn.RReLU
_WITH_DROPOUT = nn.MultiheadAttention, nn.RNNBase


def return_self_from_train(module: nn.Module) -> None:
    """Have its `train` and `eval` return it, which many who override `train` forget."""
    if type(module).train is not nn.Module.train:
        module.train = partial(_train, module)  # type: ignore[method-assign]


def keep_frozen(module: nn.Module, inputs: Tensor) -> list[str]:
    """Put it in training mode but for its frozen layers, and keep those in eval mode from now on.

    A layer is frozen if it was handed over in eval mode, or the model's own `train` or `forward`
    puts it so. Return the names of the layers that were in eval mode and now train, where that
    changes what they do.
    """
    layers = dict(module.named_modules())
    resting = {name for name, layer in layers.items() if not layer.training}
    frozen = resting if module.training else _inside_frozen_blocks(module) & resting
    trial = copy.deepcopy(module).train()
    with suppress(Exception), global_seed(0):  # which the later trials report
        trial(inputs.clone())
    frozen = frozen | {name for name, layer in trial.named_modules() if not layer.training}
    for name in frozen & layers.keys():
        layers[name].train = partial(_train, layers[name], frozen=True)
    module.train()
    return [n for n, layer in layers.items() if n in resting - frozen and _follows_mode(layer)]


def kept_in_eval(module: nn.Module) -> list[str]:
    """Name the layers of a model in training mode that would act otherwise if they followed it."""
    return [name for name, x in module.named_modules() if not x.training and _follows_mode(x)]


def _inside_frozen_blocks(module: nn.Module) -> set[str]:
    """Name what lies in any block that has weights, and none that train.

    In a model that is all in eval mode, as `from_pretrained` leaves it, only that shows freezing.
    """
    return {
        name
        for path, block in module.named_modules()
        if {weight.requires_grad for weight in block.parameters()} == {False}
        for name, _ in block.named_modules(prefix=path)
    }


def _train(layer: nn.Module, mode: bool = True, frozen: bool = False) -> nn.Module:
    type(layer).train(layer, mode)
    if frozen:
        layer.training = False
    return layer


def _follows_mode(layer: nn.Module) -> bool:
    if isinstance(layer, _NORMS):
        return layer.track_running_stats
    if isinstance(layer, _WITH_DROPOUT):
        return layer.dropout > 0
    return isinstance(layer, _DRAWING) and getattr(layer, "p", 1) > 0
