"""The blocks that every report is a list of. `terminal.py` and `html.py` each draw them.

A block holds plain text, never markup, so a user's text cannot become any.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedlpl.results.benchmark import Pairs

Term = tuple[str, str]  # a word, and what it means


@dataclass(frozen=True)
class ReportBlock:
    """One part of a report. `only` names the one place to draw it, unless it is for both."""

    only: Literal["page", "terminal"] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Heading(ReportBlock):
    """A heading. That of level 1 is the report's title."""

    text: str
    level: Literal[1, 2, 3] = 2


@dataclass(frozen=True)
class Paragraph(ReportBlock):
    """A few sentences, or a command to copy."""

    text: str
    style: Literal["plain", "note", "warning", "command"] = "plain"


@dataclass(frozen=True)
class Bullets(ReportBlock):
    """A list."""

    items: Sequence[str]


@dataclass(frozen=True)
class Legend(ReportBlock):
    """What the words of a table mean."""

    terms: Sequence[Term]


@dataclass(frozen=True)
class Column:
    """A column of a table. A line break in its title is for the narrow terminal."""

    title: str
    numeric: bool = True
    wraps: bool = False
    page_only: bool = False


@dataclass(frozen=True)
class RowGroup:
    """Rows of a table, under a title if they have one. Only the page shows the note."""

    rows: Sequence[Sequence[str]]
    title: str = ""
    note: str = ""


@dataclass(frozen=True)
class ReportTable(ReportBlock):
    """A table. With `spaced`, the terminal leaves a line between its rows."""

    columns: Sequence[Column]
    groups: Sequence[RowGroup]
    spaced: bool = False

    @staticmethod
    def of(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> "ReportTable":
        """Return a table whose rows are not grouped."""
        return ReportTable(columns, [RowGroup(list(rows))])

    @property
    def rows(self) -> list[Sequence[str]]:
        return [row for group in self.groups for row in group.rows]


@dataclass(frozen=True)
class FirstScreen(ReportBlock):
    """What a report opens with, and all that a notebook shows.

    Attributes:
        lead: What was trained, and who attacks.
        grid: Each question against each defense.
        who: The attacker, as the grid's cells name it.
        about: Says which defense the `answers` are about.
        limits: How much a proof may let through, and still count.
    """

    lead: str
    grid: ReportTable
    who: str
    about: str
    answers: Sequence[str]
    advice: str
    legend: Legend
    limits: str

    def parts(self, cell: str) -> tuple[str, str, str, str]:
        """Split a cell around the attacker's name, and off its figures. A phone leaves both out."""
        mark, _, figures = cell.partition("\n")
        ends = (f" to {self.who}", f" for {self.who}")
        return *mark.partition(next((end for end in ends if end in mark), "\n")), figures


# A terminal cannot draw the blocks below, and passes over them.


@dataclass(frozen=True)
class Chart(ReportBlock):
    """A figure, drawn only when it is needed. `name` is its key in a result's `figures()`."""

    name: str
    draw: Callable[[], "Figure"]
    alt: str
    caption: str = ""


@dataclass(frozen=True)
class RebuiltRecords(ReportBlock):
    """True records beside what an attack made of them. If `brief`, one, with no figures."""

    pairs: "Pairs"
    brief: bool = False


@dataclass(frozen=True)
class Signatures(ReportBlock):
    """Blank lines for so many `signers`, with what goes on each."""

    titles: Sequence[str] = ("Name", "Role", "Date", "Signature")
    signers: int = 2


@dataclass(frozen=True)
class Folded(ReportBlock):
    """Blocks that the reader unfolds by a click on their summary."""

    summary: str
    blocks: Sequence[ReportBlock]
    is_open: bool = False


def note(text: str) -> Paragraph:
    """Return an aside, which only the page has room for."""
    return Paragraph(text, "note", only="page")


def on_the_page(blocks: Iterable[ReportBlock]) -> list[ReportBlock]:
    """Return the blocks with all of them kept out of the terminal."""
    return [replace(block, only="page") for block in blocks if block.only != "terminal"]


def in_the_terminal(blocks: Iterable[ReportBlock]) -> list[ReportBlock]:
    """Return the blocks with all of them kept off the page."""
    return [replace(block, only="terminal") for block in blocks if block.only != "page"]


def text_column(title: str) -> Column:
    """Return a column of names or sentences, which may be long."""
    return Column(title, numeric=False, wraps=True)
