"""A study: the settings of one simulation, validated and immutable."""

import os
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from fedlpl.common.files import read_text
from fedlpl.common.validation import complaints
from fedlpl.errors import InputError


class Given(str):
    """An object passed in Python where a flag takes a name. A result stores just this text."""

    value: Any


def _or_object(base: str) -> WrapValidator:
    """Also takes a path, or an instance of the class of this name, which need not be imported."""

    def validate(value: object, as_text: ValidatorFunctionWrapHandler) -> object:
        if any(kind.__name__ == base for kind in type(value).__mro__):
            given = Given(f"<{type(value).__name__}>")
            given.value = value
            return given
        if isinstance(value, Given):
            return value
        return as_text(os.fspath(value) if isinstance(value, os.PathLike) else value)

    return WrapValidator(validate)


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, int) else value


def _comma_list(value: object) -> object:
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    return value


def _one_or_more(value: object) -> object:
    return (value,) if isinstance(value, str) else value


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_comma_list)]
Specs = Annotated[tuple[str, ...], BeforeValidator(_one_or_more), Field(min_length=1)]
Whole = Annotated[int, BeforeValidator(_no_bool)]
Positive = Annotated[float, BeforeValidator(_no_bool), Field(gt=0, allow_inf_nan=False)]

# Where a result goes and which machine made it are not part of what it says.
NOT_REPEATED = {"out", "force", "workers", "ray_address", "resume", "timeout", "reuse_model"}


