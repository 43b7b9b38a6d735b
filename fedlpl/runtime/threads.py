"""The threads of one process: one for each computation, and when the attacker gets its turn."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

from fedlpl.runtime.devices import full_precision

T = TypeVar("T")


@contextmanager
def single_threaded() -> Iterator[None]:
    """Compute on one thread, at full precision. Threads change a sum's order, and so its bits."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1), full_precision():
            yield
    finally:
        torch.set_num_threads(before)


class Background:
    """Runs jobs in order, while this thread would only be waiting for the clients.

    A second thread would be slower for small tensors: each of their operations hands Python's lock
    to the other thread and back.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, job: Callable[[], T], backlog: int) -> Future[T]:
        """Queue a job.

        Returns when at most `backlog` earlier jobs are left, and raises what they raised.
        """
        self._run_until(backlog)
        self._waiting.append((job, future := Future[T]()))
        return future

    def catch_up(self) -> None:
        """Run the waiting jobs, since this thread has nothing else to do."""
        self._run_until(0)

    def _run_until(self, left: int) -> None:
        while len(self._waiting) > left:
            job, future = self._waiting.popleft()
            future.set_result(job())


class _Threaded(Background):
    """Runs jobs in order, on a thread of their own."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._unfinished: deque[Future[Any]] = deque()

    def submit(self, job: Callable[[], T], backlog: int) -> Future[T]:
        self._run_until(backlog)
        self._unfinished.append(future := self._executor.submit(job))
        return future

    def catch_up(self) -> None:
        pass

    def _run_until(self, left: int) -> None:
        while self._unfinished and (len(self._unfinished) > left or self._unfinished[0].done()):
            self._unfinished.popleft().result()


@contextmanager
def background(threaded: bool = False) -> Iterator[Background]:
    """Yield a queue of jobs, all run by the block's end. `threaded` pays for large tensors."""
    executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield (jobs := _Threaded(executor) if threaded else Background())
        jobs._run_until(0)
    finally:
        executor.shutdown(cancel_futures=True)
