"""Tells signals and volumes from images, and hands them on in their own shape."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedlpl.data.channels import axis_of_quantities
from fedlpl.data.readers import images
from fedlpl.data.readers.base import Grid
from fedlpl.data.readers.images import in_words
from fedlpl.errors import InputError

_SAMPLE_VALUES = 200_000
_SQUARISH = 1.5  # the longer side over the shorter
_OBLONG = 4
_SMALLEST_SIDE = 8  # of an oblong image; a sensor has fewer channels than this
_SMALLEST_SIDE_OF_A_STRIP = 16  # such as a line of handwriting


def held_by(grid: Grid) -> bool:
    """Say whether the grid's array is signals. Where it could be either, a notice says so."""
    array = grid.pixels
    assert array is not None
    if array.ndim == 1:  # image files have one axis
        return False
    if grid.options.arrays is not None:
        return grid.options.arrays == "signals"
    kind, other = ("images", "signals") if _are_images(array) else ("signals", "images")
    pixels = images.colors_last(array)
    short, long = (0, 0) if pixels is None else sorted(pixels.shape[1:3])
    if short >= _SMALLEST_SIDE and (array.dtype != np.uint8 or long > _OBLONG * short):
        grid.notices.append(
            f"the records of {in_words(array.shape[1:])} numbers are read as {kind}; if they are "
            f"{other}, pass --read arrays={other}"
        )
    return kind == "signals"


def _are_images(array: NDArray[Any]) -> bool:
    """Whether an array of records is a set of 2-D images, by its shape and its values.

    >>> noise = np.random.default_rng(0).normal(size=(9, 28, 28))
    >>> _are_images(noise), _are_images((abs(noise) * 50).astype(np.uint8))
    (False, True)
    """
    if (pixels := images.colors_last(array)) is None:
        return False
    _, height, width, colors = pixels.shape
    short, long = sorted((height, width))
    squarish = long <= _SQUARISH * short
    shaped_so = squarish or (long <= _OBLONG * short and short >= _SMALLEST_SIDE)
    if array.dtype == np.uint8:
        return bool(shaped_so or short >= _SMALLEST_SIDE_OF_A_STRIP)
    # An image is shrunk, rounded and loses a fourth channel, so any doubt makes it a signal.
    if colors == 4 or not (squarish or (shaped_so and colors == 3)):
        return False
    if short < long and axis_of_quantities(array) is not None:
        return False
    sample = pixels[: max(1, _SAMPLE_VALUES // pixels[0].size)]
    # Bytes that were scaled or standardized, color by color, still have at most 256 levels.
    if len(np.unique(sample[..., 0])) <= 256 < sample.size or array.dtype.kind != "f":
        return True
    if array.ndim == 4 and short == long:
        return True
    return not (sample < 0).any() and (array.ndim == 4 or long <= images.USUAL_SIDE)


def read(grid: Grid, size: str | None) -> tuple[NDArray[np.float32], str]:
    """Return the grid's array as floats, resized only if `size` asks, and its shape in words."""
    array = grid.pixels
    assert array is not None
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"{grid.source} holds {array.dtype} of shape {array.shape}; save each record as numbers"
        )
    original = array.shape[1:]
    shape = _target(original, size) if size else original
    images.check_memory(len(array), shape, 4)
    signals = np.empty((len(array), *shape), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for row, record in enumerate(array):
            signals[row] = _resized(record, shape)
    finite = np.isfinite(signals).reshape(len(signals), -1).all(axis=1)
    if not finite.all():
        raise InputError(
            f"{grid.place(int(finite.argmin()))}: the signal has values that are NaN or infinite "
            f"({(~finite).sum():,} in all have); fill them as your own training does"
        )
    if shape == original:
        return signals, in_words(shape)
    return signals, f"{in_words(shape)}, from {in_words(original)}"


def _target(original: tuple[int, ...], size: str) -> tuple[int, ...]:
    """One length is the most that any axis keeps. Several are the whole shape.

    >>> _target((4, 256), "64"), _target((4, 256), "2x300")
    ((4, 64), (2, 300))
    """
    lengths = size.lower().replace("×", "x").replace(" ", "").split("x")
    if len(lengths) in (1, len(original)) and all(
        re.fullmatch(r"[1-9]\d{0,6}", length) for length in lengths
    ):
        asked = tuple(map(int, lengths))
        return asked if len(asked) > 1 else tuple(min(length, asked[0]) for length in original)
    raise InputError(
        f"--image-size is {size!r}, and the signals are {in_words(original)}; write the most that "
        f"any axis keeps, or a length for each, as in {'x'.join(map(str, original))}"
    )


def _resized(record: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Each new value is the mean of those that it covers."""
    for axis, (old, new) in enumerate(zip(record.shape, shape, strict=True)):
        if old != new:
            starts = np.arange(new) * old // new
            sums = np.add.reduceat(record.swapaxes(axis, -1), starts, axis=-1, dtype=np.float64)
            record = (sums / np.diff(starts, append=old).clip(min=1)).swapaxes(axis, -1)
    return record
