"""Reads a column's distinct texts as numbers, dates or categories, each text only once."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.common.arrays import Bools
from fedlpl.common.words import counted, listed
from fedlpl.data.dataset import Reading
from fedlpl.data.readers.base import SEE_IT, Grid
from fedlpl.errors import InputError

Texts = Any  # an Arrow array of strings
Doubles = NDArray[np.float64]

MISSING = frozenset(
    {
        *("", "?", "-", "--", "---", "–", "—", ".", "..", "\\n", "missing", "nil", "none", "null"),
        *("na", "n/a", "n.a.", "n.a", "<na>", "nan", "-nan", "nat", "(blank)", "(null)", "<null>"),
        *("#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),
    }
)
# Among categories these are answers. Among numbers they can only mean that there is none.
NO_NUMBER = frozenset({"unknown", "not available", "not applicable", "undefined", "no data"})

# A decimal point, but only where all of a column is in doubt: an error could then only rescale it.
PRESUMED = "presumed"

_LARGEST = 1e100  # whose square still fits
_SAMPLE = 1000
_NUMBER = r"^[-+]?((\d+|[1-9]\d{0,2}(G\d{2,3})*G\d{3})(D\d*)?|D\d+)([eE][-+]?\d+)?$"
_WITH_POINT = _NUMBER.replace("G", ",").replace("D", r"\.")
_WITH_COMMA = _NUMBER.replace("G", r"\.").replace("D", ",")
_ORNAMENTS = (
    (r"""^'|^="|"$""", ""),  # how spreadsheets keep a number as text
    (r"[−–]", "-"),
    (r"\s*(\p{Sc}|\b(?i:USD|EUR|GBP|CHF)\b)\s*", ""),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),  # accountants' negatives
    (r"[ '\x{2019}](\d{3})\b", r"\1"),
    (r"\s*%$", "e-2"),
)

_CLOCK = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_TIME = rf"(,? {_CLOCK}|t{_CLOCK})?( ?(z|utc|[-+]\d\d:?\d\d))?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = rf"^(\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}|(19|20)\d\d-[01]\d)$"
_YEAR_LAST = rf"^(\d\d?[-/]\d\d?[-/]|\d\d?\. ?\d\d?\. ?)(\d\d|\d{{4}}){_TIME}$"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_NAMED = rf"^([a-z]+, )?({_DAY}[- ]{_MONTH}|{_MONTH} {_DAY}),?[- ](\d\d|\d{{4}}){_TIME}$"

MAX_SHOWN = 4
_SAMPLE_TEXTS = 200
# Words for "missing" that are answers where the file declares them as categories.
_ANSWERS = frozenset({"none", "nil", "na"})
YES_OR_NO = frozenset({"yes", "no", "y", "n", "true", "false", "t", "f"})
_NONE = ("none", "nil")

# A spelling is common if it has so many rows, and this share of the rows of its commonest rival.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.1


@dataclass(frozen=True)
class Parsed:
    """Texts, read as numbers, dates or times.

    NaN where a text is none of this kind. `doubtful` ones can be read in two ways.

    `evidence` names the conventions that the other texts prove.
    """

    values: Doubles
    doubtful: Bools
    evidence: set[str] = field(default_factory=set)


def matches(texts: Texts, pattern: str) -> Bools:
    """Mark the texts in which the pattern occurs."""
    marks: Bools = pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
    return marks


def _tidy(texts: Texts) -> Texts:
    """Return the texts with plain single spaces, none at the ends, and one form for each letter."""
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring_regex(texts, r"[\x{200b}\x{feff}]", "")
        # Or a power or a footnote's mark would become the number's last digit.
        texts = pc.replace_substring_regex(texts, r"(\d)([⁰¹²³⁴-⁹])", r"\1^\2")
        texts = pa.array(pd.Series(texts.to_pandas()).str.normalize("NFKC"), pa.string())
    if pc.any(pc.match_substring_regex(texts, r"[\s\p{Z}]")).as_py():
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"[\s\p{Z}]+", " "))
    return texts


