"""How much of a batch a guess recovered, once its records are paired with the true ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from fedlpl.attacks.base import Guess
from fedlpl.attacks.inversion.pooling import assignment, costs
from fedlpl.modalities.spaces import TOLERANCE, Space, Table

EXACT = 1e-3  # standard deviations
_CONFIDENT_SHARE = 0.25
_MAX_PSNR = 100.0
_WINDOW, _SIGMA = 11, 1.5
_STEADYING = (1e-4, 9e-4)


@dataclass(frozen=True)
class Paired:
    """Row i of `guessed` goes with row i of `true`. Records that have no partner are left out."""

    true: Tensor
    guessed: Tensor
    confidence: Tensor | None


def paired(space: Space, true: Tensor, guess: Guess) -> Paired:
    guessed = space.nearest(guess.values)
    wrong = costs(space, true, guessed).double()
    if isinstance(space, Table):  # of two equally good pairings, the one with the nearer numbers
        wrong += torch.cdist(true.double(), guessed.double()).tanh() / (2 * len(true))
    rows, partners = assignment(wrong)
    confidence = None if guess.confidence is None else guess.confidence[partners]
    return Paired(true[rows], guessed[partners], confidence)


def right_cells(table: Table, pairs: Paired, tolerance: float = TOLERANCE) -> Tensor:
    """[record, column]. A category that the model has no feature for is never guessed."""
    listed = table.numeric_columns | (pairs.true @ table.members > 0)
    return listed & ((table.cells(pairs.true) - table.cells(pairs.guessed)).abs() <= tolerance)


def recovery(space: Space, pairs: Paired, secrets: Mapping[str, int]) -> dict[str, float]:
    """By metric, the headline first. `secrets` are columns to score alone too."""
    if not isinstance(space, Table):
        true, guessed = space.pixels(pairs.true), space.pixels(pairs.guessed)
        exact = (255 * (true - guessed)).abs().flatten(1).amax(dim=1) < 0.5
        found = {"psnr": psnr(true, guessed), "ssim": ssim(true, guessed), "exact_images": exact}
    else:
        right = right_cells(space, pairs)
        found = {
            "cell_accuracy": right,
            "exact_rows": right_cells(space, pairs, EXACT).all(dim=1),
            "whole_rows": right.all(dim=1),
        }
        if pairs.confidence is not None:
            found["confident_cell_accuracy"] = _surest(space, right, pairs.confidence)
        found |= {f"column_accuracy:{name}": right[:, column] for name, column in secrets.items()}
    return {metric: float(values.double().mean()) for metric, values in found.items()}


def psnr(true: Tensor, guessed: Tensor) -> Tensor:
    """In dB for each of [image, color, height, width], with pixels from 0 to 1."""
    return (-10 * (true - guessed).square().flatten(1).mean(dim=1).log10()).clamp(max=_MAX_PSNR)


def ssim(true: Tensor, guessed: Tensor) -> Tensor:
    """Wang et al. (2004), with a smaller window for an image that is smaller than theirs."""
    side = min(_WINDOW, *true.shape[2:])
    offsets = torch.arange(side, device=true.device).double() - (side - 1) / 2
    bell = (-offsets.square() / (2 * _SIGMA**2)).softmax(dim=0)

    def mean(images: Tensor) -> Tensor:
        planes = conv2d(images.flatten(0, 1)[:, None], bell.view(1, 1, -1, 1))
        return conv2d(planes, bell.view(1, 1, 1, -1)).reshape(len(true), -1)

    x, y, (c1, c2) = true.double(), guessed.double(), _STEADYING
    product, squares = mean(x) * mean(y), mean(x).square() + mean(y).square()
    covariance, variances = mean(x * y) - product, mean(x * x + y * y) - squares
    alike = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return alike.mean(dim=1)


def label_accuracy(true: Tensor, guessed: Tensor) -> float:
    """The share of a batch's labels that two sets of counts have in common.

    >>> label_accuracy(torch.tensor([3, 1]), torch.tensor([2, 2]))
    0.75
    """
    return float(torch.minimum(true, guessed).sum() / max(int(true.sum()), int(guessed.sum())))


def _surest(table: Table, right: Tensor, confidence: Tensor) -> Tensor:
    """The quarter of the numbers, and of the categories, that the guess is surest of."""
    chosen = []
    for kind in (table.numeric_columns, ~table.numeric_columns):
        order = confidence[:, kind].flatten().argsort(descending=True, stable=True)
        chosen.append(right[:, kind].flatten()[order[: math.ceil(_CONFIDENT_SHARE * len(order))]])
    return torch.cat(chosen)
