"""The figure of true images against each attack's reconstructions of them."""

import base64
import io
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fedlpl.common.words import printable_lines
from fedlpl.results.benchmark import Example

_MAX_ROWS = 12
_CELL, _LABELS, _CAPTION, _TITLE = 0.95, 2.0, 0.22, 0.3  # inches
_LABEL_LETTERS = 28


def groups(examples: Sequence[Example]) -> list[list[Example]]:
    """Return the examples of each figure: those that share their true images, and fit."""
    by_truth: dict[tuple[str, ...], list[Example]] = {}
    for example in examples:
        if example.images:
            by_truth.setdefault(tuple(pair.true for pair in example.images), []).append(example)
    alike = by_truth.values()
    return [each[at : at + _MAX_ROWS] for each in alike for at in range(0, len(each), _MAX_ROWS)]


def gallery(examples: Sequence[Example], labels: Sequence[str], title: str) -> Figure:
    """Draw the true images in the first row, and under them a row for each example."""
    rows = [[(pair.true, "") for pair in examples[0].images]]
    rows += [[(x.recovered, f"{x.psnr:.1f} dB") for x in each.images] for each in examples]
    width, height = _opened(rows[0][0][0]).size
    across = _CELL * min(max(width / height, 1), 2)
    down = max(across * height / width, _CELL / 2) + _CAPTION
    figure = Figure(figsize=(_LABELS + across * len(rows[0]), _TITLE + down * len(rows)))
    figure.suptitle(printable_lines(title), fontsize=9, wrap=True)
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for line, row, label in zip(grid, rows, ["true", *labels], strict=True):
        for axes, (png, caption) in zip(line, row, strict=True):
            axes.imshow(np.asarray(_opened(png).convert("RGB")), interpolation="none")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_xlabel(caption, fontsize=8, labelpad=2)
        wrapped = (textwrap.fill(part, _LABEL_LETTERS) for part in label.splitlines())
        text = printable_lines("\n".join(wrapped))
        line[0].set_ylabel(text, rotation=0, ha="right", va="center", fontsize=8)
    return figure


def _opened(png: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])
