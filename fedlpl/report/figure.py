"""The look that all figures share, and their way into a page."""

import base64
import io
import warnings
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "fedlpl",  # the same figure gives the same bytes
    "text.parse_math": False,  # a `$` in a column's name is just a dollar
}
# Without a date, the same figure gives the same bytes.
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}


def color(index: int) -> str:
    """Return the color of the line or mark with this number."""
    return COLORS[index % len(COLORS)]


def styled() -> AbstractContextManager[None]:
    """Apply our style to what is drawn and saved inside, and leave the user's settings alone."""
    return matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


def data_uri(figure: Figure) -> str:
    """Return the figure as an `<img>` source, so that a page needs no other file."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drawing = image(figure, "svg")
        if any("Glyph" in str(warning.message) for warning in caught):
            # Matplotlib's font lacks some of the user's letters, so leave them to the browser's.
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                drawing = image(figure, "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()


def image(figure: Figure, image_format: str, **options: Any) -> bytes:
    """Return the figure as a file's bytes. `options` are those of `savefig`."""
    buffer = io.BytesIO()
    options.setdefault("metadata", _UNDATED.get(image_format))
    figure.savefig(buffer, format=image_format, **options)
    return buffer.getvalue()
