"""Decides what each column of a table holds, and reads it as that."""

import shlex
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.common.arrays import Bools
from fedlpl.common.words import listed
from fedlpl.data.dataset import FEW, Reading, folded
from fedlpl.data.readers import identifiers, values
from fedlpl.data.readers.base import Grid
from fedlpl.data.readers.identifiers import PersonSign, personal_data
from fedlpl.data.readers.values import (
    MAX_SHOWN,
    PRESUMED,
    Doubles,
    Parsed,
    Spellings,
    Texts,
    read_categories,
    some_of,
    with_none_as_a_class,
)
from fedlpl.errors import InputError

_MAX_STRAY_SPELLINGS = 5
_SAMPLE_OF_A_FILE = 50
_LETTERED_CODE = r"^[A-Z]\d{2,}(\.\d+)?$"
_PARSERS: dict[str, Callable[[Texts, str | None], Parsed]] = {
    "number": values.numbers,
    "date": values.dates,
    "time": values.times,
    "duration": values.numbers,
}
_GUESSED = ("number", "date", "time")
_UNITS = {"date": ", as years", "time": ", as hours", "duration": ", as hours"}
_DOUBTS = {
    "number": "whose mark could be for decimals or for thousands; pass --read decimal=point or "
    "--read decimal=comma",
    "date": "whose day and month could be either way round; pass --read dates=day-first or "
    "--read dates=month-first",
}

# Far more than the heavy tail of an income or a charge leaves between two values.
_OUTLIER_GAP = 1000
_MAX_OUTLIERS = 10
_MIN_ROWS_FOR_OUTLIERS = 20
_SPREAD_OF_A_CONSTANT = 1000.0  # a column of zeros may well hold one ordinary amount

_CONVENTIONS = {"number": {"point", "comma"}, "date": {"day-first", "month-first"}}
_MAX_FAULTS = 10


@dataclass(frozen=True)
class ReadColumn:
    """One column, once read. `cells` is None if it is dropped. `evidence` is as in `Parsed`.

    With a `sign` that it names people, and values that repeat, `as_people` is how to read it so.
    """

    cells: pd.Series | None
    reading: Reading
    evidence: set[str] = field(default_factory=set)
    notices: tuple[str, ...] = ()
    sign: PersonSign | None = None
    as_people: "ReadColumn | None" = None


@dataclass(frozen=True)
class Request:
    """What is asked of one column. With `keep`, it is neither dropped nor clipped.

    `is_person` if it says whose record a row is, and `is_task` if the labels come from it.
    `has_kinds` if the command has --kinds and --group, so that a remedy may name the one, and
    people are looked for.
    """

    kind: str | None = None
    keep: bool = False
    is_person: bool = False
    is_task: bool = False
    has_kinds: bool = True


def read_column(
    spellings: Spellings, request: Request, conventions: Mapping[str, str | None]
) -> ReadColumn:
    """Read a column as the user asks, else as the file declares, else as it looks."""
    name = spellings.name
    if not len(spellings.texts):
        return skipped(name) if request.kind == "skip" else _empty(name)
    keep = request.keep or request.kind is not None or spellings.declared == "name"
    if spellings.declared == "identifier" and not keep:
        return dropped(name, "identifier", "the rows' names")
    personal = personal_data(name, spellings.distinct, int(spellings.counts.sum()))
    guesses = request.has_kinds and not request.is_person
    sign = identifiers.sign_of_people(spellings, personal) if guesses else None
    if request.kind not in (None, "category", "skip"):
        sign = None
    if request.kind == "skip":
        column = skipped(name)
    elif personal and not keep and spellings.options.personal == "drop":
        identifier = identifiers.text_identifier(spellings)  # for its advice on --group
        column = dropped(
            name, "identifier", f"{personal}: {identifier[1]}" if identifier else personal
        )
    elif sign and sign.plainly and not (keep or personal):
        kind, detail = identifiers.text_identifier(spellings) or ("identifier", None)
        column = dropped(name, kind, detail or identifiers.about_identifier(spellings))
    else:
        private = bool(personal or request.is_person or (sign and sign.plainly))
        column = _by_its_cells(spellings, request, conventions, keep, private)
    kind = column.reading.kind
    if guesses and kind == "identifier" and not (sign or personal):
        sign = identifiers.sign_of_any_identifier(spellings)
    if sign is None or kind in ("free text", "date", "time", "empty"):
        return column
    if len(spellings.distinct) == spellings.counts.sum():
        return replace(column, sign=sign)
    people = _hidden(_as_categories(spellings, is_person=True, private=True), spellings)
    return replace(column, sign=sign, as_people=people)


