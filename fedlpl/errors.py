"""The ways a command can go wrong. An error's type says what it means; its text is for people."""

from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Bad settings or files. `problems` names each cause and its remedy."""

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        super().__init__("\n".join(self.problems))


class GameError(InputError):
    """The game cannot be staged on this data, though another might be."""


class DefenseError(InputError):
    """A defense does not apply to this run, though it might to another."""


class RunError(RuntimeError):
    """The work started and could not all be finished. `result` is what was, if anything."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class DivergenceError(RunError):
    """Training left the finite numbers. The same settings would do it again."""


class RefutedError(RunError):
    """An attack did clearly better than a proof allows, so the proof or the code is wrong."""


class SaveError(RunError):
    """The work finished, but could not be written to `out`."""
