"""Independent jobs, such as the runs of a sweep."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar

from fedlpl.runtime.devices import device_memory
from fedlpl.runtime.session import Resources, answer_to, ray_session, runs_here
from fedlpl.runtime.shipping import Shipped

T = TypeVar("T")


class Tasks:
    """Runs each job as `work(shared, job)`: here, one after another."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def map(
        self, work: Callable[[Any, Any], T], jobs: Mapping[int, Any]
    ) -> Iterator[tuple[int, T | Exception]]:
        """Each job's key as it ends, with its answer or with what it raised."""
        for key, job in jobs.items():
            yield key, _caught(work, self._shared, job)


class RayTasks(Tasks):
    """Runs jobs on Ray. It starts with the first job, so cached work never waits for it."""

    def __init__(self, shared: Any, start: Callable[[], Resources]) -> None:
        super().__init__(shared)
        self._start = start

    @cached_property
    def _started(self) -> tuple[Resources, Any]:
        resources = self._start()
        import ray

        return resources, ray.put(Shipped(self._shared))

    def map(
        self, work: Callable[[Any, Any], T], jobs: Mapping[int, Any]
    ) -> Iterator[tuple[int, T | Exception]]:
        if not jobs:
            return
        resources, stored = self._started
        import ray

        # max_calls=0 keeps a worker for the next job, which Ray otherwise never does on a GPU.
        task: Any = ray.remote(max_calls=0, max_retries=1, **resources.options())(_caught)
        waiting = deque(jobs.items())
        running: dict[Any, int] = {}
        while waiting or running:
            while waiting and len(running) < resources.workers:
                key, job = waiting.popleft()
                running[task.remote(work, stored, Shipped(job))] = key
            (answer,), _ = ray.wait(list(running))
            yield running.pop(answer), _caught(lambda ended, _: answer_to(ended), answer, None)


def _caught(work: Callable[[Any, Any], T], shared: Any, job: Any) -> T | Exception:
    try:
        with device_memory():
            return work(shared, job)
    except Exception as error:
        return error


@contextmanager
def start_tasks(
    engine: str, count: int | None, gpus: int, shared: Any, address: str | None = None
) -> Iterator[Tasks]:
    with ExitStack() as stack:

        def start() -> Resources:
            return stack.enter_context(ray_session(count, gpus, address))

        yield Tasks(shared) if runs_here(engine, address) else RayTasks(shared, start)
