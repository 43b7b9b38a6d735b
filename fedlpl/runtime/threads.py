"""One thread for each computation, so that results repeat."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from fedlpl.runtime.devices import full_precision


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
