"""How far long work has got. Its loops say so, and files carry that from other processes."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

_STEPS = 1000
_SHARE_BEFORE_THE_END = 0.99
_SECONDS_APART = 0.25

T = TypeVar("T")


@dataclass
class _Work:
    """The share of some work that is `done`, and where the step that it is in will `end`."""

    tell: Callable[[float], None]
    done: float = 0.0
    end: float = 1.0
    aside: float = 0.0  # what is done besides, of the shares that were set aside
    told: float = -math.inf

    def reach(self, share: float) -> None:
        self.done = max(self.done, share)
        if (now := time.monotonic()) >= self.told + _SECONDS_APART:
            self.told = now
            self.tell(self.done + self.aside)


_WORK: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def heard_by(tell: Callable[[float], None]) -> Iterator[None]:
    """Have `tell` hear, a few times a second, what share of the work inside is done."""
    token = _WORK.set(_Work(tell))
    try:
        yield
    finally:
        _WORK.reset(token)


@contextmanager
def part(share: float) -> Iterator[None]:
    """Count the work inside as this share of what is left of the step that it is in."""
    if (work := _WORK.get()) is None:
        yield
        return
    outer = work.end
    work.end = end = work.done + share * max(outer - work.done, 0)
    try:
        yield
        work.reach(end)
    finally:
        work.end = outer


def set_aside(share: float, count: int) -> Callable[[], None]:
    """Keep a share of the work for `count` slow steps, whenever they come. Call back after each."""
    if (work := _WORK.get()) is None:
        return lambda: None
    kept = share * (work.end - work.done)
    work.end -= kept

    def step_over() -> None:
        work.aside += kept / count
        work.reach(work.done)

    return step_over


def stepwise(
    items: Iterable[T], count: int, share: float = 0.5, number: Callable[[T], int] | None = None
) -> Iterator[T]:
    """Yield the items as `count` equal steps of a `part`. `number` says which one an item ends."""
    if (work := _WORK.get()) is None:
        yield from items
        return
    with part(share):
        start, width = work.done, work.end - work.done
        for place, item in enumerate(items, start=1):
            step = min(max(number(item) if number else place, 1), count)
            work.reach(start + width * (step - 1) / max(count, 1))
            work.end = start + width * step / max(count, 1)
            yield item


@dataclass(frozen=True)
class Gauge:
    """One task's progress, which another process can read.

    Its file's length is the reading. On another machine there is no folder, and no reading.
    """

    file: Path

    def set(self, share: float) -> None:
        """Note that this share of the task is done."""
        with suppress(OSError), self.file.open("ab") as file:
            file.truncate(round(_STEPS * min(share, 1)))


@contextmanager
def gauges(
    places: Iterable[int], report: Callable[[float], None]
) -> Iterator[tuple[dict[int, Gauge], Callable[[int], None]]]:
    """Yield a gauge for each task, and what to call as one ends.

    `report` hears how many are done, with those under way as fractions: as each ends, and from
    another thread between.
    """
    finished, over = set[int](), threading.Event()

    def tell() -> None:
        ended = finished.copy()
        begun = (file for file in Path(folder).glob("*") if int(file.name) not in ended)
        with suppress(FileNotFoundError):
            under_way = sum(file.stat().st_size for file in begun) / _STEPS
            report(len(ended) + _SHARE_BEFORE_THE_END * under_way)

    def watch() -> None:
        while not over.wait(2 * _SECONDS_APART):
            tell()

    def finish(place: int) -> None:
        finished.add(place)
        tell()

    with tempfile.TemporaryDirectory(prefix="fedlpl-", ignore_cleanup_errors=True) as folder:
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield {place: Gauge(Path(folder, str(place))) for place in places}, finish
        finally:
            over.set()
            watcher.join()
