"""The two ways a command can go wrong."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad settings or files. `problems` names each cause and its remedy."""

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        super().__init__("\n".join(self.problems))


class RunError(RuntimeError):
    """The work started and could not finish. Nothing partial is scored."""


class DivergenceError(RunError):
    """Training left the finite numbers. The same settings would do it again."""


def is_divergence(failure: str | None) -> bool:
    """By its words, since a failure crosses Flower's messages, and is stored, as text alone."""
    return "diverged" in (failure or "")
