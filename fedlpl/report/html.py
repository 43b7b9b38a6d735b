"""Draws blocks as a self-contained page: no script, no font, nothing fetched."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlpl.common.words import printable_lines
from fedlpl.report.blocks import ReportBlock
from fedlpl.report.charts import data_uri, styled


def page(blocks: Sequence[ReportBlock]) -> str:
    """Return a whole page. The first block must be its title."""
    return _rendered(blocks, is_whole_page=True)


def fragment(blocks: Sequence[ReportBlock]) -> str:
    """Return HTML to put inside another page, such as a notebook, whose style it leaves alone."""
    return _rendered(blocks, is_whole_page=False)


def _rendered(blocks: Sequence[ReportBlock], is_whole_page: bool) -> str:
    environment = Environment(
        loader=PackageLoader("fedlpl.report", "."),
        autoescape=True,
        finalize=_spelled_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"kind": lambda block: type(block).__name__, "data_uri": data_uri}
    with styled():
        return environment.get_template("page.html").render(
            blocks=blocks, is_whole_page=is_whole_page
        )


def _spelled_out(value: object) -> object:
    """Spell out control characters. What a macro made is a subclass of str, and is done."""
    return printable_lines(value) if type(value) is str else value
