"""The network of Melis et al. (2019): three convolutions and a dense layer of 256 units."""

from collections import OrderedDict
from typing import Literal

from torch import nn

MIN_SIDE = 22  # what the three convolutions shrink to one pixel
_WIDTH = 256


def cnn256(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build it for images of [color, height, width]."""
    channels, height, width = input_shape
    dense = with_he_weights(nn.Linear(128 * _shrunk(height) * _shrunk(width), _WIDTH), "relu")
    return nn.Sequential(
        OrderedDict(
            conv1=_convolution(channels, 32),
            conv2=_convolution(32, 64),
            conv3=_convolution(64, 128),
            fc1=nn.Sequential(nn.Flatten(), dense, nn.ReLU()),
            output=with_he_weights(nn.Linear(_WIDTH, classes), "linear"),
        )
    )


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    # Pooling first gives the same values, and leaves the ReLU a quarter of the work.
    return nn.Sequential(
        with_he_weights(nn.Conv2d(inputs, outputs, 3), "relu"), nn.MaxPool2d(2), nn.ReLU()
    )


def _shrunk(side: int) -> int:
    for _ in range(3):
        side = (side - 2) // 2
    return side


def with_he_weights(
    layer: nn.Linear | nn.modules.conv._ConvNd, followed_by: Literal["relu", "linear"]
) -> nn.Module:
    """Apply He's initialization. PyTorch's shrinks the signal, and SGD then starts slowly."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity=followed_by)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
