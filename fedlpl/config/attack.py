"""The settings of `fedlpl attack`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator

from fedlpl.config.fields import (
    OR_DATA,
    AnySpecs,
    Given,
    Names,
    Positive,
    Settings,
    Spec,
    Trait,
    Whole,
    flag,
    option,
    or_object,
)
from fedlpl.config.optimizers import parse_optimizer
from fedlpl.config.parts import DEVICE, EFFORT, Bits, Device, Effort, Metric
from fedlpl.config.specs import IN_A_FILE
from fedlpl.errors import InputError

_APP, _SIMULATION = Trait.APP, Trait.SIMULATION
_WHERE = Trait.UNREPEATED | Trait.UNKEYED
_RECIPE = ("optimizer", "learning_rate", "local_epochs", "local_steps", "batch_size", "prox")
_MIN_PROBES = 10
NEEDS_TASK = "--truth needs --task, to say which of its columns is the label"
_NEEDED_FOR_APPS = {
    "model": "name the app's model, as in --model task.py:Net",
    "data": "name a function that returns records like the clients', as in task.py:auxiliary",
    "sensitive": "name the attributes to look for, as in --sensitive sex,age>=45",
}


def _joined(names: object) -> object:
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return ",".join(names)
    return names


_List = Annotated[str | None, BeforeValidator(_joined)]


def holds_inputs(spec: str) -> bool:
    """Say whether it is a function's inputs, labels and table, or the like passed in Python."""
    return (
        isinstance(spec.value, tuple)
        if isinstance(spec, Given)
        else bool(IN_A_FILE.fullmatch(spec))
    )


