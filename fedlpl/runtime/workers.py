"""Long-lived workers that answer requests. They remember nothing, so any can be replaced."""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from fedlpl.errors import RunError
from fedlpl.runtime.cluster import Seat, WorkerLostError, answer_to, options, ray_session, runs_here
from fedlpl.runtime.devices import full_precision, release_device_memory, workers_device
from fedlpl.runtime.hangs import PATIENCE, StuckError, time_limit
from fedlpl.runtime.memory import tune_process
from fedlpl.runtime.shipping import Shipped

_MAX_REPLACEMENTS = 2  # for one request; a third death is the request's own doing

Service = Callable[[Any], Any]
# Makes the service on a worker, given that worker's device if it is another process.
Build = Callable[[torch.device | None], Service]


class Workers(Protocol):
    """A fixed number of workers, each running its own copy of one service."""

    def __len__(self) -> int: ...

    def install(self, build: Build) -> None:
        """Replace each worker's service with the one that `build` makes there."""

    def submit(self, worker: int, request: Any) -> Callable[[], Any]:
        """Start a request. Calling what is returned, once, waits for the answer."""


def load(modules: Sequence[str]) -> None:
    """Import these modules now, so that no later request waits for them."""
    for module in modules:
        importlib.import_module(module)


class LocalWorkers:
    """This process as the only worker. A request runs when its answer is asked for."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout or PATIENCE
        self._service: Service

    def __len__(self) -> int:
        return 1

    def install(self, build: Build) -> None:
        self._service = build(None)

    def submit(self, worker: int, request: Any) -> Callable[[], Any]:
        def answer() -> Any:
            with time_limit(self._timeout):
                return self._service(request)

        return answer


class Joined:
    """This process as the first worker, and others after it. It works while they do."""

    def __init__(self, here: LocalWorkers, others: Workers) -> None:
        self._here, self._others = here, others

    def __len__(self) -> int:
        return 1 + len(self._others)

    def install(self, build: Build) -> None:
        self._here.install(build)
        self._others.install(build)

    def submit(self, worker: int, request: Any) -> Callable[[], Any]:
        return self._others.submit(worker - 1, request) if worker else self._here.submit(0, request)


class _Actor:
    """One worker's process on Ray."""

    def __init__(self, preload: Sequence[str], device: str, gpus: float) -> None:
        self._device = partial(workers_device, device, gpus)
        torch.set_num_threads(1)
        tune_process()
        load(preload)
        self._service: Service | None = None

    def install(self, build: Build) -> None:
        self._service = None
        release_device_memory()
        self._service = build(self._device())

    def serve(self, request: Any) -> Any:
        assert self._service is not None
        with full_precision():
            return self._service(request)


class RayWorkers:
    """A Ray actor in each seat. One that dies is replaced, and asked again."""

    def __init__(
        self, seats: Sequence[Seat], device: str, preload: Sequence[str], timeout: float | None
    ) -> None:
        import ray

        actor: Any = ray.remote(_Actor)
        self._new_actors = [
            partial(actor.options(**options(seat)).remote, preload, device, seat.gpus)
            for seat in seats
        ]
        self._actors: list[Any] = [new() for new in self._new_actors]
        self._timeout = timeout or PATIENCE
        self._build: Any = None

    def __len__(self) -> int:
        return len(self._actors)

    def install(self, build: Build) -> None:
        import ray

        self._build = ray.put(Shipped(build))  # once, however many workers read it
        started = [actor.install.remote(self._build) for actor in self._actors]
        for worker, answer in enumerate(started):
            try:
                self._await_start(answer)
            except WorkerLostError:
                self._replace(worker)

    def submit(self, worker: int, request: Any) -> Callable[[], Any]:
        actor, sent = self._actors[worker], time.monotonic()
        answer = actor.serve.remote(request)
        return lambda: self._answer(worker, request, actor, answer, sent)

    def close(self) -> None:
        """End the actors."""
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def _answer(self, worker: int, request: Any, actor: Any, answer: Any, sent: float) -> Any:
        replacements = 0
        while True:
            try:
                return answer_to(answer, max(sent + self._timeout - time.monotonic(), 1.0))
            except TimeoutError:
                raise StuckError(self._timeout) from None
            except WorkerLostError:
                if (replacements := replacements + 1) > _MAX_REPLACEMENTS:
                    raise
            if self._actors[worker] is actor:  # or another of its requests has seen to that
                self._replace(worker)
            actor, sent = self._actors[worker], time.monotonic()
            answer = actor.serve.remote(request)

    def _replace(self, worker: int) -> None:
        import ray

        ray.kill(self._actors[worker])
        self._actors[worker] = self._new_actors[worker]()
        self._await_start(self._actors[worker].install.remote(self._build))

    def _await_start(self, answer: Any) -> None:
        try:
            answer_to(answer, patience := max(self._timeout, PATIENCE))
        except TimeoutError:
            raise RunError(
                f"Ray found no room for a worker in {patience:g} s; lower --workers"
            ) from None


@contextmanager
def start_workers(
    engine: str,
    count: int | None,
    most: int,
    device: str,
    preload: Sequence[str] = (),
    *,
    spare: int = 0,
    address: str | None = None,
    timeout: float | None = None,
    held: float = 0,
) -> Iterator[Workers]:
    """Yield `count` workers, but at most `most`. They import `preload` while the caller works.

    By default there is one for each core, less the `spare` cores that this process needs. `held`
    is the bytes that travel at once.
    """
    if runs_here(engine, address):
        yield LocalWorkers(timeout)
        return
    with ray_session(count, device, address, most, spare, held) as seats:
        workers = RayWorkers(seats, device, preload, timeout)
        try:
            yield workers
        finally:
            workers.close()
