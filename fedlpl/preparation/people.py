"""How people's records lie among the clients, and which columns are their ids."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlpl.common.arrays import Ints
from fedlpl.data.dataset import Dataset
from fedlpl.defenses.plan import Holding, Plan


def with_people(plan: Plan, people: Ints, partitions: Sequence[Ints]) -> Plan:
    """Return the plan with the worst holdings that anyone has, and the mean one."""
    held = [np.unique(people[rows], return_counts=True) for rows in partitions]
    who, records = (np.concatenate(each) for each in zip(*held, strict=True))
    by_person = pd.Series(records).groupby(who).agg(["max", "size"])
    most_records = by_person.groupby("size")["max"].max().sort_index(ascending=False)
    holdings: list[Holding] = []
    for clients, most in zip(most_records.index.tolist(), most_records.tolist(), strict=True):
        # Someone at more clients, with as many records, is worse off in every way.
        if not holdings or most > holdings[-1].records:
            holdings.append(Holding(most, clients))
    return replace(plan, holdings=tuple(holdings), records_a_person=round(records.mean(), 3))


def names_people(dataset: Dataset, column: pd.Series) -> bool:
    """Say whether most of its values are each one person's, so that they serve as ids."""
    named = filter(None, (dataset.person, *dataset.possible_people))
    people = (dataset.table[name].groupby(column, observed=True).nunique() for name in named)
    return any((counts == 1).mean() > 0.5 for counts in people)
