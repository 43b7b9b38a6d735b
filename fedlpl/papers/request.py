"""What `fedlpl reproduce` is asked for. Kept light, so that a bad name answers at once."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedlpl.common.words import not_found
from fedlpl.config.fields import Names, Settings, Trait, Whole, option
from fedlpl.config.study import Study
from fedlpl.errors import InputError

if TYPE_CHECKING:
    from fedlpl.papers.experiment import Experiment

# Each experiment's module. Its name there is this one in capitals.
HOMES = {
    "feasible-region": "exact",
    "fundamental-leakage": "exact",
    "whack-a-mole": "faces",
    "maxent-adult": "variants",
    "gradients-vs-activations": "variants",
    "layers": "variants",
    "resnet": "variants",
    "tabnet": "variants",
    "melis": "melis",
    "focal-entropy": "focal_entropy",
    "ldp-implies-lpp": "variants",
}

_WHERE = Trait.UNREPEATED

SomeNames = Annotated[Names, Field(min_length=1)]
Rounds = Annotated[Whole, Field(ge=1, le=1_000_000)]


def _commas(value: object) -> object:
    return () if value == "none" else value.split(",") if isinstance(value, str) else value


def _as_in_a_study(name: str) -> Any:
    return option(None, Study.model_fields[name].description or "", _WHERE)


class ReproduceSettings(Settings):
    """The command's flags. A size left at None is that of the full setting, or the quick one.

    >>> ReproduceSettings(name="layers", quick=True, tasks="Male,White", workers=2).command()
    'fedlpl reproduce layers --quick --tasks Male,White'
    """

    name: str = option(..., "The experiment.", _WHERE)
    quick: bool = option(False, "A size that takes minutes.")
    tasks: SomeNames | None = option(None, "Only these of its tasks, with commas.")
    sensitive: SomeNames | None = option(None, "Only these of its secrets.")
    repeats: Whole | None = option(None, "How many seeds.", ge=1, le=10_000)
    rounds: Rounds | None = option(None, "Rounds of training.")
    lengths: Annotated[tuple[Rounds, ...], BeforeValidator(_commas)] | None = option(
        None, "whack-a-mole: other rounds to try, or none."
    )
    censored: Annotated[Names, BeforeValidator(_commas)] | None = option(
        None, "whack-a-mole: GRAD on only these tasks, or none."
    )
    points: Whole | None = option(None, "melis: at most so many points of each sweep.", ge=2)
    min_records: Whole | None = option(None, "Keep only people with this many records.", ge=1)
    redraw: Path | None = option(
        None, "Judge and draw this earlier result.json, and train nothing.", _WHERE
    )
    data_dir: Path | None = _as_in_a_study("data_dir")
    engine: Literal["ray", "local"] = option("ray", "local does one run at a time.", _WHERE)
    workers: Annotated[Whole, Field(ge=1, le=256)] | None = _as_in_a_study("workers")
    ray_address: str | None = _as_in_a_study("ray_address")
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where tensors live.", _WHERE)
    out: Path | None = option(None, "Folder for the result, the page and the figures.", _WHERE)
    force: bool = option(False, "Overwrite a result in --out.", _WHERE)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        check_name(self.name)
        if self.ray_address and self.engine != "ray":
            raise InputError("--ray-address needs --engine ray; change one of the two")

    def sizes(self) -> dict[str, Any]:
        given = self.model_dump(exclude={"quick", *self.having(_WHERE)}, exclude_none=True)
        return {k: tuple(dict.fromkeys(v)) if isinstance(v, tuple) else v for k, v in given.items()}

    def _arguments(self) -> list[str]:
        return ["reproduce", self.name]

    def _repeated(self) -> dict[str, Any]:
        return {"quick": self.quick} | self.sizes()


def check_name(name: str) -> None:
    if name not in HOMES:
        raise InputError(not_found("experiment", name, HOMES))


def experiment_called(name: str) -> "Experiment":
    check_name(name)
    module = importlib.import_module(f"fedlpl.papers.{HOMES[name]}")
    found: Experiment = getattr(module, name.replace("-", "_").upper())
    return found
