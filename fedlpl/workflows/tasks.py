"""Answers jobs from the cache where it can, and from the workers where it cannot."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from fedlpl.errors import DivergenceError
from fedlpl.preparation import fingerprints
from fedlpl.runtime.devices import cause_of
from fedlpl.runtime.tasks import Tasks
from fedlpl.storage import cache

_SHELF = "cells"

T = TypeVar("T", bound=BaseModel)


class Outcome(BaseModel, Generic[T]):
    """A job's run, or why there is none. Of failures only a divergence would happen again."""

    run: T | None = None
    failure: str | None = None
    diverged: bool = False

    @property
    def lasts(self) -> bool:
        return self.failure is None or self.diverged


class CachedTasks:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._software = fingerprints.of_software()
        self.computed = self.reused = 0

    def answers(
        self,
        work: Callable[[Any, Any], T],
        kind: type[Outcome[T]],
        jobs: Sequence[tuple[str, Any]],
        finished: Callable[[], None],
    ) -> list[Outcome[T]]:
        """In order. Each job comes with a digest of all but the software that its answer needs.

        Each is saved as it ends, so an interrupted command loses little.
        """
        recalled = (self.recall(key, kind) for key, _ in jobs)
        known = {place: found for place, found in enumerate(recalled) if found}
        self.reused += len(known)
        for _ in known:
            finished()
        missing = {place: job for place, (_, job) in enumerate(jobs) if place not in known}
        for place, answer in self._tasks.map(work, missing):
            if isinstance(answer, Exception):
                known[place] = kind(
                    failure=cause_of(answer), diverged=isinstance(answer, DivergenceError)
                )
            else:
                known[place] = kind(run=answer)
            if known[place].lasts:
                cache.keep(_SHELF, self._digest(jobs[place][0]), known[place], {})
            self.computed += 1
            finished()
        return [known[place] for place in range(len(jobs))]

    def note_resumed(self) -> None:
        """Tell a user who passed --resume what became of it."""
        went_on = f"took {self.reused:,} of {self.reused + self.computed:,} tasks from the cache"
        logging.getLogger("fedlpl").warning(
            "note: --resume %s; this command goes on from its finished tasks even without the flag",
            went_on if self.reused else "found nothing of this study in the cache",
        )

    def recall(self, key: str, kind: type[Outcome[T]]) -> Outcome[T] | None:
        kept = cache.recall(_SHELF, self._digest(key), kind)
        return kept and kept[0]

    def _digest(self, key: str) -> str:
        return fingerprints.digest([self._software, key])
