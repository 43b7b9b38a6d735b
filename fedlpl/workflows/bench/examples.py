"""True and recovered records, as text or pictures."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

from fedlpl.data.encoding import Category, Encoding, Number
from fedlpl.modalities.recovery import Paired, psnr, right_cells
from fedlpl.modalities.spaces import Space, Table
from fedlpl.results.benchmark import ImagePair, Pairs, RowPair

_MAX_RECORDS = 4
_MAX_COLUMNS = 40


def example_pairs(space: Space, encoding: Encoding | None, pairs: Paired) -> Pairs:
    true, guessed = pairs.true[:_MAX_RECORDS], pairs.guessed[:_MAX_RECORDS]
    if not isinstance(space, Table):
        true, guessed = space.pixels(true), space.pixels(guessed)
        each = zip(true, guessed, psnr(true, guessed).tolist(), strict=True)
        return Pairs(
            images=[ImagePair(true=_png(a), recovered=_png(b), psnr=c) for a, b, c in each]
        )
    assert encoding is not None
    columns, right = encoding.columns[:_MAX_COLUMNS], right_cells(space, pairs)[:, :_MAX_COLUMNS]
    sure = None if pairs.confidence is None else pairs.confidence[:, :_MAX_COLUMNS].double()
    rows = [
        RowPair(
            true=[_text(column, true[row]) for column in columns],
            recovered=[_text(column, guessed[row]) for column in columns],
            right=right[row].tolist(),
            confidence=None if sure is None else sure[row].round(decimals=2).tolist(),
        )
        for row in range(len(true))
    ]
    return Pairs(columns=[column.name for column in columns], rows=rows)


def _text(column: Number | Category, record: Tensor) -> str:
    """Not held to the training rows' range, which neither record need keep to."""
    block = record[column.features]
    if isinstance(column, Number):
        value = float(block[0]) * column.scale + column.mean
        return str(round(value)) if column.whole else f"{value:.5g}"
    if not block.any():
        return "(unlisted)"
    category = column.categories[int(block.argmax())]
    return "(missing)" if category is None else str(category)


def _png(pixels: Tensor) -> str:
    values = (255 * pixels).round().permute(1, 2, 0).squeeze(2).cpu().numpy().astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(values).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
