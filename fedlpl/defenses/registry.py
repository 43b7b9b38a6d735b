"""Reads `NAME:key=value,key=value`."""

from pydantic import ValidationError

from fedlpl.defenses.base import Defense, NoDefense
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.errors import InputError
from fedlpl.validation import choices, complaints

DEFENSES: dict[str, type[Defense]] = {
    "none": NoDefense,
    "dp-sgd": DpSgd,
    "ldp": GaussianLdp,
}


def parse_defense(spec: str) -> Defense:
    name, _, arguments = (part.strip() for part in spec.partition(":"))
    where = f"--defense {spec}"
    if name not in DEFENSES:
        raise InputError(f"{where}: no defense is called {name!r}; {choices(name, DEFENSES)}")
    settings: dict[str, str] = {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not equals or key in settings:
            raise InputError(f"{where}: write each setting once, as key=value, not {argument!r}")
        settings[key] = value
    kind = DEFENSES[name]
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        faults = complaints(error, kind.model_fields)
        raise InputError(f"{where}: {f'{key} {what}'.strip()}" for key, what in faults) from None
