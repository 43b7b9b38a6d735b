"""What the attacker's own images say of the image behind some features."""

from functools import reduce

import torch
from torch import Tensor

from fedlpl.attacks.spectrum import Spectrum

_RIDGES = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)  # of the features' mean squared length


class ImagePrior:
    """A ridge regression from features to pixels, with Gaussian errors.

    The errors have a spectrum for each principal color, and a size at each pixel.
    """

    def __init__(self, features: Tensor, images: Tensor) -> None:
        self._center, self._mean = features.mean(dim=0), images.mean(dim=0)
        centered, wanted = features - self._center, (images - self._mean).flatten(1)
        values, vectors = torch.linalg.eigh(centered @ centered.T)
        rotated, fits = vectors.T @ wanted, []
        # Leaving one image out has a closed form, so no image need be held apart.
        lengths = rotated @ rotated.T
        for ridge in _RIDGES:
            inverse = 1 / (values.clamp(min=0) + ridge * values.mean() + 1e-20)
            left_out = vectors * inverse / (vectors.square() @ inverse)[:, None]
            fits.append((float(((left_out @ lengths) * left_out).sum()), ridge, inverse, left_out))
        _, _, inverse, left_out = min(fits)
        self._factors = centered.T, vectors * inverse, rotated
        errors = (left_out @ rotated).view_as(images)
        self._sizes: Tensor = errors.square().mean(dim=(0, 1)).sqrt() + 1e-6
        self._spectrum = Spectrum.of(errors / self._sizes)

    def likeliest(self, features: Tensor) -> Tensor:
        """Return the image that the regression gives for each row of features."""
        apart: Tensor = reduce(torch.matmul, self._factors, features - self._center)
        return self._mean + apart.view(-1, *self._mean.shape)

    def errors(self, white: Tensor) -> Tensor:
        """Turn standard normal noise, in the images' shape, into errors of the regression."""
        return self._spectrum.images(white) * self._sizes
