"""What `fedlpl attack` was asked. Light to import, so that a bad flag is answered at once."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from fedlpl.config.study import flag

_FOR_APPS = ("task", "sensitive", "drop", "read", "truth", "train", "run", "seed")
_FOR_SIMULATIONS = ("defense", "data_dir", "images")
_NEEDED_FOR_APPS = {
    "model": "name the app's model, as in --model task.py:Net",
    "data": "name a function that returns records like the clients', as in task.py:auxiliary",
    "sensitive": "name the attributes to look for, as in --sensitive sex,age>=45",
}


@dataclass(frozen=True)
class AttackSettings:
    """The fields are the flags' names."""

    folder: Path
    model: str | None = None
    data: str | None = None
    data_dir: Path | None = None
    images: Path | None = None
    defense: tuple[str, ...] = ()
    task: str | None = None
    sensitive: str | None = None
    drop: str | None = None
    read: str | None = None
    truth: Path | None = None
    train: str | None = None
    run: int | None = None
    seed: int | None = None

    def refused(self, names: Iterable[str], why: str) -> list[str]:
        given = (name for name in names if getattr(self, name) not in (None, ()))
        return [f"{flag(name)} {why}; leave it out" for name in given]

    def simulation_problems(self) -> list[str]:
        return self.refused(_FOR_APPS, "is for a Flower app's trace, not a simulation's")

    def app_problems(self) -> list[str]:
        problems = self.refused(_FOR_SIMULATIONS, "is for a simulation's trace, not a Flower app's")
        missing = (name for name in _NEEDED_FOR_APPS if not getattr(self, name))
        problems += [f"{flag(name)} is missing; {_NEEDED_FOR_APPS[name]}" for name in missing]
        if self.truth and not self.task:
            problems.append("--truth needs --task, to say which of its columns is the label")
        return problems

    def command(self) -> str:
        """
        >>> Request(Path("my run"), defense=("a.py:A", "b.py:B"), seed=0).command()
        "fedlpl attack 'my run' --defense a.py:A --defense b.py:B --seed 0"
        """
        words = ["fedlpl", "attack", str(self.folder)]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            for item in value if isinstance(value, tuple) else [value] * (value is not None):
                words += [flag(field.name), str(item)]
        return shlex.join(words)