def numbers(texts: Texts, convention: str | None = None) -> Parsed:
    """Read texts as numbers, with any currency signs, percents and marks for thousands.

    `convention` says whether a point or a comma marks decimals, where the texts do not.

    >>> numbers(pa.array(["1.234", "$ 1.234,5", "(7)", "12,5%", "x"])).values.tolist()
    [1234.0, 1234.5, -7.0, 0.125, nan]
    """
    with suppress(pa.ArrowInvalid):  # plain numbers, nearly always, and much faster
        values, sure = _floats(texts), np.zeros(len(texts), bool)
        if not pc.any(pc.match_substring(texts, ".")).as_py():
            return Parsed(values, sure)
        if matches(texts[:_SAMPLE], r"\.(\d{0,2}|\d{4,})$|^-?0\.").any():
            return Parsed(values, sure, {"point"})
    for pattern, replacement in _ORNAMENTS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)

    def read(pattern: str, thousands: str) -> Doubles:
        fitting = pc.if_else(pa.array(matches(texts, pattern)), texts, None)
        plain = pc.replace_substring(pc.replace_substring(fitting, thousands, ""), ",", ".")
        return _floats(pc.utf8_ltrim(plain, "+"))

    readings = {"point": read(_WITH_POINT, ","), "comma": read(_WITH_COMMA, ".")}
    if convention == PRESUMED:
        convention = None if (readings["point"] == readings["comma"]).any() else "point"
    return _either(readings, convention)


def dates(texts: Texts, convention: str | None = None) -> Parsed:
    """Read dates as years with a fraction. `convention` says if the day or the month is first.

    >>> dates(pa.array(["2000-07-02", "2/7/2000", "31/12/1999", "2 jul 2000"])).values.tolist()
    [2000.5, 2000.5, 1999.9973, 2000.5]
    """
    plain = _years(texts, matches(texts, _YEAR_FIRST), lambda some: some, "ISO8601")
    named = _years(texts, matches(texts, _NAMED), _with_century)
    last, dotted = matches(texts, _YEAR_LAST), matches(texts, r"^\d+\.")

    def read(order: str, wanted: Bools) -> Doubles:
        def year_first(some: pd.Series) -> pd.Series:
            parts = r"^(\d+)[-/.] ?(\d+)[-/.] ?(\d+)"
            return _with_century(some).str.replace(parts, order, regex=True)

        return _years(texts, wanted, year_first, "ISO8601")

    # Nobody writes the month first with points between.
    known = np.fmax(np.fmax(plain, named), read(r"\3-\2-\1", last & dotted))
    orders = {"day-first": r"\3-\2-\1", "month-first": r"\3-\1-\2"}
    return _either(
        {name: np.fmax(known, read(order, last & ~dotted)) for name, order in orders.items()},
        convention,
    )


def times(texts: Texts, convention: str | None = None) -> Parsed:
    """Read times of day, as hours."""
    hours = np.full(len(texts), np.nan)
    if (wanted := matches(texts, f"^{_CLOCK}$")).any():
        some = "1970-01-01 " + texts.filter(wanted).to_pandas()
        hours[wanted] = _seconds(some, "mixed") / 3600
    return Parsed(hours, np.zeros(len(texts), bool))


def year_of(date: str) -> float:
    """Return an ISO date on the scale of `dates`, or NaN."""
    return float(dates(pa.array([date])).values[0]) if re.match(r"\d{4}-", date) else np.nan


def _either(readings: dict[str, Doubles], convention: str | None) -> Parsed:
    """Where two conventions give two values, the one that the other texts prove decides."""
    (first, one), (second, other) = readings.items()
    only = {first: np.isnan(other) & ~np.isnan(one), second: np.isnan(one) & ~np.isnan(other)}
    evidence = {name for name, where in only.items() if where.any()}
    chosen = next(iter(evidence)) if len(evidence) == 1 else convention
    one, other = (other, one) if chosen == second else (one, other)
    doubtful = (np.abs(one - other) > 0) & (chosen is None)
    return Parsed(np.where(np.isnan(one), other, one), doubtful, evidence)


