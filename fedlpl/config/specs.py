"""Reads `NAME:key=value,key=value`, where a name may also be `path/to/file.py:ClassName`.

It knows the defenses' names without importing torch, so that a misspelled one is refused at once.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fedlpl.common.words import choices, not_found
from fedlpl.config.plugins import Kind
from fedlpl.errors import InputError

M = TypeVar("M", bound=BaseModel)

IN_A_FILE = re.compile(r"(?P<file>.*?\.py)(:(?P<name>[^:]*)(:(?P<arguments>.*))?)?")

ENTRY_POINT_GROUP = "fedlpl.defenses"

# Each one's module in this package, and its class.
HOMES = {
    "none": "base:NoDefense",
    "dp-sgd": "dp_sgd:DpSgd",
    "shared-dp-sgd": "shared_dp_sgd:SharedDpSgd",
    "ldp": "ldp:GaussianLdp",
    "central-dp": "aggregation:CentralDp",
    "distributed-dp": "aggregation:DistributedDp",
    "rr": "ldp:RandomizedResponse",
    "laplace": "ldp:Laplace",
    "duchi": "ldp:Duchi",
    "privunit": "ldp:PrivUnit",
    "narrow": "censoring:Narrow",
    "grad": "censoring:GradientReversal",
    "ml-arl": "censoring:MlArl",
    "maxent": "censoring:MaxEnt",
    "focal": "focal:Focal",
    "ceb": "censoring:Ceb",
    "leace": "censoring:Leace",
    "quota": "quota:Quota",
    "topk": "heuristics:TopK",
    "sign": "heuristics:Sign",
    "qsgd": "heuristics:Qsgd",
    "dropout": "heuristics:DropUnits",
    "noise": "heuristics:Noise",
    "clip": "heuristics:Clip",
    "soteria": "soteria:Soteria",
    "secagg": "aggregation:SecureAggregation",
}


def configured(
    spec: str | M, noun: str, built_in: Mapping[str, type[M]], plug_ins: Kind[type[M]] | None = None
) -> M:
    """Return the object that a spec names, built with its settings. It may be a plug-in."""
    if not isinstance(spec, str):  # made in Python
        if plug_ins:
            plug_ins.checked(type(spec), type(spec).__name__)
        return spec
    name, _, arguments = (part.strip() for part in spec.partition(":"))
    if name in built_in:
        kind = built_in[name]
    elif plug_ins is None:
        raise InputError(not_found(noun, name, list(built_in)))
    elif name in (installed := plug_ins.installed_names()):
        kind = plug_ins.installed(name)
    elif parts := IN_A_FILE.fullmatch(spec):
        kind = plug_ins.in_file(Path(parts["file"]), (parts["name"] or "").strip())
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


def complaints(error: ValidationError, fields: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each fault as its field and what is wrong. One of no single field has the field ''."""
    known = list(fields)
    for fault in error.errors():
        field = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if fault["type"] == "extra_forbidden":
            yield field, f"is not a setting; {choices(field, known)}"
        elif fault["type"] == "missing":
            yield field, f"is missing; add {field}=VALUE"
        else:
            yield field, f"is {fault['input']!r}, but {reason}" if field else reason


def misspelling(spec: str) -> str | None:
    """Return the complaint if a spec names one defense, and no file, by an unknown name."""
    if not (plain := re.fullmatch(r"([\w-]+)(:[\w=,-]*)?", spec)) or plain[1] in HOMES:
        return None
    known = [*HOMES, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]
    if plain[1] in known:
        return None
    return f"--defense {spec}: {not_found('defense', plain[1], known)}"
