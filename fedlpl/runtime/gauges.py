"""How far each of some tasks has got, told through files, since they may be in other processes."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_STEPS = 100
_SHARE_BEFORE_THE_END = 0.9
_SECONDS_APART = 0.5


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

    def clear(self) -> None:
        """Set it back to 0."""
        self.set(0)

    def read(self) -> float:
        """Return the share that was last noted, or 0."""
        return self.file.stat().st_size / _STEPS if self.file.exists() else 0.0


@contextmanager
def gauges(
    count: int, report: Callable[[float], None]
) -> Iterator[tuple[list[Gauge], Callable[[], None]]]:
    """Yield a gauge for each task, and what to call as each ends. `report` hears of them all."""
    finished, over = list[None](), threading.Event()

    def watch() -> None:
        done = 0.0
        while not over.wait(_SECONDS_APART):
            under_way = _SHARE_BEFORE_THE_END * sum(gauge.read() for gauge in per_task)
            report(done := max(done, min((len(finished) + under_way) / count, 1)))

    with tempfile.TemporaryDirectory(prefix="fedlpl-", ignore_cleanup_errors=True) as folder:
        per_task = [Gauge(Path(folder, str(place))) for place in range(count)]
        report(0)
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield per_task, lambda: finished.append(None)
        finally:
            over.set()
            watcher.join()