class Study(BaseModel):
    """The fields are the flags' names. One left at None takes the data set's own default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    _COMMAND: ClassVar[str] = "simulate"

    data: Annotated[str, _or_object("DataFrame")] = Field(
        "adult", description="adult, lfwa or texas; or your CSV, TSV, Parquet or xlsx file."
    )
    data_dir: Path | None = Field(
        None, description="Folder of data sets. Default: $FEDLPL_DATA_DIR."
    )
    task: Names | None = Field(None, description="The label; several make one joint label.")
    sensitive: Names | None = Field(
        None, description="Attributes to scan, such as sex,age>=45. 'none' only trains."
    )
    drop: Names = Field((), description="Columns withheld from the model.")
    group: str | None = Field(None, description="The column that says whose record a row is.")
    bins: Annotated[Names, BeforeValidator(_as_text)] = Field(
        (), description="For a numeric task or secret: a count, or cuts such as age=30/45/60."
    )
    read: Names = Field(
        (),
        description="Settles what your file leaves open: header=LINE or none, sheet=, encoding=, "
        "separator=, decimal=point or comma, dates=day-first or month-first, "
        "missing=, not-missing=.",
    )
    kinds: Names = Field(
        (), description="Reads a column as number, category, date, image or skip: zip=category."
    )
    images: Path | None = Field(None, description="The folder of images that your table labels.")
    image_size: Annotated[str | None, BeforeValidator(_as_text)] = Field(
        None, description="SIDE or HEIGHTxWIDTH. Default: their own, shrunk to at most 64."
    )
    clients: Whole = Field(10, ge=1, description="Number of clients.")
    clients_per_round: Whole | None = Field(
        None, ge=1, description="How many clients are sampled in each round. Default: all."
    )
    drop_out: Annotated[float, BeforeValidator(_no_bool), Field(ge=0, lt=1)] | None = Field(
        None, description="The chance that a sampled client sends nothing in a round."
    )
    rounds: Whole | None = Field(
        None,
        ge=1,
        le=1_000_000,
        description="Rounds of training. Default: 300, or 200 for batches of images.",
    )
    batch_size: Whole = Field(32, ge=1, le=4096, description="Records in a batch.")
    seed: Whole = Field(0, ge=0, description="Seed of every random draw.")
    share: Literal["gradients", "updates", "activations"] = Field(
        "gradients", description="What clients send."
    )
    model: Annotated[str | None, _or_object("Module")] = Field(
        None,
        description="mlp, cnn256, resnet18, tabnet, or your FILE.py:function. "
        "Default: the data set's own.",
    )
    layer: str | None = Field(
        None, description="Whose activations are sent. Default: the last hidden layer."
    )
    setting: Literal["inference", "split"] | None = Field(
        None, description="When activations are sent: inference (default, after training) or split."
    )
    local_steps: Whole | None = Field(
        None, ge=1, le=100, description="Steps a round under --share updates. Default: 4."
    )
    learning_rate: Positive | None = Field(
        None, description="Step size. Default: the model's, lowered to suit a defense's noise."
    )
    game: str | None = Field(
        None,
        description="The secret: planted (default), planted:SHARE, natural, holders, "
        "or record (default for activations).",
    )
    observer: Literal["server", "participant"] = Field("server", description="Who attacks.")
    attacker: Literal["stack", "forest"] = Field(
        "stack", description="Our attacker, or in the record game the published forest."
    )
    witness: Literal["search", "skip"] | None = Field(
        None, description="search (default in the record game) or skip: the rule that leaks most."
    )
    active: Annotated[Positive, Field(lt=1)] | None = Field(
        None, description="Client 0 trains the secrets into the model, with this weight (try 0.7)."
    )
    span: Whole = Field(1, ge=1, description="Rounds that a planted secret lasts, judged together.")
    window: str | None = Field(
        None, description="FIRST-LAST: one client has the property in just these rounds."
    )
    split_by: Literal["person", "row"] | None = Field(
        None, description="person (default, where the data names people) or row."
    )
    min_records: Whole = Field(1, ge=1, description="Keep only people with this many records.")
    partition: str = Field("iid", description="Who holds what: iid, dirichlet:ALPHA or by:COLUMN.")
    defense: Specs | None = Field(
        None,
        description="NAME or NAME:key=value,key=value; repeat it to compare. "
        "Default: none and ldp:epsilon=2, with dp-sgd for batches of a table.",
    )
    max_gain: (
        Annotated[float, BeforeValidator(_no_bool), Field(ge=0, allow_inf_nan=False)] | None
    ) = Field(None, description="A limit in bits on the upper end of every gain's interval.")
    engine: Literal["ray", "local"] = Field("ray", description="Where clients run.")
    workers: Whole | None = Field(
        None, ge=1, le=256, description="Ray workers. Default: one a free core, at most 8."
    )
    ray_address: str | None = Field(
        None, description="HOST:PORT of a running Ray cluster. Default: a private Ray here."
    )
    timeout: Positive | None = Field(
        None, description="Seconds to wait for a round's replies. Default: 600."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where tensors live.")
    out: Path | None = Field(None, description="Folder for result.json and report.html.")
    force: bool = Field(False, description="Overwrite an earlier result in --out.")
    resume: bool = Field(False, description="Continue this study from its checkpoint in --out.")
    keep_trace: bool = Field(False, description="Store what the server saw, for fedlpl attack.")
    reuse_model: bool = Field(
        False, description="Cache the undefended model of the record game, or take it from there."
    )

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            faults = list(complaints(error, type(self).model_fields))
            raise SettingsError(faults) from None

    def command(self) -> str:
        """The command line that repeats this study.

        >>> Study(clients=4, sensitive="age>=45", defense=["none", "dp-sgd"]).command()
        "fedlpl simulate --sensitive 'age>=45' --clients 4 --defense none --defense dp-sgd"
        """
        words = ["fedlpl", self._COMMAND]
        settings = self.model_dump(exclude_defaults=True, exclude=NOT_REPEATED)
        # Left out, these would be lowered to suit a small table.
        settings |= self.model_dump(include={"clients", "batch_size"} & self.model_fields_set)
        for name, value in settings.items():
            if value is True:
                words.append(flag(name))
                continue
            if name != "defense":
                value = [",".join(value) or "none" if isinstance(value, tuple) else value]
            for item in value:
                words += [flag(name), str(item)]
        return shlex.join(words)


class Sweep(Study):
    """A study for `compare`, which tries each defense at several strengths and seeds."""

    _COMMAND: ClassVar[str] = "compare"

    defense: Specs | None = Field(
        None,
        description="NAME tries its usual strengths, and NAME:key=1/2/4 those given; repeat it. "
        "Default: DP, a heuristic and censoring.",
    )
    seeds: Whole = Field(3, ge=1, le=100, description="How many seeds, from --seed on.")


S = TypeVar("S", bound=Study)


class SettingsError(InputError):
    """Faults in a study's fields, which remembers the fields."""

    def __init__(self, faults: list[tuple[str, str]]) -> None:
        self.fields = {field for field, _ in faults}
        super().__init__(f"{flag(field)} {what}" for field, what in faults)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def salvage(settings: Mapping[str, Any], kind: type[S]) -> tuple[S, list[str]]:
    """The study that the sound settings make, and what is wrong with the others.

    That lets the checks that need the data run too, so that the user sees every fault at once.
    """
    try:
        return kind(**settings), []
    except SettingsError as error:
        sound = {name: value for name, value in settings.items() if name not in error.fields}
        return kind(**sound), error.problems


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, whose keys are the flags' names."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines such as: clients = 10"
        ) from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets {flag(name)} twice; keep one")
        settings[name] = value
    return settings
