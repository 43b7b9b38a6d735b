"""The registry of modalities. A data set names its own."""

from typing import Any

from fedlpl.modalities.arrays import ImageModality, SignalModality
from fedlpl.modalities.base import Modality
from fedlpl.modalities.table import TableModality
from fedlpl.modalities.text import TextModality

MODALITIES: dict[str, Modality[Any]] = {
    "table": TableModality(),
    "image": ImageModality(),
    "signal": SignalModality(),
    "text": TextModality(),
}