def _floats(texts: Texts) -> Doubles:
    values = pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def _with_century(texts: pd.Series) -> pd.Series:
    """As spreadsheets do, 30 to 99 are of the 1900s."""
    start = r"^((?:[a-z]+, )?+\w+[-/., ]+\w+[-/., ]+)"  # a weekday is none of the three parts
    texts = texts.str.replace(start + r"([3-9]\d)\b", r"\g<1>19\2", regex=True)
    return texts.str.replace(start + r"([0-2]\d)\b", r"\g<1>20\2", regex=True)


def _years(
    texts: Texts, wanted: Bools, respell: Callable[[pd.Series], pd.Series], form: str = "mixed"
) -> Doubles:
    years = np.full(len(texts), np.nan)
    if wanted.any():
        some = respell(texts.filter(wanted).to_pandas().astype(object)).str.upper()
        seconds = _seconds(some, form)
        if (unread := np.isnan(seconds) & some.str.contains(":").to_numpy()).any():
            real = some.str.match(r"\d{4}\D(0?\d|1[0-2])\D").to_numpy()  # or it would swap the two
            seconds[unread & real] = _seconds(some[unread & real], "mixed")
        year = np.nan_to_num(seconds).astype("datetime64[s]").astype("datetime64[Y]")
        start, end = (
            (year + np.timedelta64(n, "Y")).astype("datetime64[s]").astype(np.int64) for n in (0, 1)
        )
        exact = 1970 + year.astype(np.int64) + (seconds - start) / (end - start)
        # Traces store a digest of these values, so the rounding must stay as it is.
        years[wanted] = np.where(seconds % 86_400 == 0, exact.round(4), exact.round(8))
    return years


def _seconds(texts: pd.Series, form: str) -> Doubles:
    moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.tz_localize(None)
    since = moments.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")
    seconds: Doubles = since / np.timedelta64(1, "s")
    return seconds


