"""Pretrained image models, for `--model hf:NAME` on images. They need the extra `text`.

The model's own head is left out, and a new output layer reads its pooled features. The whole is
then checked and cut into stages as a user's model is.
"""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlpl.errors import InputError
from fedlpl.models.custom import Needs, adopt
from fedlpl.models.network import Records
from fedlpl.models.pretrained import PROCESSOR, backbone_in, drawn_notices, folder_of, opening
from fedlpl.models.stages import freeze_batch_norm

_USUAL_SIDE = 224
_COLORS = 3


def pretrained_for_images(
    spec: str, sample: Records, needs: Needs, frozen: bool
) -> tuple[nn.Sequential, list[str]]:
    """Return the model, and what the user should hear of it. BatchNorm may be `frozen`."""
    folder = folder_of(spec)
    backbone, missing = backbone_in(folder, images=True)
    if getattr(backbone, "pooler", None) is not None and [*backbone.pooler.parameters()]:
        backbone.pooler = None  # a classifier's files have no values for it
    notices = drawn_notices(spec, missing)
    prepared = _Prepared(folder, backbone.config, sample.inputs.shape[1])
    layers = OrderedDict[str, nn.Module](pool=_Features(prepared, backbone.train()))
    if frozen and not freeze_batch_norm(backbone):
        raise InputError(f"--batch-norm eval: {spec} has no BatchNorm; leave the flag out")
    # GroupNorm in its place would throw away what the model has learned.
    if needs.apart_in_training and not frozen and freeze_batch_norm(backbone):
        notices.append(f"{needs.apart_in_training} keeps the BatchNorm of {spec} in eval mode")
    try:
        with torch.no_grad():
            width = layers["pool"].eval()(sample.inputs[:1]).shape[1]
    except Exception as error:
        raise InputError(
            f"--model {spec}: fedlpl cannot read the features of a {backbone.config.model_type} "
            "model; choose one like ResNet or ViT, or wrap it in FILE.py:function"
        ) from error
    layers["output"] = nn.Linear(width, needs.classes)
    try:
        # Its other notices are advice on code that the user did not write.
        return adopt(nn.Sequential(layers).train(), sample, needs)[0], notices
    except InputError as error:
        raise InputError(f"--model {spec}: {fault}" for fault in error.problems) from error


class _Prepared(nn.Module):
    """Gives images the size, colors and scale that the model was trained on."""

    gain: Tensor
    shift: Tensor

    def __init__(self, folder: Path, config: Any, colors: int) -> None:
        super().__init__()
        self._colors = getattr(config, "num_channels", _COLORS)
        if colors not in (1, self._colors):
            raise InputError(
                f"--model: {folder} takes images of {self._colors} colors, and these have "
                f"{colors}; choose another model"
            )
        with opening(folder, PROCESSOR):
            file = folder / PROCESSOR
            given = json.loads(file.read_bytes()) if file.exists() else {}
            self._size = _size_of(given, config)
            scaling = given if given.get("do_normalize", True) else {}
            mean, spread = (
                torch.tensor(scaling.get(key, usual)).expand(self._colors).view(-1, 1, 1)
                for key, usual in (("image_mean", 0.0), ("image_std", 1.0))
            )
        shades = Records(torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1), torch.zeros(2))
        black, white = shades.take(np.arange(2), torch.device("cpu")).inputs.flatten()
        self.register_buffer("gain", 1 / ((white - black) * spread))
        self.register_buffer("shift", -black * self.gain - mean / spread)

    def forward(self, images: Tensor) -> Tensor:
        resized: Tensor = nn.functional.interpolate(images, self._size, mode="bilinear")
        return resized * self.gain + self.shift


def _size_of(given: dict[str, Any], config: Any) -> tuple[int, int]:
    """Return the height and width that the model's image processor ends with."""
    cropped = given.get("crop_size") if given.get("do_center_crop", True) else None
    size = cropped or given.get("size") or getattr(config, "image_size", _USUAL_SIDE)
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)


class _Features(nn.Module):
    """A model's pooled features, or else the state of its class token."""

    def __init__(self, prepared: _Prepared, backbone: nn.Module) -> None:
        super().__init__()
        self.prepared, self.backbone = prepared, backbone

    def forward(self, images: Tensor) -> Tensor:
        found = self.backbone(pixel_values=self.prepared(images))
        pooled = getattr(found, "pooler_output", None)
        features: Tensor = found.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features
