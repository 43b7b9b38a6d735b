"""Turns an attribute into a stated secret of each record."""

import math
import operator
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlpl.arrays import Bools, Ints
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.data.encoding import encode_labels
from fedlpl.errors import InputError
from fedlpl.validation import choices

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_RULE = re.compile(r"(.+?)\s*(>=|<=|!=|==?|>|<)\s*(.*)", re.DOTALL)
_JOINS = {" | ": np.logical_or, " & ": np.logical_and}  # the looser first
_QUANTILES = (0.25, 0.5, 0.75)
_MOST_VALUES_TRIED = 20


@dataclass(frozen=True)
class Property:
    """A secret of each record, as `codes` below `values`; `rule` can be typed into --sensitive.

    A yes-or-no secret is 1 where the rule holds, which it never does for a missing value.
    """

    columns: tuple[str, ...]
    rule: str
    codes: Ints
    values: int = 2

    @property
    def attribute(self) -> str:
        return ", ".join(self.columns)

    @property
    def holds(self) -> Bools:
        holds: Bools = self.codes == 1
        return holds


def parse_secret(spec: str, dataset: Dataset, asked_by: str = "--sensitive") -> Property:
    """As `parse_property`, but a column of several categories is a secret with as many values."""
    column = dataset.table.get(spec)
    if column is not None and not is_numeric(column) and column.nunique() > 2:
        labels = encode_labels([column], asked_by)
        return Property((spec,), spec, labels.codes, len(labels.classes))
    return parse_property(spec, dataset, asked_by)


def parse_property(spec: str, dataset: Dataset, asked_by: str = "--sensitive") -> Property:
    for sign, join in _JOINS.items():
        if sign in spec and spec not in dataset.table.columns:
            parts = [parse_property(part.strip(), dataset, asked_by) for part in spec.split(sign)]
            return Property(
                tuple(dict.fromkeys(name for part in parts for name in part.columns)),
                sign.join(part.rule for part in parts),
                join.reduce([part.holds for part in parts]).astype(np.int64),
            )
    return _condition(spec, dataset, asked_by)


def simple_rules(column: pd.Series) -> list[str]:
    """The conditions on one column that a search for readable properties tries."""
    if is_numeric(column):
        cuts = column.dropna().quantile(_QUANTILES, interpolation="lower").dropna().unique()
        return [f"{column.name}{sign}{_plain(cut)}" for cut in cuts for sign in (">", "<=")]
    counts = column.value_counts()
    values = [value for value in counts[counts > 0].index if not any(j in value for j in _JOINS)]
    signs = ("=", "!=") if len(values) > 2 else ("=",)
    return [f"{column.name}{s}{value}" for value in values[:_MOST_VALUES_TRIED] for s in signs]


def _plain(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def _condition(spec: str, dataset: Dataset, asked_by: str) -> Property:
    match = _RULE.fullmatch(spec)
    if match is None or spec in dataset.table.columns:
        column = dataset.column(spec, asked_by)
        comparison, value = _default_rule(column, spec == dataset.person, asked_by)
    else:
        name, comparison, value = match.groups()
        column = dataset.column(name, asked_by)
        comparison = comparison.replace("==", "=")
    where = f"{asked_by} {spec}"
    if is_numeric(column):
        holds = _COMPARISONS[comparison](column, _number(value, where))
    elif comparison in ("=", "!="):
        holds = column.isin(_categories(value, column, where)) == (comparison == "=")
    else:
        raise InputError(f"{where}: {column.name} holds categories, so compare with = or !=")
    rule = f"{column.name}{comparison}{value}"
    return Property((str(column.name),), rule, (holds & column.notna()).to_numpy(np.int64))


def _default_rule(column: pd.Series, is_person: bool, asked_by: str) -> tuple[str, str]:
    """Above the median; "yes"; the commonest person; or else not the commonest value."""
    counts = column.value_counts()
    counts = counts[counts > 0]
    if len(counts) < 2:
        raise InputError(f"{asked_by}: {column.name} never varies, so it holds no secret; omit it")
    if is_numeric(column):
        median = float(column.median())
        return ">" if (column > median).any() else "<", _plain(median)
    if set(counts.index) == {"no", "yes"}:
        return "=", "yes"
    if is_person:
        return "=", str(counts.index[0])
    return ("=", str(counts.index[1])) if len(counts) == 2 else ("!=", str(counts.index[0]))


def _number(text: str, where: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{where}: the column holds numbers, so compare it with one")
    return number


def _categories(text: str, column: pd.Series, where: str) -> list[str]:
    known = list(column.cat.categories)
    values = [text] if text in known else text.split("/")
    for value in values:
        if value not in known:
            raise InputError(f"{where}: {column.name} is never {value!r}; {choices(value, known)}")
    return values