class Spellings:
    """A column as its distinct `texts`, which are not missing, and each row's place among them.

    `codes` has those places, or -1 for a missing cell, and `counts` the rows that have each text.
    Of joined files each has its own texts, and `files` says whose each text is.
    """

    def __init__(self, grid: Grid, name: str) -> None:
        self.grid, self.name, self.options = grid, name, grid.options
        self.declared = grid.declared.get(name)
        cells = grid.columns[name]
        stored = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        self.stored_as_numbers = pa.types.is_floating(stored) or pa.types.is_decimal(stored)
        texts = pc.fill_null(cells.cast(pa.string()), "")
        starts = [*([part[0] for part in grid.parts] or [0]), len(texts)]
        coded = [
            texts[start:end].dictionary_encode().combine_chunks()
            for start, end in itertools.pairwise(starts)
        ]
        sizes = [len(part.dictionary) for part in coded]
        offsets = itertools.accumulate(sizes, initial=0)
        self.texts = _tidy(pa.concat_arrays([part.dictionary for part in coded]))
        self.codes = np.concatenate([part.indices.to_numpy() + next(offsets) for part in coded])
        self.files = np.repeat(np.arange(len(sizes)), sizes)
        signs = {"-"} if self.texts.index("+").as_py() >= 0 else set()
        usual = MISSING - signs - (_ANSWERS if self.declared == "category" else set())
        missing = (usual | {*self.options.missing}) - {*self.options.not_missing}
        gaps = self.among(frozenset({""}) if self.declared == "name" else missing)
        self.missing_words = list(filter(None, self.texts.filter(gaps)[:MAX_SHOWN].to_pylist()))
        self.codes = np.where(gaps, -1, np.cumsum(~gaps) - 1)[self.codes]
        self.texts, self.files = self.texts.filter(~gaps), self.files[~gaps]
        self.counts = np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def among(self, words: frozenset[str]) -> Bools:
        """Mark the texts that are one of these lower-case words."""
        listed = pc.is_in(pc.utf8_lower(self.texts), pa.array(sorted(words), pa.string()))
        marks: Bools = listed.to_numpy(zero_copy_only=False)
        return marks

    def means_missing(self, values: Doubles) -> Bools:
        """Mark the numbers that `--read missing` names.

        By value, since a file may write the user's -999 as -999.0.
        """
        said = numbers(pa.array(self.options.missing, pa.string()))
        return np.isin(values, said.values[~said.doubtful])

    @cached_property
    def distinct(self) -> Texts:
        """The texts, each only once even if several joined files have it."""
        return pc.unique(self.texts)

    @cached_property
    def sample(self) -> Texts:
        """The first few texts, in lower case."""
        return pc.utf8_lower((self.distinct if self.grid.parts else self.texts)[:_SAMPLE_TEXTS])

    def count(self, which: Bools) -> int:
        """Count these texts, and only once one that several joined files have."""
        return len(pc.unique(self.texts.filter(which))) if self.grid.parts else int(which.sum())

    def fault(self, which: Bools, reason: str) -> InputError:
        """Return an error about the first row with a marked text. Only --examples quotes it."""
        row = int(np.append(which, False)[self.codes].argmax())
        where = f"{self.grid.place(row)}: {self.name}"
        if not self.options.examples:
            return InputError(f"{where} has an odd cell ({SEE_IT}), {reason}")
        return InputError(f"{where} is {self.texts[self.codes[row]].as_py()[:40]!r}, {reason}")

    def refuse(self, which: Bools, reason: str) -> None:
        """Raise `fault` if any text is marked."""
        if which.any():
            raise self.fault(which, reason)

    def refuse_missing(self, remedy: str) -> None:
        """Raise InputError at the first missing cell, if there is one."""
        if (absent := self.codes < 0).any():
            place = self.grid.place(int(absent.argmax()))
            raise InputError(f"{place}: {self.name} is missing; {remedy}")

    def as_numbers(self) -> Doubles:
        """Return each row's number, for a column that may hold nothing else."""
        parsed = numbers(self.texts)
        self.refuse(np.isnan(parsed.values), "which is no number; write a plain one, as 1234.5")
        self.refuse(parsed.doubtful, "whose mark could be for decimals or thousands; remove it")
        by_row: Doubles = np.append(parsed.values, np.nan)[self.codes]
        return by_row

    def spread(self, names: Sequence[str]) -> pd.Series:
        """Return each row's name, given one for each of `texts`."""
        return pd.Series(pd.array(names, "str").take(self.codes, allow_fill=True), name=self.name)

    def reading(self, cells: pd.Series, kind: str, examples: str | None) -> Reading:
        """Describe the cells by these `examples` of them where that is allowed, else by a count."""
        shown = examples if self.options.examples else None
        detail = shown or f"{counted(cells.nunique(), 'different value')}, not shown"
        if missing := int(cells.isna().sum()):
            detail += f"; {missing:,} missing"
            if shown and self.missing_words:
                detail += f" ({', '.join(list(dict.fromkeys(self.missing_words))[:MAX_SHOWN])})"
        return Reading(self.name, kind, detail)


def with_none_as_a_class(spellings: Spellings) -> Spellings:
    """Return the column with None as a value, where that is an answer.

    Beside Insomnia and Apnea it is one. Beside numbers, or yes and no, it is a gap.
    """
    options = spellings.options
    if not {word.lower() for word in spellings.missing_words} & ({*_NONE} - {*options.missing}):
        return spellings
    if spellings.among(YES_OR_NO).all() or not matches(spellings.texts, r"^\pL").all():
        return spellings
    options = options.model_copy(update={"not_missing": (*options.not_missing, *_NONE)})
    return Spellings(replace(spellings.grid, options=options), spellings.name)


