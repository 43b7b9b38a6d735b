"""Takes the user's own code along to workers, and tells whether they run the same fedlpl."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_loader
from pathlib import Path
from pickle import PickleBuffer
from types import ModuleType
from typing import Any

from fedlpl.config import plugins

# By a module's name: its file, and its source.
Modules = dict[str, tuple[str, bytes]]

_OURS = ("fedlpl", "fedlpl_record")


@dataclass(frozen=True)
class Shipped:
    """Pickles as `value`, behind the source of plug-ins and of modules that are not installed."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _last, (_Code(), self.value)


def size_of(value: Any) -> int:
    """Return the bytes that it takes in Ray's object store, without copying its arrays."""
    import cloudpickle

    buffers: list[PickleBuffer] = []
    rest = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(rest) + sum(memoryview(buffer).nbytes for buffer in buffers)


class _Code:
    """Pickles as the user's source, which unpickling makes importable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (_own_modules(), plugins.loaded())


def _last(*values: Any) -> Any:
    return values[-1]


def _own_modules() -> Modules:
    roots = sysconfig.get_path("stdlib"), *(Path(__file__).parents[2] / name for name in _OURS)
    installed = tuple(f"{root}{os.sep}" for root in roots)
    modules = {
        plugins.module_name(file, source): (file, source.encode())
        for file, source in plugins.loaded().values()
    }
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        file = getattr(spec, "origin", None) or ""
        is_users = (
            file.endswith(".py") and not file.startswith(installed) and "-packages" not in file
        )
        if is_users and name != "__main__" and (source := _source(file)) is not None:
            modules[name] = file, source
    return modules


def _source(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def _receive(modules: Modules, sources: plugins.Sources) -> None:
    _FINDER.modules |= modules
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    plugins.receive(sources)


class _Loader(SourceLoader):
    """Loads a module from the source that was shipped."""

    def __init__(self, file: str, source: bytes) -> None:
        self._file, self._source = file, source

    def get_filename(self, name: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._source


class _Finder(MetaPathFinder):
    """Finds shipped modules, unless this machine has the very same source."""

    def __init__(self) -> None:
        self.modules: Modules = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        holds_some = any(known.startswith(f"{name}.") for known in self.modules)
        if name not in self.modules and not holds_some:
            return None
        here = PathFinder.find_spec(name, path)
        if name not in self.modules:  # a folder with no __init__.py
            return here or ModuleSpec(name, None, is_package=True)
        file, source = self.modules[name]
        # This machine's own copy has its data files beside it, but must not be a stale one.
        same = here and here.origin and _source(here.origin) == source
        return here if same else spec_from_loader(name, _Loader(file, source))


_FINDER = _Finder()


def of_source() -> str:
    """Return a digest of every Python file in the package."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