def _by_its_cells(
    spellings: Spellings,
    request: Request,
    conventions: Mapping[str, str | None],
    keep: bool,
    private: bool,
) -> ReadColumn:
    current = spellings.options.rules != "earlier"
    if current and request.kind is None and not private:
        _check_files_agree(spellings)
        if spellings.declared is None and _are_lettered_codes(spellings):
            return _as_categories(spellings, are_codes=True)
        if not keep and identifiers.numbers_categories(spellings):
            return _as_categories(spellings)
    column, identifier = _as_any_numbers(spellings, request, conventions), None
    if column is None:
        identifier = identifiers.text_identifier(spellings)
    elif (column.cells is not None and column.reading.kind == "number") and (
        identifiers.is_numeric_identifier(column.cells)
        or (current and identifiers.restarts(spellings))
    ):
        identifier = "identifier", identifiers.about_identifier(spellings)
    if identifier and not keep:
        return dropped(spellings.name, *identifier)
    private = private or identifier is not None
    column = column or _as_categories(spellings, request.is_person, private)
    return _hidden(column, spellings) if private else column


def _check_files_agree(spellings: Spellings) -> None:
    """Refuse a column that one of the joined files has as dates, times or amounts, and one not.

    A spreadsheet may have written its dates as numbers of days, from a day that it does not tell.
    """
    if len(spellings.grid.parts) < 2:
        return
    place = np.arange(len(spellings.files)) - np.searchsorted(spellings.files, spellings.files)
    sampled = place < _SAMPLE_OF_A_FILE
    texts, whose = pc.utf8_lower(spellings.texts.filter(sampled)), spellings.files[sampled]
    sizes = np.bincount(whose)
    for kind in reversed(_GUESSED):
        parsed = _PARSERS[kind](texts, None).values
        # Ids and codes may well be whole numbers at one site, and have letters at another.
        if kind == "number" and not (parsed % 1 > 0).any():
            continue
        read = np.bincount(whose, ~np.isnan(parsed))
        having, lacking = read > 0.9 * sizes, (read == 0) & (sizes > 1)
        if having.any() and lacking.any():
            has, lacks = (spellings.grid.parts[files.argmax()][1] for files in (having, lacking))
            name = spellings.name
            raise InputError(
                f"{name} holds {kind}s in {has}, and other cells in {lacks}; write it alike in "
                f"every file, or pass --kinds {shlex.quote(f'{name}=skip')} or =category"
            )


def _are_lettered_codes(spellings: Spellings) -> bool:
    """Whether it holds codes such as ICD-9's, where V45 stands among 250.01 and 401."""
    lettered = values.matches(spellings.texts, _LETTERED_CODE)
    if spellings.count(lettered) < 2 or len(spellings.distinct) == spellings.counts.sum():
        return False
    digits = values.matches(spellings.texts, r"^\d+(\.\d+)?$")
    dotted = values.matches(spellings.texts, r"^[A-Z]\d\d\.")  # as ICD-10's E11.9
    return bool((lettered | digits).mean() > 0.95 and (digits.mean() > 0.5 or dotted.any()))


def _as_categories(
    spellings: Spellings, is_person: bool = False, private: bool = False, are_codes: bool = False
) -> ReadColumn:
    cells, notices = read_categories(spellings, is_person, private, are_codes)
    return ReadColumn(cells, spellings.reading(cells, "category", some_of(cells)), notices=notices)


def _hidden(column: ReadColumn, spellings: Spellings) -> ReadColumn:
    """Show none of its values, even with --examples."""
    if column.cells is None:
        return column
    return replace(column, reading=spellings.reading(column.cells, column.reading.kind, None))


def skipped(name: str) -> ReadColumn:
    """Return a column that the user asked to leave out."""
    return dropped(name, "skipped", "as --kinds asks")


def dropped(name: str, kind: str, detail: str) -> ReadColumn:
    """Return a column that is left out of the table, with its `kind` and the reason."""
    return ReadColumn(None, Reading(name, kind, detail, dropped=True))


def _empty(name: str) -> ReadColumn:
    return dropped(name, "empty", "every cell is blank or missing")


