"""Reads the column that `--text` names."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.data.readers.grid import Grid
from fedlpl.errors import InputError


def read(grid: Grid, name: str, examples: bool) -> tuple[NDArray[np.object_], str]:
    """Return each row's text, and what to show of the column. "None" is a text like any other."""
    try:
        cells = pc.fill_null(grid.columns[name].cast(pa.string()), "")
    except pa.ArrowException:
        raise InputError(
            f"--text: {name} holds {grid.columns[name].type}; name a column of texts"
        ) from None
    # How a file ends its lines, pads its cells and stores its accents is no part of a text.
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, r"\r\n?", "\n"))
    if len(pc.unique(cells)) < 2:
        raise InputError(f"--text: {name} is the same in every row; name a column of texts")
    detail = f"{len(pc.unique(cells)):,} different texts, not shown"
    if examples:
        lengths = pc.utf8_length(cells).to_numpy()
        detail = f"{lengths.min():,} to {lengths.max():,} characters, not shown"
    texts = [unicodedata.normalize("NFC", text or "") for text in cells.to_pylist()]
    return np.array(texts, dtype=object), detail
