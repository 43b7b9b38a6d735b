"""How a setting is declared: its type, its help, and the traits that other code selects it by."""

import os
import shlex
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from fedlpl.common.paths import outside_folders, replaced
from fedlpl.config.specs import complaints
from fedlpl.errors import InputError

_PLUG_INS = ("defense", "attack", "attacker")


class Trait(Flag):
    """A mark on a setting, by which other code selects it."""

    NONE = 0
    UNREPEATED = auto()  # left out of the command that repeats a result
    UNKEYED = auto()  # a cached result does not depend on it
    SAME_ROUNDS = auto()  # with another value, clients send the same rounds
    UNSTORED = auto()  # a replayed trace does not take it from the stored study
    AFTER_TRAINING = auto()  # it does not change an undefended model
    SLOW = auto()  # only loading the data and PyTorch can show a fault in it
    SEVERAL = auto()  # the flag is repeated for each value
    OUR_ENGINES = auto()  # it has no meaning under `flwr run`
    WHOLE_SUITE = auto()  # a benchmark cannot vary it from part to part
    CROSSED = auto()  # a benchmark crosses its values
    APP = auto()  # `fedlpl attack` takes it for an app's trace alone
    SIMULATION = auto()  # or for a simulation's alone
    MACHINE = UNKEYED | SAME_ROUNDS | UNSTORED


@dataclass(frozen=True)
class Declared:
    """What a field says of itself. `not_in_bench` is why `fedlpl bench` refuses it."""

    traits: Trait
    metavar: str
    not_in_bench: str


def option(
    default: Any,
    text: str,
    traits: Trait = Trait.NONE,
    metavar: str = "VALUE",
    not_in_bench: str = "",
    **limits: Any,
) -> Any:
    """Declare a field, with `text` as its flag's help."""
    field = Field(default, description=text, **limits)
    field.metadata.append(Declared(traits, metavar, not_in_bench))
    return field


class Settings(BaseModel):
    """A command's settings, validated and immutable. The fields are the flags' names."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    COMMAND: ClassVar[str]

    def __init__(self, *unnamed: object, **settings: Any) -> None:
        if unnamed:
            kind = type(self).__name__
            raise InputError(f"{kind} takes its settings by name, as in {kind}(data=...)")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingsError(list(complaints(error, type(self).model_fields))) from None

    @classmethod
    def declared(cls, name: str) -> Declared:
        """Return what `option` was told of this field."""
        return next(mark for mark in cls.model_fields[name].metadata if isinstance(mark, Declared))

    @classmethod
    def having(cls, trait: Trait) -> list[str]:
        """Return the names of the fields with this trait."""
        return [name for name in cls.model_fields if trait in cls.declared(name).traits]

    def given(self) -> dict[str, Any]:
        """Return the settings that the user chose, in the fields' order."""
        return {n: v for n, v in self if n in self.model_fields_set and v is not None}

    def command(self) -> str:
        """Return the command line that repeats these settings."""
        shown = self.model_copy(update=passed_around(dict(self)))
        words = ["fedlpl", *shown._arguments()]
        for name in self._repeated():
            value = getattr(shown, name)
            traits, several = self.declared(name).traits, isinstance(value, tuple)
            if Trait.UNREPEATED in traits or value is False:
                continue
            if value is True:
                words.append(flag(name))
            elif Trait.SEVERAL in traits:
                words += [word for item in value for word in (flag(name), item)]
            else:
                words += [
                    flag(name),
                    ",".join(map(str, value)) or "none" if several else str(value),
                ]
        return shlex.join(words)

    def shown(self, exclude: Container[str] = ()) -> dict[str, Any]:
        """Return the settings as a result holds them."""
        shown = passed_around(self.model_dump(mode="json"))
        return {name: value for name, value in shown.items() if name not in exclude}

    def _arguments(self) -> list[str]:
        return [self.COMMAND]

    def _repeated(self) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if value != ()}


