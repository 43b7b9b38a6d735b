"""Finds users' own defense classes, in a file or in an installed package."""

import copyreg
import hashlib
import inspect
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from fedlpl.defenses.base import Defense
from fedlpl.errors import InputError
from fedlpl.files import read_text
from fedlpl.validation import choices

ENTRY_POINT_GROUP = "fedlpl.defenses"


def installed_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def installed_class(name: str) -> type[Defense]:
    entry = entry_points(group=ENTRY_POINT_GROUP)[name]
    try:
        found = entry.load()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"loading {entry.value} raised {type(error).__name__} ({error}); repair its package"
        ) from error
    if not _is_defense(found):
        raise _not_a_defense(entry.value)
    return found


def class_in_file(path: Path, name: str) -> type[Defense]:
    source, file = read_text(path), str(path.resolve())
    try:
        module = _module(file, source)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"running {path} raised {type(error).__name__} ({error}); fix the file"
        ) from error
    if name not in vars(module):
        own = [
            key
            for key, value in vars(module).items()
            if _is_defense(value) and value.__module__ == module.__name__
        ]
        remedy = choices(name, own) if own else "define a subclass of fedlpl.CustomDefense in it"
        cause = f"{path} defines no {name!r}" if name else f"name a class, as in {path}:ClassName"
        raise InputError(f"{cause}; {remedy}")
    found = vars(module)[name]
    if not _is_defense(found):
        raise _not_a_defense(name)
    # A worker cannot import this module by name, so an instance travels with the source.
    copyreg.pickle(found, lambda defense: (_blank, (file, source, name), defense.__getstate__()))
    return found


@cache
def _module(file: str, source: str) -> ModuleType:
    digest = hashlib.sha256(f"{file}\n{source}".encode(errors="replace")).hexdigest()
    module = ModuleType(f"fedlpl_plugin_{digest[:16]}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # pydantic and pickle look names up there
    exec(compile(source, file, "exec"), vars(module))
    return module


def _blank(file: str, source: str, name: str) -> Defense:
    kind: type[Defense] = getattr(_module(file, source), name)
    return kind.__new__(kind)


def _is_defense(value: object) -> TypeGuard[type[Defense]]:
    return isinstance(value, type) and issubclass(value, Defense) and not inspect.isabstract(value)


def _not_a_defense(name: str) -> InputError:
    return InputError(f"{name} is not a defense; make it a subclass of fedlpl.CustomDefense")
