"""Finds and decodes the aligned images of Labeled Faces in the Wild."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from fedlpl.errors import InputError
from fedlpl.storage import cache

SHAPE = (3, 62, 47)
# In order of preference. The nested ones are how archive managers and scikit-learn unpack them.
_LAYOUTS = (
    *("lfw-deepfunneled", "lfw-deepfunneled/lfw-deepfunneled"),
    *("lfw_funneled", "lfw_home/lfw_funneled"),
)
_ORIGINAL_SIZE = (250, 250)
_CROP = (78, 70, 172, 195)  # left, top, right, bottom
_RECIPE = f"crop {_CROP}, bicubic to {SHAPE}, Pillow {PIL.__version__}".encode()


def find_folder(folder: Path) -> Path | None:
    """Return the folder of people's folders, in the first known layout that has images."""
    candidates = (folder / layout for layout in _LAYOUTS)
    return next((path for path in candidates if any(image_names(path))), None)


def image_names(root: Path) -> Iterator[str]:
    """Yield the name of every image.

    Each as PERSON/PERSON_0001.jpg. Hidden files are what macOS leaves in archives.
    """
    return (f"{path.parent.name}/{path.name}" for path in root.glob("*/[!.]*.jpg"))


def read_images(root: Path, names: Sequence[str]) -> NDArray[np.uint8]:
    """Return the named images, cropped and halved.

    From the cache if the files' contents are those that it was made from.
    """
    slot = f"lfw-{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]}"
    key = _key(hashlib.sha256((root / name).read_bytes()).digest() for name in names)
    if kept := cache.recall("", key, type(None), slot):
        return kept[1]["images"]
    images, key = decode_all(root, names)
    cache.keep("", key, None, {"images": images}, slot)
    return images


def decode_all(root: Path, names: Sequence[str]) -> tuple[NDArray[np.uint8], str]:
    """The images, and the key of the very bytes that they came from. Names every bad file."""
    images = np.empty((len(names), *SHAPE), dtype=np.uint8)
    digests, faults = [], []
    for row, name in enumerate(names):
        try:
            content = (root / name).read_bytes()
            digests.append(hashlib.sha256(content).digest())
            images[row] = _decode(content)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            reason = "it is no JPEG" if isinstance(error, PIL.UnidentifiedImageError) else error
            faults.append(f"cannot use {root / name} ({reason}); restore it from LFW's archive")
    if faults:
        raise InputError(faults)
    return images, _key(digests)


def _decode(content: bytes) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        if image.size != _ORIGINAL_SIZE:
            raise ValueError(f"it is {image.width} × {image.height} pixels, not 250 × 250")
        face = image.crop(_CROP).convert("RGB")
    halved = face.resize((SHAPE[2], SHAPE[1]), Image.Resampling.BICUBIC)
    return np.asarray(halved).transpose(2, 0, 1)


def _key(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(_RECIPE + b"".join(digests)).hexdigest()