class SettingsError(InputError):
    """Faults in a study's fields, which remembers the fields."""

    def __init__(self, faults: list[tuple[str, str]]) -> None:
        self.fields = {field for field, _ in faults}
        super().__init__(f"{flag(field)} {what}" for field, what in faults)


def passed_around(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return them as a result shows them: a path can name a person or a project.

    The names of plug-ins stay as they were typed, since programs find their runs by them.
    """
    if settings.get("examples"):
        return dict(settings)
    paths = {name: value for name, value in settings.items() if name not in _PLUG_INS}
    return {**settings, **replaced(paths, outside_folders(paths.values()))}


def flag(field: str) -> str:
    """Return a field's name as it is typed on the command line."""
    return "--" + field.replace("_", "-")


class Given(str):
    """An object passed in Python where a flag takes a name. A result stores just this text."""

    value: Any


def is_a(value: object, *bases: str) -> bool:
    """Say whether a value's class or a base has one of these names, so none need be imported."""
    return any(kind.__name__ in bases for kind in type(value).__mro__)


def or_object(*bases: str) -> WrapValidator:
    """Return a validator that also takes a path, or an instance of a class of these names."""

    def validate(value: object, as_text: ValidatorFunctionWrapHandler) -> object:
        if is_a(value, *bases):
            given = Given(f"<{type(value).__name__}>")
            given.value = value
            return given
        if isinstance(value, Given):
            return value
        return as_text(os.fspath(value) if isinstance(value, os.PathLike) else value)

    return WrapValidator(validate)


def _configured(value: object, as_text: ValidatorFunctionWrapHandler) -> object:
    """Also take a defense or an attack, or its class; or a tuple of some, which are chained."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        value = _with_defaults(value)
    if isinstance(value, BaseModel):
        settings = ",".join(f"{key}={v}" for key, v in value if key in value.model_fields_set)
        given = Given(type(value).__name__ + (f":{settings}" if settings else ""))
        given.value = (value,)
        return given
    if isinstance(value, tuple) and value:
        links = [_configured(link, as_text) for link in value]
        given = Given("+".join(map(str, links)))
        given.value = tuple(part for link in links for part in getattr(link, "value", [link]))
        return given
    return value if isinstance(value, Given) else as_text(value)


def _with_defaults(kind: type[BaseModel]) -> BaseModel:
    try:
        return kind()
    except ValidationError:
        raise ValueError(f"has the class {kind.__name__}, which needs its settings") from None


def digits_as_text(value: object) -> object:
    """Return a whole number as text, and anything else as it is."""
    return str(value) if isinstance(value, int) else value


def _comma_list(value: object) -> object:
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    return value


def _one_or_more(value: object) -> object:
    return (value,) if isinstance(value, str | BaseModel | type) else value


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def one_of(known: Callable[[], list[str]]) -> Any:
    """Return annotations like `Literal`'s, for the names that a registry holds when it is used."""

    def validate(value: object) -> object:
        *others, last = map(repr, known())
        if value is not None and value not in known():
            raise ValueError(f"should be {', '.join(others)} or {last}")
        return value

    schema = Field(json_schema_extra=lambda schema: schema.update(enum=[*known()]))
    return BeforeValidator(validate), schema


OR_DATA = or_object(
    "DataFrame",
    "tuple",
    "list",
    "dict",
    "NpzFile",
    "ndarray",
    "Tensor",
    "Dataset",
    "DataLoader",
    "Partitioner",
)
Names = Annotated[tuple[str, ...], BeforeValidator(_comma_list)]
Spec = Annotated[str, WrapValidator(_configured)]
AnySpecs = Annotated[tuple[Spec, ...], BeforeValidator(_one_or_more)]
Specs = Annotated[AnySpecs, Field(min_length=1)]
Whole = Annotated[int, BeforeValidator(_no_bool)]
Real = Annotated[float, BeforeValidator(_no_bool)]
Positive = Annotated[Real, Field(gt=0, allow_inf_nan=False)]
