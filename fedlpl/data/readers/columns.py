"""Decides what a column holds, and reads it as that."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedlpl.common.arrays import Bools
from fedlpl.common.words import listed
from fedlpl.data.bins import FEW
from fedlpl.data.dataset import Reading
from fedlpl.data.readers import values
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options
from fedlpl.data.readers.values import Parsed, Texts
from fedlpl.errors import InputError

_DEFAULTS = Options()
_SAMPLE = 200
_MAX_STRAY_SPELLINGS = 5
_MIN_IDENTIFIERS = 20
_MAX_SHOWN = 4
_NAMES_AN_ID = re.compile(
    r"(^|[\W_])(?i:id|uuid|guid|identifier|ssn|mrn|e-?mail|phone)($|[\W_])|[a-z](Id|ID)$"
)
_NAMES_AN_IMAGE = r"\.(jpe?g|png|bmp|gif|tiff?|webp)$"
_PARSERS: dict[str, Callable[[Texts, str | None], Parsed]] = {
    "number": values.numbers,
    "date": values.dates,
    "time": values.times,
}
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


@dataclass(frozen=True)
class Request:
    """What is asked of one column. With `keep`, an identifier is not dropped.

    `has_kinds` if the command has --kinds, so that a remedy may name it.
    """

    kind: str | None = None
    keep: bool = False
    has_kinds: bool = True


class Spellings:
    """A column as its distinct `texts`, which are not missing, and each row's place among them."""

    def __init__(self, grid: Grid, name: str, options: Options = _DEFAULTS) -> None:
        self.grid, self.name = grid, name
        cells = grid.columns[name]
        stored = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        self.stored_as_numbers = pa.types.is_floating(stored) or pa.types.is_decimal(stored)
        coded = pc.fill_null(cells.cast(pa.string()), "").dictionary_encode().combine_chunks()
        self.texts, self.codes = values.tidy(coded.dictionary), coded.indices.to_numpy()
        self.missing_words: list[str] = []
        self._said_missing = options.missing
        signs = {"-"} if self.texts.index("+").as_py() >= 0 else set()
        self.forget(
            self.among((values.MISSING - signs | {*options.missing}) - {*options.not_missing})
        )

    def among(self, words: frozenset[str]) -> Bools:
        listed = pc.is_in(pc.utf8_lower(self.texts), pa.array(sorted(words), pa.string()))
        found: Bools = listed.to_numpy(zero_copy_only=False)
        return found

    def means_missing(self, numbers: values.Doubles) -> Bools:
        """By value, since a file may write the user's -999 as -999.0."""
        said = values.numbers(pa.array(self._said_missing, pa.string()))
        return np.isin(numbers, said.values[~said.doubtful])

    def forget(self, missing: Bools) -> None:
        self.missing_words += filter(None, self.texts.filter(missing)[:_MAX_SHOWN].to_pylist())
        places = np.append(np.where(missing, -1, np.cumsum(~missing) - 1), -1)
        self.texts, self.codes = self.texts.filter(~missing), places[self.codes]
        self.counts = np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    @cached_property
    def sample(self) -> Texts:
        return pc.utf8_lower(self.texts[:_SAMPLE])

    def fault(self, which: Bools, reason: str) -> InputError:
        row = int(np.append(which, False)[self.codes].argmax())
        text = self.texts[self.codes[row]].as_py()
        return InputError(f"{self.grid.place(row)}: {self.name} is {text[:40]!r}, {reason}")

    def refuse(self, which: Bools, reason: str) -> None:
        if which.any():
            raise self.fault(which, reason)

    def refuse_missing(self, remedy: str) -> None:
        if (absent := self.codes < 0).any():
            place = self.grid.place(int(absent.argmax()))
            raise InputError(f"{place}: {self.name} is missing; {remedy}")

    def numbers(self) -> values.Doubles:
        """Return each row's number, for a column that may hold nothing else."""
        parsed = values.numbers(self.texts)
        self.refuse(np.isnan(parsed.values), "which is no number; write a plain one, as 1234.5")
        self.refuse(parsed.doubtful, "whose mark could be for decimals or thousands; remove it")
        numbers: values.Doubles = np.append(parsed.values, np.nan)[self.codes]
        return numbers

    def spread(self, names: Sequence[str]) -> pd.Series:
        """Return each row's name, given one for each of `texts`."""
        return pd.Series(pd.array(names, "str").take(self.codes, allow_fill=True), name=self.name)

    def column(self, cells: pd.Series, kind: str, detail: str) -> ReadColumn:
        if missing := int(cells.isna().sum()):
            words = ", ".join(list(dict.fromkeys(self.missing_words))[:_MAX_SHOWN])
            detail += f"; {missing:,} missing" + (f" ({words})" if words else "")
        return ReadColumn(cells, Reading(self.name, kind, detail))


