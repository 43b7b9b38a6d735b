"""The settings of the commands that take no study: `audit`, `reproduce` and `bound`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from fedlpl.common.words import not_found
from fedlpl.config.fields import Names, Positive, Settings, Trait, Whole, option
from fedlpl.config.parts import DEVICE, Bits, Device
from fedlpl.config.study import Study
from fedlpl.errors import InputError

# Each experiment's module in `papers/`. Its name there is this one in capitals.
EXPERIMENTS = {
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
_FIGURE_FORMATS = (".svg", ".png", ".pdf")

SomeNames = Annotated[Names, Field(min_length=1)]
Rounds = Annotated[Whole, Field(ge=1, le=1_000_000)]


class AuditSettings(Settings):
    """The settings of `fedlpl audit`, but for the defense."""

    model_config = ConfigDict(allow_inf_nan=False)

    claim: float | None = option(
        None,
        "Test this epsilon, in nats. Default: the defense's own.",
        metavar="EPSILON",
        ge=0,
        le=1e3,
    )
    delta: float | None = option(
        None, "The claim's delta. Default: the defense's own, or 1e-5.", ge=0, lt=1
    )
    confidence: float = option(0.95, "Of the whole verdict.", ge=0.5, le=0.999_999)
    trials: int | None = option(
        None,
        "Scored trials of each input. Default: suits the defense.",
        metavar="N",
        ge=100,
        le=10_000_000,
    )
    size: int | None = option(
        None,
        "Coordinates in a message. Default: both 32 and 20,000.",
        metavar="N",
        ge=1,
        le=1_000_000,
    )
    seed: int = option(0, "Seed of every random draw.", metavar="N", ge=0)
    timeout: Positive | None = option(None, "Seconds for one call of your code. Default: 600.")
    device: Device = option("auto", "Where the defense runs. auto is the CPU.")


def _commas(value: object) -> object:
    return () if value == "none" else value.split(",") if isinstance(value, str) else value


def _as_in_a_study(name: str) -> Any:
    return option(None, Study.model_fields[name].description or "", _WHERE)


class ReproduceSettings(Settings):
    """The settings of `fedlpl reproduce`. A size left at None is the full one, or the quick one.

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
    device: Device = option("auto", DEVICE, _WHERE)
    out: Path | None = option(None, "Folder for the result, the page and the figures.", _WHERE)
    force: bool = option(False, "Overwrite a result in --out.", _WHERE)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if self.name not in EXPERIMENTS:
            raise InputError(not_found("experiment", self.name, EXPERIMENTS))
        if self.ray_address and self.engine != "ray":
            raise InputError("--ray-address needs --engine ray; change one of the two")

    def sizes(self) -> dict[str, Any]:
        """Return the settings that were given and change the experiment's size."""
        given = self.model_dump(exclude={"quick", *self.having(_WHERE)}, exclude_none=True)
        return {k: tuple(dict.fromkeys(v)) if isinstance(v, tuple) else v for k, v in given.items()}

    def _arguments(self) -> list[str]:
        return ["reproduce", self.name]

    def _repeated(self) -> dict[str, Any]:
        return {"quick": self.quick} | self.sizes()


class BoundSettings(Settings):
    """The settings of `fedlpl bound`, but for the file."""

    worst_attribute: bool = option(False, "Build the attributes that leak most.")
    tolerance: Positive = option(
        1e-3, "How near the worst attribute comes to a bound that none attains.", metavar="BITS"
    )
    gamma: Bits | None = option(
        None, "Find the most useful channel that leaks at most this much.", metavar="BITS"
    )
    order: Literal["inf", "1"] = option(
        "inf", "The utility for --gamma and --figure: accuracy (inf) or Shannon's (1)."
    )
    force: bool = option(False, "Overwrite the figure's file.")
    figure: Path | None = option(
        None, "Draw utility against leakage to .svg, .png or .pdf.", metavar="FILE"
    )

    @field_validator("figure")
    @classmethod
    def _can_be_written(cls, figure: Path, others: ValidationInfo) -> Path:
        try:
            if figure.is_dir():
                raise ValueError("is a folder; name a file")
            if figure.suffix.lower() not in _FIGURE_FORMATS:
                raise ValueError("has no known format; end its name in .svg, .png or .pdf")
            if not figure.parent.is_dir():
                raise ValueError("is in a folder that does not exist; make the folder first")
            if figure.exists() and not others.data.get("force"):
                raise ValueError("exists; choose another name, or pass --force to overwrite it")
        except OSError as error:
            raise ValueError(f"cannot be used ({error.strerror}); choose another name") from None
        return figure
