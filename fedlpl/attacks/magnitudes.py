"""The features of Melis et al. (IEEE S&P 2019): pooled magnitudes of a message's weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MAX_UNPOOLED = 5000


def pooled_magnitudes(tensors: Iterable[Tensor]) -> Tensor:
    """Return the pooled magnitudes of some messages' weights.

    [message, feature], of unit length. Each tensor is [message, *a parameter's shape].
    """
    tensors, features = list(tensors), []
    for tensor in tensors:
        if tensor.dim() < 3:  # a bias
            continue
        large = tensor.shape[1] * tensor.shape[2] > _MAX_UNPOOLED
        if tensor.dim() == 3:
            features.append(tensor.abs().amax(dim=1) if large else tensor.abs().flatten(1))
        elif not large:
            features.append(tensor.abs().flatten(3).amax(dim=3).flatten(1))
    if not features:  # a model that trains only its biases, say
        features = [tensor.abs().flatten(1)[:, :_MAX_UNPOOLED] for tensor in tensors]
    return torch.nn.functional.normalize(torch.cat(features, dim=1), dim=1)
