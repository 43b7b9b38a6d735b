"""Clients that the user laid out in Python: by a data set for each, or by a partitioner."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset, is_numeric
from fedlpl.errors import InputError

AS_GIVEN = "<as given>"
_ROW = "fedlpl row"


def partitioned(dataset: Dataset, study: Study) -> Dataset:
    """Return it with the owners that a Flower Datasets partitioner gives to its rows."""
    if (
        not isinstance(study.partition, Given)
        or dataset.implied.get("partition") == study.partition
    ):
        return dataset
    import datasets  # it comes with the partitioner

    partitioner, owners = copy.deepcopy(study.partition.value), np.full(len(dataset), -1)
    if partitioner.is_dataset_assigned():
        raise InputError(f"--partition {study.partition} has a data set; pass it as `data`")
    columns = {
        name: own.to_numpy() if is_numeric(own) else own.astype(object).fillna("missing").map(str)
        for name, own in dataset.table.reset_index(drop=True).items()
    }
    try:
        table = pd.DataFrame(columns | {_ROW: np.arange(len(dataset))})
        partitioner.dataset = datasets.Dataset.from_pandas(table)
        for client in range(count := partitioner.num_partitions):
            owners[partitioner.load_partition(client).select_columns(_ROW).to_dict()[_ROW]] = client
    except Exception as error:
        raise InputError(
            f"--partition {study.partition} raised {type(error).__name__} ({error}); check its "
            "settings against the data's columns"
        ) from error
    names = pd.Index([f"client {client}" for client in range(count)])
    return replace(
        dataset,
        owners=pd.Series(pd.Categorical.from_codes(owners, names)),
        implied={**dataset.implied, "partition": str(study.partition)},
    )


def with_implied(study: Study, dataset: Dataset) -> Study:
    """Fill in what the data itself says, where the study is silent."""
    given = study.given()
    implied = {name: value for name, value in dataset.implied.items() if name not in given}
    implied["drop"] = tuple(dict.fromkeys((*study.drop, *dataset.implied.get("drop", ()))))
    if dataset.owners is not None and given.get("partition", "<").startswith("<"):
        count = len(dataset.owners.cat.categories)
        if given.get("clients", count) != count:
            raise InputError(f"--clients is {study.clients:,}, but {count:,} were given; omit it")
        implied |= {"clients": count, "partition": given.get("partition", AS_GIVEN)}
    return study.model_copy(update={x: own for x, own in implied.items() if own})
