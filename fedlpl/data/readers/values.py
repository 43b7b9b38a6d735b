"""Reads the distinct spellings in a column as numbers or dates, many at a time."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedlpl.common.arrays import Bools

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


def tidy(texts: Texts) -> Texts:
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
    """An ISO date on the scale of `dates`, or NaN."""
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
