"""Finds the header among a table's first records, below any title."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from fedlpl.data.dataset import folded
from fedlpl.data.readers.delimited import Record
from fedlpl.data.readers.values import MISSING

_NUMERIC = re.compile(r"[-+−($€£ ]*\.?\d[-\d.,:/ '\u2019%)$€£et+]*")
_MADE_UP = re.compile(r"column\d+")


def find_header(head: Sequence[Record], wanted: Collection[str]) -> tuple[int, bool]:
    """Where the table starts in `head`, and whether with a header.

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
    unnamed = wanted and all(_MADE_UP.fullmatch(name) for name in wanted)
    like_the_rest = 2 * len(_labels(rows[start], table)) < len(set(rows[start]) - {""})
    if like_the_rest or (unnamed and not _present(rows[start], numeric)):
        return wide[0], False
    return start, True


def gives_units(below: Sequence[Record]) -> bool:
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


def column_names(cells: Sequence[str]) -> list[str]:
    """Tidy, and all different: repeats are numbered, and a blank one is named by its place.

    >>> column_names([" Age ", "", "home\\n town", "age"])
    ['Age_1', 'column2', 'home town', 'age_2']
    """
    names = [" ".join(unicodedata.normalize("NFC", cell).strip("\ufeff").split()) for cell in cells]
    names = [name or f"column{place}" for place, name in enumerate(names, start=1)]
    uses, numbers = Counter(map(folded, names)), Counter[str]()
    for place, name in enumerate(names):
        while uses[folded(name)] > 1 and (names[place] == name or folded(names[place]) in uses):
            numbers[folded(name)] += 1
            names[place] = f"{name}_{numbers[folded(name)]}"
    return names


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
