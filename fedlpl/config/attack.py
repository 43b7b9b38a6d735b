"""The settings of `fedlpl attack`."""

from collections.abc import Iterable
from pathlib import Path

from fedlpl.config.fields import Positive, Settings, Trait, flag, option

_APP, _SIMULATION = Trait.APP, Trait.SIMULATION
_NEEDED_FOR_APPS = {
    "model": "name the app's model, as in --model task.py:Net",
    "data": "name a function that returns records like the clients', as in task.py:auxiliary",
    "sensitive": "name the attributes to look for, as in --sensitive sex,age>=45",
}


class AttackSettings(Settings):
    """
    >>> AttackSettings(folder="my run", defense=["a.py:A", "b.py:B"], seed=0).command()
    "fedlpl attack 'my run' --defense a.py:A --defense b.py:B --seed 0"
    """

    folder: Path = option(..., "The trace, or the run that holds it.", Trait.UNREPEATED)
    model: str | None = option(None, "Your own model.", metavar="FILE.py:NAME")
    data: str | None = option(
        None,
        "For an app, the attacker's records: FILE.py:function, or a table of encoded inputs. "
        "For a simulation, where its data is now.",
    )
    data_dir: Path | None = option(None, "Where the data sets are now.", _SIMULATION, "FOLDER")
    images: Path | None = option(None, "Where its images are now.", _SIMULATION, "FOLDER")
    defense: tuple[str, ...] = option(
        (), "Each plug-in defense that it used.", _SIMULATION | Trait.SEVERAL, "SPEC"
    )
    task: str | None = option(None, "The label's column.", _APP, "COLUMN")
    sensitive: str | None = option(
        None, "Attributes to look for, such as sex,age>=45.", _APP, "LIST"
    )
    drop: str | None = option(None, "Columns of --data that are no inputs.", _APP, "LIST")
    read: str | None = option(None, "How to read the tables, as for simulate.", _APP, "LIST")
    truth: Path | None = option(
        None, "The clients' records, to score the attack on.", _APP, "TABLE"
    )
    train: str | None = option(
        None, "The clients' training. Default: fitted to the trace.", _APP, "FILE.py:NAME"
    )
    run: int | None = option(None, "Which Flower run. Default: the latest.", _APP, "ID")
    seed: int = option(0, "The attacker's seed.", _APP, "N", ge=0, le=2**32)
    timeout: Positive | None = option(
        None, "Seconds for one call of your code. Default: 600.", Trait.UNREPEATED
    )
    out: Path | None = option(None, "For result.json and report.html.", Trait.UNREPEATED, "FOLDER")
    force: bool = option(False, "Overwrite a result in --out.", Trait.UNREPEATED)

    def refused(self, names: Iterable[str], why: str) -> list[str]:
        return [f"{flag(name)} {why}; leave it out" for name in names if name in self._repeated()]

    def simulation_problems(self) -> list[str]:
        return self.refused(self.having(_APP), "is for a Flower app's trace, not a simulation's")

    def app_problems(self) -> list[str]:
        why = "is for a simulation's trace, not a Flower app's"
        problems = self.refused(self.having(_SIMULATION), why)
        missing = (name for name in _NEEDED_FOR_APPS if not getattr(self, name))
        problems += [f"{flag(name)} is missing; {_NEEDED_FOR_APPS[name]}" for name in missing]
        if self.truth and not self.task:
            problems.append("--truth needs --task, to say which of its columns is the label")
        return problems

    def _arguments(self) -> list[str]:
        return ["attack", str(self.folder)]
