"""Our small networks and ResNet-18, each a chain of named layers that can be cut anywhere."""

import math
from collections import OrderedDict
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from fedlpl.models.stages import TokenStage

_HIDDEN_UNITS = 100

CNN256_MIN_SIDE = 22  # what the three convolutions shrink to one pixel
_CNN256_UNITS = 256

# Any smaller image ends as one pixel, which BatchNorm cannot take from one image.
RESNET_MIN_SIDE = 33
_GROUPS = 32

_MAX_COLORS = 4  # of three axes, a longer one is a side of a volume
_SIGNAL_CHANNELS = 16, 32
# By the number of axes beside the channels: the layers, the kernel's side, and the most places
# along each axis that the dense layer tells apart.
_BY_AXES = {
    1: (nn.Conv1d, nn.AvgPool1d, 7, 32),
    2: (nn.Conv2d, nn.AvgPool2d, 5, 6),
    3: (nn.Conv3d, nn.AvgPool3d, 3, 4),
}

_EMBEDDING_WIDTH = 32
_EMBEDDING_SCALE = 0.03  # small, so that what is learned soon outweighs what was drawn


def mlp(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build it for records of any shape, which it flattens."""
    return nn.Sequential(
        OrderedDict(
            fc1=nn.Sequential(
                nn.Flatten(), nn.Linear(math.prod(input_shape), _HIDDEN_UNITS), nn.ReLU()
            ),
            fc2=nn.Sequential(nn.Linear(_HIDDEN_UNITS, _HIDDEN_UNITS), nn.ReLU()),
            output=nn.Linear(_HIDDEN_UNITS, classes),
        )
    )


def cnn256(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build it for images of [color, height, width]."""
    channels, height, width = input_shape
    dense = _with_he_weights(
        nn.Linear(128 * _shrunk(height) * _shrunk(width), _CNN256_UNITS), "relu"
    )
    return nn.Sequential(
        OrderedDict(
            conv1=_convolution(channels, 32),
            conv2=_convolution(32, 64),
            conv3=_convolution(64, 128),
            fc1=nn.Sequential(nn.Flatten(), dense, nn.ReLU()),
            output=_with_he_weights(nn.Linear(_CNN256_UNITS, classes), "linear"),
        )
    )


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    # Pooling first gives the same values, and leaves the ReLU a quarter of the work.
    return nn.Sequential(
        _with_he_weights(nn.Conv2d(inputs, outputs, 3), "relu"), nn.MaxPool2d(2), nn.ReLU()
    )


def _shrunk(side: int) -> int:
    for _ in range(3):
        side = (side - 2) // 2
    return side


def _with_he_weights(
    layer: nn.Linear | nn.modules.conv._ConvNd, followed_by: Literal["relu", "linear"]
) -> nn.Module:
    """Apply He's initialization. PyTorch's shrinks the signal, and SGD then starts slowly."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity=followed_by)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def resnet18(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build it. With `per_record`, GroupNorm takes the place of BatchNorm."""
    stage = partial(_residual_stage, per_record=per_record)
    stem = _normalized_convolution(input_shape[0], 64, 7, 2, per_record)
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(*stem, nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)),
            layer1=stage(64, 64, stride=1),
            layer2=stage(64, 128, stride=2),
            layer3=stage(128, 256, stride=2),
            layer4=stage(256, 512, stride=2),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            output=nn.Linear(512, classes),
        )
    )


