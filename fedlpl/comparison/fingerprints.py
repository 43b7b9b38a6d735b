"""Digests of all that a cell's result depends on besides its settings."""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import pandas as pd

import fedlpl
from fedlpl.data.dataset import Dataset
from fedlpl.defenses.base import Defense

_LIBRARIES = ("fedlpl", "flwr", "numpy", "opacus", "pandas", "scikit-learn", "scipy", "torch")


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return whole.hexdigest()


def of_software() -> str:
    """The source too, since a checkout changes without its version number."""
    files = sorted(Path(fedlpl.__file__).parent.rglob("*.py"))
    return digest([*map(version, _LIBRARIES), *(file.read_bytes() for file in files)])


def of_data(dataset: Dataset) -> str:
    rows = pd.util.hash_pandas_object(dataset.table, index=False).to_numpy()
    images = b"" if dataset.images is None else dataset.images.reshape(-1).data
    return digest([repr(list(dataset.table.columns)), rows.tobytes(), images])


def of_plug_ins(defense: Defense) -> str:
    """The source of users' classes, and of the modules of their own that those import."""
    found: dict[str, ModuleType] = {}
    for part in _parts(defense):
        for kind in type(part).__mro__:
            if issubclass(kind, Defense) and _package(kind.__module__) != "fedlpl":
                _gather(sys.modules[kind.__module__], found)
    # A module loaded from a file has the digest of the source that really ran in its name.
    files = (Path(str(found[name].__file__)) for name in sorted(found))
    return digest([*sorted(found), *(file.read_bytes() for file in files if file.is_file())])


def _parts(value: object) -> Iterator[Defense]:
    if isinstance(value, Defense):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _parts(item)


def _gather(module: ModuleType, found: dict[str, ModuleType]) -> None:
    if module.__name__ in found or not getattr(module, "__file__", None):
        return
    found[module.__name__] = module
    for value in list(vars(module).values()):
        other = inspect.getmodule(value)
        if other and _package(other.__name__) != "fedlpl":
            file = Path(getattr(other, "__file__", None) or sys.prefix)
            installed = any(file.is_relative_to(root) for root in (sys.prefix, sys.base_prefix))
            if not installed or _package(other.__name__) == _package(module.__name__):
                _gather(other, found)


def _package(module: str) -> str:
    return module.partition(".")[0]