def _as_any_numbers(
    spellings: Spellings, request: Request, conventions: Mapping[str, str | None]
) -> ReadColumn | None:
    given = request.kind or spellings.declared
    kinds: Sequence[str]
    if given in (None, "identifier"):
        # A number has no zeros in front, so those make codes, such as postal ones.
        kinds = () if values.matches(spellings.texts, r"^0\d+$").any() else _GUESSED
    else:
        kinds = tuple(kind for kind in _PARSERS if kind == given)
    for kind in kinds:
        convention = "point" if spellings.stored_as_numbers else conventions.get(kind)
        if column := _as_numbers(spellings, kind, convention, request, insist=kind == given):
            return column
    return None


def _parsed(spellings: Spellings, kind: str, convention: str | None) -> Parsed:
    """Parse the texts together, or file by file where joined files prove different conventions."""
    parse = _PARSERS[kind]
    texts = spellings.texts if kind == "number" else pc.utf8_lower(spellings.texts)
    whole = parse(texts, convention)
    if not spellings.grid.parts or len(whole.evidence) < 2:
        return whole
    by_file = [
        parse(texts.filter(spellings.files == n), convention) for n in np.unique(spellings.files)
    ]
    return Parsed(
        np.concatenate([part.values for part in by_file]),
        np.concatenate([part.doubtful for part in by_file]),
        whole.evidence,
    )


def _as_numbers(
    spellings: Spellings, kind: str, convention: str | None, request: Request, insist: bool
) -> ReadColumn | None:
    if not insist and np.isnan(_PARSERS[kind](spellings.sample, convention).values).all():
        return None
    parsed = _parsed(spellings, kind, convention)
    unread = np.isnan(parsed.values)
    if unread.all():
        if request.kind is None:
            return _empty(spellings.name)
        raise spellings.fault(unread, f"and no cell of it is a {kind}; correct --kinds")
    if not insist and unread.any():
        stray = unread & ~spellings.among(values.NO_NUMBER)
        rare = spellings.counts[stray].sum() <= 0.02 * spellings.counts.sum()
        few_spellings = spellings.count(stray) <= _MAX_STRAY_SPELLINGS
        many_numbers = spellings.count(~unread) > FEW
        if stray.any() and not (rare or (many_numbers and few_spellings)):
            return None
        if stray.any():
            remedy = _for_strays(spellings, stray, kind, request.has_kinds)
            raise spellings.fault(stray, f"where most cells are {kind}s; correct it, or {remedy}")
    if parsed.doubtful.any():
        raise spellings.fault(parsed.doubtful, _DOUBTS[kind])
    if kind == "number" and (unread := unread | spellings.means_missing(parsed.values)).all():
        return _empty(spellings.name)
    spellings.missing_words += spellings.texts.filter(unread)[:MAX_SHOWN].to_pylist()
    numbers = np.append(np.where(unread, np.nan, parsed.values), np.nan)[spellings.codes]
    notices: tuple[str, ...] = ()
    if spellings.options.outliers == "clip" and not request.keep:
        numbers, notices = _clipped(numbers, spellings)
    cells = pd.Series(numbers, name=spellings.name)
    detail = f"{cells.min():.10g} to {cells.max():.10g}{_UNITS.get(kind, '')}"
    evidence = set() if spellings.stored_as_numbers else parsed.evidence
    return ReadColumn(cells, spellings.reading(cells, kind, detail), evidence, notices)


def _for_strays(spellings: Spellings, stray: Bools, kind: str, has_kinds: bool) -> str:
    texts = pc.unique(spellings.texts.filter(stray)).to_pylist()
    remedies = []
    if len(texts) <= _MAX_STRAY_SPELLINGS and not any("," in text for text in texts):
        words = "/".join(texts) if spellings.options.examples else "TEXT"
        remedies.append(f"take such cells as missing with --read {shlex.quote(f'missing={words}')}")
    if has_kinds:
        as_kind, as_category = (shlex.quote(f"{spellings.name}={to}") for to in (kind, "category"))
        if kind != "time":
            remedies.append(f"blank them in this column alone with --kinds {as_kind}")
        remedies.append(f"keep all as categories with --kinds {as_category}")
    return ", or ".join(remedies) or "blank such cells"


