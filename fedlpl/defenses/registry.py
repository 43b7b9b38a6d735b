"""Reads `NAME:key=value,key=value`, where a name may also be `path/to/file.py:ClassName`."""

import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from fedlpl.defenses import plugins
from fedlpl.defenses.base import Defense, NoDefense
from fedlpl.defenses.central_dp import CentralDp
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.defenses.pure_ldp import Duchi, Laplace, PrivUnit, RandomizedResponse
from fedlpl.defenses.secagg import SecureAggregation
from fedlpl.errors import InputError
from fedlpl.validation import choices, complaints

DEFENSES: dict[str, type[Defense]] = {
    "none": NoDefense,
    "dp-sgd": DpSgd,
    "ldp": GaussianLdp,
    "central-dp": CentralDp,
    "rr": RandomizedResponse,
    "laplace": Laplace,
    "duchi": Duchi,
    "privunit": PrivUnit,
    "secagg": SecureAggregation,
}

_IN_A_FILE = re.compile(r"(?P<file>.*?\.py)(:(?P<name>[^:]*)(:(?P<arguments>.*))?)?")


def parse_defense(spec: str, built_in: Mapping[str, type[Defense]] = DEFENSES) -> Defense:
    try:
        kind, arguments = _find(spec.strip(), built_in)
        return _configured(kind, _settings(arguments))
    except InputError as error:
        raise InputError(f"--defense {spec}: {fault}" for fault in error.problems) from error


def _find(spec: str, built_in: Mapping[str, type[Defense]]) -> tuple[type[Defense], str]:
    name, _, arguments = (part.strip() for part in spec.partition(":"))
    if name in built_in:
        return built_in[name], arguments
    if name in (installed := plugins.installed_names()):
        return plugins.installed_class(name), arguments
    if parts := _IN_A_FILE.fullmatch(spec):
        kind = plugins.class_in_file(Path(parts["file"]), (parts["name"] or "").strip())
        return kind, parts["arguments"] or ""
    raise InputError(f"no defense is called {name!r}; {choices(name, [*built_in, *installed])}")


def _settings(arguments: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not equals or key in settings:
            raise InputError(f"write each setting once, as key=value, not {argument!r}")
        settings[key] = value
    return settings


def _configured(kind: type[Defense], settings: dict[str, str]) -> Defense:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        faults = complaints(error, kind.model_fields)
        raise InputError(f"{key} {what}".strip() for key, what in faults) from None
    except Exception as error:  # from a plug-in's own validator
        raise InputError(
            f"checking its settings raised {type(error).__name__} ({error}); fix the class"
        ) from error
