"""Reads `--keep-local`: which of a model's weights and statistics stay on the client."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedlpl.config.study import Study
from fedlpl.errors import InputError
from fedlpl.models.catalog import layer_names
from fedlpl.models.network import Network, flatten
from fedlpl.training.recipe import LocalLayers

_BATCH_NORM = "batchnorm"


def local_layers(model: nn.Sequential, cut: int, study: Study) -> LocalLayers | None:
    """Return the layers that `--keep-local` names, if any."""
    if not study.keep_local:
        return None
    network = Network(model, torch.device("cpu"), cut)
    layers = [layer for name in study.keep_local for layer in _named(network.module, name)]
    kept = {id(x) for layer in layers for x in (*layer.parameters(), *layer.buffers())}
    if all(id(x) in kept for x in network.parameters):
        raise InputError("--keep-local leaves nothing to share; name fewer layers")
    if study.sharing.split and any(id(x) in kept for x in network.top.parameters()):
        raise InputError(
            f"--keep-local: under --setting {study.setting} the layers past --layer are the "
            "server's; name earlier ones"
        )
    return LocalLayers(_places(network.parameters, kept), _places(network.buffers, kept))


def _named(model: nn.Module, name: str) -> list[nn.Module]:
    """A user's layer has its own name, whichever of our stages it lies in."""
    spelled = f".{name}".replace("_", ".")
    found = [
        layer
        for path, layer in model.named_modules()
        if path.replace("_", ".") == spelled[1:]
        or (".body." in path and path.replace("_", ".").endswith(f".body{spelled}"))
        or name.replace(".", "_") in getattr(layer, "aliases", ())
        or (name.lower() == _BATCH_NORM and isinstance(layer, nn.modules.batchnorm._BatchNorm))
    ]
    if any(layer.state_dict() for layer in found):
        return found
    assert isinstance(model, nn.Sequential)
    known = [each for each in layer_names(model) if model.get_submodule(each).state_dict()]
    lacks = "no BatchNorm" if name.lower() == _BATCH_NORM else f"no layer {name!r} with weights"
    raise InputError(f"--keep-local: the model has {lacks}; choose from {', '.join(known)}")


def _places(tensors: Sequence[Tensor], kept: set[int]) -> Tensor:
    marks = [torch.full((x.numel(),), id(x) in kept) for x in tensors]
    return flatten([torch.zeros(0, dtype=torch.bool), *marks]).nonzero()[:, 0]
