"""Makes classes of a numeric task or secret."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study
from fedlpl.data.dataset import FEW, Dataset, is_numeric
from fedlpl.errors import InputError

MAX_BINS = 100
REGRESSION_BINS = 4  # of its target, unless --bins says otherwise


def parse_bins(
    specs: Iterable[str], dataset: Dataset, in_play: Iterable[str]
) -> dict[str, tuple[float, ...]]:
    """Return the cuts that `--bins` gives. A count is for all the numeric columns `in_play`."""
    counted, given = {}, {}
    for spec in specs:
        name, equals, text = spec.rpartition("=")
        if not equals and spec.isdecimal() and 2 <= int(spec) <= MAX_BINS:
            counted = {
                name: quantiles(dataset.table[name], int(spec))
                for name in _numeric(dataset, in_play)
            }
            if not counted:
                raise InputError(
                    f"--bins {spec}: neither the task nor a secret is numeric; omit it"
                )
            continue
        cuts = sorted(set(map(number_in, text.split("/"))))
        if not equals or not all(map(math.isfinite, cuts)):
            raise InputError(
                f"--bins is {spec!r}; write a count from 2 to {MAX_BINS}, or a column's cuts, as "
                "in age=30/45/60"
            )
        column = dataset.column(name.strip(), "--bins")
        if not is_numeric(column):
            raise InputError(f"--bins {spec}: {column.name} holds categories; omit it")
        given[str(column.name)] = tuple(cuts)
    return {name: cuts for name, cuts in (counted | given).items() if cuts}


def with_public_cuts(dataset: Dataset, names: Iterable[str], study: Study, public: Ints) -> Dataset:
    """Cut these columns where the `public` rows say, unless the user gave the cuts.

    A cut that training uses changes every client's labels. Taken from the clients' rows, it would
    tell of them, whatever noise is added afterwards.
    """
    numeric = _numeric(dataset, names)
    if not numeric:
        return dataset
    given = parse_bins([spec for spec in study.bins if "=" in spec], dataset, ())
    counts = [int(spec) for spec in study.bins if spec.isdecimal()]
    bins = dict(dataset.bins)
    for name in (name for name in numeric if name not in given):
        column = dataset.table[name]
        if (known := column.iloc[public].dropna()).empty:
            raise InputError(f"{name} has too few values to cut; give cuts, as in --bins {name}=10")
        if counts and name in bins:
            bins[name] = quantiles(known, counts[-1]) or _middle(known)
        elif study.objective == "regression" and name in (study.task or ()):
            bins[name] = quantiles(known, REGRESSION_BINS) or _middle(known)
        elif column.nunique() > FEW:
            bins[name] = _middle(known)
    return replace(dataset, bins=bins)


def _numeric(dataset: Dataset, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in dataset.table and is_numeric(dataset.table[name])]


def _middle(known: pd.Series) -> tuple[float]:
    """Return the median as a cut, or the value below it if nothing is above."""
    median = float(f"{known.median():.10g}")
    below = known[known < median]
    return (median if (known > median).any() or below.empty else float(below.max()),)


def classes_of(column: pd.Series, cuts: Sequence[float] = ()) -> pd.Series:
    """Return a column as categories.

    Without cuts, a few numbers stay apart, and more are split at the median.

    >>> classes_of(pd.Series([20.0, 30.0, 31.0, 70.0]), [30, 45]).tolist()
    ['<=30', '<=30', '(30, 45]', '>45']
    """
    if not is_numeric(column):
        return column
    values = column.to_numpy()
    if cuts:
        inner = [f"({plain(low)}, {plain(high)}]" for low, high in itertools.pairwise(cuts)]
        names = [f"<={plain(cuts[0])}", *inner, f">{plain(cuts[-1])}"]
        codes = np.searchsorted(cuts, values)
    elif column.nunique() <= FEW:
        distinct = np.sort(column.dropna().unique())
        names, codes = [plain(value) for value in distinct], np.searchsorted(distinct, values)
    elif (values > (median := float(column.median()))).any():
        names, codes = [f"<={median:.10g}", f">{median:.10g}"], (values > median).astype(np.intp)
    else:
        names, codes = [f"<{median:.10g}", f">={median:.10g}"], (values >= median).astype(np.intp)
    classes = pd.Categorical.from_codes(np.where(column.isna(), -1, codes), pd.Index(names))
    return pd.Series(classes, name=column.name, index=column.index)


def binned(dataset: Dataset, name: str) -> pd.Series:
    """Return a column's classes, by the cuts that the data set has for it."""
    return classes_of(dataset.table[name], dataset.bins.get(name, ()))


def rules_for(name: str, cuts: Sequence[float]) -> list[str]:
    """Return a yes-or-no rule for each bin; of two bins, one says it all.

    >>> rules_for("age", [30, 45])
    ['age<=30', 'age>30 & age<=45', 'age>45']
    """
    above, below = ([f"{name}{sign}{plain(cut)}" for cut in cuts] for sign in (">", "<="))
    inner = [f"{low} & {high}" for low, high in zip(above, below[1:], strict=False)]
    return [below[0], *inner, above[-1]] if inner else above


def plain(number: float) -> str:
    """Write a number in full, without a trailing `.0`."""
    return repr(float(number)).removesuffix(".0")


def number_in(text: str) -> float:
    """Read a number that the user typed, or a date as 2020-12-31; NaN if it is neither."""
    try:
        return float(text)
    except ValueError:
        from fedlpl.data.readers.values import year_of

        return year_of(text.strip())


def unrounded(years: "pd.Series[float]") -> "pd.Series[float]":
    """Return dates, as years, with each midnight as exact as the times around it.

    The readers round a whole day more coarsely than a time, which can put it half an hour off.
    """
    year = years // 1
    days = 365 + ((year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0)))
    midnight = year + ((years - year) * days).round() / days
    return years.mask(years == midnight.round(4), midnight.round(8))


def quantiles(column: pd.Series, count: int) -> tuple[float, ...]:
    """Return cuts into `count` equal bins; fewer where many values are equal."""
    cuts = column.quantile(np.arange(1, count) / count, interpolation="lower")
    return tuple(sorted({float(cut) for cut in cuts if cut < column.max()}))