def _clipped(numbers: Doubles, spellings: Spellings) -> tuple[Doubles, tuple[str, ...]]:
    """Move outliers to the nearest of the other values, and say where they are."""
    if not (far := _outliers(numbers)).any():
        return numbers, ()
    clipped = numbers.clip(np.nanmin(numbers[~far]), np.nanmax(numbers[~far]))
    row, *others = np.flatnonzero(far).tolist()
    was, now, text = "", "the nearest of them", "VALUE"
    if spellings.options.examples:
        text = spellings.texts[spellings.codes[row]].as_py()[:40]
        was, now = f"{text!r}, ", f"{clipped[row]:.10g}"
    if others:
        places = [spellings.grid.place(other).rpartition(", ")[2] for other in others]
        now += f" (likewise {listed(places, None)})"
    return clipped, (
        f"{spellings.grid.place(row)}: {spellings.name} is {was}so far from all the others that it "
        f"would wreck training, and is clipped to {now}; correct it, or pass --read missing={text} "
        "or --read outliers=keep",
    )


def _outliers(numbers: Doubles) -> Bools:
    """Mark those that lie over a thousand times as far from the median as all the rest.

    Standardizing on rows that lack such a number makes a huge input of it, and on rows that have
    it makes a constant of the others.

    >>> _outliers(np.array([*range(30), np.nan, 1e9])).nonzero()[0].tolist()
    [31]
    """
    present = numbers[~np.isnan(numbers)]
    if len(present) < _MIN_ROWS_FOR_OUTLIERS:
        return np.zeros(len(numbers), bool)
    median = np.median(present)
    most = min(_MAX_OUTLIERS, len(present) // _MIN_ROWS_FOR_OUTLIERS)
    farthest = np.sort(np.partition(np.abs(present - median), -most - 1)[-most - 1 :])
    spreads = np.where(farthest > 0, farthest, _SPREAD_OF_A_CONSTANT)
    beyond = farthest[1:][farthest[1:] > _OUTLIER_GAP * spreads[:-1]]
    far: Bools = np.abs(numbers - median) >= beyond.min(initial=np.inf)
    return far


def read_columns(
    grid: Grid, requests: Mapping[str, Request], unused: Collection[str]
) -> dict[str, ReadColumn]:
    """Read every column as its request asks.

    Uses up the grid's cells. A column in doubt waits to hear what the others prove.
    """

    def read(name: str, conventions: Mapping[str, str | None]) -> ReadColumn:
        request = requests[name]
        if request.kind in ("text", "image"):
            return skipped(name)
        try:
            spellings = Spellings(grid, name)
        except pa.ArrowException:
            unread = dropped(name, "not cells", f"it holds {grid.columns[name].type}")
            return skipped(name) if request.kind == "skip" else unread
        if request.is_task:
            spellings = with_none_as_a_class(spellings)
        return read_column(spellings, request, conventions)

    names, columns, faults = list(grid.columns), {}, []
    conventions: dict[str, str | None] = {
        "number": grid.options.decimal,
        "date": grid.options.dates,
    }
    for name in names:
        try:
            columns[name] = read(name, conventions)
        except InputError:
            continue
        del grid.columns[name]
        pa.default_memory_pool().release_unused()
    evidence = {sign for column in columns.values() for sign in column.evidence}
    for kind, both in _CONVENTIONS.items():
        if conventions[kind] is None and len(proved := evidence & both) == 1:
            conventions[kind] = proved.pop()
    if not (evidence & _CONVENTIONS["number"] or grid.hints_at_commas):
        conventions["number"] = conventions["number"] or PRESUMED
    for name in grid.columns:
        try:
            columns[name] = read(name, conventions)
        except InputError as error:
            columns[name] = dropped(name, "unreadable", str(error))
            if folded(name) not in unused:
                faults += error.problems
    if faults:
        raise InputError(faults[:_MAX_FAULTS])
    return {
        name: columns[name]
        for place, name in enumerate(names, start=1)
        if not (
            grid.has_header and name == f"column{place}" and columns[name].reading.kind == "empty"
        )
    }


def check_rows(grid: Grid) -> None:
    """Raise InputError if the table has no rows."""
    if not len(grid.lines):
        raise InputError(f"{grid.source} has a header but no rows; export it again")


def frame_of(columns: Mapping[str, ReadColumn], rows: int) -> pd.DataFrame:
    """Return a table of the columns that were not dropped."""
    cells = {name: column.cells for name, column in columns.items() if column.cells is not None}
    return pd.DataFrame(cells, index=pd.RangeIndex(rows), copy=False)


def read_texts(grid: Grid, name: str) -> tuple[NDArray[np.object_], str]:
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
    if grid.options.examples:
        lengths = pc.utf8_length(cells).to_numpy()
        detail = f"{lengths.min():,} to {lengths.max():,} characters, not shown"
    texts = [unicodedata.normalize("NFC", text or "") for text in cells.to_pylist()]
    return np.array(texts, dtype=object), detail
