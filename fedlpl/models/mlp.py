"""An MLP with two hidden layers of 100 units."""

import math
from collections import OrderedDict

from torch import nn

_WIDTH = 100


def mlp(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Build it for records of any shape, which it flattens."""
    return nn.Sequential(
        OrderedDict(
            fc1=nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), _WIDTH), nn.ReLU()),
            fc2=nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU()),
            output=nn.Linear(_WIDTH, classes),
        )
    )
