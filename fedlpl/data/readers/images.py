"""Finds the images that a table names, and brings them all to one size and color mode."""

import io
import math
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedlpl.common.words import counted
from fedlpl.data.dataset import folded
from fedlpl.data.readers.base import SEE_IT, Grid, abridged
from fedlpl.data.split import MIN_UNITS
from fedlpl.errors import InputError

MAX_BYTES = 8 * 2**30  # of all the images, once resized
MAX_SIDE = 512
USUAL_SIDE = 64
_SMALLEST_FOR_CNN256 = 22
_SAMPLE = 200
_STRAY_SHARE = 0.01  # of the images
_MAX_UNLIKE_BITS = 16  # a range up to this is stretched, since as bytes it would be black
# Not every format that Pillow knows: it hands some to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pgbn]m|jp2|avif|hei[cf])$", re.I)
_SIZE = re.compile(r"(?:([13])x(?=\d+x))?(\d{1,5})(?:x(\d{1,5}))?")

T = TypeVar("T")
# The values that become black and white, for images of floats (True) and of integers (False).
Scales = dict[bool, tuple[float, float]]


@dataclass(frozen=True)
class ImageFiles:
    """The image file of each row, as `column` names them."""

    column: str
    folder: Path
    paths: list[Path]

    @property
    def names(self) -> list[str]:
        """Each file's path below the folder."""
        return [path.relative_to(self.folder).as_posix() for path in self.paths]


def find(grid: Grid, folder: Path, column: str | None) -> ImageFiles:
    """Match each row to an image in the folder.

    A cell may give any end of a file's path, in any case, with or without its suffix.
    """
    if not folder.is_dir():
        raise InputError(f"--images: {folder} is not a folder; check the path")
    known: dict[str, list[Path]] = defaultdict(list)
    every = list(files_in(folder))
    for path in every:
        parts = folded(path.relative_to(folder).as_posix()).split("/")
        ends = ["/".join(parts[start:]) for start in range(len(parts))]
        for key in (*ends, *(_SUFFIX.sub("", end) for end in ends)):
            known[key].append(path)
    if not every:
        raise InputError(f"--images: {folder} holds no image, in it or below it; check the path")

    def candidates(cell: str) -> list[Path]:
        typed = cell.strip().replace("\\", "/").removeprefix("./")
        parts = folded(typed).split("/")
        # The table may also name folders above this one, as they were on another machine.
        for start in range(len(parts)):
            if matches := known.get("/".join(parts[start:])):
                rest = typed.split("/", start)[-1]
                whole = [path for path in matches if path.relative_to(folder).as_posix() == rest]
                named = matches if start == 0 else [p for p in matches if _depth(p, folder, rest)]
                if whole or named:
                    return whole or named
        return []

    column = column or _naming_column(grid, folder, candidates)
    paths, faults = [], []
    for row, cell in enumerate(_texts(grid, column)):
        paths += (matches := candidates(cell))[:1]
        if len(matches) == 1:
            continue
        name = repr(cell) if grid.options.examples else f"the name in {column} ({SEE_IT})"
        if not matches:
            fault = f"{folder} holds no image for {name}; add it, or remove the row"
        elif grid.options.examples:
            fault = f"{name} could be {matches[0]} or {matches[1]}; write its path"
        else:
            fault = f"{name} fits {len(matches):,} images; write its path"
        faults.append(f"{grid.place(row)}: {fault}")
    if faults:
        raise abridged(faults)
    if unlabeled := len(every) - len(set(paths)):
        grid.notices.append(f"{unlabeled:,} images have no row, and are left out")
    if repeated := len(paths) - len(set(paths)):
        grid.notices.append(
            f"{repeated:,} rows name an image that another row names too, so the attacker may hold "
            "a client's very image; remove them, or keep them together with --group"
        )
    return ImageFiles(column, folder, paths)


def are_labeled_by(grid: Grid, folder: Path) -> bool:
    """Say whether the folder's images are the rows', and not a chart or two beside the tables."""
    count = sum(1 for _ in files_in(folder))
    cells = (cell for name in grid.columns for cell in _texts(grid, name, _SAMPLE))
    return count > 0 and (2 * count >= len(grid.lines) or any(map(_SUFFIX.search, cells)))


