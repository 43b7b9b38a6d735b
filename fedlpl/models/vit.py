"""A small vision transformer (Dosovitskiy et al., 2021), as a chain of named layers."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedlpl.models.stages import PatchStage

_WIDTH, _HEADS, _BLOCKS, _HIDDEN_UNITS = 128, 4, 4, 256
_PATCHES_A_SIDE = 8  # at most
_POSITION_SCALE = 0.02


def vit(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build a vision transformer of four blocks, which classifies the mean of its patches."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(embedding=_Patches(input_shape))
    for place in range(1, _BLOCKS + 1):
        layers[f"block{place}"] = _Block()
    layers.update(pool=_MeanPatch(), output=nn.Linear(_WIDTH, classes))
    return nn.Sequential(layers)


class _Patches(PatchStage):
    """Embeds each square patch, and adds a learned embedding of its position."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        colors, height, width = input_shape
        side = math.ceil(max(height, width) / _PATCHES_A_SIDE)
        self.padding = 0, -width % side, 0, -height % side
        self.patch = nn.Conv2d(colors, _WIDTH, side, stride=side)
        self.position = nn.Embedding(math.ceil(height / side) * math.ceil(width / side), _WIDTH)
        self.position.weight.data *= _POSITION_SCALE

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch(nn.functional.pad(images, self.padding)).flatten(2).mT
        # Looked up for each record, or the rules for per-sample gradients would see one record.
        places = torch.arange(patches.shape[1], device=images.device).expand(len(images), -1)
        states: Tensor = patches + self.position(places)
        return states


class _Block(PatchStage):
    """Attention and then an MLP, each after a LayerNorm and with a shortcut around it."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, _HIDDEN_UNITS),
            nn.GELU(),
            nn.Linear(_HIDDEN_UNITS, _WIDTH),
        )

    def forward(self, states: Tensor) -> Tensor:
        # Written out, since torch's fused attention has no second derivative.
        size = _WIDTH // _HEADS
        projected = self.project(states).unflatten(2, (3, _HEADS, size))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        attention = (queries @ keys.mT / math.sqrt(size)).softmax(dim=-1)
        states = states + self.merge((attention @ values).transpose(1, 2).flatten(2))
        outputs: Tensor = states + self.mlp(states)
        return outputs


class _MeanPatch(PatchStage):
    """The mean of the patches' normalized states."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, states: Tensor) -> Tensor:
        mean: Tensor = self.norm(states).mean(dim=1)
        return mean
