"""What the model is trained to give: each record's label and targets, and the loss on them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study
from fedlpl.data.bins import REGRESSION_BINS, binned, quantiles
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.data.encoding import Labels, encode_labels
from fedlpl.data.properties import parse_property
from fedlpl.data.split import MIN_UNITS
from fedlpl.errors import InputError
from fedlpl.models.network import Loss, Records, SquaredLoss, TagLoss
from fedlpl.preparation.people import names_people

_SIGN = re.compile(r"[<>=]| [&|] ")


def with_rules(dataset: Dataset, task: Sequence[str]) -> Dataset:
    """Give each rule in the task, such as age>=45, a column of its own under that name."""
    for rule in task:
        if rule in dataset.table.columns or dataset.was_dropped(rule) or not _SIGN.search(rule):
            continue
        about = parse_property(rule, dataset, "--task")
        unknown = dataset.table[list(about.columns)].isna().any(axis=1).to_numpy() & ~about.holds
        column = pd.Categorical.from_codes(
            np.where(unknown, -1, about.codes), pd.Index(["no", "yes"])
        )
        rules = {**dataset.rules, rule: about.columns}
        dataset = replace(dataset, table=dataset.table.assign(**{rule: column}), rules=rules)
    return dataset


def with_target_bins(dataset: Dataset, study: Study, task: Sequence[str]) -> Dataset:
    """Check the task against the objective. A regression's label is its target's quantile bin."""
    columns = [dataset.table[name] for name in task]
    if study.objective == "classification":
        return dataset
    asked = f"--objective {study.objective}"
    if gaps := [str(column.name) for column in columns if column.hasnans]:
        raise InputError(
            f"{asked} needs a target in every row; fill in {gaps[0]}, or drop its gaps"
        )
    if study.objective == "multilabel":
        if many := [name for name in task if binned(dataset, name).nunique() != 2]:
            raise InputError(f"{asked}: {many[0]} is no tag; name yes-or-no columns in --task")
        return dataset
    if len(columns) != 1 or not is_numeric(columns[0]):
        raise InputError(f"{asked} needs one column of numbers; name it in --task")
    if study.class_weights != "none":
        raise InputError(f"--class-weights needs classes, and {asked} has none; leave it out")
    return replace(dataset, bins={task[0]: quantiles(columns[0], REGRESSION_BINS), **dataset.bins})


def labels_of(dataset: Dataset, task: Sequence[str], examples: bool) -> Labels:
    """Return the task's labels, or refuse a task with too many values to learn."""
    labels = encode_labels([binned(dataset, name) for name in task])
    if len(labels.classes) > max(MIN_UNITS, len(dataset) / 2) and dataset.readings:
        raise InputError(
            f"--task: {','.join(task)} has {len(labels.classes):,} values in {len(dataset):,} "
            "rows, too few of each to learn from; choose a coarser column"
        )
    is_ids = (names_people(dataset, binned(dataset, name)) for name in task)
    if dataset.readings and not examples and any(is_ids):
        return Labels(labels.codes, tuple(f"class {x}" for x in range(len(labels.classes))))
    return labels


def records_of(
    inputs: Tensor, labels: Labels, dataset: Dataset, study: Study, public: Ints
) -> Records:
    """Class weights and a target's scale come from the `public` rows, so they reveal no client."""
    codes, task = torch.from_numpy(labels.codes), study.task or ()
    balanced = study.class_weights == "balanced"
    if study.objective == "regression":
        # As for an input: no row is further out in a scale that it helped to fit.
        targets, loss = scaled(dataset.table[task[0]], labels, public, math.sqrt(len(dataset)))
        return Records(inputs, codes, None, targets, loss)
    if study.objective == "multilabel":
        columns = [encode_labels([binned(dataset, name)]).codes for name in task]
        tags = torch.from_numpy(np.column_stack(columns)).float()
        patterns = tags.new_zeros(len(labels.classes), len(task)).index_copy_(0, codes, tags)
        having = tags[public].sum(dim=0).clamp(min=1)
        odds = (len(public) - having).clamp(min=1) / having if balanced else None
        return Records(inputs, codes, None, tags, TagLoss(odds, patterns=patterns))
    counts = torch.bincount(codes[public], minlength=len(labels.classes)).clamp(min=1)
    return Records(
        inputs, codes, loss=Loss(len(public) / (len(counts) * counts) if balanced else None)
    )


def scaled(
    column: pd.Series, labels: Labels, public: Ints, limit: float
) -> tuple[Tensor, SquaredLoss]:
    """Return a regression's targets, within `limit` deviations of the public mean, and its loss."""
    values = column.to_numpy(np.float64)
    standard = pd.Series((values - values[public].mean()) / (values[public].std() or 1.0))
    standard = standard.clip(-limit, limit)
    bins = standard.groupby(labels.codes).agg(["min", "max", "mean"]).to_numpy(np.float32)
    lowest, highest, means = torch.tensor(bins).T
    loss = SquaredLoss(cuts=(highest[:-1] + lowest[1:]) / 2, means=means)
    return torch.tensor(standard.to_numpy(np.float32))[:, None], loss
