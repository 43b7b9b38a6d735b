"""Guesses how a table lies in a text or a sheet: its separator, its header, and what surrounds it.

Every guess about a layout is made here. `--read` has a setting that overrules each.
"""

import csv
import difflib
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedlpl.data.dataset import folded
from fedlpl.data.readers.base import Grid, check_size
from fedlpl.data.readers.values import MISSING
from fedlpl.errors import InputError

Record = tuple[int, list[str]]  # the line's number, and its cells

HEAD = 60  # the first lines or records, from which the layout is guessed
_SEPARATORS = ("\t", ";", "|", ",", "::")  # the comma late, since cells hold it most often
_STAND_IN = "\x1f"  # ASCII's unit separator
_NO_BREAK = "\xa0"
_NUMERIC = re.compile(r"[-+−($€£ ]*\.?\d[-\d.,:/ '\u2019%)$€£et+]*")
_TOTALS = frozenset({"total", "totals", "total:", "grand total", "sum", "average", "mean"})


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Yield the cells of each record. The csv module takes one character as the separator.

    >>> list(split(['a::"b::c"'], "::"))
    [['a', 'b::c']]
    """
    if len(separator) == 1:
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = split((line.replace(separator, _STAND_IN) for line in lines), _STAND_IN)
    return ([cell.replace(_STAND_IN, separator) for cell in cells] for cells in rows)


def filled_width(cells: Sequence[str]) -> int:
    """Count the cells up to the last that holds anything."""
    return next((len(cells) - back for back, c in enumerate(reversed(cells)) if c.strip()), 0)


@dataclass(frozen=True)
class _Cut:
    """How a separator cuts the first lines.

    Attributes:
        lines: Number of lines that it cuts.
        even: Number of those that it cuts into the commonest `width`.
        edges: The characters that the cells start and end with.
    """

    lines: int
    even: int
    width: int
    edges: set[str]

    @property
    def merit(self) -> int:
        """A score that is highest for the true separator."""
        return self.lines + self.even

    @staticmethod
    def of(lines: list[str], separator: str) -> "_Cut":
        """Return how this separator cuts these lines."""
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(cells for cells in split(lines, separator) if len(cells) > 1)
        width, even = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        if all(filled_width(cells) < 2 for cells in rows):  # it only ends the lines
            width = 0
        edges = {cell[end] for cells in rows for cell in cells if cell for end in (0, -1)}
        return _Cut(len(rows), even, width, edges)


def separator_of(text: Iterable[str]) -> str:
    """Return the separator that cuts the most of the first lines into equally many cells.

    >>> separator_of(["1,5;2,5", "3,5;4,5"]), separator_of(["a,b,c", "x;y,2,3"])
    (';', ',')
    """
    lines = list(itertools.islice(text, HEAD))
    cuts = {separator: _Cut.of(lines, separator) for separator in _SEPARATORS}
    # Every cell may have a comma, so it must cut more of them to win a tie.
    widths = {
        mark: cut.width - 1 if mark in (",", "::") else cut.width for mark, cut in cuts.items()
    }
    best = max(cuts, key=lambda mark: (cuts[mark].merit, widths[mark]))
    usual, spaces = cuts[best], _Cut.of(lines, " ")
    # As in R's tables, where a comma is in some cells, or in every row but not in the header.
    within_cells = (
        spaces.width > usual.width
        and spaces.even >= max(usual.even, 0.8 * len(lines))
        and spaces.lines > usual.lines
        and best not in spaces.edges
    )
    return " " if (usual.merit <= 2 or within_cells) and spaces.merit > max(len(lines), 4) else best


def without_terminators(records: Iterator[Record]) -> Iterator[Record]:
    """Take off the semicolons that some programs end each line with, after another separator."""
    head = list(itertools.islice(records, HEAD))
    ends = [cells[-1].rstrip() for _, cells in head]
    ended = [end.rstrip(";") for end in ends if end.endswith(";")]
    records = itertools.chain(head, records)
    # Texts may end so by themselves, but then the header does not.
    if len(ended) <= 0.8 * len(ends) or not (
        ends[0].endswith(";") or any(map(_NUMERIC.fullmatch, ended))
    ):
        return records
    return ((line, [*cells[:-1], cells[-1].rstrip("; ")]) for line, cells in records)


def cut_at_no_break_spaces(records: Iterator[Record]) -> Iterator[Record]:
    """Part a record at no-break spaces, if only that gives it the table's width.

    A web page writes them so. Anywhere else they belong to a cell, as in a number's thousands.
    """

    def cut(cells: list[str]) -> list[str]:
        return [part for cell in cells for part in filter(None, cell.split(_NO_BREAK))]

    head = list(itertools.islice(records, HEAD))
    rows = [cells for _, cells in head[len(head) // 2 :]] or [[]]
    width = statistics.mode(map(len, rows))
    if width == 1 and head and len({len(cut(cells)) for cells in [head[0][1], *rows]}) == 1:
        width = len(cut(rows[0]))  # they are the only separator
    for line, cells in itertools.chain(head, records):
        parts = cut(cells) if len(cells) < width else cells
        # A header may be one name short.
        short = len(cells) == 1 < len(parts) == width - 1
        yield line, parts if len(parts) == width or short else cells


def find_table(
    records: Iterator[Record], grid: Grid, wanted: Collection[str], separator: str | None
) -> tuple[list[str], Iterator[Record]]:
    """Return a title for each column, and the records below. `grid` is told what was skipped.

    `wanted` are names that the header should hold. A sheet has no `separator`.
    """
    options, unit = grid.options, grid.unit
    header = options.header
    if header:
        records = itertools.dropwhile(lambda record: record[0] < header, records)
    head = list(itertools.islice(records, HEAD))
    if not head:
        remedy = (
            f" from {unit} {header} on; correct --read header" if header else "; export it again"
        )
        raise InputError(f"{grid.source} is empty{remedy}")
    check_size(grid.source, 0, max(filled_width(cells) for _, cells in head))
    start, named = (0, True) if header else find_header(head, wanted)
    if header == 0:
        start, named = find_header(head, ["column1"])[0], False
    grid.has_header = named
    if named and _names_rows(head[start:], separator, grid):
        short = head[start][1]
        head, records = [*_shifted(head, short)], _shifted(records, short)
    rows = [cells for _, cells in head[start:]]
    can_spill = separator is not None and options.rules == "current"
    if can_spill and not (options.separator or _naming(rows[0], wanted)):
        _check_evenness(rows, grid)
    width = _width(rows, named, can_spill)
    if start:
        grid.notices.append(
            f"the table starts at {unit} {head[start][0]}; what is above is skipped"
        )
    if not named:
        grid.notices.append(f"there is no header, so the columns are column1 to column{width}")
    below = head[start + 1 :] if named else head[start:]
    if named and _gives_units(below):
        grid.notices.append(f"{unit} {below.pop(0)[0]} gives units, not a record, and is skipped")
    titles = (rows[0] if named else []) + [""] * width
    return titles[:width], _without_footer(itertools.chain(below, records), width, grid)


def _check_evenness(rows: Sequence[list[str]], grid: Grid) -> None:
    """Refuse prose, logs and lists, which no separator cuts into rows of one length."""
    width, even = Counter(map(len, rows)).most_common(1)[0]
    if max(map(len, rows)) == 1 or (len(rows) > 4 and (width == 1 or 2 * even <= len(rows))):
        raise InputError(
            f"{grid.source} is text but no table: no usual separator cuts its lines into the same "
            "number of cells; if it is one, pass --read separator=comma, or whatever parts them"
        )


def _width(rows: Sequence[list[str]], named: bool, can_spill: bool) -> int:
    """Return the number of columns, given the first rows, of which the first may be `named`."""
    usual, even = Counter(map(len, rows)).most_common(1)[0]
    if can_spill and even >= 0.8 * len(rows):  # a stray separator adds no column
        rows = [row for at, row in enumerate(rows) if len(row) <= usual or (named and at == 0)]
    widest = max(map(filled_width, rows))
    # A spreadsheet's header is as long as its rows, even where it names nothing.
    return max(filled_width(rows[0]), min(len(rows[0]), widest)) if named else widest


def find_header(head: Sequence[Record], wanted: Collection[str]) -> tuple[int, bool]:
    """Return where the table starts in `head`, and whether with a header.

    The surest sign of one is a name that the user asked for, such as the task's.
    """
    rows = [[folded(cell) for cell in cells] for _, cells in head]
    filled = [sum(map(bool, row)) for row in rows]
    usual = statistics.median_low(filled[len(rows) // 2 :])
    wide = [index for index, count in enumerate(filled) if 2 * count > usual] or [0]
    table = [rows[index] for index in wide]

    def likeliest(indices: Sequence[int]) -> int:
        return min(indices, key=lambda index: abs(filled[index] - max(filled[len(rows) // 2 :])))

    holding = (index for index in wide if any(cell in wanted for cell in rows[index]))
    if naming := [i for i in holding if not _labels(rows[i], table).isdisjoint(wanted)]:
        return likeliest(naming), True
    numeric = _numeric_columns(rows[len(rows) // 2 :])
    first = next((index for index in wide if _is_data(rows[index], numeric)), None)
    above = [index for index in wide if first is None or index < first]
    if not above:
        return wide[0], False
    start = likeliest(above[:3])
    values = set(rows[start]) - {""}
    names = _labels(rows[start], table)
    if 2 * len(names) < len(values):
        return wide[0], False
    # A record that is taken for the header would have its cells shown as names, so it takes words
    # above numbers, or a name close to one that is wanted, to outweigh any doubt.
    over_numbers = _present(rows[start], numeric)
    is_proven = 2 * sum(map(bool, map(_NUMERIC.fullmatch, over_numbers))) < len(over_numbers)
    in_doubt = bool(wanted) or not values <= names
    if in_doubt and not (is_proven or _naming(rows[start], wanted)):
        return wide[0], False
    return start, True


def _naming(row: Sequence[str], wanted: Collection[str]) -> bool:
    """Whether the row has a wanted name, or nearly. A rule, such as age>=45, starts with one."""
    cells = [folded(cell) for cell in row]
    names = (re.split(r"\s*[!<>=]", name)[0] for name in wanted)
    return any(difflib.get_close_matches(name, cells, 1, 0.75) for name in names)


def _gives_units(below: Sequence[Record]) -> bool:
    """Whether the first record has words where the others have numbers, and shares no value."""
    if len(below) < 3:
        return False
    first, *rows = ([folded(cell) for cell in cells] for _, cells in below)
    words = _present(first, _numeric_columns(rows))
    values = {
        (place, cell) for row in rows for place, cell in enumerate(row) if cell not in MISSING
    }
    alone = len(words) == 1 and len(_present(first, range(len(first)))) == 1
    if not (alone or len(words) > 1) or any(map(_NUMERIC.fullmatch, words)):
        return False
    return values.isdisjoint(enumerate(first))


def _names_rows(head: Sequence[Record], separator: str | None, grid: Grid) -> bool:
    """Whether the header, the first of `head`, is one name short, as R and CelebA write it."""
    if grid.options.row_names == "no":
        return False
    header, *rows = (cells for _, cells in head)
    names = filled_width(header)
    if grid.options.row_names is None:
        rows = [cells for cells in rows if cells != header and filled_width(cells) > 1]
        longer = sum(filled_width(cells) == names + 1 for cells in rows)
        # R can write a missing last cell as nothing. A stray separator makes rows of two lengths.
        even = all(len(cells) == names + 1 for cells in rows)
        distinct = len({cells[0] for cells in rows}) == len(rows)
        if not (longer and (even or 2 * longer > len(rows)) and distinct and header[0].strip()):
            return False
        # A space at the header's end is no cell, but any other separator could make a blank name.
        if separator is None or (separator != " " and len(header) >= max(map(len, rows))):
            if longer == len(rows):
                grid.notices.append(
                    f"the last column has no name, and is called column{names + 1}; if it is the "
                    "first that has none, pass --read row-names=yes"
                )
            return False
    grid.notices.append(
        "the header is one name short, so the first column is taken to name the rows, and is "
        "called column1"
    )
    grid.declared["column1"] = "identifier"
    return True


def _shifted(records: Iterable[Record], header: list[str]) -> Iterator[Record]:
    """Give the header, wherever it is repeated, a blank name in front."""
    return ((line, ["", *cells] if cells == header else cells) for line, cells in records)


def _without_footer(records: Iterator[Record], width: int, grid: Grid) -> Iterator[Record]:
    """Yield the records, less any totals, and remarks in the first cell, at the very end."""
    held: list[Record] = []
    last = 0
    for record in records:
        line, cells = record
        label = next(cell for cell in cells if cell.strip()).strip()
        remark = width > 2 and (len(cells) == 1 or (" " in label and filled_width(cells) == 1))
        total = label.lower() in _TOTALS and (line > last + 1 or not all(cells) or bool(held))
        if (remark or total or label.lower() == "total") and len(held) < HEAD:
            held.append(record)
            continue
        if held:
            yield from held
            held.clear()
        last = line
        yield record
    if len(held) >= HEAD:  # too many to be a footer
        yield from held
    elif held:
        grid.notices.append(f"the totals or remarks from {grid.unit} {held[0][0]} on are skipped")


def _labels(row: Sequence[str], table: Sequence[Sequence[str]]) -> set[str]:
    """Its cells that could be names, since no other row has them in the same column."""
    others = [other for other in table if other != row]
    return {
        cell
        for place, cell in enumerate(row)
        if not any(other[place] == cell for other in others if place < len(other))
    }


def _numeric_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    present = [
        (place, cell) for row in rows for place, cell in enumerate(row) if cell not in MISSING
    ]
    cells = Counter(place for place, _ in present)
    numbers = Counter(place for place, cell in present if _NUMERIC.fullmatch(cell))
    return [place for place, count in numbers.items() if 2 * count > cells[place]]


def _present(row: Sequence[str], columns: Sequence[int]) -> list[str]:
    return [row[place] for place in columns if place < len(row) and row[place] not in MISSING]


def _is_data(row: Sequence[str], numeric: Sequence[int]) -> bool:
    cells = _present(row, numeric)
    return bool(cells) and all(map(_NUMERIC.fullmatch, cells))