def read(
    files: Sequence[Path | bytes], grid: Grid, size: str | None
) -> tuple[NDArray[np.uint8], str]:
    """Decode the images, and bring them to one size.

    [row, color, height, width], and what was done. One color if no image has more.
    """
    colors, shape = _parse_size(size) if size else (None, None)
    surveyed = list(_opened(files, grid, lambda image: (_upright_size(image), _deep_range(image))))
    sizes = Counter(size for size, _ in surveyed)
    ranges = [deep for _, deep in surveyed if deep]
    scales = None if grid.options.rules == "earlier" else _scales(ranges, grid)
    (width, height), _ = sizes.most_common(1)[0]
    shape = _target(len(files), (height, width), shape, colors)
    pixels = np.empty((len(files), colors or 3, *shape), dtype=np.uint8)
    gray = True
    decoded = _opened(files, grid, lambda image: _pixels(image, shape, colors, scales))
    for row, one in enumerate(decoded):
        pixels[row], gray = one, gray and bool((one == one[0]).all())
    if gray and colors is None:
        pixels = pixels[:, :1].copy()
    source = f"{len(sizes):,} sizes" if len(sizes) > 1 else f"{height} × {width}"
    if scales:
        source += ", with one scale of brightness for all"
    return pixels, f"{in_words(pixels.shape[1:])}, from {source}"


def from_array(grid: Grid, size: str | None) -> tuple[NDArray[np.uint8], str]:
    """Do as `read` does to the images that the grid's own file holds, colors first or last."""
    assert grid.pixels is not None
    if grid.pixels.ndim == 1:
        return read(grid.pixels.tolist(), grid, size)
    if (array := colors_last(grid.pixels)) is None:
        raise InputError(
            f"{grid.source} holds {grid.pixels.dtype} of shape {grid.pixels.shape}, not flat "
            "images; omit --read arrays=images"
        )
    colors, shape = _parse_size(size) if size else (None, None)
    _, height, width, channels = array.shape
    shape = _target(len(array), (height, width), shape, colors or min(channels, 3))
    array = _as_bytes(array, grid)
    if shape == (height, width) and channels == (colors or min(channels, 3)):
        pixels = array.transpose(0, 3, 1, 2)
    else:
        pixels = np.empty((len(array), colors or min(channels, 3), *shape), dtype=np.uint8)
        for row, one in enumerate(array[..., 0] if channels == 1 else array):
            pixels[row] = _pixels(Image.fromarray(one), shape, pixels.shape[1])
    if colors is None and all((one == one[0]).all() for one in pixels):
        pixels = pixels[:, :1]
    return np.ascontiguousarray(pixels), f"{in_words(pixels.shape[1:])}, from {height} × {width}"


def colors_last(array: NDArray[Any]) -> NDArray[Any] | None:
    """Return the array as [image, height, width, color], or None if it cannot be images."""
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim != 4 or not array.size or array.dtype.kind not in "biuf":
        return None
    if array.shape[3] not in (1, 3) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    return array if array.shape[3] in (1, 3, 4) else None


def _as_bytes(array: NDArray[Any], grid: Grid) -> NDArray[np.uint8]:
    """Scale all the images alike, so that a dark one stays dark."""
    if array.dtype == np.uint8:
        return array
    lows, highs = (end(array, axis=(1, 2, 3)).astype(np.float64) for end in (np.min, np.max))
    if not np.isfinite(highs.max() - lows.min()):
        raise InputError(f"{grid.source} has pixels that are NaN or infinite; replace them")
    low, high = _scale(lows, highs, grid)
    if (low, high) not in ((0, 1), (0, 255)):
        ends = f", {low:g} to {high:g}," if grid.options.examples else ""
        grid.notices.append(f"the pixels' range{ends} is scaled to 0 to 255")
    return scaled(array, low, high)


