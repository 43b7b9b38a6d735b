"""Decides what a column holds, and reads it as that."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fedlpl.common.words import listed
from fedlpl.data.dataset import FEW, Reading
from fedlpl.data.readers import values
from fedlpl.data.readers.outliers import outliers
from fedlpl.data.readers.personal import personal_data
from fedlpl.data.readers.spellings import MAX_SHOWN, Spellings
from fedlpl.data.readers.values import Parsed, Texts

_MAX_STRAY_SPELLINGS = 5
_MIN_IDENTIFIERS = 20
_NAMES_AN_ID = re.compile(
    r"(^|[\W_])(?i:id|uuid|guid|identifier|ssn|mrn|e-?mail|phone)($|[\W_])|[a-z](Id|ID)$"
)
_NAMES_AN_IMAGE = r"\.(jpe?g|png|bmp|gif|tiff?|webp)$"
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


@dataclass(frozen=True)
class ReadColumn:
    """`cells` is None if it is dropped. `evidence` is as in `Parsed`."""

    cells: pd.Series | None
    reading: Reading
    evidence: set[str] = field(default_factory=set)
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """What is asked of one column. With `keep`, it is neither dropped nor clipped.

    `is_person` if it says whose record a row is.
    `has_kinds` if the command has --kinds, so that a remedy may name it.
    """

    kind: str | None = None
    keep: bool = False
    is_person: bool = False
    has_kinds: bool = True


def read_column(
    spellings: Spellings, request: Request, conventions: Mapping[str, str | None]
) -> ReadColumn:
    """Read it as the kind that the user asks for, else as the file declares, else as it looks."""
    name, rows = spellings.name, int(spellings.counts.sum())
    if not len(spellings.texts):
        return _empty(name)
    keep = request.keep or request.kind is not None or spellings.declared == "name"
    if spellings.declared == "identifier" and not keep:
        return dropped(name, "identifier", "the rows' names")
    personal = personal_data(name, spellings.distinct, rows)
    if personal and not keep and spellings.options.personal == "drop":
        found = _text_identifier(spellings)  # its advice on --group is of use here too
        return dropped(
            name, "identifier", personal + (f": {found.reading.detail}" if found else "")
        )
    column = _as_any_numbers(spellings, request, conventions)
    if column is None:
        identifier = _text_identifier(spellings)
    else:
        identifier = _numeric_identifier(column) if column.reading.kind == "number" else None
    if identifier and not keep:
        return identifier
    private = bool(personal or identifier or request.is_person)
    column = column or _as_categories(spellings, request, private)
    if private and column.cells is not None:
        detail = f"{column.cells.nunique():,} different values, not shown"
        return replace(column, reading=spellings.reading(column.cells, column.reading.kind, detail))
    return column


def dropped(name: str, kind: str, detail: str) -> ReadColumn:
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
    each = [
        parse(texts.filter(spellings.files == n), convention) for n in np.unique(spellings.files)
    ]
    return Parsed(
        np.concatenate([part.values for part in each]),
        np.concatenate([part.doubtful for part in each]),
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
        remedy = "take such cells as missing with --read missing=TEXT"
        if request.has_kinds:
            remedy = (
                f"pass --kinds {spellings.name}={kind.replace('time', 'skip')} to take such cells "
                f"as missing, or --kinds {spellings.name}=category"
            )
        spellings.refuse(stray, f"where most cells are {kind}s; correct it, or {remedy}")
    if parsed.doubtful.any():
        raise spellings.fault(parsed.doubtful, _DOUBTS[kind])
    if kind == "number" and (unread := unread | spellings.means_missing(parsed.values)).all():
        return _empty(spellings.name)
    spellings.missing_words += spellings.texts.filter(unread)[:MAX_SHOWN].to_pylist()
    numbers = np.append(np.where(unread, np.nan, parsed.values), np.nan)
    numbers = numbers[spellings.codes]
    notices: tuple[str, ...] = ()
    if spellings.options.outliers == "clip" and not request.keep:
        numbers, notices = _clipped(numbers, spellings)
    cells = pd.Series(numbers, name=spellings.name)
    detail = f"{cells.min():.10g} to {cells.max():.10g}{_UNITS.get(kind, '')}"
    evidence = set() if spellings.stored_as_numbers else parsed.evidence
    return ReadColumn(cells, spellings.reading(cells, kind, detail), evidence, notices)


def _clipped(
    numbers: values.Doubles, spellings: Spellings
) -> tuple[values.Doubles, tuple[str, ...]]:
    """Move outliers to the nearest of the other values, and name them."""
    if not (far := outliers(numbers)).any():
        return numbers, ()
    clipped = numbers.clip(np.nanmin(numbers[~far]), np.nanmax(numbers[~far]))
    row, *others = np.flatnonzero(far).tolist()
    text = spellings.texts[spellings.codes[row]].as_py()
    more = listed([spellings.grid.place(each).rpartition(", ")[2] for each in others], None)
    return clipped, (
        f"{spellings.grid.place(row)}: {spellings.name} is {text[:40]!r}, so far from all the "
        f"others that it would wreck training, and is clipped to {clipped[row]:.10g}"
        + f" (likewise {more})" * bool(more)
        + f"; correct it, or pass --read missing={text[:40]} or --read outliers=keep",
    )


def _as_categories(spellings: Spellings, request: Request, private: bool) -> ReadColumn:
    """Make one value, under the commonest, of spellings that differ in case or a final period."""
    case = spellings.options.case
    exact = case == "keep" or spellings.declared == "name" or (case is None and request.is_person)
    key: Callable[[str], str] = str if exact else str.casefold
    texts = pc.replace_substring_regex(spellings.texts, r"^(-?\d+)\.0+$", r"\1").to_pylist()
    known = set(map(key, texts))
    texts = [text[:-1] if text[-1:] == "." and key(text[:-1]) in known else text for text in texts]
    uses: Counter[str] = Counter()
    for text, count in zip(texts, spellings.counts.tolist(), strict=True):
        uses[text] += count
    usual = {key(text): text for text, _ in reversed(uses.most_common())}
    place = {each: index for index, each in enumerate(sorted(usual, key=_natural_order))}
    codes = np.array([*(place[key(text)] for text in texts), -1])[spellings.codes]
    names = [usual[each] for each in place]
    cells = pd.Series(pd.Categorical.from_codes(codes, pd.Index(names)), name=spellings.name)
    shown = [*map(_short, names[:MAX_SHOWN]), *names[MAX_SHOWN:]]
    column = ReadColumn(cells, spellings.reading(cells, "category", listed(shown, MAX_SHOWN)))
    if case is None and (notice := _case_notice(spellings.name, uses, exact, private)):
        return replace(column, notices=(notice,))
    return column


def _case_notice(name: str, texts: Iterable[str], exact: bool, private: bool) -> str | None:
    alike = defaultdict(list)
    for text in texts:
        alike[text.casefold()].append(_short(text))
    if not (clashes := ["/".join(each[:MAX_SHOWN]) for each in alike.values() if len(each) > 1]):
        return None
    which = f"{sum(len(each) for each in alike.values() if len(each) > 1):,} values"
    which = which if private else listed(clashes, MAX_SHOWN)
    if exact:
        return f"in {name}, {which} differ only in case, and are kept apart" + (
            "; if they are the same people, pass --read case=merge" if private else ""
        )
    return (
        f"in {name}, {which} differ only in case, and are merged; to keep them apart, pass "
        "--read case=keep"
    )


def _short(text: str) -> str:
    return text if len(text) < 25 else f"{text[:22]}…"


def _natural_order(text: str) -> tuple[int, str, str]:
    """Whole numbers go by size, before any word."""
    return (len(text) if text.isdecimal() else 2**31), text.casefold(), text


def _numeric_identifier(column: ReadColumn) -> ReadColumn | None:
    if column.cells is None:
        return None
    name, present = column.reading.name, column.cells.dropna().to_numpy()
    if (present != present.round()).any() or present.min() < 0:
        return None
    distinct = len(pd.unique(present))
    if distinct < _MIN_IDENTIFIERS:
        return None
    counts_up = np.ptp(present) < (2 if (np.diff(present) > 0).all() else 1.1) * distinct
    # A measure may well differ in every row, but then it is neither a count nor all of one length.
    long = present.min() >= 1e8 and present.max() < 10 * present.min()
    if _NAMES_AN_ID.search(name) or (distinct == len(present) and (counts_up or long)):
        return _identifier(name, distinct, len(present))
    return None


def _text_identifier(spellings: Spellings) -> ReadColumn | None:
    name, present = spellings.name, int(spellings.counts.sum())
    distinct = len(pc.unique(pc.utf8_lower(spellings.texts)))
    if distinct < _MIN_IDENTIFIERS:
        return None
    words = np.mean([text.count(" ") + 1 for text in spellings.sample.to_pylist()])
    if words >= 4 and (distinct > present / 5 or words >= 8):
        return dropped(name, "free text", f"{distinct:,} different texts")
    if distinct > present / 2 and values.matches(spellings.sample, _NAMES_AN_IMAGE).all():
        return dropped(name, "identifier", "names of images; to use those, pass --images FOLDER")
    if distinct > present / 2 or _NAMES_AN_ID.search(name):
        return _identifier(name, distinct, present)
    return None


def _identifier(name: str, distinct: int, present: int) -> ReadColumn:
    detail = f"{distinct:,} different values"
    if distinct < 0.9 * present:
        detail += f" that repeat; if they are people, pass --group {name}"
    return dropped(name, "identifier", detail)
