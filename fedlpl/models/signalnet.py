"""A small convolutional network for series and volumes, whichever end their channels are at."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedlpl.models.cnn256 import with_he_weights

_MAX_COLORS = 4  # of three axes, a longer one is a side of a volume
_CHANNELS = 16, 32
_WIDTH = 100
# By the number of axes beside the channels: the layers, the kernel's side, and the most places
# along each axis that the dense layer tells apart.
_BY_AXES = {
    1: (nn.Conv1d, nn.AvgPool1d, 7, 32),
    2: (nn.Conv2d, nn.AvgPool2d, 5, 6),
    3: (nn.Conv3d, nn.AvgPool3d, 3, 4),
}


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
        with_he_weights(convolution(inputs, outputs, kernel, 2, kernel // 2), "relu")
        for inputs, outputs in ((channels, _CHANNELS[0]), _CHANNELS)
    )
    sides = [math.ceil(side / 4) for side in sides]
    windows = [math.ceil(side / places) for side in sides]
    kept = math.prod(math.ceil(side / window) for side, window in zip(sides, windows, strict=True))
    dense = with_he_weights(nn.Linear(_CHANNELS[1] * kept, _WIDTH), "relu")
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(_ChannelsFirst(), first, nn.ReLU()),
            conv2=nn.Sequential(second, nn.ReLU(), pooling(windows, ceil_mode=True)),
            fc1=nn.Sequential(nn.Flatten(), dense, nn.ReLU()),
            output=with_he_weights(nn.Linear(_WIDTH, classes), "linear"),
        )
    )
