"""Images, which stay as bytes until a batch is taken."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.split import Split
from fedlpl.modalities.base import EXAMPLE_RECORDS, AnyEncoding, HeavyModality, Paired
from fedlpl.modalities.pictures import picture_of, png
from fedlpl.modalities.spaces import Images
from fedlpl.models.network import Records
from fedlpl.results.benchmark import ImagePair, Pairs

_MAX_PSNR = 100.0
_WINDOW, _SIGMA = 11, 1.5
_STEADYING = (1e-4, 9e-4)


class ImageModality(HeavyModality[Images]):
    """Images of [color, height, width], scored by PSNR and SSIM."""

    headline = "psnr"

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, None]:
        return torch.from_numpy(np.require(dataset.images, requirements="W")), None

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """The upper half is white or black."""
        marked = inputs.clone()
        marked[:, :, : inputs.shape[2] // 2 + 1] = 255 * holds.to(inputs).view(-1, 1, 1, 1)
        return marked

    def space(self, encoding: AnyEncoding, own: Records, device: torch.device) -> Images:
        if own.inputs.is_floating_point():  # an app has scaled them in its own way
            return Images(tuple(own.inputs.shape[1:]), own.inputs.min(), own.inputs.max())
        shades = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1)
        black, white = Records(shades, torch.zeros(2)).take(np.arange(2), device).inputs.flatten()
        return Images(tuple(own.inputs.shape[1:]), black, white)

    def recovery(
        self, space: Images, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        true, guessed = space.pixels(pairs.true), space.pixels(pairs.guessed)
        exact = (255 * (true - guessed)).abs().flatten(1).amax(dim=1) < 0.5
        return {"psnr": psnr(true, guessed), "ssim": ssim(true, guessed), "exact_images": exact}

    def example(self, space: Images, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        true, guessed = (space.pixels(x[:EXAMPLE_RECORDS]) for x in (pairs.true, pairs.guessed))
        scored = zip(true, guessed, psnr(true, guessed).tolist(), strict=True)
        return Pairs(
            images=[
                ImagePair(true=png(picture_of(a)), recovered=png(picture_of(b)), psnr=c)
                for a, b, c in scored
            ]
        )


def psnr(true: Tensor, guessed: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio in dB of each of [record, ...], whose range is 1."""
    return (-10 * (true - guessed).square().flatten(1).mean(dim=1).log10()).clamp(max=_MAX_PSNR)


def ssim(true: Tensor, guessed: Tensor) -> Tensor:
    """Return each image's SSIM (Wang et al., 2004), with a smaller window for a small image."""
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
