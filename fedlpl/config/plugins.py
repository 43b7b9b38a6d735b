"""Finds users' own classes and functions, in a file or in an installed package."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeGuard, TypeVar

from fedlpl.common.files import read_text
from fedlpl.common.words import choices
from fedlpl.errors import InputError

T = TypeVar("T")

# By the path that the user gave: the whole path, and the source.
Sources = dict[str, tuple[str, str]]

_PREFIX = "fedlpl_plugin_"

_packages: set[str] = set()  # that installed plug-ins came from
_loaded: Sources = {}
_brought: Sources = {}  # from the process that sent this worker its work


@dataclass(frozen=True)
class Kind(Generic[T]):
    """What can plug in. The words complete "X is not `noun`; make it `shape`"."""

    noun: str
    shape: str
    accepts: Callable[[object], TypeGuard[T]]
    entry_point_group: str = ""
    placeholder: str = "ClassName"

    def installed_names(self) -> list[str]:
        """Return the names that installed packages give to plug-ins of this kind."""
        return sorted(entry_points(group=self.entry_point_group).names)

    def installed(self, name: str) -> T:
        """Load a plug-in by its entry point."""
        entry = entry_points(group=self.entry_point_group)[name]
        _packages.add(entry.module.partition(".")[0])
        try:
            plug_in = entry.load()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"loading {entry.value} raised {type(error).__name__} ({error}); repair its package"
            ) from error
        return self.checked(plug_in, entry.value)

    def in_file(self, path: Path, name: str) -> T:
        """Run a user's file, and return the plug-in that it defines under this name."""
        module = module_in(path)
        if name not in vars(module):
            defined = [
                key
                for key, value in vars(module).items()
                if self.accepts(value) and value.__module__ == module.__name__
            ]
            remedy = choices(name, defined) if defined else f"define {self.shape} in it"
            cause = f"{path} defines no {name!r}"
            if not name:
                part = "class" if self.placeholder == "ClassName" else self.placeholder
                cause = f"name a {part}, as in {path}:{self.placeholder}"
            raise InputError(f"{cause}; {remedy}")
        return self.checked(vars(module)[name], name)

    def checked(self, plug_in: object, name: str) -> T:
        """Return it if it is of this kind, or raise InputError."""
        if not self.accepts(plug_in):
            raise InputError(f"{name} is not {self.noun}; make it {self.shape}")
        return plug_in


def module_in(path: Path) -> ModuleType:
    """Return a user's file as a module. The same source runs only once."""
    file, source = _brought.get(str(path)) or (str(path.resolve()), read_text(path))
    try:
        module = _module(file, source)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"running {path} raised {type(error).__name__} ({error}); fix the file"
        ) from error
    _loaded[str(path)] = file, source
    return module


def is_plug_in(module: str) -> bool:
    """Say whether the module of this name came from a user's file or a plug-in's package."""
    return module.startswith(_PREFIX) or module.partition(".")[0] in _packages - {"fedlpl"}


def loaded() -> Sources:
    """Return the users' files that this process has run, for sending to workers."""
    return dict(_loaded)


def receive(sources: Sources) -> None:
    """On a worker: take these for the user's files, which this machine may lack."""
    _brought.update(sources)
    for file, _ in sources.values():
        _find_neighbors_of(file)


def were_brought() -> bool:
    """Say whether this is a worker that was sent the user's files."""
    return bool(_brought)


def module_name(file: str, source: str) -> str:
    """Return the name of a file's module, which changes with its path and its source."""
    digest = hashlib.sha256(f"{file}\n{source}".encode(errors="replace")).hexdigest()
    return f"{_PREFIX}{digest[:16]}"


def _module(file: str, source: str) -> ModuleType:
    if (name := module_name(file, source)) not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # pydantic and pickle look names up there
        module.__file__ = file
        _find_neighbors_of(file)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _find_neighbors_of(file: str) -> None:
    """Its folder, and that of its package, which it may import by name."""
    folders = Path(file).parents
    root = next((above for above in folders if not (above / "__init__.py").exists()), folders[0])
    for folder in dict.fromkeys(map(str, (folders[0], root))):
        if folder not in sys.path:
            sys.path.append(folder)  # last, so that they hide nothing
