"""Long-lived workers that answer requests. They remember nothing, so any can be replaced."""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from fedlpl.errors import RunError
from fedlpl.runtime.cluster import (
    SECONDS_BETWEEN_LOOKS,
    Seat,
    WorkerLostError,
    answer_to,
    lost_nodes,
    options,
    ray_session,
    runs_here,
    seats_in,
)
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


class _Sent(NamedTuple):
    """A request that is on its way, and when its answer is `due`."""

    seat: int
    actor: Any
    answer: Any
    due: float


class RayWorkers:
    """A Ray actor in each seat. One that dies is replaced, and asked again.

    The other nodes have no room for the workers of a lost one, so their actors take its requests.
    """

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
        self._seats = seats
        self._in_use = list(range(len(seats)))  # the seats whose node is still there
        self._timeout = timeout or PATIENCE
        self._build: Any = None

    def __len__(self) -> int:
        return len(self._actors)

    def install(self, build: Build) -> None:
        import ray

        self._build = ray.put(Shipped(build))  # once, however many workers read it
        started = {seat: self._actors[seat].install.remote(self._build) for seat in self._in_use}
        for seat, answer in started.items():
            try:
                self._await_start(seat, answer)
            except WorkerLostError:
                self._replace(seat)

    def submit(self, worker: int, request: Any) -> Callable[[], Any]:
        return partial(self._answer, worker, request, self._send(worker, request))

    def close(self) -> None:
        """End the actors."""
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def _send(self, worker: int, request: Any) -> _Sent:
        actor = self._actors[seat := self._in_use[worker % len(self._in_use)]]
        return _Sent(seat, actor, actor.serve.remote(request), time.monotonic() + self._timeout)

    def _answer(self, worker: int, request: Any, sent: _Sent) -> Any:
        replacements = 0
        while True:
            try:
                return self._awaited(sent.seat, sent.answer, sent.due)
            except TimeoutError:
                raise StuckError(self._timeout) from None
            except WorkerLostError:
                if (replacements := replacements + self._is_there(sent.seat)) > _MAX_REPLACEMENTS:
                    raise
            if self._actors[sent.seat] is sent.actor:  # or another of its requests has seen to that
                self._replace(sent.seat)
            sent = self._send(worker, request)

    def _replace(self, seat: int) -> None:
        import ray

        ray.kill(self._actors[seat])
        if self._is_there(seat):
            self._actors[seat] = self._new_actors[seat]()
            self._await_start(seat, self._actors[seat].install.remote(self._build))

    def _await_start(self, seat: int, answer: Any) -> None:
        patience = max(self._timeout, PATIENCE)
        try:
            self._awaited(seat, answer, time.monotonic() + patience)
        except TimeoutError:
            raise RunError(
                f"Ray found no room for a worker in {patience:g} s; lower --workers"
            ) from None
        except WorkerLostError:
            if self._is_there(seat):
                raise

    def _awaited(self, seat: int, answer: Any, due: float) -> Any:
        """Wait for an answer until it is `due`, or the seat's node is lost."""
        while True:
            try:
                return answer_to(answer, SECONDS_BETWEEN_LOOKS)
            except TimeoutError:
                if not self._is_there(seat):
                    raise WorkerLostError("its node is lost") from None
                if time.monotonic() > due:
                    raise

    def _is_there(self, seat: int) -> bool:
        """Give up the seats of lost nodes, and say whether this one is left."""
        lost = lost_nodes([self._seats[each] for each in self._in_use])
        self._in_use = [each for each in self._in_use if self._seats[each].node not in lost]
        return seat in self._in_use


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
    with ExitStack() as stack:
        asked = count, device, address, most, spare, held
        if runs_here(engine, address) or not (seats := seats_in(stack, ray_session(*asked))):
            yield LocalWorkers(timeout)
            return
        workers = RayWorkers(seats, device, preload, timeout)
        stack.callback(workers.close)
        yield workers
