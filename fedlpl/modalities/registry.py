"""The registry of modalities. A data set names its own."""

from typing import Any

from fedlpl.modalities.base import Modality
from fedlpl.modalities.image import ImageModality
from fedlpl.modalities.signal import SignalModality
from fedlpl.modalities.table import TableModality
from fedlpl.modalities.text import TextModality

MODALITIES: dict[str, Modality[Any]] = {
    "table": TableModality(),
    "image": ImageModality(),
    "signal": SignalModality(),
    "text": TextModality(),
}
