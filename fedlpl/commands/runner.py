"""The one runner: it answers jobs from the cache where it can, and from workers where it cannot."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedlpl.errors import DivergenceError
from fedlpl.preparation import fingerprints
from fedlpl.runtime.devices import cause_of
from fedlpl.runtime.gauges import Gauge, gauges, heard_by
from fedlpl.runtime.hangs import watched
from fedlpl.runtime.tasks import Tasks
from fedlpl.runtime.threads import single_threaded
from fedlpl.storage import cache

_SHELF = "cells"

T = TypeVar("T", bound=BaseModel)
# Called with what is being done, and how much of the work is over.
Progress = Callable[[str, float], None]


def unheard(doing: str, done: float) -> None:
    """Tell nobody of the progress."""


def within(progress: Progress, doing: str, start: float, each: float) -> Callable[[float], None]:
    """Return a `report` for jobs that begin at `start` of the work, and are `each` this much."""
    return lambda done: progress(doing, start + each * done)


class WithArrays(BaseModel):
    """A job's run that holds arrays, which the cache keeps beside its JSON."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    arrays: dict[str, NDArray[Any]] = Field({}, exclude=True)


class Outcome(BaseModel, Generic[T]):
    """A job's run, or why there is none. Of failures only a divergence would happen again."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    run: T | None = None
    failure: str | None = None
    diverged: bool = False
    error: Exception | None = Field(None, exclude=True)

    @property
    def lasts(self) -> bool:
        """Whether it is worth keeping in the cache."""
        return self.failure is None or self.diverged


class Runner:
    """Runs a command's jobs, each on one thread and under the user's `timeout`.

    An error of the kinds in `fails_on` is one job's failure. Any other ends the command.
    """

    def __init__(
        self,
        tasks: Tasks,
        timeout: float | None = None,
        fails_on: tuple[type[Exception], ...] = (Exception,),
    ) -> None:
        self._tasks, self._timeout, self._fails_on = tasks, timeout, fails_on
        self.computed = self.reused = 0

    def outcomes(
        self,
        work: Callable[[Any, Any], T],
        kind: type[Outcome[T]],
        jobs: Sequence[tuple[str | None, Any]],
        report: Callable[[float], None] = lambda done: None,
        here: Callable[[Any, Callable[[], None]], T] | None = None,
    ) -> list[Outcome[T]]:
        """Return each job's, in order. Each is cached as it ends, so an interruption loses little.

        Args:
            work: Does a job, given what all jobs share.
            kind: Of the outcomes.
            jobs: Each with a digest of all but the software that its answer needs; or with None,
                if it is not to be cached.
            report: Hears how many are done, with those under way as fractions, from any thread.
            here: Given it, this process does jobs too, as `Tasks.map` says.
        """
        recalled = (self.recall(key, kind) if key else None for key, _ in jobs)
        known = {place: outcome for place, outcome in enumerate(recalled) if outcome}
        self.reused += len(known)
        missing = [place for place in range(len(jobs)) if place not in known]
        timeout, fatal = self._timeout, dict[int, Exception]()
        with gauges(missing, lambda done: report(len(jobs) - len(missing) + done)) as (own, finish):
            report(len(known))
            gauged = {place: (jobs[place][1], own[place]) for place in missing}
            ended = self._tasks.map(
                partial(_there, timeout, work), gauged, here and partial(_here, timeout, here)
            )
            for place, answer in ended:
                if isinstance(answer, self._fails_on):
                    diverged = isinstance(answer, DivergenceError)
                    known[place] = kind(failure=cause_of(answer), diverged=diverged, error=answer)
                elif isinstance(answer, Exception):
                    fatal[place] = answer
                else:
                    known[place] = kind(run=answer)
                if (key := jobs[place][0]) and place in known and known[place].lasts:
                    run = known[place].run
                    arrays = run.arrays if isinstance(run, WithArrays) else {}
                    cache.keep(_SHELF, self._digest(key), known[place], arrays)
                # Those before it may finish, as they would in one process, so their work is kept.
                if fatal and known.keys() >= set(range(min(fatal))):
                    raise fatal[min(fatal)]
                self.computed += 1
                finish(place)
        return [known[place] for place in range(len(jobs))]

    def recall(self, key: str, kind: type[Outcome[T]]) -> Outcome[T] | None:
        """Return a job's outcome if it is in the cache."""
        if (kept := cache.recall(_SHELF, self._digest(key), kind)) is None:
            return None
        outcome, arrays = kept
        if isinstance(outcome.run, WithArrays):
            outcome.run.arrays.update(arrays)
        return outcome

    def note_resumed(self) -> None:
        """Tell a user who passed --resume what became of it."""
        went_on = f"took {self.reused:,} of {self.reused + self.computed:,} tasks from the cache"
        logging.getLogger("fedlpl").warning(
            "note: --resume %s; this command goes on from its finished tasks even without the flag",
            went_on if self.reused else "found nothing of this study in the cache",
        )

    @cached_property
    def _software(self) -> str:
        return fingerprints.of_software()

    def _digest(self, key: str) -> str:
        return fingerprints.digest([self._software, self._tasks.cluster_device(), key])


def _there(timeout: float | None, work: Callable[..., T], shared: Any, job: tuple[Any, Gauge]) -> T:
    with watched(timeout), single_threaded(), heard_by(job[1].set):
        return work(shared, job[0])


def _here(timeout: float | None, work: Callable[..., T], job: tuple[Any, Gauge], tend: Any) -> T:
    return _there(timeout, lambda _, own: work(own, tend), None, job)