def read_categories(
    spellings: Spellings, is_person: bool = False, private: bool = False, are_codes: bool = False
) -> tuple[pd.Series, tuple[str, ...]]:
    """Return the cells and any notices. Spellings that are one value go under the commonest.

    No notice quotes a `private` column. Among codes, 250.0 is another than 250.
    """
    texts: list[str] = spellings.texts.to_pylist()
    if not are_codes:
        texts = pc.replace_substring_regex(spellings.texts, r"^(-?\d+)\.0+$", r"\1").to_pylist()
    case = spellings.options.case
    exact = case == "keep" or spellings.declared == "name" or (case is None and is_person)
    decides = case is None and not exact and spellings.options.rules != "earlier"
    apart = _told_apart_by_case(texts, spellings) if decides else set()

    def key(text: str) -> str:
        return text if exact or text.casefold() in apart else text.casefold()

    known = set(map(key, texts))
    texts = [text[:-1] if text[-1:] == "." and key(text[:-1]) in known else text for text in texts]
    uses: Counter[str] = Counter()
    for text, count in zip(texts, spellings.counts.tolist(), strict=True):
        uses[text] += count
    usual = {key(text): text for text, _ in reversed(uses.most_common())}
    place = {value: index for index, value in enumerate(sorted(usual, key=_natural_order))}
    codes = np.array([*(place[key(text)] for text in texts), -1])[spellings.codes]
    names = pd.Index([usual[value] for value in place])
    cells = pd.Series(pd.Categorical.from_codes(codes, names), name=spellings.name)
    if case is not None:
        return cells, ()
    alike = defaultdict(list)
    for text in uses:
        alike[text.casefold()].append(text)
    clashes = [group for group in alike.values() if len(group) > 1]
    kept = [group for group in clashes if key(group[0]) != key(group[1])]
    merged = [group for group in clashes if key(group[0]) == key(group[1])]
    outcomes = (
        (kept, "kept apart; if they mean the same, pass --read case=merge"),
        (merged, "merged; to keep them apart, pass --read case=keep"),
    )
    quotes = spellings.options.examples and not private
    return cells, tuple(
        f"in {spellings.name}, {_which(groups, quotes)} differ only in case, and are {outcome}"
        for groups, outcome in outcomes
        if groups
    )


def some_of(cells: pd.Series) -> str:
    """List a column's first few categories, shortened."""
    names = list(cells.cat.categories)
    return listed([*map(_short, names[:MAX_SHOWN]), *names[MAX_SHOWN:]], MAX_SHOWN)


def _told_apart_by_case(texts: Sequence[str], spellings: Spellings) -> set[str]:
    """Return the folded values whose case means something, as that of AA, Aa and aa does.

    Two spellings must be common in one file, since each site may have its own way of writing.
    """
    folded = [text.casefold() for text in texts]
    if len(set(folded)) == 1:
        return set(folded)
    rivals: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for at in np.flatnonzero(spellings.counts >= _COMMON_ROWS).tolist():
        rivals[spellings.files[at], folded[at]][texts[at]] += spellings.counts[at]
    counts = ((value, sorted(uses.values())) for (_, value), uses in rivals.items())
    return {value for value, rows in counts if rows[1:] and rows[-2] >= _COMMON_SHARE * rows[-1]}


def _which(groups: Sequence[Sequence[str]], quotes: bool) -> str:
    if not quotes:
        return f"{sum(map(len, groups)):,} values"
    return listed(["/".join(map(_short, group[:MAX_SHOWN])) for group in groups], MAX_SHOWN)


def _short(text: str) -> str:
    return text if len(text) < 25 else f"{text[:22]}…"


def _natural_order(text: str) -> tuple[int, str, str]:
    """Whole numbers go by size, before any word."""
    return (len(text) if text.isdecimal() else 2**31), text.casefold(), text