def read_column(
    spellings: Spellings, request: Request, conventions: Mapping[str, str | None]
) -> ReadColumn:
    name, asked = spellings.name, request.kind
    if not len(spellings.texts):
        return _empty(name)
    keep = request.keep or asked is not None
    kinds = [kind for kind in _PARSERS if asked in (kind, None)]
    if asked is None and values.matches(spellings.texts, r"^0\d+$").any():
        kinds = []  # codes, such as postal ones: a number has no zeros in front
    for kind in kinds:
        convention = "point" if spellings.stored_as_numbers else conventions.get(kind)
        if column := _as_numbers(spellings, kind, convention, request):
            found = None if keep or kind != "number" else _numeric_identifier(column)
            return found or column
    return (None if keep else _text_identifier(spellings)) or _as_categories(spellings)


def dropped(name: str, kind: str, detail: str) -> ReadColumn:
    return ReadColumn(None, Reading(name, kind, detail, dropped=True))


def _empty(name: str) -> ReadColumn:
    return dropped(name, "empty", "every cell is blank or missing")


def _as_numbers(
    spellings: Spellings, kind: str, convention: str | None, request: Request
) -> ReadColumn | None:
    parse, insist = _PARSERS[kind], request.kind is not None
    if not insist and np.isnan(parse(spellings.sample, convention).values).all():
        return None
    parsed = parse(
        pc.utf8_lower(spellings.texts) if kind != "number" else spellings.texts, convention
    )
    unread = np.isnan(parsed.values)
    if unread.all():
        raise spellings.fault(unread, f"and no cell of it is a {kind}; correct --kinds")
    if not insist and unread.any():
        stray = unread & ~spellings.among(values.NO_NUMBER)
        rare = spellings.counts[stray].sum() <= 0.02 * spellings.counts.sum()
        few_spellings = stray.sum() <= _MAX_STRAY_SPELLINGS
        if stray.any() and not (rare or ((~unread).sum() > FEW and few_spellings)):
            return None
        remedy = "take such cells as missing with --read missing=TEXT"
        if request.has_kinds:
            remedy = (
                f"pass --kinds {spellings.name}={kind.replace('time', 'skip')} to take such cells "
                f"as missing, or --kinds {spellings.name}=category"
            )
        spellings.refuse(stray, f"where most cells are {kind}s; correct it, or {remedy}")
    spellings.refuse(parsed.doubtful, _DOUBTS[kind])
    if kind == "number" and (unread := unread | spellings.means_missing(parsed.values)).all():
        return _empty(spellings.name)
    spellings.missing_words += spellings.texts.filter(unread)[:_MAX_SHOWN].to_pylist()
    numbers = np.append(np.where(unread, np.nan, parsed.values), np.nan)
    cells = pd.Series(numbers[spellings.codes], name=spellings.name)
    unit = {"date": ", as years", "time": ", as hours"}.get(kind, "")
    column = spellings.column(cells, kind, f"{cells.min():.10g} to {cells.max():.10g}{unit}")
    return ReadColumn(
        cells, column.reading, set() if spellings.stored_as_numbers else parsed.evidence
    )


def _as_categories(spellings: Spellings) -> ReadColumn:
    """Spellings that differ only in case or a final period are one value, under the commonest."""
    texts = pc.replace_substring_regex(spellings.texts, r"^(-?\d+)\.0+$", r"\1").to_pylist()
    known = {text.casefold() for text in texts}
    texts = [
        text[:-1] if text[-1] == "." and text[:-1].casefold() in known else text for text in texts
    ]
    uses: Counter[str] = Counter()
    for text, count in zip(texts, spellings.counts.tolist(), strict=True):
        uses[text] += count
    usual = {text.casefold(): text for text, _ in reversed(uses.most_common())}
    place = {key: index for index, key in enumerate(sorted(usual, key=_natural_order))}
    codes = np.array([*(place[text.casefold()] for text in texts), -1])[spellings.codes]
    names = [usual[key] for key in place]
    cells = pd.Series(pd.Categorical.from_codes(codes, pd.Index(names)), name=spellings.name)
    shown = [name if len(name) < 25 else f"{name[:22]}…" for name in names[:_MAX_SHOWN]]
    return spellings.column(cells, "category", listed([*shown, *names[_MAX_SHOWN:]], _MAX_SHOWN))


def _natural_order(text: str) -> tuple[int, str]:
    """Whole numbers go by size, before any word."""
    return (len(text) if text.isdecimal() else 2**31), text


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
