"""Finds a data set by name."""

import os
from collections.abc import Callable
from pathlib import Path

from fedlpl.data import adult
from fedlpl.data.dataset import Dataset
from fedlpl.errors import InputError
from fedlpl.validation import choices

# name: (its folder inside the data folder, its loader)
_DATASETS: dict[str, tuple[str, Callable[[Path | None], Dataset]]] = {
    "adult": ("adult", adult.load),
}


def load(name: str, data_dir: Path | None) -> Dataset:
    if name not in _DATASETS:
        raise InputError(f"--data: no data set is called {name!r}; {choices(name, _DATASETS)}")
    if data_dir is not None and not data_dir.is_dir():
        raise InputError(f"--data-dir: {data_dir} is not a folder; check the path")
    root = data_dir or os.environ.get("FEDLPL_DATA_DIR")
    folder, loader = _DATASETS[name]
    return loader(Path(root) / folder if root else None)
