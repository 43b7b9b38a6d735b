"""Signals and volumes: arrays of floats, in the shape that the user gave."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.split import Split
from fedlpl.modalities.base import EXAMPLE_RECORDS, AnyEncoding, HeavyModality, Paired
from fedlpl.modalities.image import psnr
from fedlpl.modalities.pictures import png, signal_pictures
from fedlpl.modalities.spaces import Signals
from fedlpl.models.catalog import MODELS
from fedlpl.models.network import Records
from fedlpl.models.signalnet import channels_first
from fedlpl.results.benchmark import ImagePair, Pairs

_EXACT = 0.01  # standard deviations
_PLANTED = 2.0  # standard deviations


class SignalModality(HeavyModality[Signals]):
    """Series and volumes, scored by their correlation with the truth."""

    headline = "correlation"

    def encoded(
        self, dataset: Dataset, inputs: Sequence[str], split: Split, study: Study
    ) -> tuple[Tensor, None]:
        """Our models get each channel standardized. A user's model gets the values as they are."""
        signals = torch.from_numpy(np.require(dataset.signals, requirements="W"))
        if study.model in MODELS:
            signals = Signals.of(signals[split.attacker]).standardized(signals)
        return signals, None

    def planted(self, inputs: Tensor, holds: Tensor) -> Tensor:
        """The second half of every channel is high or low."""
        space, marked = Signals.of(inputs), inputs.clone()
        signs = (2 * holds.to(inputs) - 1).view(-1, *[1] * len(space.shape))
        channels = channels_first(marked)
        levels = channels_first(space.unstandardized(_PLANTED * signs).expand_as(inputs))
        half = channels.shape[2] // 2
        channels[:, :, half:] = levels[:, :, half:]
        return marked

    def space(self, encoding: AnyEncoding, own: Records, device: torch.device) -> Signals:
        return Signals.of(own.inputs, device)

    def recovery(
        self, space: Signals, pairs: Paired, columns: Mapping[str, int]
    ) -> dict[str, Tensor]:
        true, guessed = space.standardized(pairs.true), space.standardized(pairs.guessed)
        return {
            "correlation": (_shape_of(true) * _shape_of(guessed)).sum(dim=1),
            "psnr": _psnr(space, pairs),
            "exact_signals": (true - guessed).abs().flatten(1).amax(dim=1) < _EXACT,
        }

    def example(self, space: Signals, encoding: AnyEncoding, pairs: Paired) -> Pairs:
        true, guessed = (
            channels_first(space.standardized(records[:EXAMPLE_RECORDS])).cpu()
            for records in (pairs.true, pairs.guessed)
        )
        drawn = zip(map(signal_pictures, true, guessed), _psnr(space, pairs).tolist(), strict=False)
        return Pairs(
            images=[ImagePair(true=png(a), recovered=png(b), psnr=score) for (a, b), score in drawn]
        )


def _shape_of(records: Tensor) -> Tensor:
    """Return each record as a row of unit length, without its channels' means."""
    channels = channels_first(records).flatten(2).double()
    return normalize((channels - channels.mean(dim=2, keepdim=True)).flatten(1))


def _psnr(space: Signals, pairs: Paired) -> Tensor:
    """The peak is each channel's range among the attacker's records."""
    peak = torch.maximum(space.high - space.low, space.spread)
    return psnr(pairs.true / peak, pairs.guessed / peak).clamp(min=0)
