"""Coordinates for images in which a search moves coarse shapes and brightness first."""

from typing import NamedTuple

import torch
from torch import Tensor

_FAINTEST = 1e-3  # of the mean amplitude, so that no image is out of reach


class Spectrum(NamedTuple):
    """The `mean` of some images, their color `axes`, and each axis's Fourier `amplitudes`."""

    mean: Tensor
    axes: Tensor
    amplitudes: Tensor

    @classmethod
    def of(cls, images: Tensor) -> "Spectrum":
        """Return that of [image, color, height, width]."""
        centered = images - (mean := images.mean(dim=0))
        colors = centered.transpose(0, 1).flatten(1)
        axes = torch.linalg.eigh(colors @ colors.T)[1]
        waves = torch.fft.rfft2(torch.einsum("nchw,ca->nahw", centered, axes), norm="ortho")
        amplitudes = waves.abs().square().mean(dim=0).sqrt()
        return cls(mean, axes, amplitudes + _FAINTEST * amplitudes.mean() + 1e-6)

    def images(self, points: Tensor, power: float = 1.0) -> Tensor:
        """Return the images at these coordinates, which are shaped like them. Zero is the mean.

        At a `power` of 1, white noise becomes images with this spectrum; at 0, white noise.
        """
        waves = torch.fft.rfft2(points) * self.amplitudes**power
        planes = torch.fft.irfft2(waves, s=points.shape[-2:])
        return self.mean + torch.einsum("...ahw,ca->...chw", planes, self.axes)
