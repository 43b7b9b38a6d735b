"""ResNet-18 (He et al., 2016)."""

from collections import OrderedDict
from functools import partial

from torch import Tensor, nn

MIN_SIDE = 33  # any smaller ends as one pixel, which BatchNorm cannot take from one image
_GROUPS = 32


def resnet18(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build it. With `per_record`, GroupNorm takes the place of BatchNorm."""
    stage = partial(_stage, per_record=per_record)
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


def _stage(inputs: int, outputs: int, stride: int, per_record: bool) -> nn.Sequential:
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
