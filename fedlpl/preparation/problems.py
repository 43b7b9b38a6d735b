"""Gathers faults, so that the user hears of all of them at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from fedlpl.errors import DefenseError, GameError, InputError

T = TypeVar("T")


class Problems:
    """The faults of an input, gathered so that the user hears of all of them at once."""

    def __init__(self, found: Iterable[str] = ()) -> None:
        self.found: list[str] = []
        self._kinds: set[type[InputError]] = set()
        self.add(found)

    def add(self, faults: Iterable[str], kind: type[InputError] = InputError) -> None:
        for fault in faults:
            self.found.append(fault)
            self._kinds.add(kind)

    def attempt(self, work: Callable[..., T], *arguments: object) -> T | None:
        try:
            return work(*arguments)
        except InputError as error:
            self.add(error.problems, type(error))
            return None

    def each(self, work: Callable[[str], T], specs: Sequence[str] | None) -> dict[str, T]:
        attempts = {spec: self.attempt(work, spec) for spec in dict.fromkeys(specs or ())}
        return {spec: value for spec, value in attempts.items() if value is not None}

    def error(self) -> InputError:
        """Return them as one error, which has their type if they share one."""
        shared = (kind for kind in (GameError, DefenseError) if self._kinds == {kind})
        return next(shared, InputError)(self.found)