class ResidualBlock(nn.Module):
    """Two 3 × 3 convolutions, and a shortcut around them."""

    def __init__(self, inputs: int, outputs: int, stride: int, per_record: bool) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_normalized_convolution(inputs, outputs, 3, stride, per_record),
            nn.ReLU(),
            *_normalized_convolution(outputs, outputs, 3, 1, per_record),
        )
        self.shortcut = (
            nn.Identity()
            if stride == 1 and inputs == outputs
            else _normalized_convolution(inputs, outputs, 1, stride, per_record)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.relu(self.residual(maps) + self.shortcut(maps))


def _residual_stage(inputs: int, outputs: int, stride: int, per_record: bool) -> nn.Sequential:
    return nn.Sequential(
        ResidualBlock(inputs, outputs, stride, per_record),
        ResidualBlock(outputs, outputs, 1, per_record),
    )


def _normalized_convolution(
    inputs: int, outputs: int, kernel: int, stride: int, per_record: bool
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    norm = nn.GroupNorm(_GROUPS, outputs) if per_record else nn.BatchNorm2d(outputs)
    return nn.Sequential(convolution, norm)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of a record that is taken for its channels: the shorter of its two ends.

    >>> [channel_axis(x) for x in [(12, 500), (128, 6), (500,), (28, 28, 28), (28, 28, 28, 2)]]
    [0, 1, None, None, 3]
    """
    axis = 0 if shape[0] <= shape[-1] else len(shape) - 1
    if len(shape) == 1 or (len(shape) == 3 and shape[axis] > _MAX_COLORS):
        return None
    return axis


def channels_first(records: Tensor) -> Tensor:
    """Return a view of [record, ...] as [record, channel, ...]."""
    axis = channel_axis(tuple(records.shape[1:]))
    return records[:, None] if axis is None else records.movedim(axis + 1, 1)


class _ChannelsFirst(nn.Module):
    """Leaves at most three axes after the channels. Any others count as channels too."""

    def forward(self, records: Tensor) -> Tensor:
        arranged = channels_first(records)
        return arranged.flatten(1, max(1, arranged.dim() - 4))


def signalnet(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build it, with convolutions of as many axes as the records have beside their channels."""
    channels, *sides = _ChannelsFirst()(torch.empty(0, *input_shape)).shape[1:]
    convolution, pooling, kernel, places = _BY_AXES[len(sides)]
    first, second = (
        _with_he_weights(convolution(inputs, outputs, kernel, 2, kernel // 2), "relu")
        for inputs, outputs in ((channels, _SIGNAL_CHANNELS[0]), _SIGNAL_CHANNELS)
    )
    sides = [math.ceil(side / 4) for side in sides]
    windows = [math.ceil(side / places) for side in sides]
    kept = math.prod(math.ceil(side / window) for side, window in zip(sides, windows, strict=True))
    dense = _with_he_weights(nn.Linear(_SIGNAL_CHANNELS[1] * kept, _HIDDEN_UNITS), "relu")
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(_ChannelsFirst(), first, nn.ReLU()),
            conv2=nn.Sequential(second, nn.ReLU(), pooling(windows, ceil_mode=True)),
            fc1=nn.Sequential(nn.Flatten(), dense, nn.ReLU()),
            output=_with_he_weights(nn.Linear(_HIDDEN_UNITS, classes), "linear"),
        )
    )


class _Average(TokenStage):
    """The normalized mean of the embeddings of a text's distinct tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(tokens, _EMBEDDING_WIDTH, padding_idx=0)
        self.table.weight.data *= _EMBEDDING_SCALE

    def forward(self, tokens: Tensor) -> Tensor:
        # A token counts once, or the commonest words would leave plain SGD no room for the rest.
        ordered = tokens.sort(dim=1).values
        ordered[:, 1:] *= ordered.diff(dim=1) != 0
        mean: Tensor = self.table(ordered)
        return nn.functional.layer_norm(mean, (_EMBEDDING_WIDTH,), eps=1e-8)


def dan(tokens: int, classes: int) -> nn.Sequential:
    """Build it for a vocabulary of so many `tokens`."""
    return nn.Sequential(
        OrderedDict(
            embedding=_Average(tokens),
            fc1=nn.Sequential(nn.Linear(_EMBEDDING_WIDTH, _HIDDEN_UNITS), nn.ReLU()),
            output=nn.Linear(_HIDDEN_UNITS, classes),
        )
    )
