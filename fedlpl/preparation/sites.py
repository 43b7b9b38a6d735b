"""What the clients are called."""

from collections.abc import Iterator

import pandas as pd

from fedlpl.data.dataset import is_numeric
from fedlpl.data.partition import parse_partition
from fedlpl.federation.scenario import Scenario
from fedlpl.preparation.people import names_people

_NAMED_VALUES = 3


def site_names(scenario: Scenario) -> Iterator[str]:
    """Name each client by what it holds of the column that the rows were shared by."""
    kind = scenario.study.partition.partition(":")[0]
    if kind.startswith("<") and (owners := scenario.dataset.owners) is not None:
        yield from owners.cat.categories
        return
    column = parse_partition(scenario.study, scenario.dataset).column if kind == "by" else None
    # People's ids are never shown, and the ends of a range are some people's values.
    if (
        column is None
        or names_people(scenario.dataset, column)
        or (is_numeric(column) and not scenario.shows_records)
    ):
        yield from (f"client {client}" for client in range(len(scenario.partitions)))
        return
    names = pd.Series([_values(column.iloc[rows]) for rows in scenario.partitions])
    parts, repeated = names.groupby(names).cumcount() + 1, names.duplicated(keep=False)
    for each, part, repeats in zip(names, parts, repeated, strict=True):
        yield f"{each} (part {part})" if repeats else each


def _values(column: pd.Series) -> str:
    if is_numeric(column):
        low, high = column.min(), column.max()
        return f"{column.name} {low:g}" + f" to {high:g}" * bool(high > low)
    held = [str(value) for value, count in column.value_counts().items() if count] or ["(missing)"]
    return ", ".join(held[:_NAMED_VALUES]) + ", …" * (len(held) > _NAMED_VALUES)
