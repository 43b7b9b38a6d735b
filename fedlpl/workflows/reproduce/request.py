"""What `fedlpl reproduce` is asked for. Kept light, so that a bad name answers at once."""

import importlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedlpl.common.validation import complaints, not_found
from fedlpl.config.fields import Names, SettingsError, Whole, flag
from fedlpl.errors import InputError

if TYPE_CHECKING:
    from fedlpl.workflows.reproduce.experiment import Experiment

# Each experiment's module. Its name there is this one in capitals.
HOMES = {
    "feasible-region": "exact",
    "fundamental-leakage": "exact",
    "whack-a-mole": "whack_a_mole",
    "maxent-adult": "variants",
    "gradients-vs-activations": "variants",
    "layers": "variants",
    "resnet": "variants",
    "tabnet": "variants",
    "melis": "melis",
    "focal-entropy": "focal_entropy",
    "ldp-implies-lpp": "local_dp",
}
SIZES = ("tasks", "sensitive", "repeats", "rounds", "lengths", "censored", "min_records")

Rounds = Annotated[Whole, Field(ge=1, le=1_000_000)]


def _commas(value: object) -> object:
    return () if value == "none" else value.split(",") if isinstance(value, str) else value


class ReproduceSettings(BaseModel):
    """The command's flags. A size left at None is that of the full setting, or the quick one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    quick: bool = False
    tasks: Annotated[Names, Field(min_length=1)] | None = None
    sensitive: Annotated[Names, Field(min_length=1)] | None = None
    repeats: Annotated[Whole, Field(ge=1, le=10_000)] | None = None
    rounds: Rounds | None = None
    lengths: Annotated[tuple[Rounds, ...], BeforeValidator(_commas)] | None = None
    censored: Annotated[Names, Field(min_length=1)] | None = None
    min_records: Annotated[Whole, Field(ge=1)] | None = None
    data_dir: Path | None = None
    engine: Literal["ray", "local"] = "ray"
    workers: Annotated[Whole, Field(ge=1, le=256)] | None = None
    ray_address: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingsError(list(complaints(error, type(self).model_fields))) from None
        check_name(self.name)
        if self.ray_address and self.engine != "ray":
            raise InputError("--ray-address needs --engine ray; change one of the two")

    def sizes(self) -> dict[str, Any]:
        given = self.model_dump(include=set(SIZES), exclude_none=True)
        return {k: tuple(dict.fromkeys(v)) if isinstance(v, tuple) else v for k, v in given.items()}

    def command(self) -> str:
        """Return the command line that repeats it, on any machine.

        >>> ReproduceSettings(name="layers", quick=True, tasks="Male,White", workers=2).command()
        'fedlpl reproduce layers --quick --tasks Male,White'
        """
        words = ["fedlpl", "reproduce", self.name, *["--quick"] * self.quick]
        for name, value in self.sizes().items():
            listed = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [flag(name), listed or "none"]
        return shlex.join(words)


def check_name(name: str) -> None:
    if name not in HOMES:
        raise InputError(not_found("experiment", name, HOMES))


def experiment_called(name: str) -> "Experiment":
    check_name(name)
    module = importlib.import_module(f"fedlpl.workflows.reproduce.{HOMES[name]}")
    found: Experiment = getattr(module, name.replace("-", "_").upper())
    return found