def scaled(array: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Return the images as bytes. One at a time, since all as floats may not fit in memory."""
    pixels = np.empty(array.shape, np.uint8)
    for row, image in enumerate(array):
        pixels[row] = _scaled(image, black, white)
    return pixels


def _target(
    count: int, original: tuple[int, int], asked: tuple[int, int] | None, colors: int | None
) -> tuple[int, int]:
    """Return the height and width to resize to, if so many images of that size are allowed."""
    scale = min(1.0, USUAL_SIDE / max(original))
    shape = asked or (max(1, round(original[0] * scale)), max(1, round(original[1] * scale)))
    check_memory(count, shape, colors or 3)
    return shape


def check_memory(count: int, shape: tuple[int, ...], bytes_each: int) -> None:
    """Raise InputError if so many images or signals would take more memory than is allowed."""
    if count * math.prod(shape) * bytes_each > MAX_BYTES:
        raise InputError(
            f"{count:,} records of {in_words(shape)} are over the limit of {MAX_BYTES >> 30} GiB; "
            "shrink them with --image-size, or use a sample"
        )


def in_words(shape: tuple[int, ...]) -> str:
    """Write a shape as 3 × 32 × 32."""
    return " × ".join(map(str, shape))


def model_for(pixels: NDArray[np.uint8]) -> str:
    """Name the default model for images of this size."""
    return "cnn256" if min(pixels.shape[2:]) >= _SMALLEST_FOR_CNN256 else "mlp"


def _depth(path: Path, folder: Path, typed: str) -> bool:
    """Whether `typed` has as many parts as the whole path below the folder."""
    return len(path.relative_to(folder).parts) == typed.count("/") + 1


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the images in or below it. Hidden ones are what macOS and editors leave behind."""
    visited = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(root, n) for n in sorted(names) if _SUFFIX.search(n) and n[0] != ".")


def _texts(grid: Grid, name: str, count: int | None = None) -> list[str]:
    try:
        return [text or "" for text in grid.columns[name][:count].cast(pa.string()).to_pylist()]
    except pa.ArrowException:
        return []


def _naming_column(grid: Grid, folder: Path, candidates: Callable[[str], list[Path]]) -> str:
    cells = {name: set(_texts(grid, name, _SAMPLE)) for name in grid.columns}
    hits = {name: [cell for cell in texts if candidates(cell)] for name, texts in cells.items()}
    # Files called 1.png and 2.png would match a column of ages, so a suffix counts for more.
    merits = {name: (any(map(_SUFFIX.search, names)), len(names)) for name, names in hits.items()}
    best = [name for name in merits if merits[name] == max(merits.values())]
    if not hits[best[0]]:
        raise InputError(
            f"no column of {grid.source} names the images in {folder}; add one that does"
        )
    if len({tuple(tuple(candidates(c)) for c in _texts(grid, n, _SAMPLE)) for n in best}) > 1:
        raise InputError(
            f"{' and '.join(best)} could each name the images; pass --kinds COLUMN=image"
        )
    return best[0]


def _parse_size(text: str) -> tuple[int | None, tuple[int, int]]:
    """Return the number of colors, if it is given, and the height and width.

    >>> _parse_size("32"), _parse_size("1x62x47")
    ((None, (32, 32)), (1, (62, 47)))
    """
    if match := _SIZE.fullmatch(text.lower().replace("×", "x").replace(" ", "")):
        shape = int(match[2]), int(match[3] or match[2])
        if 1 <= min(shape) <= max(shape) <= MAX_SIDE:
            return int(match[1]) if match[1] else None, shape
    raise InputError(
        f"--image-size is {text!r}; write SIDE, HEIGHTxWIDTH, 1xHEIGHTxWIDTH for gray or "
        f"3xHEIGHTxWIDTH for color, with sides of at most {MAX_SIDE}"
    )


