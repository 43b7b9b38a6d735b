"""Turns an attribute into a stated yes-or-no property of each record."""

import math
import operator
import re
from dataclasses import dataclass

import pandas as pd

from fedlpl.arrays import Bools
from fedlpl.data.dataset import Dataset, is_numeric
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


@dataclass(frozen=True)
class Property:
    """`rule` can be typed back into --sensitive. A missing value never has the property."""

    attribute: str
    rule: str
    holds: Bools


def parse_property(spec: str, dataset: Dataset, asked_by: str = "--sensitive") -> Property:
    match = _RULE.fullmatch(spec)
    if match is None or spec in dataset.table.columns:
        column = dataset.column(spec, asked_by)
        comparison, value = _default_rule(column, asked_by)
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
    return Property(str(column.name), rule, (holds & column.notna()).to_numpy(dtype=bool))


def _default_rule(column: pd.Series, asked_by: str) -> tuple[str, str]:
    """Above the median, or not the commonest value."""
    counts = column.value_counts()
    counts = counts[counts > 0]
    if len(counts) < 2:
        raise InputError(f"{asked_by}: {column.name} never varies, so it holds no secret; omit it")
    if is_numeric(column):
        median = float(column.median())
        return ">" if (column > median).any() else "<", repr(median).removesuffix(".0")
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