class AttackSettings(Settings):
    """The settings of `fedlpl attack`.

    >>> AttackSettings(folder="my run", defense=["a.py:A", "b.py:B"], seed=0).command()
    "fedlpl attack 'my run' --defense a.py:A --defense b.py:B --seed 0"
    """

    # With others, the same rounds get the same scores.
    FREE: ClassVar[set[str]] = {"folder", "out", "force", "resume", "timeout"}

    folder: Path = option(..., "The trace, or the run that holds it.", Trait.UNREPEATED)
    attack: AnySpecs = option(
        (),
        "One of bench's attacks, such as labels, membership, fedmia or sme; repeat it. Default: "
        "property inference.",
        Trait.SEVERAL,
        "NAME",
    )
    attacker: Spec | None = option(
        None, "Your own property attacker, to be played beside ours.", metavar="FILE.py:Class"
    )
    trials: Whole | None = option(
        None, "Messages for --attack. Default: 20, or 5 for images.", metavar="N", ge=1, le=10_000
    )
    effort: Effort | None = option(
        None, f"{EFFORT} Default: 1, or a simulation's own.", metavar="X"
    )
    examples: bool = option(False, "Show and store records and values of your own data.")
    no_examples: bool = option(False, "Leave true and recovered records out.")
    model: Annotated[str | None, or_object("Module")] = option(
        None, "Your own model.", metavar="FILE.py:NAME"
    )
    data: Annotated[str | None, OR_DATA] = option(
        None,
        "For an app, the attacker's records: FILE.py:function, or a table of encoded inputs. "
        "For a simulation's trace of format 1, where its data is now.",
    )
    data_dir: Path | None = option(
        None, "Format 1: where the data sets are.", _SIMULATION, "FOLDER"
    )
    images: Path | None = option(None, "Format 1: where its images are.", _SIMULATION, "FOLDER")
    defense: AnySpecs = option(
        (), "Each plug-in defense that it used.", _SIMULATION | Trait.SEVERAL, "SPEC"
    )
    task: _List = option(None, "The label's column.", _APP, "COLUMN")
    sensitive: _List = option(None, "Attributes to look for, such as sex,age>=45.", _APP, "LIST")
    drop: _List = option(None, "Columns of --data that are no inputs.", _APP, "LIST")
    text: str | None = option(None, "The table's column of texts, for --tokenizer.", _APP, "COLUMN")
    tokenizer: str | None = option(
        None, "The app's function from a list of texts to its inputs.", _APP, "FILE.py:NAME"
    )
    read: _List = option(None, "How to read the tables, as for simulate.", _APP, "LIST")
    truth: Annotated[str | None, OR_DATA] = option(
        None,
        "The clients' records, to score the attack on: a table, a folder with one for each client, "
        "or FILE.py:function.",
        _APP,
    )
    objective: Literal["classification", "regression", "multilabel"] | None = option(
        None, "The app's loss. Default: what its labels suggest.", _APP
    )
    sends: Literal["weights", "differences"] | None = option(
        None, "What replies hold; gradients count as differences. Default: inferred.", _APP
    )
    keep_local: Names = option(
        (), "Layers that are not sent, where the arrays have no names to show it.", _APP, "LIST"
    )
    optimizer: str | None = option(None, "The clients', as for simulate. Default: inferred.", _APP)
    learning_rate: Positive | None = option(None, "The clients'. Default: inferred.", _APP)
    local_epochs: Whole | None = option(None, "Default: inferred.", _APP, "N", ge=1, le=1000)
    local_steps: Whole | None = option(None, "In place of epochs.", _APP, "N", ge=1, le=100_000)
    batch_size: Whole | None = option(None, "Default: inferred.", _APP, "N", ge=1)
    client_records: Whole | None = option(
        None, "Records at each client, without --truth. Default: num-examples.", _APP, "N", ge=1
    )
    prox: Positive | None = option(None, "FedProx's weight.", _APP)
    class_weights: Literal["none", "balanced"] | None = option(None, "In the loss.", _APP)
    probes: Whole | None = option(
        None,
        "Probe clients. Default: a simulation's own; for an app 100, unless enough real ones are "
        "scored.",
        metavar="N",
        ge=0,
        le=1000,
    )
    metric: Metric | None = option(None, "What to judge the model by, as for simulate.")
    max_gain: Bits | None = option(None, "A limit in bits for one message, as for simulate.")
    max_run_gain: Bits | None = option(None, "The same for the whole run.")
    train: Annotated[str | None, or_object("function", "partial", "method")] = option(
        None, "The clients' training, in place of a recipe.", _APP, "FILE.py:NAME"
    )
    run: int | None = option(None, "Which Flower run. Default: the latest.", _APP, "ID")
    seed: int = option(0, "The attacker's seed.", _APP, "N", ge=0, le=2**32)
    timeout: Positive | None = option(
        None, "Seconds for one call of your code. Default: 600.", _WHERE
    )
    device: Device = option("auto", DEVICE, Trait.UNKEYED)
    out: Path | None = option(None, "For result.json and report.html.", _WHERE, "FOLDER")
    force: bool = option(False, "Overwrite a result in --out.", _WHERE)

    resume: bool = option(False, "Continue from the checkpoint in --out.", _WHERE)

    def refused(self, names: Iterable[str], why: str) -> list[str]:
        """Return a complaint, saying `why`, for each of these settings that was given."""
        return [f"{flag(name)} {why}; leave it out" for name in names if name in self._repeated()]

    def recipe(self) -> list[str]:
        """Return the flags of the clients' recipe that were given."""
        return [flag(name) for name in _RECIPE if name in self.given()]

    def simulation_problems(self) -> list[str]:
        """Return what is wrong with these settings for a simulation's trace."""
        why = "is for an app's trace, not a simulation's"
        return [*self.refused(self.having(_APP), why), *self._common_problems()]

    def app_problems(self) -> list[str]:
        """Return what is wrong with these settings for an app's trace."""
        why = "is for a simulation's trace, not an app's"
        problems = self.refused(self.having(_SIMULATION), why)
        problems += self._common_problems()
        needed = [x for x in _NEEDED_FOR_APPS if x != "sensitive" or self._seeks_properties()]
        missing = (name for name in needed if not getattr(self, name))
        problems += [f"{flag(name)} is missing; {_NEEDED_FOR_APPS[name]}" for name in missing]
        # Only the targets that a function returns can show that there is no label.
        if self.truth and not (self.task or any(map(holds_inputs, (self.truth, self.data or "")))):
            problems.append(NEEDS_TASK)
        if (self.text is None) != (self.tokenizer is None):
            problems.append(
                "--text and --tokenizer go together, since only the app's own code encodes texts "
                "as its clients do; give both, or neither if --data returns token ids"
            )
        if self.truth:
            problems += self.refused(["client_records"], "is known from --truth")
        if self.train and not self.defense:  # a claim is tested by the recipe
            problems += self.refused(_RECIPE, "is part of the recipe, which --train replaces")
        elif self.local_epochs:
            problems += self.refused(["local_steps"], "cannot go with --local-epochs")
        try:
            parse_optimizer(self.optimizer or "sgd")
        except InputError as error:
            problems += error.problems
        return problems

    def _seeks_properties(self) -> bool:
        return not self.attack or "property" in self.attack

    def _common_problems(self) -> list[str]:
        if self.attack:
            problems = self.refused(
                ["attacker"], "cannot go with --attack, which takes a class too"
            )
            problems += self.refused(
                ["metric", "max_gain", "max_run_gain"], "cannot go with --attack"
            )
        else:
            problems = self.refused(["trials", "no_examples"], "is for --attack")
        if 0 < (self.probes or 0) < _MIN_PROBES:
            problems.append(f"--probes is too few to score; give {_MIN_PROBES} or more, or 0")
        return problems

    def _arguments(self) -> list[str]:
        return ["attack", str(self.folder)]
