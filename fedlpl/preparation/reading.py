"""Loads a study's data. It imports no torch, since `fedlpl data show` needs none."""

from fedlpl.config.study import Study
from fedlpl.data import catalog
from fedlpl.data.dataset import Dataset


def dataset_of(study: Study) -> Dataset:
    """Load a study's data, with the meaning that it had when the study began."""
    if not study.is_earlier:
        return catalog.for_study(study)
    from fedlpl.preparation.migration import dataset_as_read_then

    return dataset_as_read_then(study)