def _opened(
    files: Sequence[Path | bytes], grid: Grid, work: Callable[[Image.Image], T]
) -> Iterator[T]:
    """Yield what `work` makes of each image. Damaged files are named together, at the end."""
    Image.init()
    formats, faults = [name for name in _FORMATS if name in Image.OPEN], []
    for row, file in enumerate(files):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Pillow's, about metadata and large images
                source = file if isinstance(file, Path) else io.BytesIO(file)
                with Image.open(source, formats=formats) as image:
                    done = work(image)
        except Exception as error:  # each decoder fails in ways of its own
            reason = getattr(error, "strerror", None) or error
            if isinstance(error, UnidentifiedImageError):
                reason = "it is damaged, or in no format that we read"
            name = "its image"
            if isinstance(file, Path):  # whose name may well be a person's
                name = (
                    str(file) if grid.options.examples else "the file that `fedlpl data show` names"
                )
            faults.append(
                f"{grid.place(row)}: cannot use {name} ({reason}); save it as PNG or JPEG, or "
                "remove it"
            )
        else:
            yield done
    if faults:
        raise abridged(faults)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF by itself.
    orientation = None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    turned = orientation in range(5, 9)
    return (image.height, image.width) if turned else image.size


def _pixels(
    image: Image.Image, shape: tuple[int, int], colors: int | None, scales: Scales | None = None
) -> NDArray[np.uint8]:
    # A large JPEG decodes much faster at a part of its size.
    image.draft(None, (4 * max(shape),) * 2)
    form, image = image.format, ImageOps.exif_transpose(image)
    if (values := _deep_values(image)) is not None:
        # Pillow's own conversion would turn everything above 255 white.
        black, white = scales[image.mode == "F"] if scales else _own_scale(image, form)
        image = Image.fromarray(_scaled(values, black, white))
    if image.has_transparency_data:  # what lies under transparent pixels is arbitrary
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("RGB").resize(shape[::-1], Image.Resampling.BICUBIC)
    pixels = np.asarray(image.convert("L") if colors == 1 else image, dtype=np.uint8)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _deep_values(image: Image.Image) -> NDArray[np.float64] | None:
    """Return its values if they have more than eight bits."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    return np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)


def _deep_range(image: Image.Image) -> tuple[bool, float, float] | None:
    values = _deep_values(image)
    return None if values is None else (image.mode == "F", values.min(), values.max())


def _scales(ranges: Sequence[tuple[bool, float, float]], grid: Grid) -> Scales:
    scales = {}
    for floats in (False, True):
        if ends := [(low, high) for of_floats, low, high in ranges if of_floats == floats]:
            scales[floats] = _scale(np.min(ends, 1), np.max(ends, 1), grid)
    return scales


def _scale(lows: NDArray[Any], highs: NDArray[Any], grid: Grid) -> tuple[float, float]:
    """Return black and white for a set, given each image's ends. They are round, as bit depths are.

    A few images do not count, or one stray pixel would darken all the others.
    """
    few = math.ceil(len(lows) * _STRAY_SHARE) if len(lows) >= MIN_UNITS else 0
    low, high = float(np.sort(lows)[few]), float(np.sort(highs)[-1 - few])
    black = -_power_of_two(-low) if low < 0 else 0.0  # as in CT scans
    if (span := high - black) > _MAX_UNLIKE_BITS:
        white = black + _power_of_two(max(span + 1, 0 if black else 256)) - 1
    else:
        white = black + _power_of_two(max(span, -black or 1))
    if clipped := np.count_nonzero((lows < black) | (highs > white)):
        grid.notices.append(
            f"in {counted(int(clipped), 'image')}, pixels beyond the range of all the other images "
            "are clipped to it"
        )
    return black, white


def _power_of_two(least: float) -> float:
    return float(2.0 ** math.ceil(math.log2(least)))


def _scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    shades = (values.astype(np.float64) - black) * (255 / (white - black or 1))
    return shades.round().clip(0, 255).astype(np.uint8)


def _own_scale(image: Image.Image, form: str | None) -> tuple[float, float]:
    """Under the earlier rules, each image has a scale of its own."""
    whites = {"F": [1, 255], "I": [] if form == "PPM" else [255]}.get(image.mode, [])
    high = np.nanmax(np.asarray(image))
    return 0, next((white for white in whites if high <= white), 65_535)
