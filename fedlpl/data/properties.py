"""Turns an attribute into a stated secret of each record."""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Bools, Ints
from fedlpl.common.words import choices
from fedlpl.data.bins import classes_of, number_in, plain, rules_for, unrounded
from fedlpl.data.dataset import FEW, Dataset, is_numeric
from fedlpl.data.encoding import encode_labels
from fedlpl.errors import InputError

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_SIGN = re.compile(r"(?=(>=|<=|!=|==?|>|<))")
_DATE = re.compile(r"\d{4}-")
_JOINS = {" | ": np.logical_or, " & ": np.logical_and}  # the looser first
_COMMONEST = "(commonest)"  # in a rule, stands for an id that must not be shown
_QUANTILES = (0.25, 0.5, 0.75)
_MAX_VALUES_TRIED = 20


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
        """The columns that it is about, in words."""
        return ", ".join(self.columns)

    @property
    def holds(self) -> Bools:
        """The rows for which a yes-or-no secret is true."""
        holds: Bools = self.codes == 1
        return holds


def parse_secret(spec: str, dataset: Dataset, asked_by: str = "--sensitive") -> Property:
    """Return the secret that a rule states, or that a column of several classes is."""
    if (name := dataset.spelled(spec)) in dataset.table.columns:
        column, cuts = dataset.table[name], dataset.bins.get(name, ())
        if cuts or not is_numeric(column) or column.nunique() <= FEW:
            column = classes_of(column, cuts)
            if column.nunique() > 2:
                labels = encode_labels([column], asked_by)
                return Property((name,), name, labels.codes, len(labels.classes))
    return parse_property(spec, dataset, asked_by)


def parse_property(spec: str, dataset: Dataset, asked_by: str = "--sensitive") -> Property:
    """Return the yes-or-no secret that a column's name or a rule such as `age>=45` states."""
    parse: Callable[[str], Property] = partial(_condition, dataset=dataset, asked_by=asked_by)
    with suppress(InputError):
        return parse(spec)
    for sign in reversed(_JOINS):
        parse = partial(_joined, sign, parse)
    return parse(spec)


def _joined(sign: str, parse: Callable[[str], Property], spec: str) -> Property:
    """A name or a value may hold the sign itself, so a piece that fails takes in the next."""
    parts, start = [], ""
    faults: list[InputError] = []
    for piece in spec.split(sign):
        try:
            parts.append(parse((start + piece).strip()))
            start, faults = "", []
        except InputError as error:
            start += piece + sign
            faults.append(error)
    if faults:
        raise faults[0]
    return Property(
        tuple(dict.fromkeys(name for part in parts for name in part.columns)),
        sign.join(part.rule for part in parts),
        _JOINS[sign].reduce([part.holds for part in parts]).astype(np.int64),
    )


def simple_rules(column: pd.Series) -> list[str]:
    """Return the conditions on one column that a search for readable properties tries."""
    if is_numeric(column):
        cuts = column.dropna().quantile(_QUANTILES, interpolation="lower").dropna().unique()
        return [f"{column.name}{sign}{plain(cut)}" for cut in cuts for sign in (">", "<=")]
    counts = column.value_counts()
    values = [value for value in counts[counts > 0].index if not any(j in value for j in _JOINS)]
    signs = ("=", "!=") if len(values) > 2 else ("=",)
    return [f"{column.name}{s}{value}" for value in values[:_MAX_VALUES_TRIED] for s in signs]


def _condition(spec: str, dataset: Dataset, asked_by: str) -> Property:
    name, comparison, value = _cut(spec, dataset)
    column = dataset.column(name, asked_by)
    if not comparison:
        if cuts := dataset.bins.get(str(column.name)):
            return _condition(rules_for(str(column.name), cuts)[-1], dataset, asked_by)
        comparison, value = _default_rule(column, column.name == dataset.person, asked_by)
        if column.name == dataset.person and dataset.readings:
            value = _COMMONEST
    elif comparison == "==":
        literal = not is_numeric(column) and f"={value}" in column.cat.categories
        comparison, value = "=", f"={value}" if literal else value
    where = f"{asked_by} {spec}"
    if is_numeric(column):
        number = _number(value, where)
        if _DATE.match(value):
            column, number = unrounded(column), unrounded(pd.Series([number])).item()
        holds = _COMPARISONS[comparison](column, number)
    elif comparison in ("=", "!="):
        if value == _COMMONEST:
            values = [column.value_counts().index[0]]
        else:
            values = _categories(value, column, dataset, asked_by, where)
            value = "/".join(values)
        holds = column.isin(values) == (comparison == "=")
    else:
        raise InputError(f"{where}: {column.name} holds categories, so compare with = or !=")
    rule = f"{column.name}{comparison}{value}"
    return Property((str(column.name),), rule, (holds & column.notna()).to_numpy(np.int64))


def _cut(spec: str, dataset: Dataset) -> tuple[str, str, str]:
    """Return the column, the comparison and the value. A name may itself hold `<`, `>` or `=`."""
    cuts = [
        (spec[: sign.start()].strip(), sign[1], spec[sign.end(1) :].strip())
        for sign in _SIGN.finditer(spec, 1)
    ]
    cuts.append((spec, "", ""))
    known = (cut for cut in reversed(cuts) if dataset.spelled(cut[0]) in dataset.table.columns)
    return next(known, cuts[-1] if dataset.was_dropped(spec) else cuts[0])


def _default_rule(column: pd.Series, is_person: bool, asked_by: str) -> tuple[str, str]:
    """Above the median; "yes"; the commonest person; or else not the commonest value."""
    counts = column.value_counts()
    counts = counts[counts > 0]
    if len(counts) < 2:
        raise InputError(f"{asked_by}: {column.name} never varies, so it holds no secret; omit it")
    if is_numeric(column) and len(counts) == 2:
        return "=", plain(counts.sort_index(ascending=False).idxmin())  # type: ignore[arg-type]
    if is_numeric(column):
        median = float(column.median())
        compare, short = ">" if (column > median).any() else "<", float(f"{median:.12g}")
        alike = _COMPARISONS[compare](column, short).equals(_COMPARISONS[compare](column, median))
        return compare, plain(short if alike else median)
    answers = {str(value).casefold(): str(value) for value in counts.index}
    if set(answers) == {"no", "yes"}:
        return "=", answers["yes"]
    if is_person:
        return "=", str(counts.index[0])
    return ("=", str(counts.index[1])) if len(counts) == 2 else ("!=", str(counts.index[0]))


def _number(text: str, where: str) -> float:
    number = number_in(text)
    if not math.isfinite(number):
        raise InputError(f"{where}: the column holds numbers, so compare it with one")
    return number


def _categories(
    text: str, column: pd.Series, dataset: Dataset, asked_by: str, where: str
) -> list[str]:
    known = list(column.cat.categories)
    whole = dataset.spelled(text, known)
    values = [whole] if whole in known else [dataset.spelled(v, known) for v in text.split("/")]
    # Of the user's own data, only the values of a secret that was asked about may be listed.
    listable = not dataset.readings or (asked_by == "--sensitive" and column.name != dataset.person)
    for value in values:
        if value not in known:
            remedy = choices(value, known) if listable else "see its values with `fedlpl data show`"
            raise InputError(f"{where}: {column.name} is never {value!r}; {remedy}")
    return values
