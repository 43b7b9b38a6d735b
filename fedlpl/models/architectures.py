"""Our networks, each a chain of named layers that can be cut anywhere."""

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

_LENET_CHANNELS, _LENET_BOUND = 12, 0.5

CONVNET_MIN_SIDE = 9  # what its two poolings shrink to one pixel
_CONVNET_CHANNELS = 64, 128, 128, 256, 256, 256, 256, 256
_CONVNET_POOLED = 6, 8  # the convolutions that pooling follows

# Any smaller image ends as one pixel, which BatchNorm cannot take from one image.
RESNET18_MIN_SIDE, RESNET20_MIN_SIDE = 9, 5
_MIN_SIDE_FOR_WIDE_STEM = 33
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

# TabNet's.
STEPS = 3
DECISION_WIDTH = 32
ATTENTION_WIDTH = 32
RELAXATION = 1.3  # the paper's γ: at 1, a feature that one step used in full is closed to the rest
_STEP_WIDTH = DECISION_WIDTH + ATTENTION_WIDTH


def linear(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build a logistic or linear regression. It starts at zero, as nothing needs telling apart."""
    output = nn.Linear(math.prod(input_shape), classes)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(OrderedDict(inputs=nn.Flatten(), output=output))


def mlp(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build an MLP with two hidden layers of 100 units. It flattens records of any shape."""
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
    """Build the network of Melis et al. (2019): three convolutions and 256 dense units.

    It takes images of [color, height, width].
    """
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


def lenet(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build the sigmoid network of Zhu et al. (2019), with every weight uniform within ±0.5."""
    channels, height, width = input_shape
    layers = OrderedDict[str, nn.Module]()
    for place, stride in enumerate((2, 2, 1), start=1):
        convolution = nn.Conv2d(channels, _LENET_CHANNELS, 5, stride, padding=2)
        layers[f"conv{place}"], channels = nn.Sequential(convolution, nn.Sigmoid()), _LENET_CHANNELS
    layers["conv3"].add_module("2", nn.Flatten())
    layers["output"] = nn.Linear(channels * math.ceil(height / 4) * math.ceil(width / 4), classes)
    model = nn.Sequential(layers)
    for weight in model.parameters():
        nn.init.uniform_(weight, -_LENET_BOUND, _LENET_BOUND)
    return model


def convnet(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build the eight convolutions of Geiping et al. (2020), at their width of 64.

    With `per_record`, GroupNorm replaces BatchNorm.
    """
    channels, height, width = input_shape
    layers = OrderedDict[str, nn.Module]()
    for place, outputs in enumerate(_CONVNET_CHANNELS, start=1):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1)
        layer = nn.Sequential(convolution, _image_norm(outputs, per_record), nn.ReLU())
        if place in _CONVNET_POOLED:
            layer.append(nn.MaxPool2d(3))
            height, width = height // 3, width // 3
        layers[f"conv{place}"], channels = layer, outputs
    layer.append(nn.Flatten())
    layers["output"] = nn.Linear(channels * height * width, classes)
    return nn.Sequential(layers)


def resnet20(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build ResNet-20 (He et al., 2016). With `per_record`, GroupNorm replaces BatchNorm."""
    stage = partial(_residual_stage, per_record=per_record, blocks=3)
    return nn.Sequential(
        OrderedDict(
            stem=_normalized_convolution(input_shape[0], 16, 3, 1, per_record).append(nn.ReLU()),
            layer1=stage(16, 16, stride=1),
            layer2=stage(16, 32, stride=2),
            layer3=stage(32, 64, stride=2),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            output=nn.Linear(64, classes),
        )
    )


def resnet18(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build ResNet-18 (He et al., 2016). With `per_record`, GroupNorm replaces BatchNorm.

    Small images, such as CIFAR's, get the usual 3 × 3 stem that does not shrink them.
    """
    stage = partial(_residual_stage, per_record=per_record, blocks=2)
    if min(input_shape[1:]) < _MIN_SIDE_FOR_WIDE_STEM:
        stem = _normalized_convolution(input_shape[0], 64, 3, 1, per_record).append(nn.ReLU())
    else:
        stem = _normalized_convolution(input_shape[0], 64, 7, 2, per_record)
        stem.extend([nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)])
    return nn.Sequential(
        OrderedDict(
            stem=stem,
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


def _residual_stage(
    inputs: int, outputs: int, stride: int, per_record: bool, blocks: int
) -> nn.Sequential:
    return nn.Sequential(
        ResidualBlock(inputs, outputs, stride, per_record),
        *(ResidualBlock(outputs, outputs, 1, per_record) for _ in range(blocks - 1)),
    )


def _normalized_convolution(
    inputs: int, outputs: int, kernel: int, stride: int, per_record: bool
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, _image_norm(outputs, per_record))


def _image_norm(channels: int, per_record: bool) -> nn.GroupNorm | nn.BatchNorm2d:
    groups = min(_GROUPS, channels // 2)
    return nn.GroupNorm(groups, channels) if per_record else nn.BatchNorm2d(channels)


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
    """Build a small convolutional network for series and volumes, with channels at either end.

    Its convolutions have as many axes as the records have beside their channels.
    """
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
    """Build a deep averaging network (Iyyer et al., 2015): an MLP on a text's mean embedding.

    Its vocabulary has so many `tokens`.
    """
    return nn.Sequential(
        OrderedDict(
            embedding=_Average(tokens),
            fc1=nn.Sequential(nn.Linear(_EMBEDDING_WIDTH, _HIDDEN_UNITS), nn.ReLU()),
            output=nn.Linear(_HIDDEN_UNITS, classes),
        )
    )


def tabnet(input_shape: tuple[int, ...], classes: int, per_record: bool) -> nn.Sequential:
    """Build TabNet (Arik and Pfister, 2021). With `per_record`, LayerNorm replaces BatchNorm.

    Each step needs four things from the one before, so they travel side by side in one tensor:
    the record's features, the prior scales, the attention state and the sum of the decisions.
    A cut before `encoder` therefore hands over the features themselves.

    It has three steps, widths of 32 and γ = 1.3. Unlike the paper it has no sparsity penalty, no
    ghost batches, and no BatchNorm or embeddings on its input.
    """
    (features,) = input_shape
    shared = _gate_inputs(features), _gate_inputs(_STEP_WIDTH)
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=Stem(shared, per_record))
    for step in range(1, STEPS + 1):
        layers[f"step{step}"] = DecisionStep(features, shared, per_record)
    layers.update(encoder=SummedDecisions(), output=nn.Linear(DECISION_WIDTH, classes))
    return nn.Sequential(layers)


def sparsemax(scores: Tensor) -> Tensor:
    """Return the nearest probability vector to each row (Martins and Astudillo, 2016).

    >>> sparsemax(torch.tensor([[1.0, 0.5, -1.0]]))
    tensor([[0.7500, 0.2500, 0.0000]])
    """
    ranks = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    thresholds = (scores.sort(dim=1, descending=True).values.cumsum(dim=1) - 1) / ranks
    # The candidates rise for as long as their scores stay in the support, and then fall.
    return nn.functional.relu(scores - thresholds.max(dim=1, keepdim=True).values)


class FeatureTransformer(nn.Module):
    """Gated linear units: two whose weights every step shares, then two of this step's own."""

    def __init__(self, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        dense = [*map(_tied, shared), _gate_inputs(_STEP_WIDTH), _gate_inputs(_STEP_WIDTH)]
        self.units = nn.ModuleList(
            nn.Sequential(layer, _norm(2 * _STEP_WIDTH, per_record), nn.GLU()) for layer in dense
        )

    def forward(self, features: Tensor) -> Tensor:
        first, *others = self.units
        hidden: Tensor = first(features)
        for unit in others:
            hidden = (hidden + unit(hidden)) * math.sqrt(0.5)
        return hidden


class Stem(nn.Module):
    """Reads all the features, only to give the first step its attention state."""

    def __init__(self, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        self.transformer = FeatureTransformer(shared, per_record)

    def forward(self, features: Tensor) -> Tensor:
        attention, decision = self.transformer(features).split([ATTENTION_WIDTH, DECISION_WIDTH], 1)
        prior = torch.ones_like(features)
        return torch.cat([features, prior, attention, torch.zeros_like(decision)], dim=1)


class DecisionStep(nn.Module):
    """Masks the features by attention, and adds what it makes of them to the decisions."""

    def __init__(self, features: int, shared: tuple[nn.Linear, ...], per_record: bool) -> None:
        super().__init__()
        self.widths = [features, features, ATTENTION_WIDTH, DECISION_WIDTH]
        norm = _norm(features, per_record)
        # At full gain the first masks pass a few features only, mostly zeros of one-hot columns.
        nn.init.constant_(norm.weight, 0.1)
        self.attend = nn.Sequential(nn.Linear(ATTENTION_WIDTH, features, bias=False), norm)
        self.transformer = FeatureTransformer(shared, per_record)

    def forward(self, state: Tensor) -> Tensor:
        features, prior, attention, decided = state.split(self.widths, dim=1)
        mask = sparsemax(prior * self.attend(attention))
        attention, decision = self.transformer(mask * features).split(self.widths[2:], dim=1)
        prior = prior * (RELAXATION - mask)
        return torch.cat([features, prior, attention, decided + decision.relu()], dim=1)


class SummedDecisions(nn.Module):
    """Keeps only the sum of the steps' decisions."""

    def forward(self, state: Tensor) -> Tensor:
        return state[:, -DECISION_WIDTH:].clone()  # a view would keep the features in its storage


class AnyBatchNorm(nn.BatchNorm1d):
    """BatchNorm that scales a batch of one, which has no variance, by the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def _gate_inputs(inputs: int) -> nn.Linear:
    return nn.Linear(inputs, 2 * _STEP_WIDTH, bias=False)


def _tied(layer: nn.Linear) -> nn.Linear:
    """A module of its own with the same weight: Opacus overcounts a module that is listed twice."""
    clone = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    clone.weight = layer.weight
    return clone


def _norm(width: int, per_record: bool) -> nn.LayerNorm | nn.BatchNorm1d:
    # A mask can pass only zeros, and the default eps would then scale the gradient by 316.
    return nn.LayerNorm(width, eps=0.01) if per_record else AnyBatchNorm(width)
