"""Reads `NAME:key=value,key=value`, where a name may also be `path/to/file.py:ClassName`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedlpl.common.validation import complaints, not_found
from fedlpl.config.plugins import Kind
from fedlpl.errors import InputError

M = TypeVar("M", bound=BaseModel)

IN_A_FILE = re.compile(r"(?P<file>.*?\.py)(:(?P<name>[^:]*)(:(?P<arguments>.*))?)?")


def configured(
    spec: str | M, noun: str, built_in: Mapping[str, type[M]], own: Kind[type[M]] | None = None
) -> M:
    """Return the object that a spec names, built with its settings. `own` admits plug-ins."""
    if not isinstance(spec, str):  # made in Python
        if own:
            own.checked(type(spec), type(spec).__name__)
        return spec
    name, _, arguments = (part.strip() for part in spec.partition(":"))
    if name in built_in:
        kind = built_in[name]
    elif own is None:
        raise InputError(not_found(noun, name, list(built_in)))
    elif name in (installed := own.installed_names()):
        kind = own.installed(name)
    elif parts := IN_A_FILE.fullmatch(spec):
        kind = own.in_file(Path(parts["file"]), (parts["name"] or "").strip())
        arguments = parts["arguments"] or ""
    else:
        raise InputError(not_found(noun, name, [*built_in, *installed]))
    return _validated(kind, _settings(arguments))


def _settings(arguments: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not equals or key in settings:
            raise InputError(f"write each setting once, as key=value, not {argument!r}")
        settings[key] = value
    return settings


def _validated(kind: type[M], settings: dict[str, str]) -> M:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        faults = complaints(error, kind.model_fields)
        raise InputError(f"{key} {what}".strip() for key, what in faults) from None
    except Exception as error:  # from a plug-in's own validator
        raise InputError(
            f"checking its settings raised {type(error).__name__} ({error}); fix the class"
        ) from error
