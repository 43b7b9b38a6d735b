"""Independent jobs, such as the runs of a sweep."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Generic, TypeVar

from fedlpl.runtime.cluster import (
    SECONDS_BETWEEN_LOOKS,
    Seat,
    answer_to,
    has_joined,
    lost_nodes,
    options,
    ray_session,
    runs_here,
    seats_in,
)
from fedlpl.runtime.devices import device_memory, workers_device
from fedlpl.runtime.memory import tune_process
from fedlpl.runtime.shipping import Shipped, size_of

K = TypeVar("K")
T = TypeVar("T")
Here = Callable[[Any, Callable[[], None]], T]


class Tasks:
    """Runs each job as `work(shared, job)`: here, one after another."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def cluster_device(self) -> str:
        """Return what --device auto comes to on the user's cluster, which no setting tells."""
        return ""

    def map(
        self, work: Callable[[Any, Any], T], jobs: Mapping[int, Any], here: Here[T] | None = None
    ) -> Iterator[tuple[int, T | Exception]]:
        """Yield each job's key as it ends, with its answer or with what it raised.

        Given `here`, this process does the first job and any that no worker has begun, as
        `here(job, tend)`. It must call `tend` now and then, which keeps the workers busy.
        """
        for key, job in jobs.items():
            yield (
                key,
                _caught(here, job, lambda: None) if here else _caught(work, self._shared, job),
            )


class RayTasks(Tasks):
    """Runs jobs on Ray. It starts with the first job, so cached work never waits for it."""

    def __init__(
        self, shared: Any, device: str, start: Callable[[], list[Seat]], private: bool
    ) -> None:
        super().__init__(shared)
        self._device, self._start, self._private = device, start, private

    def cluster_device(self) -> str:
        if self._private or self._device != "auto":
            return ""
        return "cuda" if self._started[0][0].gpus else "cpu"

    @cached_property
    def _started(self) -> tuple[list[Seat], Any]:
        seats = self._start()
        import ray

        return seats, seats and ray.put(Shipped(self._shared))

    def map(
        self, work: Callable[[Any, Any], T], jobs: Mapping[int, Any], here: Here[T] | None = None
    ) -> Iterator[tuple[int, T | Exception]]:
        if not jobs or not self._started[0]:
            yield from super().map(work, jobs, here)
            return
        keys, ended = list(jobs), list[tuple[int, T | Exception]]()
        queue = self.queue(work, {key: jobs[key] for key in (keys[1:] if here else keys)})

        def tend() -> None:
            if queue.waiting:
                ended.extend(queue.ended(wait=False))

        for key in keys:
            if here and (key == keys[0] or key in queue.waiting):
                queue.waiting.pop(key, None)
                yield key, _caught(here, jobs[key], tend)
        yield from ended
        while queue.running:
            yield from queue.ended()

    def queue(self, work: Callable[[Any, Any], T], jobs: Mapping[K, Any]) -> "Queue[K, T]":
        """Start the first jobs, and return at once."""
        seats, stored = self._started
        import ray

        # max_calls=0 keeps a worker for the next job, which Ray otherwise never does on a GPU.
        task: Any = ray.remote(max_calls=0, max_retries=1)(_on_a_worker)

        def send(job: Any, seat: Seat) -> Any:
            asked = self._device, seat.gpus, work, stored, Shipped(job)
            return task.options(**options(seat)).remote(*asked)

        return Queue(send, seats, jobs)


class Queue(Generic[K, T]):
    """Jobs that go, in order, to whichever seat is free. The caller may take back those waiting."""

    def __init__(
        self, send: Callable[[Any, Seat], Any], seats: list[Seat], jobs: Mapping[K, Any]
    ) -> None:
        self._send, self._free, self.waiting = send, deque(seats), dict(jobs)
        self._jobs = jobs
        self.running: dict[Any, tuple[K, Seat]] = {}
        self._fill()

    def ended(self, wait: bool = True) -> list[tuple[K, T | Exception]]:
        """Return any job that has ended, with its answer or what it raised, and start the next."""
        import ray

        outcomes = []
        for answer in ray.wait(list(self.running), timeout=SECONDS_BETWEEN_LOOKS * wait)[0]:
            key, seat = self.running.pop(answer)
            self._free.append(seat)
            outcomes.append((key, _caught(lambda ended, _: answer_to(ended), answer, None)))
        if wait and not outcomes:
            self._leave(lost_nodes([*self._free, *(seat for _, seat in self.running.values())]))
        self._fill()
        return outcomes

    def _leave(self, nodes: set[str]) -> None:
        """Give up the seats on these nodes. Their jobs are begun again, and only that counts."""
        import ray

        self._free = deque(seat for seat in self._free if seat.node not in nodes)
        for answer, (key, seat) in list(self.running.items()):
            if seat.node in nodes:
                ray.cancel(answer, force=True)
                del self.running[answer]
                self.waiting[key] = self._jobs[key]

    def _fill(self) -> None:
        while self.waiting and self._free:
            key, seat = next(iter(self.waiting)), self._free.popleft()
            self.running[self._send(self.waiting.pop(key), seat)] = key, seat


def _on_a_worker(device: str, gpus: float, *asked: Any) -> Any:
    tune_process()
    workers_device(device, gpus)
    return _caught(*asked)


def _caught(work: Callable[[Any, Any], T], shared: Any, job: Any) -> T | Exception:
    try:
        with device_memory():
            return work(shared, job)
    except Exception as error:
        return error


@contextmanager
def start_tasks(
    engine: str, count: int | None, device: str, shared: Any, address: str | None = None
) -> Iterator[Tasks]:
    """Yield a runner of jobs that all get `shared`: in this process, or on Ray."""
    with ExitStack() as stack:

        def start() -> list[Seat]:
            return seats_in(stack, ray_session(count, device, address, held=size_of(shared)))

        here, private = runs_here(engine, address), not (address or has_joined())
        yield Tasks(shared) if here else RayTasks(shared, device, start, private)
