"""A study: the settings of one simulation, as flat fields, and the file that holds them."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, Field

from fedlpl.common.files import read_text
from fedlpl.config import parts
from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import (
    AnySpecs,
    Names,
    Real,
    Settings,
    SettingsError,
    Specs,
    Trait,
    Whole,
    flag,
    option,
)
from fedlpl.errors import InputError

MAX_RUN_GAIN, MAX_MEMBERSHIP = 0.2, 0.05
ACCEPTABLE = ("make-up", "membership", "reconstruction", "labels", "attribute")
DEPLOY = "deploy"  # the table of a recommended study that is for the app, and no setting

_FENCED = re.compile(r"\A(\s*?)^ *(```|~~~).*((?s:.*))^ *\2[`~]*\s*\Z", re.MULTILINE)
_CURLY_QUOTE = re.compile(r"[=\[,]\s*[\u2018\u2019\u201c-\u201e]")


# Pydantic lists the last base's fields first.
class Study(
    parts.OutputSettings,
    parts.RuntimeSettings,
    parts.DefenseSettings,
    parts.PartitionSettings,
    parts.GameSettings,
    parts.RecipeSettings,
    parts.TrainingSettings,
    parts.FederationSettings,
    parts.FileSettings,
    parts.DataSettings,
):
    """The settings of one simulation, named as the flags are. None takes the data's default.

    >>> Study(clients=4, sensitive="age>=45", defense=["none", "dp-sgd"]).command()
    "fedlpl simulate --sensitive 'age>=45' --clients 4 --defense none --defense dp-sgd"
    """

    COMMAND: ClassVar[str] = "simulate"

    @property
    def is_earlier(self) -> bool:
        """Whether an earlier release began it, so that its data must mean what it meant then."""
        return "rules=earlier" in self.read

    def _repeated(self) -> dict[str, Any]:
        # Left out, these would follow from the data.
        chosen = {"clients", "batch_size", "partition"} & self.model_fields_set
        return self.model_dump(exclude_defaults=True) | self.model_dump(include=chosen)


class Sweep(Study):
    """A study for `compare`, which tries each defense at several strengths and seeds."""

    COMMAND: ClassVar[str] = "compare"

    defense: Specs | None = option(
        None,
        "NAME tries its usual strengths, and NAME:key=1/2/4 those given; repeat it. "
        "Default: DP, a heuristic and censoring.",
        Trait.SEVERAL,
    )
    seeds: Whole = option(3, "How many seeds, from --seed on.", ge=1, le=100)
    measure: Literal["frontier", "all"] = option(
        "frontier",
        "Among five configurations or more, attack only those forecast to be near the frontier, "
        "or all.",
    )


def _known_risks(names: tuple[str, ...]) -> tuple[str, ...]:
    spelled = tuple(name.lower().replace("makeup", "make-up") for name in names)
    if not set(spelled) <= set(ACCEPTABLE):
        raise ValueError(f"should name some of {', '.join(ACCEPTABLE)}")
    return spelled


class Limits(Settings):
    """What an assessment holds the system to."""

    max_run_gain: Annotated[Real, Field(gt=0, lt=1)] | None = option(
        MAX_RUN_GAIN,
        "The limit in bits on what the whole run may tell of a site's make-up.",
        Trait.UNKEYED,
    )
    max_membership: Annotated[Real, Field(gt=0.01, lt=1)] = option(
        MAX_MEMBERSHIP,
        "The limit on the share of participants that a test finds, at 1% false positives.",
        Trait.UNKEYED,
    )
    accept: Annotated[Names, AfterValidator(_known_risks)] = option(
        (), f"Risks that are taken knowingly: {', '.join(ACCEPTABLE)}.", Trait.UNKEYED
    )
    min_metric: Annotated[Real, Field(le=1, allow_inf_nan=False)] | None = option(
        None, "The least --metric at which a model is of use.", Trait.UNKEYED
    )
    name: str | None = option(
        None, "The system's name, for the page that is signed.", Trait.UNKEYED, max_length=200
    )

    @property
    def bits(self) -> float:
        """The limit on the whole run's gain, or the default one."""
        return self.max_run_gain or MAX_RUN_GAIN


class Assess(Limits, Study):
    """A study for `assess`, which answers five questions about the whole run for each defense."""

    COMMAND: ClassVar[str] = "assess"

    REFUSED: ClassVar[tuple[str, ...]] = (
        *("game", "attacker", "witness", "active", "span", "window", "max_gain"),
        *("keep_trace", "reuse_model"),
    )

    defense: Specs | None = option(
        None,
        "NAME or NAME:key=value; repeat it, with the system as it is first. "
        "Default: none, and a search for the most useful system that is proved within the limits.",
        Trait.SEVERAL,
    )


class AssessApp(Limits, AttackSettings):
    """The settings of `assess` for a recorded app: those of `attack`, and the limits."""

    REFUSED: ClassVar[tuple[str, ...]] = ("attack", "attacker", "trials", "no_examples", "max_gain")

    defense: AnySpecs = option((), "What the app claims to do.", Trait.SEVERAL, "SPEC")

    def _arguments(self) -> list[str]:
        return ["assess", str(self.folder)]


S = TypeVar("S", bound=Study)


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
    settings: dict[str, Any] = {}
    for key, value in _table(path).items():
        if key == DEPLOY and isinstance(value, dict):
            continue
        name = key.replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets {flag(name)} twice; keep one")
        settings[name] = value
    return settings


def _table(path: Path) -> dict[str, Any]:
    """Parse the file as it is, or else as it was before it was pasted from a page or a chat."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text := read_text(path))
    text = _FENCED.sub(r"\1\3", text.replace("\xa0", " "))  # the lines keep their numbers
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        remedy = "Write lines such as: clients = 10"
        if _CURLY_QUOTE.search(text):
            remedy = 'It has curly quotes; type plain ones, as in: task = "income"'
        elif "```" in text:
            remedy = "It has a Markdown fence; keep only the lines between the ```"
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from None
