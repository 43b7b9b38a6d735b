"""The threads of one process: one for each computation, and one more for the attacker."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

T = TypeVar("T")


@contextmanager
def single_threaded() -> Iterator[None]:
    """Threads change the order of a sum, and so its last bits. Parallelism is the workers' job."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


class Background:
    """Runs jobs in order on one other thread, so that attacks overlap the clients' work."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._unfinished: deque[Future[Any]] = deque()

    def submit(self, job: Callable[[], T], backlog: int) -> Future[T]:
        """Waits until at most `backlog` earlier jobs are left, and raises what they raised."""
        while self._unfinished and (len(self._unfinished) > backlog or self._unfinished[0].done()):
            self._unfinished.popleft().result()
        self._unfinished.append(future := self._executor.submit(job))
        return future

    def finish(self) -> None:
        while self._unfinished:
            self._unfinished.popleft().result()


@contextmanager
def background() -> Iterator[Background]:
    executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield (jobs := Background(executor))
        jobs.finish()
    finally:
        executor.shutdown(cancel_futures=True)
