"""Pictures of true and recovered records, for a report's page."""

import base64
import io

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_WIDTH = 320
_MAX_TRACES = 12
_TRACE_HEIGHT, _MARGIN = 40, 3
_MAX_SLICE_HEIGHT = 160
_INK = 20, 60, 120
_SMOOTHING = 3  # lines are drawn so many times as large, and then shrunk


def png(picture: Image.Image) -> str:
    """Return it as a PNG file, in base 64."""
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def picture_of(pixels: Tensor) -> Image.Image:
    """Return the picture of [color, height, width], with values from 0 to 1."""
    values = (255 * pixels).round().permute(1, 2, 0).squeeze(2).cpu().numpy()
    return Image.fromarray(values.astype(np.uint8))


def signal_pictures(true: Tensor, guessed: Tensor) -> tuple[Image.Image, Image.Image]:
    """Draw two signals of [channel, ...] on the scale of the true one.

    A series of a few channels is drawn as traces, and anything else in shades of gray.
    """
    as_traces = true.dim() == 2 and len(true) <= _MAX_TRACES
    axes = [1] if as_traces else list(range(true.dim()))
    low, high = true.amin(axes, keepdim=True), true.amax(axes, keepdim=True)
    span = torch.where(high > low, high - low, 1.0)
    draw = _traces if as_traces else _slices
    return draw((true - low) / span), draw(((guessed - low) / span).clamp(0, 1))


def _traces(channels: Tensor) -> Image.Image:
    width, height, margin = (_SMOOTHING * x for x in (_WIDTH, _TRACE_HEIGHT, _MARGIN))
    picture = Image.new("RGB", (width, height * len(channels)), "white")
    pen, across = ImageDraw.Draw(picture), torch.linspace(margin, width - margin, channels.shape[1])
    for row, values in enumerate(channels):
        down = height * (row + 1) - margin - values * (height - 2 * margin)
        pen.line(torch.stack([across, down], dim=1).flatten().tolist(), _INK, _SMOOTHING)
    return picture.reduce(_SMOOTHING)


def _slices(channels: Tensor) -> Image.Image:
    """Return planes side by side: each channel's, or the first's cuts through its middle."""
    if channels.dim() <= 3:
        planes = list(channels.reshape(-1, *channels.shape[-2:]))
    else:
        volume = channels.reshape(-1, *channels.shape[-3:])[0]
        planes = [volume.select(axis, side // 2) for axis, side in enumerate(volume.shape)]
    width = _WIDTH // len(planes)
    size = width - _MARGIN, min(width - _MARGIN, _MAX_SLICE_HEIGHT)
    picture = Image.new("L", (_WIDTH, size[1]), "white")
    for place, plane in enumerate(planes):
        picture.paste(
            picture_of(plane[None]).resize(size, Image.Resampling.BOX), (place * width, 0)
        )
    return picture
