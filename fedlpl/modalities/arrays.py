"""Images, signals and volumes: records that are arrays, and the pictures of them on a page."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.split import Split
from fedlpl.modalities.base import AnyEncoding, HeavyModality, Paired
from fedlpl.modalities.spaces import Images, Signals
from fedlpl.models.architectures import channels_first
from fedlpl.models.catalog import MODELS
from fedlpl.models.network import Records
from fedlpl.results.benchmark import MAX_PICTURES, ImagePair, Pairs

_MAX_PSNR = 100.0
_WINDOW, _SIGMA = 11, 1.5
_STEADYING = (1e-4, 9e-4)
_TIE = 1e-5  # between two correlations

_EXACT = 0.01  # standard deviations
_PLANTED = 2.0  # standard deviations

_WIDTH = 320
_MAX_TRACES = 12
_TRACE_HEIGHT, _MARGIN = 40, 3
_MAX_SLICE_HEIGHT = 160
_INK = 20, 60, 120
_SMOOTHING = 3  # lines are drawn so many times as large, and then shrunk


class ImageModality(HeavyModality[Images]):
    """Images of [color, height, width], scored by PSNR, SSIM and a line-up."""

    headline = "psnr"
    lineup = 999

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, None]:
        return torch.from_numpy(np.require(dataset.images, requirements="W")), None

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """Return the images with their upper half white or black."""
        marked = inputs.clone()
        marked[:, :, : inputs.shape[2] // 2 + 1] = 255 * holds.to(inputs).view(-1, 1, 1, 1)
        return marked

    def space(self, encoding: AnyEncoding, auxiliary: Records, device: torch.device) -> Images:
        if auxiliary.inputs.is_floating_point():  # an app has scaled them in its own way
            return Images(
                tuple(auxiliary.inputs.shape[1:]), auxiliary.inputs.min(), auxiliary.inputs.max()
            )
        shades = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1)
        black, white = Records(shades, torch.zeros(2)).take(np.arange(2), device).inputs.flatten()
        return Images(tuple(auxiliary.inputs.shape[1:]), black, white)

    def recovery(
        self, space: Images, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        true, guessed = space.pixels(pairs.true), space.pixels(pairs.guessed)
        exact = (255 * (true - guessed)).abs().flatten(1).amax(dim=1) < 0.5
        return {"psnr": psnr(true, guessed), "ssim": ssim(true, guessed), "exact_images": exact}

    def exported(self, space: Images, records: Tensor) -> Tensor:
        return space.pixels(records)

    def picked_out(self, space: Images, others: Tensor) -> Callable[[Paired], dict[str, Tensor]]:
        """An image is identified if no other correlates better with its guess.

        Correlation, unlike distance, still knows an image that came back faded or tinted.
        """
        lineup = _shape_of(others)

        def scores(pairs: Paired) -> dict[str, Tensor]:
            guessed = _shape_of(pairs.guessed)
            own, rival = (guessed * _shape_of(pairs.true)).sum(dim=1), (guessed @ lineup.T).amax(1)
            # A copy in the line-up ties with its image, and a blank guess ties with all.
            return {"identified_images": (own > rival - _TIE) & (own > _TIE)}

        return scores

    def example(self, space: Images, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        true, guessed = (space.pixels(side[:MAX_PICTURES]) for side in (pairs.true, pairs.guessed))
        drawn = zip(map(_picture_of, true), map(_picture_of, guessed), strict=True)
        return _shown(drawn, psnr(true, guessed))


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


class SignalModality(HeavyModality[Signals]):
    """Series and volumes, scored by their correlation with the truth."""

    headline = "correlation"

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, None]:
        """Standardize each channel for our models. A user's model gets the values as they are."""
        signals = torch.from_numpy(np.require(dataset.signals, requirements="W"))
        if study.model in MODELS:
            signals = Signals.of(signals[split.attacker]).standardized(signals)
        return signals, None

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """Return the signals with the second half of every channel high or low."""
        space, marked = Signals.of(inputs), inputs.clone()
        signs = (2 * holds.to(inputs) - 1).view(-1, *[1] * len(space.shape))
        channels = channels_first(marked)
        levels = channels_first(space.unstandardized(_PLANTED * signs).expand_as(inputs))
        half = channels.shape[2] // 2
        channels[:, :, half:] = levels[:, :, half:]
        return marked

    def space(self, encoding: AnyEncoding, auxiliary: Records, device: torch.device) -> Signals:
        return Signals.of(auxiliary.inputs, device)

    def recovery(
        self, space: Signals, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        true, guessed = space.standardized(pairs.true), space.standardized(pairs.guessed)
        return {
            "correlation": (_shape_of(true.double()) * _shape_of(guessed.double())).sum(dim=1),
            "psnr": _signal_psnr(space, pairs),
            "exact_signals": (true - guessed).abs().flatten(1).amax(dim=1) < _EXACT,
        }

    def example(self, space: Signals, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        true, guessed = (channels_first(space.standardized(side)).cpu() for side in pairs.shown)
        return _shown(map(_signal_pictures, true, guessed), _signal_psnr(space, pairs))


def _shape_of(records: Tensor) -> Tensor:
    """Return each record as a row of unit length, without its channels' means."""
    channels = channels_first(records).flatten(2)
    return normalize((channels - channels.mean(dim=2, keepdim=True)).flatten(1))


def _signal_psnr(space: Signals, pairs: Paired) -> Tensor:
    """The peak is each channel's range among the attacker's records."""
    peak = torch.maximum(space.high - space.low, space.spread)
    return psnr(pairs.true / peak, pairs.guessed / peak).clamp(min=0)


def _shown(pictures: Iterable[tuple[Image.Image, Image.Image]], scores: Tensor) -> Pairs:
    """Return the pictures of true and recovered records, each pair with its PSNR."""
    images = [
        ImagePair(true=_png(true), recovered=_png(recovered), psnr=score)
        for (true, recovered), score in zip(pictures, scores.tolist(), strict=False)
    ]
    return Pairs(images=images)


def _png(picture: Image.Image) -> str:
    """Return it as a PNG file, in base 64."""
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _picture_of(pixels: Tensor) -> Image.Image:
    """Return the picture of [color, height, width], with values from 0 to 1."""
    values = (255 * pixels).round().permute(1, 2, 0).squeeze(2).cpu().numpy()
    return Image.fromarray(values.astype(np.uint8))


def _signal_pictures(true: Tensor, guessed: Tensor) -> tuple[Image.Image, Image.Image]:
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
    width, height, margin = (_SMOOTHING * n for n in (_WIDTH, _TRACE_HEIGHT, _MARGIN))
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
            _picture_of(plane[None]).resize(size, Image.Resampling.BOX), (place * width, 0)
        )
    return picture
