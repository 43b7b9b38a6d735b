"""Leaves out the rows that have no label."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedlpl.common.arrays import Bools
from fedlpl.data.dataset import Dataset, rejoined
from fedlpl.data.properties import parse_property
from fedlpl.errors import InputError


def labeled_rows(dataset: Dataset, task: Sequence[str]) -> Bools:
    """Mark the rows in which every column and every rule of the task has a value.

    A column with one value is a box that is ticked or left blank, so its blanks are a class.
    """
    labeled = np.ones(len(dataset), bool)
    for spec in map(dataset.spelled, rejoined(task, dataset.table.columns)):
        if spec in dataset.table.columns:
            if dataset.table[spec].nunique() > 1:
                labeled &= dataset.table[spec].notna().to_numpy()
            continue
        with suppress(InputError):  # which is raised again when the task is made
            rule = parse_property(spec, dataset, "--task")
            known = rule.holds | dataset.table[list(rule.columns)].notna().all(axis=1).to_numpy()
            if not rule.holds[known].all():
                labeled &= known
    return labeled


def only_labeled(dataset: Dataset, task: Sequence[str]) -> Dataset:
    """Return the data without the rows that lack a label, and with a notice of them."""
    labeled = labeled_rows(dataset, task)
    if labeled.all():
        return dataset
    if not labeled.any():
        raise InputError(f"--task: no row has all of {', '.join(task)}; name fewer columns")
    notice = (
        f"{(~labeled).sum():,} of {len(dataset):,} rows have no label in {', '.join(task)}, and "
        "are left out"
    )
    return replace(dataset.only(labeled), notices=(*dataset.notices, notice))
